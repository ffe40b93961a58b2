"""Carries products and recurrences from rank to rank, and their gradients back.

The gradient of a carry is a recurrence too, from the other end and with the same gains. A shard's
own totals are not differentiated, as they may overflow where no result does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lanefold._sharding.exchange import Ranks
from lanefold._sharding.states import Split, refuse_second_derivative, scaled


def times_gains(carry: Tensor, fraction: Tensor, exponent: Tensor) -> Tensor:
    start, shift = Split.of(carry)
    return scaled(fraction * start, exponent.real + shift).to(carry.dtype)


def over_shard(
    carry: Tensor, headed: Tensor | None, fraction: Tensor, exponent: Tensor, total: Tensor
) -> Tensor:
    """Where a recurrence ends that would end in `total` if it started from 0."""
    alone = carry == 0 if headed is None else (carry == 0) | headed
    return torch.where(alone, total, times_gains(carry, fraction, exponent) + total)


@dataclass(frozen=True)
class Relay:
    """The tensors have an entry for each rank: the product of its gains, and if it has a reset."""

    ranks: Ranks
    scan: Callable[..., tuple[Tensor, Tensor]]
    reverse: bool
    fractions: Tensor
    exponents: Tensor
    headed: Tensor | None

    def __call__(
        self, carry: Tensor, reset: Tensor | None, start: Tensor, *operands: Tensor
    ) -> Tensor:
        """Scans on from `carry`. The first rank's is `start`, which gets the gradient."""
        result: Tensor = _relayed(self, carry, reset, start, *operands)
        return result

    def onward(
        self, carry: Tensor, reset: Tensor | None, *operands: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.scan(
            *operands, initial=carry, reset=reset, reverse=self.reverse, return_state=True
        )

    def back(self, of_carry: Tensor) -> tuple[Tensor, Tensor]:
        """From this shard's part, the whole gradients of `start` and of the state it hands on."""
        (parts,) = self.ranks.gather(of_carry)
        of_start = of_state = torch.zeros_like(of_carry)
        for k in range(len(parts))[:: 1 if self.reverse else -1]:
            if k == self.ranks.rank:
                of_state = of_start
            headed = None if self.headed is None else self.headed[k]
            of_start = over_shard(
                of_start, headed, self.fractions[k].conj(), self.exponents[k], parts[k]
            )
        return of_start, of_state


class _Relayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        relay: Relay,
        carry: Tensor,
        reset: Tensor | None,
        start: Tensor,
        *operands: Tensor,
    ) -> Tensor:
        ctx.relay = relay
        ctx.save_for_backward(carry, reset, *operands)
        return relay.onward(carry, reset, *operands)[0]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        carry, reset, *operands = ctx.saved_tensors
        carry, wanted = carry.detach().requires_grad_(), ctx.needs_input_grad[4:]
        operands = [
            x.detach().requires_grad_(want) for x, want in zip(operands, wanted, strict=True)
        ]
        with torch.enable_grad():
            results = ctx.relay.onward(carry, reset, *operands)
        (of_carry,) = torch.autograd.grad(results[0], carry, g, retain_graph=True)
        of_start, of_state = ctx.relay.back(of_carry)
        leaves = [x for x in operands if x.requires_grad]
        found = iter(torch.autograd.grad(results, leaves, (g, of_state)) if leaves else ())
        return None, None, None, of_start, *(next(found) if want else None for want in wanted)


_relayed: Any = _Relayed.apply
