"""Scans a shard of a product or a recurrence from its carry, and relays the gradients back.

The gradient of a gain is that of its h, times the h before it. Either may leave the range where
their product does not. So the backward pass finds each carry again with its exponent apart, and
likewise its gradient, which is a recurrence from the other end with the same gains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.exchange import Ranks
from lanefold._sharding.split import Split, recurrence
from lanefold._sharding.states import may_hold, refuse_second_derivative
from lanefold._sharding.steps import Course, Lines, Steps


def _over_ranks(gains: Split, totals: Split, first: Split, reverse: bool) -> Split:
    """`first`, and the h after each rank in the direction of travel."""

    def after(edge: Tensor, stacked: Tensor) -> Tensor:
        return torch.cat([edge[None], stacked.flip(0) if reverse else stacked])

    fractions, exponents = map(after, first, gains)
    terms, sizes = map(after, first, totals)
    # Against a unit that follows the gains' exponents, their fractions are the whole gains.
    units = ops.cumsum(exponents, 0)
    return recurrence(fractions, terms, sizes - units, 0).shifted(units)


@dataclass(frozen=True)
class Relay:
    """This rank's shard takes h to gain h + total."""

    ranks: Ranks
    course: Course
    gain: Split
    total: Split
    is_damped: Tensor  # the lines in which no gain or h, on any rank, can magnify an underflow

    def __call__(
        self, result: Tensor, start: Tensor, reset: Tensor | None, *operands: Tensor
    ) -> Tensor:
        """`result` with its gradient. `start` is the first rank's carry."""
        relayed: Tensor = _relayed(self, [result], start, reset, *operands)
        return relayed

    def ends(self, start: Tensor, of_carry: Split) -> tuple[Split, Split, Split]:
        """This shard's carry, and the whole gradients of the state it hands on and of `start`."""
        own = map(torch.stack, zip(self.gain, self.total, of_carry, strict=True))
        gains, totals, parts = map(Split, *(x.unbind(1) for x in self.ranks.gather(*own)))
        reverse, first = self.course.reverse, Split.of(start)
        carries = _over_ranks(gains, totals, first, reverse)
        gradients = _over_ranks(gains.conj(), parts, first.map(torch.zeros_like), not reverse)
        place = self.ranks.in_order(reverse).index(self.ranks.rank)
        return (
            carries.map(lambda x: x[place]),
            gradients.map(lambda x: x[-2 - place]),
            gradients.map(lambda x: x[-1]),
        )


def _plain_gradients(
    steps: Steps, g: Tensor, carry: Tensor, of_state: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """Those of the operands that are wanted, from the operator itself."""
    operands = [x.detach().requires_grad_(w) for x, w in zip(steps.operands, wanted, strict=True)]
    with torch.enable_grad():
        results = Steps(steps.course, steps.reset, *operands).scan(carry, steps.course.exclusive)
    leaves = [x for x in operands if x.requires_grad]
    return list(torch.autograd.grad(results, leaves, (g, of_state)))


def _gradients(
    steps: Steps, g: Tensor, carry: Split, of_state: Split, wanted: Sequence[bool]
) -> list[Tensor]:
    doubtful = steps.doubtful_gradients(carry, of_state)

    def plain(g: Tensor, *ends: Split) -> list[Tensor]:
        carry, of_state = (end.rounded(steps.course.state_dtype) for end in ends)
        return _plain_gradients(steps, g, carry, of_state, wanted)

    if not may_hold(doubtful):
        return plain(g, carry, of_state)
    careful = Lines(steps, doubtful).gradients(g, carry, of_state, wanted)
    if not doubtful.is_cpu or doubtful.all():
        return careful
    rest = g.masked_fill(doubtful.unsqueeze(steps.course.dim), 0)
    others = plain(rest, carry.zeroed(doubtful), of_state.zeroed(doubtful))
    return [*map(torch.add, careful, others)]


class _Relayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relay: Relay, result: list[Tensor], *tensors: Tensor) -> Tensor:
        """The result comes in a list, as autograd would make a view of a tensor that it saw."""
        ctx.relay = relay
        ctx.save_for_backward(*tensors)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        start, reset, *operands = ctx.saved_tensors
        steps, wanted = Steps(ctx.relay.course, reset, *operands), ctx.needs_input_grad[4:]
        carry, of_state, of_start = ctx.relay.ends(start, steps.of_carry(g, ctx.relay.is_damped))
        found = _gradients(steps, g, carry, of_state, wanted) if any(wanted) else []
        of_operands = [found.pop(0) if want else None for want in wanted]
        return None, None, of_start.rounded(start.dtype), None, *of_operands


_relayed: Any = _Relayed.apply
