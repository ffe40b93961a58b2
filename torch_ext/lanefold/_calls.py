"""From a function's arguments to an overload of ``torch.ops.lanefold``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._arguments import as_number, is_numpy
from lanefold._types import ValuesIndices


def as_tensor(x: Any) -> Tensor:
    """A number as a 0-d tensor on the CPU, which torch takes for a number on any device."""
    if isinstance(x, Tensor):
        return x
    if is_numpy(x) and x.ndim == 0:
        if (
            torch.compiler.is_dynamo_compiling()
        ):  # to which it is a tensor already, of unknown value
            tensor = torch.as_tensor(x)
            return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.long()
        x = as_number(x)
    if isinstance(x, (int, torch.SymInt)):
        try:
            return torch.scalar_tensor(x, dtype=torch.int64, device="cpu")
        except (OverflowError, RuntimeError):  # only a floating dtype has room for it
            x = float(x)
    dtype = torch.complex128 if isinstance(x, complex) else torch.float64
    return torch.scalar_tensor(x, dtype=dtype, device="cpu")


def call(op: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    """Calls an overload. Each repacking of its arguments would add a twentieth to a small call."""
    if kwargs.get("initial") is not None:
        kwargs["initial"] = as_tensor(kwargs["initial"])
    if hasattr(args[0], "device_mesh") or (len(args) > 1 and hasattr(args[1], "device_mesh")):
        from lanefold._sharding import dtensors  # which is slow to import

        return dtensors.call(op, *args, **kwargs)
    return op(*args, **kwargs)


def one(op: Any, out: Tensor | None, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = (
        call(op.default, args, kwargs) if out is None else call(op.out, args, kwargs | {"out": out})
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
        return ValuesIndices(*call(op, args, kwargs))
    values, indices = two(out)
    return ValuesIndices(*call(op_out, args, kwargs | {"values": values, "indices": indices}))


def with_state(op: Any, outs: Sequence[Tensor] | None, *args: object, **kwargs: object) -> Any:
    """A scan's results and then its state. No overload has both that and `out`, so this copies."""
    *results, state = call(op, args, kwargs | {"return_state": True})
    return *(results if outs is None else copied_into(outs, results)), state


def check_storage(x: Tensor) -> None:
    """Raises if `x` reaches past its storage, where a copy would crash."""
    x.as_strided(x.shape, x.stride())


def copied_into(outs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Does what an `out=` overload would have done with these results, and has its checks."""
    for out, result in zip(outs, results, strict=True):
        if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
            raise RuntimeError(
                "functions with out=... arguments don't support automatic differentiation, but one "
                "of the arguments requires grad"
            )
        if not torch.compiler.is_compiling() and out.shape == result.shape:
            check_storage(out)
        if (out.dtype, out.device) != (result.dtype, result.device):
            raise RuntimeError(
                f"Expected out tensor to have dtype {result.dtype} and device {result.device}, "
                f"but got {out.dtype} and {out.device} instead"
            )
    return [torch.alias_copy(result, out=out) for out, result in zip(outs, results, strict=True)]
