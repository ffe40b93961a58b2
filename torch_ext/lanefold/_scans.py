"""Scans. Each takes the arguments of the torch function of its name, and `ScanOptions`.

With ``dim=None`` a scan runs over the flattened tensor and keeps its shape. ``return_state=True``
adds a last result, the unrounded final carry, which continues the scan as another call's `initial`.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from lanefold._arguments import published, torch_arguments
from lanefold._calls import as_tensor
from lanefold._overloads import call, with_state
from lanefold._table import OPERATORS, Operator
from lanefold._types import Dim, Numeric, ScanOptions, ValuesIndices


class TypedScan(Protocol):
    """The overloads of `cumsum` and `cumprod`."""

    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        dtype: torch.dtype | None = None,
        return_state: Literal[False] = False,
        out: Tensor | None = None,
        **options: Unpack[ScanOptions],
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        dtype: torch.dtype | None = None,
        return_state: Literal[True],
        out: Tensor | None = None,
        **options: Unpack[ScanOptions],
    ) -> tuple[Tensor, Tensor]: ...


def _typed(
    row: Operator,
    input: Tensor,
    dim: Dim | None = None,
    *,
    dtype: torch.dtype | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    **options: Unpack[ScanOptions],
) -> Any:
    scan = with_state if return_state else call
    return scan(row, out, (input, dim), {"dtype": dtype, **options})


cumsum: TypedScan = published(
    _typed, "cumsum", "Running sums along `dim`. Over non-negative values they never step down."
)
cumprod: TypedScan = published(_typed, "cumprod", "Running products along `dim`.")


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
    scan = with_state if return_state else call
    return scan(OPERATORS["logcumsumexp"], out, (input, dim), options)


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
    scan = with_state if return_state else call
    return scan(OPERATORS["linear_recurrence"], out, (as_tensor(a), b, dim), options)


class RunningExtreme(Protocol):
    """The overloads of `cummax` and `cummin`."""

    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        indices: Literal[True] = True,
        return_state: Literal[False] = False,
        out: Sequence[Tensor] | None = None,
        **options: Unpack[ScanOptions],
    ) -> ValuesIndices: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        indices: Literal[True] = True,
        return_state: Literal[True],
        out: Sequence[Tensor] | None = None,
        **options: Unpack[ScanOptions],
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        indices: Literal[False],
        return_state: Literal[False] = False,
        out: Tensor | None = None,
        **options: Unpack[ScanOptions],
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dim: Dim | None = None,
        *,
        indices: Literal[False],
        return_state: Literal[True],
        out: Tensor | None = None,
        **options: Unpack[ScanOptions],
    ) -> tuple[Tensor, Tensor]: ...


def _running_extreme(
    row: Operator,
    input: Tensor,
    dim: Dim | None = None,
    *,
    indices: bool = True,
    return_state: bool = False,
    out: Any = None,
    **options: Unpack[ScanOptions],
) -> Any:
    scan = with_state if return_state else call
    if indices:
        return scan(row, out, (input, dim), options)
    return scan(OPERATORS[f"{row.name}.values"], out, (input, dim), {"indices": False, **options})


cummax: RunningExtreme = published(
    _running_extreme,
    "cummax",
    "Running maxima along `dim`, each with the last position that holds it. NaN wins.",
)
cummin: RunningExtreme = published(
    _running_extreme,
    "cummin",
    "Running minima along `dim`, each with the last position that holds it. NaN wins.",
)
