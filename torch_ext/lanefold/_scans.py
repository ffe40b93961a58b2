"""Scans. Each takes the arguments of the torch function of its name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._types import ValuesIndices, one, pair


def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Running sums along `dim`. Over non-negative values they never step down."""
    return one(ops.cumsum, out, input, dim, dtype=dtype)


def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Running products along `dim`."""
    return one(ops.cumprod, out, input, dim, dtype=dtype)


def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """Running log(sum(exp(input))) along `dim`, which does not overflow."""
    return one(ops.logcumsumexp, out, input, dim)


def cummax(input: Tensor, dim: int, *, out: Sequence[Tensor] | None = None) -> ValuesIndices:
    """Running maxima along `dim`, each with the last position that holds it. NaN wins."""
    return pair(ops.cummax.default, ops.cummax.out, out, input, dim)


def cummin(input: Tensor, dim: int, *, out: Sequence[Tensor] | None = None) -> ValuesIndices:
    """Running minima along `dim`, each with the last position that holds it. NaN wins."""
    return pair(ops.cummin.default, ops.cummin.out, out, input, dim)
