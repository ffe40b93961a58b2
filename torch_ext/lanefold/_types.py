"""The types of arguments and results, and the choice between an operator and its ``out=`` form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Dims = int | Sequence[int]


class ValuesIndices(NamedTuple):
    """Extreme values, and their positions as int64."""

    values: Tensor
    indices: Tensor


class MinMax(NamedTuple):
    min: Tensor
    max: Tensor


def call(op: Any, *args: object, **kwargs: object) -> Any:
    """Calls an operator. Arguments that fit no schema raise TypeError, as in torch's functions."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "\nDeclaration: lanefold::" in str(error):
            raise TypeError(str(error).partition("\n")[0]) from None
        raise


def one(op: Any, out: Tensor | None, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = (
        call(op.default, *args, **kwargs) if out is None else call(op.out, *args, **kwargs, out=out)
    )
    return result


def two(out: Sequence[Tensor]) -> Sequence[Tensor]:
    if isinstance(out, Tensor) or len(out) != 2:
        raise TypeError("out must be two tensors, one for each result")
    return out


def pair(op: Any, op_out: Any, out: Sequence[Tensor] | None, *args: object) -> ValuesIndices:
    if out is None:
        return ValuesIndices(*call(op, *args))
    values, indices = two(out)
    return ValuesIndices(*call(op_out, *args, values=values, indices=indices))
