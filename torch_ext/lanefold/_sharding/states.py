"""Pieces that the states of sharded scans and reductions share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lanefold._library import ops


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def widest(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32 if x.is_mps else torch.float64)


def cast(name: str, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The input of a sum or product, and its result's dtype. A cast to 16 bits is done here."""
    result = getattr(ops, name)(x.new_empty(0), dtype=dtype).dtype
    return x.to(result) if accumulator(result) != result else x, result


def counted(count: int, like: Tensor) -> Tensor:
    return torch.full((), count, device=like.device)


def needs_gradient(*tensors: Tensor) -> bool:
    """A tangent counts, so that it meets a function that refuses it and is not lost."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("a fold along a sharded dim does not take create_graph=True")


class _Sloped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, slopes: Sequence[Tensor], *variables: Tensor) -> Tensor:
        ctx.save_for_backward(*slopes)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return (
            None,
            None,
            *(torch.where((g == 0) | (s == 0), 0, g * s.conj()) for s in ctx.saved_tensors),
        )


_sloped: Any = _Sloped.apply


def with_slopes(value: Tensor, *pairs: tuple[Tensor, Tensor]) -> Tensor:
    """A value that is differentiated by its slope in each variable, and not by how it was found."""
    if not pairs:
        return value
    variables, slopes = zip(*pairs, strict=True)
    result: Tensor = _sloped(value.detach(), [slope.detach() for slope in slopes], *variables)
    return result


def scaled(fraction: Tensor, exponent: Tensor) -> Tensor:
    """fraction x 2^exponent. Two steps span the whole range."""
    exponent = exponent.real.to(fraction.real.dtype)
    limit = 2044 if exponent.dtype == torch.float64 else 252
    exponent = exponent.clamp(-limit, limit)
    half = (exponent / 2).floor()
    if fraction.is_complex():
        return torch.complex(scaled(fraction.real, exponent), scaled(fraction.imag, exponent))
    return fraction * half.exp2() * (exponent - half).exp2()
