"""Reductions. Each takes the arguments of the torch function of its name, and a `Selection`.

`dim` is one dim or several, and None folds them all. A position within several dims is row-major.
"""

from collections.abc import Sequence
from typing import Any, SupportsFloat, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lanefold._arguments import torch_arguments
from lanefold._calls import call, one, pair, two
from lanefold._library import ops
from lanefold._types import Dims, MinMax, SeededSelection, Selection, ValuesIndices


@torch_arguments
def sum(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The sum. Integers and bools give int64 unless `dtype` says otherwise."""
    return one(ops.sum, out, input, dim, keepdim, dtype=dtype, **options)


@torch_arguments
def mean(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """The mean, which is NaN over no elements."""
    return one(ops.mean, out, input, dim, keepdim, dtype=dtype, **options)


@torch_arguments
def prod(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The product. Only the result, never a partial product, can overflow or underflow."""
    return one(ops.prod, out, input, dim, keepdim, dtype=dtype, **options)


@torch_arguments
def amax(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The maximum. NaN wins."""
    return one(ops.amax, out, input, dim, keepdim, **options)


@torch_arguments
def amin(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The minimum. NaN wins."""
    return one(ops.amin, out, input, dim, keepdim, **options)


@torch_arguments
def argmax(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The first position of the maximum, or of NaN."""
    return one(ops.argmax, out, input, dim, keepdim, **options)


@torch_arguments
def argmin(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The first position of the minimum, or of NaN."""
    return one(ops.argmin, out, input, dim, keepdim, **options)


@torch_arguments
def logsumexp(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """log(sum(exp(input))), in one pass and with no temporary."""
    return one(ops.logsumexp, out, input, dim, keepdim, **options)


@torch_arguments
def any(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """Whether any element is not zero. An empty `dim` folds nothing, as in torch."""
    return one(ops.any, out, input, dim, keepdim, **options)


@torch_arguments
def all(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """Whether every element is not zero. An empty `dim` folds nothing, as in torch."""
    return one(ops.all, out, input, dim, keepdim, **options)


@torch_arguments
def nansum(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[SeededSelection],
) -> Tensor:
    """The sum, with NaN counted as zero."""
    return one(ops.nansum, out, input, dim, keepdim, dtype=dtype, **options)


@torch_arguments
def vector_norm(
    x: Tensor,
    ord: SupportsFloat = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """`torch.linalg.vector_norm`: sum(abs(x) ** ord) ** (1 / ord), and its limits."""
    return one(ops.vector_norm, out, x, ord, dim, keepdim, dtype=dtype, **options)


@torch_arguments
def aminmax(
    input: Tensor,
    *,
    dim: Dims | None = None,
    keepdim: bool = False,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[SeededSelection],
) -> MinMax:
    """The minimum and the maximum, from one pass. NaN wins."""
    keywords = {"dim": dim, "keepdim": keepdim, **options}
    if out is None:
        return MinMax(*call(ops.aminmax.default, (input,), keywords))
    keywords["min"], keywords["max"] = two(out)
    return MinMax(*call(ops.aminmax.out, (input,), keywords))


def _extreme(
    op: Any, input: Tensor, dim: Dims | None, keepdim: bool, out: Any, **options: object
) -> Tensor | ValuesIndices:
    if dim is not None:
        return pair(op.dim, op.dim_out, out, input, dim, keepdim, **options)
    if keepdim:
        raise TypeError("keepdim needs a dim")
    return one(op, out, input, **options)


@overload
def max(
    input: Tensor, *, out: Tensor | None = None, **options: Unpack[SeededSelection]
) -> Tensor: ...
@overload
def max(
    input: Tensor,
    dim: Dims,
    keepdim: bool = False,
    *,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[SeededSelection],
) -> ValuesIndices: ...
@torch_arguments
def max(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    **options: Unpack[SeededSelection],
) -> Tensor | ValuesIndices:
    """The maximum and, given a `dim`, its first position. NaN wins."""
    return _extreme(ops.max, input, dim, keepdim, out, **options)


@overload
def min(
    input: Tensor, *, out: Tensor | None = None, **options: Unpack[SeededSelection]
) -> Tensor: ...
@overload
def min(
    input: Tensor,
    dim: Dims,
    keepdim: bool = False,
    *,
    out: Sequence[Tensor] | None = None,
    **options: Unpack[SeededSelection],
) -> ValuesIndices: ...
@torch_arguments
def min(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    **options: Unpack[SeededSelection],
) -> Tensor | ValuesIndices:
    """The minimum and, given a `dim`, its first position. NaN wins."""
    return _extreme(ops.min, input, dim, keepdim, out, **options)


def _spread(dim: Dims | None, unbiased: bool | None) -> tuple[Dims | None, bool | None]:
    """torch reads ``var(x, False)`` as ``unbiased=False``."""
    return (None, dim) if isinstance(dim, bool) else (dim, unbiased)


@torch_arguments
def var(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """The variance, over the count less `correction` (1 unless given)."""
    return one(
        ops.var, out, input, *_spread(dim, unbiased), keepdim, correction=correction, **options
    )


@torch_arguments
def std(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """The square root of `var`, which is finite even where the variance overflows."""
    return one(
        ops.std, out, input, *_spread(dim, unbiased), keepdim, correction=correction, **options
    )


@torch_arguments
def var_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    **options: Unpack[Selection],
) -> tuple[Tensor, Tensor]:
    """`var` and the mean, from one pass."""
    var, mean = call(
        ops.var_mean.default,
        (input, *_spread(dim, unbiased), keepdim),
        {"correction": correction, **options},
    )
    return var, mean


@torch_arguments
def std_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    **options: Unpack[Selection],
) -> tuple[Tensor, Tensor]:
    """`std` and the mean, from one pass."""
    std, mean = call(
        ops.std_mean.default,
        (input, *_spread(dim, unbiased), keepdim),
        {"correction": correction, **options},
    )
    return std, mean
