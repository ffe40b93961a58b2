"""One call for each GPU kernel and way of reaching memory: few enough for compute-sanitizer."""

import pytest
import torch

from tests.inputs import lay_out
from tests.options import Drawer, check_reduction, check_scan
from tests.reference import check


@pytest.mark.parametrize(
    ("op", "dtype", "layout"),
    [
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
    ],
    ids=str,
)
def test_kernel(backend, op, dtype, layout):
    check(backend, op, *lay_out(layout, op, dtype, backend.long))


@pytest.mark.parametrize("seed", range(3))
def test_options(backend, seed):
    scan, reduction = [("cumsum", "mean"), ("cummax", "max"), ("linear_recurrence", "sum")][seed]
    for shape in ([3, backend.long // 30], [2, backend.long // 300, 35]):
        check_scan(backend, scan, *Drawer(seed, backend, scan).scan(shape, 1), return_state=True)
        check_reduction(backend, reduction, *Drawer(seed, backend, reduction).reduction(shape, 1))
