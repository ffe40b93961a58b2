"""Reductions. Each takes the arguments of the torch function of its name, and a `Selection`.

`dim` is one dim or several, and None folds them all. A position within several dims is row-major.
"""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsFloat, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lanefold._arguments import published, torch_arguments
from lanefold._overloads import call, one
from lanefold._table import OPERATORS, Operator
from lanefold._types import Dims, InitialSelection, MinMax, Selection, ValuesIndices


def _typed(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: Unpack[InitialSelection],
) -> Tensor:
    return one(row, out, (input, dim, keepdim), {"dtype": dtype, **options})


sum = published(
    _typed, "sum", "The sum. Integers and bools give int64 unless `dtype` says otherwise."
)
nansum = published(_typed, "nansum", "The sum, with NaN counted as zero.")
prod = published(
    _typed,
    "prod",
    "The product. Only the result, never a partial product, can overflow or underflow.",
)


def _with_initial(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[InitialSelection],
) -> Tensor:
    return one(row, out, (input, dim, keepdim), options)


amax = published(_with_initial, "amax", "The maximum. NaN wins.")
amin = published(_with_initial, "amin", "The minimum. NaN wins.")
argmax = published(_with_initial, "argmax", "The first position of the maximum, or of NaN.")
argmin = published(_with_initial, "argmin", "The first position of the minimum, or of NaN.")
logsumexp = published(
    _with_initial, "logsumexp", "log(sum(exp(input))), in one pass and with no temporary."
)


def _of_truths(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    return one(row, out, (input, dim, keepdim), options)


any = published(
    _of_truths, "any", "Whether any element is not zero. An empty `dim` folds nothing, as in torch."
)
all = published(
    _of_truths,
    "all",
    "Whether every element is not zero. An empty `dim` folds nothing, as in torch.",
)
count_nonzero = published(
    _of_truths,
    "count_nonzero",
    "How many elements are not zero, as int64. NaN is one of them, unless it is ignored.",
)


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
    **options: Unpack[InitialSelection],
) -> MinMax:
    """The minimum and the maximum, from one pass. NaN wins."""
    keywords = {"dim": dim, "keepdim": keepdim, **options}
    extremes: MinMax = call(OPERATORS["aminmax"], out, (input,), keywords)
    return extremes


class Extreme(Protocol):
    """The overloads of `max` and `min`."""

    @overload
    def __call__(
        self, input: Tensor, *, out: Tensor | None = None, **options: Unpack[InitialSelection]
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dims,
        keepdim: bool = False,
        *,
        out: Sequence[Tensor] | None = None,
        **options: Unpack[InitialSelection],
    ) -> ValuesIndices: ...


def _extreme(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    **options: Unpack[InitialSelection],
) -> Any:
    if dim is not None:
        return call(OPERATORS[f"{row.name}.dim"], out, (input, dim, keepdim), options)
    if keepdim:
        raise TypeError("keepdim needs a dim")
    return one(row, out, (input,), options)


max: Extreme = published(
    _extreme, "max", "The maximum and, given a `dim`, its first position. NaN wins."
)
min: Extreme = published(
    _extreme, "min", "The minimum and, given a `dim`, its first position. NaN wins."
)


def _by_position(input: Tensor, dim: Dims | None, unbiased: bool | None, keepdim: bool) -> Any:
    """The positional arguments. torch reads ``var(x, False)`` as ``unbiased=False``."""
    return (input, None, dim, keepdim) if isinstance(dim, bool) else (input, dim, unbiased, keepdim)


def _spread(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    out: Tensor | None = None,
    **options: Unpack[Selection],
) -> Tensor:
    args = _by_position(input, dim, unbiased, keepdim)
    return one(row, out, args, {"correction": correction, **options})


var = published(_spread, "var", "The variance, over the count less `correction` (1 unless given).")
std = published(
    _spread, "std", "The square root of `var`, which is finite even where the variance overflows."
)


def _spread_and_mean(
    row: Operator,
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: SupportsFloat | None = None,
    **options: Unpack[Selection],
) -> tuple[Tensor, Tensor]:
    args = _by_position(input, dim, unbiased, keepdim)
    spread, mean = call(row, None, args, {"correction": correction, **options})
    return spread, mean


var_mean = published(_spread_and_mean, "var_mean", "`var` and the mean, from one pass.")
std_mean = published(_spread_and_mean, "std_mean", "`std` and the mean, from one pass.")
