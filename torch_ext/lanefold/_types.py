"""The types of arguments and results, and the choice between an operator and its ``out=`` form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Dims = int | Sequence[int]


class ValuesIndices(NamedTuple):
    """Extreme values, and their positions as int64."""

    values: Tensor
    indices: Tensor


def one(op: Any, out: Tensor | None, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = (
        op.default(*args, **kwargs) if out is None else op.out(*args, **kwargs, out=out)
    )
    return result


def pair(op: Any, op_out: Any, out: Sequence[Tensor] | None, *args: object) -> ValuesIndices:
    if out is None:
        return ValuesIndices(*op(*args))
    if isinstance(out, Tensor) or len(out) != 2:
        raise TypeError("out must be two tensors, for the values and the indices")
    return ValuesIndices(*op_out(*args, values=out[0], indices=out[1]))
