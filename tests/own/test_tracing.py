"""What is traced, what is compiled and kept, and what is refused."""

import math
import operator
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import lanefold
import numpy as np
import pytest
import torch
from torch.fx.proxy import TraceError

from tests.emulator import emulate
from tests.support.marks import needs_emulator

X = torch.arange(1, 7)


def test_captured_numbers_are_never_stale(backend):
    settings = SimpleNamespace(scale=0)
    for modulus, settings.scale in [(7, 3), (11, 1), (2, 5)]:
        found = lanefold.reduce(
            lambda a, b, p=modulus: (a % p) * (b % p) % p,
            backend.put(X),
            identity=1,
            map=lambda x: x * settings.scale + 1,
        )
        assert found == math.prod(x * settings.scale + 1 for x in range(1, 7)) % modulus


@needs_emulator
def test_captured_numbers_are_not_compiled_in():
    """Even one that comes to equal a literal beside it, or that turns from an int into a float."""
    with emulate("cuda", executes=False) as gpu:
        for scale in (1, 2, 0, 2.5):
            lanefold.scan(
                lambda a, b: (a[0] + b[0], a[1] * scale ** b[0] + b[1]),  # noqa: B023
                (X.float(), X.float()),
                identity=(0, 0),
            )
            lanefold.map_reduce(lambda x: scale * x**2, "sum", X.float())  # noqa: B023
    assert len(gpu.launches) == 8
    assert len({launch.source for launch in gpu.launches}) == 2


SCRIPT = """
import lanefold, torch
from concurrent.futures import ThreadPoolExecutor
def run(_):
    return lanefold.map_reduce(lambda x: x + 1, "amax", torch.arange(5, dtype=torch.int32)).item()
print(*ThreadPoolExecutor(3).map(run, range(3)))
"""


@pytest.mark.slow
def test_the_cache_on_disk(tmp_path):
    """Processes and threads race for the first compile. A later one needs no compiler."""
    compiler, log, cache = tmp_path / "a compiler", tmp_path / "log", tmp_path / "cache"
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)

    def run(cxx):
        env = {**os.environ, "LANEFOLD_CACHE_DIR": str(cache), "CXX": cxx}
        return subprocess.run(
            [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True
        )

    with ThreadPoolExecutor() as pool:
        assert [r.stdout for r in pool.map(run, [f"'{compiler}'"] * 2)] == ["5 5 5\n"] * 2
    assert 1 <= len(log.read_text()) <= 2
    assert run("absent").stdout == "5 5 5\n"

    [entry] = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (
        "needs a C++ compiler to run on the CPU, but 'absent' did not start" in run("absent").stderr
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF library")
def test_compiled_loops_keep_their_prefetches(tmp_path, monkeypatch):
    """GCC drops a call that does nothing but prefetch, and short rows then take thrice the time."""
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", str(tmp_path / "cache"))
    lanefold.map_reduce(lambda x: (x - x * x).abs(), "amax", torch.rand(40, 12), dim=1)
    [entry] = (path.read_bytes() for path in (tmp_path / "cache").iterdir())
    (tmp_path / "loops.so").write_bytes(entry[entry.index(b"\x7fELF") :])
    code = subprocess.check_output(["objdump", "-d", tmp_path / "loops.so"], text=True)
    loops = [text for text in code.split("\n\n") if re.match(r".*(short_rows|columns).*>:", text)]
    assert [bool(re.search(r"prefetch|prfm", text)) for text in loops] == [True, True]


@pytest.mark.parametrize(
    ("error", "cause", "combine", "identity"),
    [
        (TraceError, "branches on a value", lambda a, b: a if a > b else b, 0),
        (TraceError, "branches on a value", max, 0),
        (TraceError, "not math's", lambda a, b: math.hypot(a, b), 0),
        (TraceError, "matmul is not an elementwise", operator.matmul, 0),
        (TraceError, "max.* is not an elementwise", lambda a, b: a.max() + b, 0),
        (TraceError, "max.* is not an elementwise", lambda a, b: torch.max(a, 0), 0),
        (TraceError, "add_ is not an elementwise", lambda a, b: a.add_(b), 0),
        (TraceError, "stack is not an elementwise", lambda a, b: torch.stack([a, b]), 0),
        (TraceError, "shape is not an elementwise", lambda a, b: a + b.shape, 0),
        (TraceError, "captures a tensor", lambda a, b: a + b * X, 0),
        (TraceError, "must return a value", lambda a, b: None, 0),
        (ValueError, "returns 2 results, but its operands have 1", lambda a, b: (a, b), 0),
        (
            TypeError,
            r"returns \(torch.float32,\) for operands of \(torch.int64,\)",
            operator.truediv,
            1,
        ),
        (
            ValueError,
            r"1 is not the identity: for x = \d+, combine\(identity, x\) is",
            operator.add,
            1,
        ),
        (ValueError, "0 is not the identity: for x = -", torch.maximum, 0),
        (ValueError, r"combine\(x, identity\)", lambda a, b: b, 0),
        (ValueError, "-inf is no value of torch.int64", torch.maximum, -math.inf),
        (ValueError, "identity needs 1 values", operator.add, (0, 0)),
        (TypeError, "Python numbers", operator.add, X),
    ],
)
def test_a_bad_function_or_identity(error, cause, combine, identity):
    out = torch.zeros_like(X)
    with pytest.raises(error, match=cause):
        lanefold.scan(combine, X, 0, identity=identity, out=out)
    assert not out.any()


def add(xs=X, function=lanefold.scan, **options):
    return function(operator.add, xs, **{"identity": 0, **options})


@pytest.mark.parametrize(
    ("error", "cause", "call"),
    [
        (ValueError, "9 tensors", lambda: add([X] * 9)),
        (TypeError, "tuple of tensors", lambda: add([1, 2])),
        (NotImplementedError, "complex64", lambda: add(X * 1j)),
        (IndexError, "out of range", lambda: add(dim=1)),
        (RuntimeError, "does not broadcast", lambda: add(dim=0, initial=X)),
        (TypeError, "can't be cast", lambda: add(initial=0.5)),
        (ValueError, "must go from 0 to 6", lambda: add(offsets=X)),
        (RuntimeError, "dtype", lambda: add(out=X.float())),
        (TypeError, "one tensor for each", lambda: add(out=(X.clone(), X.clone()))),
        (
            RuntimeError,
            "out= has no gradient",
            lambda: add(X.float().requires_grad_(), out=X.float()),
        ),
        (TypeError, "where must be a tensor of bool", lambda: add(X, lanefold.reduce, where=X)),
        (ValueError, "op must be one of", lambda: lanefold.map_reduce(abs, "cumsum", X)),
        (
            TypeError,
            "mean takes no keyword 'initial'",
            lambda: lanefold.map_reduce(abs, "mean", X, initial=1),
        ),
        (ValueError, "returns 2 results", lambda: lanefold.map_reduce(lambda x: (x, x), "sum", X)),
        (RuntimeError, "must match", lambda: lanefold.map_reduce(torch.add, "sum", X, X[:2])),
        (NotImplementedError, "floating", lambda: lanefold.map_reduce(abs, "mean", X)),
    ],
)
def test_bad_arguments(error, cause, call):
    with pytest.raises(error, match=cause):
        call()


def test_an_identity_for_part_of_a_dtype_is_taken():
    x = torch.tensor([-1, 4, -1, -1, 2, -1])
    filled = lanefold.scan(lambda a, b: torch.where(b >= 0, b, a), x, identity=-1)
    assert filled.tolist() == [-1, 4, 4, 4, 2, 2]


def updates_an_alias(x):
    doubled = alias = x * 2
    doubled += 1
    return alias


def asks_for_dtypes(x):
    tiny = torch.tensor(torch.finfo((x / 2).dtype).eps, device=x.device)
    return np.float32(2) * x + (tiny if x.dtype is torch.int64 else 100)


def clamps_in_place(x):
    doubled = x * 2
    doubled.clamp_(min=5)
    return doubled


HALF = torch.tensor(0.5)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_function_means_what_it_does_on_tensors_or_is_refused(compiled):
    def total(fn):
        torch.compiler.reset()
        call = partial(lanefold.map_reduce, fn, "sum")
        return (torch.compile(lambda x: call(x), backend="aot_eager") if compiled else call)(X)

    for fn in (updates_an_alias, asks_for_dtypes, lambda x: x * HALF):
        torch.testing.assert_close(total(fn), fn(X).sum())
    for fn in (clamps_in_place, lambda x: torch.nn.functional.relu(x + 1, inplace=True)):
        with pytest.raises(TraceError, match=r"clamp_ is not|inplace=True"):
            total(fn)


def test_a_variable_may_not_be_assigned_yet():
    assert (
        lanefold.map_reduce(lambda x: later if X is None else updates_an_alias(x), "sum", X) == 48
    )
    later = None


def test_an_identity_for_the_range_of_a_map_is_taken():
    assert lanefold.reduce(torch.maximum, -X, map=torch.abs, identity=0) == 6
