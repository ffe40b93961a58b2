"""Checks what lanefold gives for a case against stock torch in float64."""

import math

import lanefold
import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.contenders import as_tensors, stock


def verify(case: Case, x: Tensor) -> None:
    """Raises AssertionError unless the swap-in serves the case, and serves it right."""
    lanefold.reset_stats()
    with lanefold.enabled():
        results = as_tensors(stock(case, x).call())
    if lanefold.stats() != {case.op: lanefold.OpStats(served=1)}:
        raise AssertionError(f"{case.name} was not served: {lanefold.stats()}")

    on_gpu = not x.is_cpu
    if x.is_mps:  # which has no float64
        x, results = x.cpu(), tuple(result.cpu() for result in results)
    op, keywords = case.function, case.keywords()
    floating = results[0].is_floating_point()
    if floating:
        keywords.pop("dtype", None)
        x = x.double()
    expected = as_tensors(op(x, **keywords))
    selects = "max" in case.op or "min" in case.op
    magnitudes = expected if selects or not floating else as_tensors(op(x.abs(), **keywords))
    for result, right, magnitude in zip(results, expected, magnitudes, strict=True):
        if selects or not floating:
            wrong = (result != right) & ~(result.isnan() & right.isnan())
        else:
            # One rounding to the result's type, and the accumulator's over a deep tree. A product
            # rounds once for each factor. Near 1 those roundings lean one way, by about a
            # twentieth of eps each, so that a GPU's float32 drifts in proportion to the length.
            kind = torch.finfo(result.dtype)
            length = math.prod(x.shape[dim] for dim in case.dims or range(x.dim()))
            steps = 64 + ((length**0.5 + length / 8 * on_gpu) if "prod" in case.op else 0)
            if result.dtype == torch.float64:  # the reference is no wider, and may be a serial loop
                steps += length**0.5
            relative = kind.eps + steps * min(kind.eps, torch.finfo(torch.float32).eps)
            allowed = relative * torch.maximum(magnitude.abs(), right.abs()) + kind.tiny
            wrong = ~((result - right).abs() <= allowed) & (result != right.to(result.dtype))
            wrong &= ~(result.isnan() & right.isnan())
        if wrong.any():
            raise AssertionError(f"{case.name}: {int(wrong.sum())} results are wrong")
