"""A kernel must solve a small problem as the CPU does before it meets a user's data."""

import shutil
from unittest import mock

import lanefold
import pytest
import torch
from lanefold._programs import host_compiler

from tests.emulator import compiler, emulate
from tests.support.marks import needs_emulator, on_cuda
from tests.support.monoids import RECURRENCE
from tests.support.reference import assert_equal

pytestmark = [needs_emulator, pytest.mark.slow]
on_both = pytest.mark.parametrize("platform", ["cuda", "metal"])

SHUFFLE = "words.at[k] = shuffle_word(words.at[k], lane % kWarpSize);"
HIGH_WORDS = "for (u32 k = 0; k < sizeof(T) / 4; ++k)"
FAILED = "failed its known-answer check"


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Gives a GPU that has built nothing yet, and whose compiler changes the source."""
    real = compiler.compile_kernel

    def plant(platform, old, new, only="", **settings):
        def compile_kernel(platform, source, name, path):
            assert old in source
            return real(platform, source.replace(old, new if only in name else old), name, path)

        monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
        return emulate(platform, cache=tmp_path / "first", **settings)

    return plant


@pytest.mark.parametrize(
    ("platform", "op", "dtype", "old", "new"),
    [
        ("metal", "cumsum", torch.float32, SHUFFLE, ";"),
        ("cuda", "var", torch.float16, SHUFFLE, ";"),
        ("cuda", "argmax", torch.int32, "a.position < b.position", "a.position > b.position"),
        ("metal", "sum", torch.int64, HIGH_WORDS, "for (u32 k = 0; k < 1; ++k)"),
        ("metal", "cumprod", torch.bfloat16, "bfloat16_bits(x))", "bfloat16_bits(-x))"),
        ("metal", "cumsum", torch.bool, "+ 1) * C::kFanout - 1;", "+ 1) * C::kFanout - 2;"),
        ("metal", "amax", torch.float32, "a == a ? larger(a, b) : a", "larger(a, b)"),
        (
            "cuda",
            "sum",
            torch.float32,
            "shared.ticket + 1 < chunks",
            "shared.ticket + 2 < chunks + 2",
        ),
        (
            "cuda",
            "logcumsumexp",
            torch.float64,
            "a_leads ? a.reference : b.reference",
            "a.reference",
        ),
        ("cuda", "var", torch.float64, "__fma_rn(a, b, c)", "__fmaf_rn(a, b, c)"),
    ],
)
def test_a_kernel_that_is_wrong_never_meets_the_data(plant, platform, op, dtype, old, new):
    x = torch.ones(8, 4096, dtype=dtype)
    out = getattr(torch, op)(x, 1).fill_(7)
    with plant(platform, old, new), pytest.raises(RuntimeError, match=FAILED):
        getattr(lanefold, op)(x, 1, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("shape", [(300_000,), (5000, 64)], ids=str)
def test_the_check_reaches_a_node_above_tiles_of_full_size(plant, shape):
    parent = "publish(line, level + 1, node / C::kFanout, {}, tid);"
    with (
        plant("cuda", parent.format("total"), parent.format("M::identity()"), shrunk=False),
        pytest.raises(RuntimeError, match=FAILED),
    ):
        lanefold.cumsum(torch.ones(shape), 0)


@pytest.mark.parametrize("op", ["cumsum", "sum"])
def test_a_short_first_call_is_checked_with_the_largest_team_too(plant, op):
    with plant("cuda", SHUFFLE, ";"), pytest.raises(RuntimeError, match=FAILED):
        getattr(lanefold, op)(torch.ones(1, dtype=torch.int64), 0)


@on_both
@pytest.mark.parametrize(
    "call",
    [
        lambda x: lanefold.scan(torch.add, x, 1, identity=0),
        lambda x: lanefold.map_reduce(lambda p: p * p, "sum", x, dim=1),
    ],
    ids=["scan", "map_reduce"],
)
def test_kernels_with_functions_of_users_are_checked(plant, platform, call):
    with plant(platform, SHUFFLE, ";"), pytest.raises(RuntimeError, match=FAILED):
        call(torch.ones(4, 256))


def test_a_wrong_order_of_a_users_operands_is_caught(plant):
    x = torch.ones(2, 5000)
    with (
        plant("cuda", "combine<L>(a, b)", "combine<L>(b, a)"),
        pytest.raises(RuntimeError, match=FAILED),
    ):
        lanefold.scan(RECURRENCE.combine, (x, x), 1, identity=RECURRENCE.identity)


def test_a_function_that_suits_only_some_values_passes(tmp_path):
    x, period = torch.rand(2, 3000) / 100, 0.1
    with emulate("cuda", cache=tmp_path):
        phase = lanefold.scan(lambda a, b: (a + b) % period, x, 1, identity=0.0)
        levels = lanefold.map_reduce(lambda p: ((1 - p * p).sqrt() * 9).int(), "sum", 90 * x, dim=1)
    gap = (phase - x.double().cumsum(1)) / period
    assert (gap - gap.round()).abs().max() < 1e-3
    # torch's own float32 root is not correctly rounded.
    roots = (1 - (90 * x) ** 2).double().sqrt().float()
    assert_equal(levels, (roots * 9).int().sum(1))


def test_a_function_needs_no_host_compiler_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", str(tmp_path / "host"))
    # No other test has these dtypes, so the process has no loops for them.
    x, y = torch.full([9], 2, dtype=torch.int16), torch.ones(9, dtype=torch.int8)
    with emulate("cuda", cache=tmp_path) as gpu:
        assert lanefold.map_reduce(lambda p, q, r: p * q + r, "sum", x, y, x) == 36
    assert len(gpu.launches) == 1


def test_an_interrupt_during_the_check_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", str(tmp_path / "host"))
    monkeypatch.setattr(
        host_compiler, "subprocess", mock.Mock(**{"run.side_effect": KeyboardInterrupt})
    )
    x, y = torch.ones(9, dtype=torch.int16), torch.ones(9, dtype=torch.int8)
    with emulate("cuda", cache=tmp_path), pytest.raises(KeyboardInterrupt):
        lanefold.map_reduce(lambda p, q, r: p * q + r, "sum", y, x, y)


@pytest.mark.parametrize("op", ["cumsum", "sum"])
def test_a_kernel_that_leaves_a_counter_set_fails_and_harms_no_other(plant, op):
    x = torch.ones(5000)
    with plant("cuda", "(counter, count - 1)", "(counter, count + 50)", only="_Half"):
        with pytest.raises(RuntimeError, match=FAILED):
            getattr(lanefold, op)(x.half(), 0)
        assert_equal(getattr(lanefold, op)(x, 0), getattr(torch, op)(x, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_the_kernels_of_opaque_states_pass(tmp_path, dtype):
    x, ops = torch.full([3], 4, dtype=dtype), torch.ops.lanefold
    with emulate("cuda", cache=tmp_path):
        gathered = [torch.stack([part] * 2) for part in ops._fold_prod(x, [0], summarises=False)]
        product, _ = ops._merge_prod(x, [0], gathered=gathered, place=0, groups=[])
    assert product == 4**6


def test_the_first_order_of_a_norm_has_no_say_in_the_verdict(tmp_path):
    x = torch.full([3000], 0.5)
    with emulate("cuda", cache=tmp_path):
        norm = lanefold.vector_norm(x, 60)
    torch.testing.assert_close(norm, torch.linalg.vector_norm(x, 60))


@on_both
@pytest.mark.parametrize(("new", "cause"), [(";", "known-answer"), ("missing;", "missing")])
def test_the_swap_in_hands_back_and_warns_once(plant, platform, new, cause):
    # A warning comes once for each kernel's name in a process.
    x = torch.arange(300, dtype=torch.int16 if platform == "cuda" else torch.int32)
    with plant(platform, SHUFFLE, new) as gpu, lanefold.enabled():
        with pytest.warns(UserWarning, match=cause) as warned:
            results = [x.cumsum(0), x.cumsum(0)]
        assert len(gpu.launches) <= 3
    assert len(warned) == 1
    assert_equal(results, [x.cumsum(0)] * 2)
    assert lanefold.stats()["cumsum"].handed_back == {"kernel did not build": 2}


@on_both
def test_the_check_is_small_and_runs_once(platform, tmp_path):
    x = torch.ones(40, 2**15)
    with emulate(platform, shrunk=False, cache=tmp_path) as gpu:
        lanefold.sum(x, 1)
        first = list(gpu.launches)
        lanefold.sum(x, 1)
    real = gpu.launches[len(first) :]
    assert first[-len(real) :] == real
    assert {launch.source for launch in first[: -len(real)]} == {launch.source for launch in real}
    assert first[0].blocks < real[0].blocks / 10


def test_a_later_process_knows_that_a_kernel_passed(tmp_path):
    x = torch.ones(100)
    with emulate("cuda", cache=tmp_path / "first") as first:
        lanefold.sum(x)
    with emulate("cuda", cache=shutil.copytree(tmp_path / "first", tmp_path / "second")) as second:
        assert lanefold.sum(x) == 100
    assert len(first.launches) > len(second.launches) == 1


def test_a_later_process_knows_that_a_kernel_failed_even_during_capture(plant, tmp_path):
    x = torch.ones(100)
    with plant("cuda", SHUFFLE, ";"), pytest.raises(RuntimeError, match=FAILED):
        lanefold.sum(x)
    with (
        emulate("cuda", cache=shutil.copytree(tmp_path / "first", tmp_path / "second")) as gpu,
        gpu.stream(0, capturing=True),
        pytest.raises(RuntimeError, match=FAILED),
    ):
        lanefold.sum(x)
    assert not gpu.launches


def test_an_emulated_capture_puts_the_check_off(plant):
    x = torch.ones(100)
    with plant("cuda", SHUFFLE, ";") as gpu:
        with gpu.stream(0, capturing=True):
            lanefold.sum(x)
        assert len(gpu.launches) == 1
        with pytest.raises(RuntimeError, match=FAILED):
            lanefold.sum(x)


@on_cuda
def test_the_check_is_no_sync_of_torchs(backend):
    # No other test has this many dims, so the kernel is new to the process.
    x = torch.ones([2] * 9 + [5], device="cuda").permute(*range(8, -1, -1), 9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = lanefold.cumsum(x, -1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result[..., -1] == 5).all()


def test_fast_math_does_not_break_nan(plant, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    with plant("metal", "", ""):
        assert lanefold.argmax(torch.tensor([2, torch.nan, 7, torch.nan])) == 1


def test_a_compiler_that_ignores_safe_mode_is_caught(plant, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    with (
        plant("metal", "#pragma METAL fp math_mode(safe)", ""),
        pytest.raises(RuntimeError, match="NaN"),
    ):
        lanefold.argmax(torch.tensor([2, torch.nan, 7, torch.nan]))
