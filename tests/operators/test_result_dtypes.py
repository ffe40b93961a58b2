"""`dtype=` and `out=` cast no element that stock leaves whole."""

import itertools
import math

import lanefold
import pytest
import torch

from tests.support.inputs import COMPLEXES, DTYPES, INTEGERS, OPS, SCANS, TAKE_DTYPE, stock
from tests.support.marks import on_cpu
from tests.support.reference import as_tuple

# Each overflows, underflows or rounds in some dtype, where its result does not.
LINES = [
    [70000, 10000],
    [257, -256],
    [2049, -2048],
    [1e9, 1e9 + 1],
    [1e9 + 1, -1e9],
    [1e5, 1e-5],
    [1e39, -1e39],
    [1e-9, 1e4],
    [1.5, 2.75],
]


def results(op, x, dtype):
    """The first result of each call of torch's `op` that may ask for one of this dtype."""
    first = torch.empty(len(x), *x.shape[1:] * (op in SCANS), dtype=dtype)
    second = first.clone() if op == "aminmax" else first.long()
    out = (first, second) if op in ("aminmax", "cummax", "cummin", "max", "min") else first
    for keywords in ({"out": out}, {"dtype": dtype})[
        : 1 + (op in (*TAKE_DTYPE, "nansum", "vector_norm"))
    ]:
        try:
            yield as_tuple(stock(op)(x, dim=1, **keywords))[0]
        except (RuntimeError, TypeError, IndexError):
            yield None


@on_cpu
@pytest.mark.parametrize("op", [op for op in OPS if not op.endswith("_mean")])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_the_swap_in_is_as_right_as_stock_for_every_pair_of_dtypes(backend, op):
    lines, compared = torch.tensor(LINES, dtype=torch.float64), 0
    for source, target in itertools.product([*DTYPES, *COMPLEXES], repeat=2):
        # C++ does not define the cast of a float to an integer that is too small for it.
        inexact = target.is_floating_point or target.is_complex
        x = (lines if inexact or source in INTEGERS else lines[-1:]).to(source)
        theirs, is_real = list(results(op, x, target)), not (source.is_complex or target.is_complex)
        # Stock's own casts spoil these, so the right answer is the one that it gives without them.
        if op in ("any", "all", "var", "std") and theirs[0] is not None and is_real:
            theirs = [stock(op)(x.to(torch.promote_types(source, torch.double)), 1).to(target)]
        with lanefold.enabled():
            ours = list(results(op, x, target))
        for found, right in zip(ours, theirs, strict=True):
            if right is not None:
                compared += 1
                torch.testing.assert_close(found[right.isfinite()], right[right.isfinite()])
    assert compared > 0


@pytest.mark.parametrize(
    ("op", "line", "source", "target", "right"),
    [
        ("mean", [70000, 10000], torch.float32, torch.float16, 40000),
        ("mean", [257, -256], torch.float32, torch.bfloat16, 0.5),
        ("mean", [70000, 10000], torch.int32, torch.float16, 40000),
        ("mean", [98304, -32768], torch.bfloat16, torch.float16, 32768),
        ("mean", [257, -256], torch.float16, torch.bfloat16, 0.5),
        ("mean", [2049, -2048], torch.float64, torch.float16, 0.5),
        ("var", [1e9, 1e9 + 1], torch.float64, torch.float32, 0.5),
        ("var", [1e9, 1e9 + 1], torch.float64, torch.bfloat16, 0.5),
        ("std", [1e9, 1e9 + 1], torch.float64, torch.float32, math.sqrt(0.5)),
        ("var", [70000, 70001], torch.float32, torch.float16, 0.5),
        ("var", [1e20, -1e20], torch.float32, torch.float64, 2e40),
    ],
)
@pytest.mark.either_emulator
def test_a_mean_or_a_variance_rounds_only_its_result(backend, op, line, source, target, right):
    x = backend.put(torch.tensor([line] * 3, dtype=source))
    out = x.new_empty(3, dtype=target)
    calls = [lambda module: getattr(module, op)(x, 1, dtype=target)] if op == "mean" else []
    if source.is_floating_point:
        calls.append(lambda module: getattr(module, op)(x, 1, out=out.zero_()))
    for call in calls:
        results = [call(lanefold).clone()]
        with lanefold.enabled(op):
            results.append(call(torch))
        for result in results:
            torch.testing.assert_close(result, torch.full_like(out, right), rtol=1e-7, atol=0)
    assert lanefold.stats() == {op: lanefold.OpStats(served=len(calls))}


@on_cpu
def test_options_own_functions_and_compiled_calls_round_only_the_result_too(backend):
    x = torch.tensor([70000, torch.nan, 10000])
    assert lanefold.mean(x, dtype=torch.half, ignore_nan=True) == 40000
    assert lanefold.mean(x, dtype=torch.half, where=x == x) == 40000
    assert lanefold.map_reduce(torch.abs, "mean", x[::2], dtype=torch.half) == 40000

    @torch.compile(fullgraph=True, backend="aot_eager")
    def results(x, narrow, wide):
        return (
            lanefold.mean(x, out=x.new_empty((), dtype=torch.half)),
            lanefold.var(narrow, out=x.new_empty((), dtype=torch.double)),
            lanefold.var(wide, out=x.new_empty(())),
        )

    narrow, wide = torch.tensor([2.0**70, 0]), torch.tensor([1e9, 1e9 + 1], dtype=torch.double)
    assert [y.item() for y in results(x[::2], narrow, wide)] == [40000, 2.0**139, 0.5]
