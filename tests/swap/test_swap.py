"""After `enable()`, torch's own functions and methods run our kernels."""

import subprocess
import sys
import threading

import lanefold
import pytest
import torch
from lanefold import OpStats

from tests.support.inputs import OPS, SCANS, stock
from tests.support.reference import as_tuple, assert_equal, assert_same_bits


def is_serving():
    """Only our cumsum keeps the sign of a zero, so this does not rely on `stats()`."""
    return bool(torch.tensor([-0.0, -0.0]).cumsum(0)[1].signbit())


@pytest.mark.parametrize("op", OPS)
def test_every_form_is_served(backend, op):
    x = backend.put(torch.randn(12, 5, 32))
    function, ours = stock(op), getattr(lanefold, op)
    expected = ours(x, dim=2)
    forms = [(lambda: function(x, dim=2), expected)]
    if not op.endswith("_mean"):
        outs = tuple(result.new_empty(0) for result in as_tuple(expected))
        method = getattr(x, "norm" if op == "vector_norm" else op)
        forms.append((lambda: method(dim=-1), expected))
        forms.append((lambda: function(x, dim=2, out=outs if len(outs) > 1 else outs[0]), expected))
    if op in ("cumsum", "cumprod"):
        forms.append((lambda: getattr(x.clone(), op + "_")(2), expected))
    if op not in (*SCANS, "logsumexp"):
        forms.append((lambda: function(x), ours(x)))

    with lanefold.enabled():
        results = [form() for form, _ in forms]
    assert lanefold.stats() == {op: OpStats(served=len(forms))}
    for result, (_, right) in zip(results, forms, strict=True):
        assert_same_bits(result, right)


def test_backward_vmap_and_composites_reach_it(backend):
    x = backend.put(torch.randn(4, 6)).requires_grad_()
    with lanefold.enabled():
        x.cumsum(1).backward(torch.ones_like(x))
        assert lanefold.stats()["cumsum"].served == 2
        torch.vmap(torch.prod)(x.detach())
        torch.cumulative_trapezoid(x.detach())
    assert lanefold.stats() == {"cumsum": OpStats(served=3), "prod": OpStats(served=1)}
    assert x.grad[0].tolist() == [6, 5, 4, 3, 2, 1]


def test_what_is_not_served_goes_to_stock_with_a_reason():
    x = torch.arange(6).to(torch.uint16)
    deep = torch.ones([1] * 65)
    with lanefold.enabled():
        total, scanned = x.sum(), deep.cumsum(0)
    assert (total, scanned.dim()) == (15, 65)
    assert lanefold.stats() == {
        "cumsum": OpStats(handed_back={"rejected arguments": 1}),
        "sum": OpStats(handed_back={"unsupported dtype": 1}),
    }


def test_negated_views(backend):
    x = backend.put(torch.arange(5.0))._neg_view()
    with lanefold.enabled():
        assert x.cumsum(0).tolist() == [0, -1, -3, -6, -10]
    assert_equal(lanefold.amax(x), torch.tensor(0.0))


def test_enable_and_disable():
    assert not is_serving()
    lanefold.enable()
    assert is_serving()
    lanefold.disable()
    assert not is_serving()
    assert lanefold.stats() == {"cumsum": OpStats(served=1)}
    lanefold.reset_stats()
    assert lanefold.stats() == {}


def test_choosing_operators_and_devices():
    lanefold.enable(ops=["sum", "var"])
    assert not is_serving()
    lanefold.enable("cumsum", devices="cuda")
    assert not is_serving()
    lanefold.enable("cumsum", devices=[torch.device("cpu")])
    assert is_serving()
    with pytest.raises(ValueError, match="no operator 'median'"):
        lanefold.enable("median")
    with pytest.raises(ValueError, match="no device type 'cuda:1'"):
        lanefold.enable(devices="cuda:1")
    assert is_serving()


def test_blocks_nest_and_unwind():
    with lanefold.enabled():
        with lanefold.enabled("sum"):
            assert not is_serving()
        with pytest.raises(KeyError), lanefold.enabled():
            raise KeyError
        assert is_serving()
    assert not is_serving()


def test_blocks_may_end_in_any_order():
    first, second = lanefold.enabled(), lanefold.enabled()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_serving()
    second.__exit__(None, None, None)
    assert not is_serving()


def test_other_threads_are_served():
    seen = []
    with lanefold.enabled():
        thread = threading.Thread(target=lambda: seen.append(is_serving()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_import_changes_nothing_and_enable_prints_nothing():
    program = """
import torch
before = torch._C._dispatch_dump("aten::cumsum")
import lanefold
assert torch._C._dispatch_dump("aten::cumsum") == before
assert not torch.cuda.is_initialized()
lanefold.enable()
assert torch._C._dispatch_dump("aten::cumsum") != before
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_conjugated_views(backend):
    x = backend.put(torch.tensor([1 + 2j, 3 - 1j])).conj()
    with lanefold.enabled():
        assert x.cumprod(0).tolist() == [1 - 2j, 5 - 5j]
        assert x.imag.sum() == -1
    assert lanefold.stats() == {"cumprod": OpStats(served=1), "sum": OpStats(served=1)}


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("LANEFOLD_DISABLE", "1")
    lanefold.enable()
    assert not is_serving()


def test_served_calls_show_in_a_profile():
    with (
        lanefold.enabled(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        torch.ones(4).cumsum(0)
        lanefold.var(torch.ones(4))
    assert {"aten::cumsum", "lanefold::cumsum", "lanefold::var"} <= {
        e.name for e in profile.events()
    }


OVERRIDES = """
import warnings
import lanefold, torch

warnings.simplefilter("ignore")
x = torch.tensor([1.0, 2])
calls = {"cumsum": lambda: x.cumsum(0)[1], "logsumexp": lambda: x[:1].logsumexp(0) * 3}

def override(value):
    library = torch.library.Library("aten", "IMPL")
    library.impl("cumsum", lambda x, *_: torch.full_like(x, value), "CPU", allow_override=True)
    library.impl("logsumexp", lambda x, *_: torch.tensor(value / 3), "CPU", allow_override=True)
    return library

def expect(value):
    assert [call().item() for call in calls.values()] == [value, value]

first, second = override(6), override(9)
lanefold.enable(["sum"])
expect(9)
lanefold.enable()
expect(3)
lanefold.disable()
expect(9)
second._destroy()
expect(6)

# This one comes after ours, and calls it.
ours = torch.library.get_kernel("aten::cumsum", "CPU")
later = override(12)
lanefold.enable()
expect(12)
first._destroy()
lanefold.disable()
assert ours.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), x, 0).tolist() == [1, 3]
later._destroy()
expect(3)

lanefold.reset_stats()
lanefold.enable(calls)
expect(3)
assert torch.ones([1] * 65).cumsum(0).item() == 1
assert lanefold.stats() == {
    "cumsum": lanefold.OpStats(1, {"rejected arguments": 1}), "logsumexp": lanefold.OpStats(1)
}
"""


def test_other_libraries_may_add_and_remove_overrides_in_any_order():
    result = subprocess.run([sys.executable, "-c", OVERRIDES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
