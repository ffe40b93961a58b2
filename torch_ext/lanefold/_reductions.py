"""Reductions. Each takes the arguments of the torch function of its name, and a `Selection`.

`dim` is one dim or several, and None folds them all. A position within several dims is row-major.
"""

from collections.abc import Sequence
from typing import Any, SupportsFloat, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lanefold._arguments import torch_arguments
from lanefold._overloads import call, one
from lanefold._table import OPERATORS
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
    return one(OPERATORS["sum"], out, (input, dim, keepdim), {"dtype": dtype, **options})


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
    return one(OPERATORS["mean"], out, (input, dim, keepdim), {"dtype": dtype, **options})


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
    return one(OPERATORS["prod"], out, (input, dim, keepdim), {"dtype": dtype, **options})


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
    return one(OPERATORS["amax"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["amin"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["argmax"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["argmin"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["logsumexp"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["any"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["all"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["nansum"], out, (input, dim, keepdim), {"dtype": dtype, **options})


@torch_arguments
def count_nonzero(
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    """How many elements are not zero, as int64. NaN is one of them, unless it is ignored."""
    return one(OPERATORS["count_nonzero"], out, (input, dim, keepdim), options)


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
    return one(OPERATORS["vector_norm"], out, (x, ord, dim, keepdim), {"dtype": dtype, **options})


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
    extremes: MinMax = call(OPERATORS["aminmax"], out, (input,), keywords)
    return extremes


def _extreme(
    name: str, input: Tensor, dim: Dims | None, keepdim: bool, out: Any, options: object
) -> Any:
    if dim is not None:
        return call(OPERATORS[name + ".dim"], out, (input, dim, keepdim), options)
    if keepdim:
        raise TypeError("keepdim needs a dim")
    return one(OPERATORS[name], out, (input,), options)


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
) -> Any:
    """The maximum and, given a `dim`, its first position. NaN wins."""
    return _extreme("max", input, dim, keepdim, out, options)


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
) -> Any:
    """The minimum and, given a `dim`, its first position. NaN wins."""
    return _extreme("min", input, dim, keepdim, out, options)


def _spread(input: Tensor, dim: Dims | None, unbiased: bool | None, keepdim: bool) -> Any:
    """The positional arguments. torch reads ``var(x, False)`` as ``unbiased=False``."""
    return (input, None, dim, keepdim) if isinstance(dim, bool) else (input, dim, unbiased, keepdim)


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
    args = _spread(input, dim, unbiased, keepdim)
    return one(OPERATORS["var"], out, args, {"correction": correction, **options})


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
    args = _spread(input, dim, unbiased, keepdim)
    return one(OPERATORS["std"], out, args, {"correction": correction, **options})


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
    args = _spread(input, dim, unbiased, keepdim)
    var, mean = call(OPERATORS["var_mean"], None, args, {"correction": correction, **options})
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
    args = _spread(input, dim, unbiased, keepdim)
    std, mean = call(OPERATORS["std_mean"], None, args, {"correction": correction, **options})
    return std, mean
