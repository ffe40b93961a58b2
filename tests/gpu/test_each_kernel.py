"""One call for each GPU kernel and way of reaching memory: few enough for compute-sanitizer."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.inputs import draw, lay_out
from tests.support.marks import on
from tests.support.reference import assert_equal, check
from tests.support.seeded_calls import Drawer, check_reduction, check_scan, run

KERNELS = re.findall(
    r"^ +X\(\w+, (\w+)\)", (Path(__file__).parents[2] / "csrc/plan/kernels.h").read_text(), re.M
)
# A block of a CUDA GPU may wait for another, so its scans never build their tree between passes.
NEVER_REACHED = {"cuda": {"scan_level"}}

CASES = [
    ("cumsum", torch.float32, "one_long_row"),
    ("cumsum", torch.bfloat16, "columns"),
    ("cumsum", torch.bool, "narrow_columns"),
    ("cumprod", torch.float32, "sliced"),
    ("cummax", torch.float64, "short_rows"),
    ("cummin", torch.int8, "transposed"),
    ("sum", torch.float32, "long_aligned_rows"),
    ("sum", torch.float16, "offset"),
    ("argmax", torch.bfloat16, "long_odd_rows"),
    ("max", torch.float32, "pairs"),
    ("var_mean", torch.float32, "columns"),
    ("prod", torch.float64, "odd_batch_statistics"),
]
SCAN_AND_REDUCTION = ["cumsum", "sum"]


def small_integers(op):
    return draw(op, (3, 9), torch.int32), 1


def empty_segments():
    return torch.randn(5000), 0, {"offsets": torch.tensor([0, 0, 70, 70, 5000])}


def split_line(backend, op):
    """A line whose parts a later launch joins, if blocks may not wait or if it is very long.

    Its sums are exact in any order.
    """
    length = 2**26 if backend.device == "cuda" and op == "sum" else backend.long
    return torch.randint(-1, 2, (length,), dtype=torch.float32), 0


def sum_of_two_shards(x):
    """Each of the two shards is `x`."""
    ops = torch.ops.lanefold
    gathered = [torch.stack([part] * 2) for part in ops._fold_sum(x, [0], summarises=False)]
    return ops._merge_sum(x, [0], gathered=gathered, place=0, groups=[])[0]


@pytest.mark.parametrize(("op", "dtype", "layout"), CASES, ids=str)
def test_kernel(backend, op, dtype, layout):
    check(backend, op, *lay_out(layout, op, dtype, backend.long))


@pytest.mark.parametrize("op", SCAN_AND_REDUCTION)
def test_small_integers(backend, op):
    check(backend, op, *small_integers(op))


@pytest.mark.parametrize("op", SCAN_AND_REDUCTION)
def test_several_launches(backend, op):
    x, dim = split_line(backend, op)
    with backend.context(forward_progress=False):
        result = backend.run(op, x, dim)
    assert_equal(result, getattr(torch, op)(x, dim))


def test_merging_states(backend):
    assert sum_of_two_shards(backend.put(torch.arange(100.0))).item() == 9900


def test_empty_segments(backend):
    check_scan(backend, "cumsum", *empty_segments(), return_state=True)


@pytest.mark.parametrize("seed", range(3))
def test_options(backend, seed):
    scan, reduction = [("cumsum", "mean"), ("cummax", "max"), ("linear_recurrence", "sum")][seed]
    for shape in ([3, backend.long // 30], [2, backend.long // 300, 35]):
        check_scan(backend, scan, *Drawer(seed, backend, scan).scan(shape, 1), return_state=True)
        check_reduction(backend, reduction, *Drawer(seed, backend, reduction).reduction(shape, 1))


@contextmanager
def watching(backend, names, **settings):
    """Adds the name of each kernel that is launched to `names`."""
    if backend.emulated:
        with backend.context(executes=False, checks_kernels=False, **settings) as gpu:
            yield
        names.update(launch.name for launch in gpu.launches)
    else:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
            torch.cuda.synchronize()
        names.update(event.name for event in profile.events())


@on(lambda backend: backend.emulated or backend.device == "cuda")
def test_these_calls_reach_every_kernel(backend):
    names = set()
    with watching(backend, names):
        for op, dtype, layout in CASES:
            if backend.has(dtype):
                run(backend, op, *lay_out(layout, op, dtype, backend.long))
        for op in SCAN_AND_REDUCTION:
            run(backend, op, *small_integers(op))
        x, dim, options = empty_segments()
        run(backend, "cumsum", x, dim, **options, return_state=True)
        sum_of_two_shards(backend.put(torch.ones(100)))
    with watching(backend, names, forward_progress=False):
        for op in SCAN_AND_REDUCTION:
            run(backend, op, *split_line(backend, op))

    # One kernel's name may start with another's, so the longest comes first.
    pattern = f"lanefold_({'|'.join(sorted(KERNELS, key=len, reverse=True))})_"
    reached = set(re.findall(pattern, " ".join(names)))
    assert "scan" in reached
    assert reached == set(KERNELS) - NEVER_REACHED.get(backend.name, set())
