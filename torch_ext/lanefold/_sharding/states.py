"""Pieces that the states of sharded scans and reductions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lanefold._broadcasts import summed_to
from lanefold._library import ops
from lanefold._programs.chain_rule import times
from lanefold._sharding.split import Split

# No sum overflows whose terms have been multiplied by this.
SHRUNK = 2.0**-40


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def result_dtype(name: str, x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    result: Tensor = getattr(ops, name)(x.new_empty(0), dtype=dtype)
    return result.dtype


def cast(name: str, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The input of a sum or product, and its result's dtype.

    A cast to 16 bits is done here. It rounds the elements, and not their gradient.
    """
    result = result_dtype(name, x, dtype)
    if result in (x.dtype, accumulator(result)):
        return x, result
    rounded = x.detach().to(result).to(accumulator(result))
    return with_slopes(rounded, (x, x.new_ones(()))), result


def counted(count: int, like: Tensor) -> Tensor:
    return torch.full((), count, device=like.device)


def may_hold(mask: Tensor) -> bool:
    """Whether a mask may be true anywhere. Only the CPU can say that it is not, with no wait."""
    return not mask.is_cpu or bool(mask.any())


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
            times(g, slope.conj())
            if exponent is None
            else Split.of(g).times(Split(slope.conj(), exponent)).rounded()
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


def unless_overflowed(total: Tensor, from_shrunk: Callable[[], Tensor]) -> Tensor:
    """`total`, but where that is not finite, the same from terms that were `SHRUNK`."""
    if ops.sum(total.detach()).isfinite():
        return total
    again = from_shrunk()
    mended = torch.where(total.isfinite() | ~again.isfinite(), total, again)
    return with_slopes(mended, (total, total.new_ones(())))
