"""Scans. Each takes the arguments of the torch function of its name, and `ScanOptions`.

With ``dim=None`` a scan runs over the flattened tensor and keeps its shape. ``return_state=True``
adds a last result, the unrounded final carry, which continues the scan as another call's `initial`.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lanefold._arguments import torch_arguments
from lanefold._calls import as_tensor, call, one, pair, two, with_state
from lanefold._library import ops
from lanefold._types import Dim, Numeric, ScanOptions, ValuesIndices


def _scan(op: Any, return_state: bool, out: Tensor | None, *args: object, **kwargs: object) -> Any:
    if not return_state:
        return call(op.default, args, kwargs) if out is None else one(op, out, *args, **kwargs)
    if out is not None and kwargs.get("dtype", False) is None:
        kwargs["dtype"] = out.dtype
    return with_state(op.state, None if out is None else [out], *args, **kwargs)


def _extreme(
    op: Any, indices: bool, return_state: bool, out: Any, *args: object, **kwargs: object
) -> Any:
    if indices and return_state:
        return with_state(op.state, None if out is None else two(out), *args, **kwargs)
    if indices:
        return pair(op.default, op.out, out, *args, **kwargs)
    kwargs["indices"] = False
    if return_state:
        return with_state(op.values_state, None if out is None else [out], *args, **kwargs)
    if out is None:
        return call(op.values, args, kwargs)
    return call(op.values_out, args, kwargs | {"out": out})


@overload
def cumsum(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def cumsum(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def cumsum(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """Running sums along `dim`. Over non-negative values they never step down."""
    return _scan(ops.cumsum, return_state, out, input, dim, dtype=dtype, **options)


@overload
def cumprod(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def cumprod(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def cumprod(
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """Running products along `dim`."""
    return _scan(ops.cumprod, return_state, out, input, dim, dtype=dtype, **options)


@overload
def logcumsumexp(
    input: Tensor,
    dim: Dim | None = None,
    *,
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def logcumsumexp(
    input: Tensor,
    dim: Dim | None = None,
    *,
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def logcumsumexp(
    input: Tensor,
    dim: Dim | None = None,
    *,
    return_state: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """Running log(sum(exp(input))) along `dim`, which does not overflow."""
    return _scan(ops.logcumsumexp, return_state, out, input, dim, **options)


@overload
def linear_recurrence(
    a: Numeric,
    b: Tensor,
    dim: Dim | None = None,
    *,
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def linear_recurrence(
    a: Numeric,
    b: Tensor,
    dim: Dim | None = None,
    *,
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def linear_recurrence(
    a: Numeric,
    b: Tensor,
    dim: Dim | None = None,
    *,
    return_state: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """h[t] = a[t] * h[t - 1] + b[t] along `dim`, from `initial` or zero. `a` broadcasts to `b`."""
    return _scan(ops.linear_recurrence, return_state, out, as_tensor(a), b, dim, **options)


@overload
def cummax(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[True] = True,
    return_state: Literal[False] = False,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[ScanOptions],
) -> ValuesIndices: ...
@overload
def cummax(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[True] = True,
    return_state: Literal[True],
    out: Sequence[Tensor] | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def cummax(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[False],
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def cummax(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[False],
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def cummax(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: bool = True,
    return_state: bool = False,
    out: Any = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """Running maxima along `dim`, each with the last position that holds it. NaN wins."""
    return _extreme(ops.cummax, indices, return_state, out, input, dim, **options)


@overload
def cummin(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[True] = True,
    return_state: Literal[False] = False,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[ScanOptions],
) -> ValuesIndices: ...
@overload
def cummin(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[True] = True,
    return_state: Literal[True],
    out: Sequence[Tensor] | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def cummin(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[False],
    return_state: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Tensor: ...
@overload
def cummin(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: Literal[False],
    return_state: Literal[True],
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> tuple[Tensor, Tensor]: ...
@torch_arguments
def cummin(
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: bool = True,
    return_state: bool = False,
    out: Any = None,
    **options: Unpack[ScanOptions],
) -> Any:
    """Running minima along `dim`, each with the last position that holds it. NaN wins."""
    return _extreme(ops.cummin, indices, return_state, out, input, dim, **options)
