"""Pieces that the states of sharded scans and reductions share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lanefold._broadcasts import summed_to
from lanefold._library import ops

# No sum overflows whose terms have been multiplied by this.
SHRUNK = 2.0**-40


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


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return summed_to(g, ctx.shape), None


_broadcast: Any = _Broadcast.apply


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`expand`, with a gradient whose bits do not depend on the number of threads."""
    result: Tensor = _broadcast(x, shape) if needs_gradient(x) else x.expand(shape)
    return result


class Split(NamedTuple):
    """fraction x 2^exponent, with no derivative."""

    fraction: Tensor
    exponent: Tensor

    @staticmethod
    def of(x: Tensor) -> "Split":
        fraction, exponent = ops._split_prod(x.detach()[None], [0], dtype=widest(x))
        return Split(fraction, exponent.real)

    def times(self, other: "Split") -> "Split":
        return Split(_slope_times(self.fraction, other.fraction), self.exponent + other.exponent)


def _slope_times(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) | (b == 0), 0, a * b)


class _Sloped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, slopes: Sequence[Tensor | Split], *variables: Tensor
    ) -> Tensor:
        ctx.save_for_backward(
            *(x for s in slopes for x in (s if isinstance(s, Split) else (s, None)))
        )
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        found = [
            _slope_times(g, slope.conj())
            if exponent is None
            else scaled(*Split.of(g).times(Split(slope.conj(), exponent)))
            for slope, exponent in zip(saved[::2], saved[1::2], strict=True)
        ]
        return None, None, *found


_sloped: Any = _Sloped.apply


def with_slopes(value: Tensor, *pairs: tuple[Tensor, Tensor | Split]) -> Tensor:
    """A value that is differentiated by its slope in each variable, and not by how it was found."""
    pairs = tuple(pair for pair in pairs if needs_gradient(pair[0]))
    if not pairs:
        return value.detach()
    variables, slopes = zip(*pairs, strict=True)
    result: Tensor = _sloped(value.detach(), slopes, *variables)
    return result


def finite(x: Tensor) -> Tensor:
    """Terms of a log-sum, where infinities count as the largest number and so share evenly."""
    return with_slopes(x.clamp_max(torch.finfo(x.dtype).max), (x, x.new_ones(())))


def is_guarded(x: Tensor) -> bool:
    """Whether sums of this kind are kept from overflowing on the way, as the CPU's are."""
    return x.is_cpu and (x.is_floating_point() or x.is_complex())


def shrunk_total(total: Tensor, x: Tensor, fold: Callable[[Tensor], Tensor]) -> Tensor:
    """A shard's total times `SHRUNK`, which `fold` finds from `x` if that has overflowed."""
    shrunk = total.detach() * SHRUNK
    if shrunk.isfinite().all():
        return shrunk
    return shrunk.where(shrunk.isfinite(), fold(x.detach().to(total.dtype) * SHRUNK))


def unless_overflowed(total: Tensor, shrunk: Callable[[], Tensor]) -> Tensor:
    """`total`, but where that is not finite, the same sum from terms that were `SHRUNK`."""
    if ops.sum(total.detach()).isfinite():
        return total
    again = shrunk() / SHRUNK
    mended = torch.where(total.isfinite() | ~again.isfinite(), total, again)
    return with_slopes(mended, (total, total.new_ones(())))


def scaled(fraction: Tensor, exponent: Tensor) -> Tensor:
    """fraction x 2^exponent. Two steps span the whole range."""
    exponent = exponent.real.to(fraction.real.dtype)
    limit = 2044 if exponent.dtype == torch.float64 else 252
    exponent = exponent.clamp(-limit, limit)
    half = (exponent / 2).floor()
    if fraction.is_complex():
        return torch.complex(scaled(fraction.real, exponent), scaled(fraction.imag, exponent))
    return fraction * half.exp2() * (exponent - half).exp2()
