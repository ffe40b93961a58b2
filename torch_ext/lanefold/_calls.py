"""From a function's arguments to an overload of ``torch.ops.lanefold``."""

import re
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from lanefold._types import ValuesIndices


def as_tensor(x: Tensor | complex) -> Tensor:
    """A number as a 0-d tensor on the CPU, which torch takes for a number on any device."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, (Integral, torch.SymInt)):
        return torch.scalar_tensor(x, dtype=torch.int64, device="cpu")
    dtype = torch.complex128 if isinstance(x, complex) else torch.float64
    return torch.scalar_tensor(x, dtype=dtype, device="cpu")


def call(op: Any, *args: object, **kwargs: Any) -> Any:
    """Calls an operator. Arguments that fit no schema raise TypeError, as in torch's functions."""
    if kwargs.get("initial") is not None:
        kwargs["initial"] = as_tensor(kwargs["initial"])
    if hasattr(args[0], "device_mesh") or (len(args) > 1 and hasattr(args[1], "device_mesh")):
        from lanefold._sharding import dtensors  # which is slow to import

        op = partial(dtensors.call, op)
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        cause, *schema = re.split(r"\s(?:Declaration|Schema): lanefold::", str(error))
        if schema:
            raise TypeError(cause) from None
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


def pair(
    op: Any, op_out: Any, out: Sequence[Tensor] | None, *args: object, **kwargs: object
) -> ValuesIndices:
    if out is None:
        return ValuesIndices(*call(op, *args, **kwargs))
    values, indices = two(out)
    return ValuesIndices(*call(op_out, *args, **kwargs, values=values, indices=indices))


def with_state(op: Any, outs: Sequence[Tensor] | None, *args: object, **kwargs: object) -> Any:
    """A scan's results and then its state. No overload has both that and `out`, so this copies."""
    *results, state = call(op, *args, **kwargs, return_state=True)
    return *(results if outs is None else copied_into(outs, results)), state


def copied_into(outs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    for out, result in zip(outs, results, strict=True):
        if (out.dtype, out.device) != (result.dtype, result.device):
            raise RuntimeError(
                f"Expected out tensor to have dtype {result.dtype} and device {result.device}, "
                f"but got {out.dtype} and {out.device} instead"
            )
    return [torch.alias_copy(result, out=out) for out, result in zip(outs, results, strict=True)]
