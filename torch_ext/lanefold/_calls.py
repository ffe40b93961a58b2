"""The tensors of a call: those that stand for numbers, and those that take its results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._arguments import as_number, is_numpy


def as_tensor(x: Any) -> Tensor:
    """A number as a 0-d tensor on the CPU, which torch takes for a number on any device."""
    if isinstance(x, Tensor):
        return x
    if is_numpy(x) and x.ndim == 0:
        # To Dynamo, a NumPy number is already a tensor, whose value is unknown.
        if torch.compiler.is_dynamo_compiling():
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
