"""Sharded scans. Each rank finds the state of its shard, and then scans on from those before it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor
from lanefold._library import ops
from lanefold._sharding.exchange import (
    Ranks,
    describe,
    gather_for_scan,
)
from lanefold._sharding.relay import Relay, over_shard, times_gains
from lanefold._sharding.states import (
    SHRUNK,
    accumulator,
    broadcast,
    cast,
    counted,
    finite,
    is_guarded,
    needs_gradient,
    shrunk_total,
    unless_overflowed,
    with_slopes,
)
from lanefold._types import ValuesIndices

_Initial = Tensor | complex | None


class _Scan:
    """A subclass finds this shard's `states`, and can `finish` from those of earlier ranks."""

    def __init__(
        self,
        name: str,
        x: Tensor,
        dim: int,
        reverse: bool,
        exclusive: bool,
        initial: _Initial,
        reset: Tensor | None,
        **own: Any,
    ) -> None:
        self.op, self.name, self.x, self.dim, self.own = getattr(ops, name), name, x, dim, own
        self.reverse, self.exclusive, self.reset = reverse, exclusive, reset
        self.initial = None if initial is None else as_tensor(initial)
        self.path = {"dim": dim, "reverse": reverse, "reset": reset}

    def opening(self, *operands: Tensor, **keywords: Any) -> Tensor:
        """The initial value or the identity, as a state for each line: that of no elements."""
        empty = [
            x.detach().expand(self.x.shape).narrow(self.dim, 0, 0) if x.dim() > 0 else x.detach()
            for x in operands
        ]
        state: Tensor = self.op.state(
            *empty, self.dim, self.initial, return_state=True, **keywords
        )[-1]
        return state

    def states(self) -> Sequence[Tensor]:
        """`opening` first."""
        raise NotImplementedError

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        raise NotImplementedError

    def run(self, ranks: Ranks) -> Any:
        def local() -> Sequence[Tensor]:
            if self.x.dim() == 0:
                raise ValueError(f"{self.name}(): a 0-d tensor has no dim to shard")
            states = self.states()
            return (
                states
                if self.reset is None
                else [*states, ops.any(self.reset.expand(self.x.shape), self.dim)]
            )

        options = {"initial": self.initial, "reset": self.reset, **self.own}
        call = describe(
            self.name, self.x, [self.dim], reverse=self.reverse, exclusive=self.exclusive, **options
        )
        states = ranks.agreed(call, self.x.device, local)
        opening, *self.gathered = gather_for_scan(ranks, *states)
        self.ranks, self.rank = ranks, ranks.rank
        earlier = [self.earlier(x) for x in self.gathered]
        return self.finish(opening, None if self.reset is None else earlier.pop(), *earlier)

    def earlier(self, stacked: Tensor) -> Tensor:
        """The entries of the ranks that come first, in the direction of travel."""
        return stacked[self.rank + 1 :].flip(0) if self.reverse else stacked[: self.rank]

    def over_ranks(self, opening: Tensor, headed: Tensor | None, totals: Tensor) -> Any:
        """The same scan of the earlier ranks' totals, with its state last."""
        return self.op.state(totals, 0, opening, headed, return_state=True)

    def seeded(self, op: Any, *operands: Tensor, initial: Tensor, **keywords: Any) -> Any:
        return op(*operands, initial=initial, exclusive=self.exclusive, **self.path, **keywords)


class _Sum(_Scan):
    """Each carry is exactly the last result before it, so a sum cannot step down at a border."""

    def states(self) -> Sequence[Tensor]:
        x, self.dtype = cast("cumsum", self.x, self.own.get("dtype"))
        wide = accumulator(self.dtype)
        self.local, total = self.over(x, dtype=wide)
        zero = torch.full_like(total, -0.0, dtype=wide)
        if x.shape[self.dim] == 0:
            total = -total  # as adding +0 would change -0
        opening = zero if self.initial is None else self.opening(x, dtype=wide).to(wide)
        self.terms, total = x, total.to(wide)
        if not is_guarded(total):
            return opening, total
        return opening, total, shrunk_total(total, x, lambda x: self.over(x)[-1].to(wide))

    def over(self, x: Tensor, **keywords: Any) -> Any:
        return self.op.state(
            x, exclusive=self.exclusive, return_state=True, **self.path, **keywords
        )

    def carried(
        self, local: Tensor, carry: Tensor, headed: Tensor | None, totals: Tensor
    ) -> Tensor:
        """Adds to a shard's own sums those of the shards before it, in place."""
        for k, total in enumerate(totals):
            carry = (
                carry + total if headed is None else torch.where(headed[k], total, carry + total)
            )
        carry = broadcast(carry.unsqueeze(self.dim), self.x.shape)
        if self.reset is not None:
            reset = self.reset.expand(self.x.shape)
            carry = carry.masked_fill(
                ops.cummax.values(reset, self.dim, reverse=self.reverse, indices=False), -0.0
            )
        return local.add_(carry)

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Tensor:
        def shrunk() -> Tensor:
            local = self.over(self.terms.detach().to(opening.dtype) * SHRUNK)[0]
            return self.carried(local, opening.detach() * SHRUNK, headed, states[1].detach())

        result = self.carried(self.local, opening, headed, states[0])
        return (unless_overflowed(result, shrunk) if states[1:] else result).to(self.dtype)


class _LogSum(_Scan):
    """A large carry has lost the digits that say how many terms it has, and a gradient needs those.

    So where one is wanted, a state is the largest term, and the log-sum of the terms less that.
    """

    def states(self) -> Sequence[Tensor]:
        opening = self.opening(self.x)
        total = self.op.state(self.x.detach(), return_state=True, **self.path)[-1]
        if not needs_gradient(self.x, opening):
            return opening, total
        self.terms = finite(self.x.to(accumulator(self.x.dtype)))
        largest = ops.cummax.values_state(
            self.reference(self.terms), indices=False, return_state=True, **self.path
        )[-1]
        gaps = self.terms - self.reference(largest).unsqueeze(self.dim)
        return opening, total, largest, self.op.state(gaps, return_state=True, **self.path)[-1]

    @staticmethod
    def reference(x: Tensor) -> Tensor:
        return x.detach().nan_to_num(torch.finfo(x.dtype).min)

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        carry = self.over_ranks(opening.detach(), headed, states[0].detach())[-1]
        result = self.seeded(self.op.default, self.x.detach(), initial=carry)
        if len(states) == 1:
            return result
        opening, (largest, rests) = finite(opening), states[1:]
        first = self.reference(opening.to(largest.dtype))
        shift = ops.cummax.values_state(
            largest.detach(), 0, first, headed, indices=False, return_state=True
        )[-1]
        rest = self.over_ranks(
            opening - shift, headed, (largest.detach().to(rests) - shift) + rests
        )[-1]
        # Near the shift, taking it off is exact. Far from it, the carry's last digits do not count.
        plain = self.seeded(self.op.default, self.terms, initial=shift + rest)
        shift = shift.unsqueeze(self.dim)
        shifted = self.seeded(self.op.default, self.terms - shift, initial=rest)
        far = (plain.detach() - shift).abs() >= shift.abs() / 4
        return with_slopes(result, (plain, far), (shifted, ~far))


class _Extreme(_Scan):
    def states(self) -> Sequence[Tensor]:
        if not self.own.get("indices", True):
            return self.opening(self.x), self.op.values_state(
                self.x, indices=False, return_state=True, **self.path
            )[-1]
        _, indices, extreme = self.op.state(self.x, return_state=True, **self.path)
        length = self.x.shape[self.dim]
        # An empty shard wins only if all before it is the identity. Then the last of that is meant.
        last = (
            indices.select(self.dim, 0 if self.reverse else -1)
            if length
            else torch.full_like(extreme, self.reverse - 1, dtype=torch.int64)
        )
        return self.opening(self.x), extreme, last, counted(length, self.x)

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        _, winners, carry = self.over_ranks(opening, headed, states[0])
        if len(states) == 1:
            return self.seeded(self.op.values, self.x, initial=carry, indices=False)
        values, indices = self.seeded(self.op.default, self.x, initial=carry)
        starts, total = ops.cumsum.state(self.gathered[2], 0, exclusive=True, return_state=True)
        place = counted(-1, indices).expand(carry.shape)
        if len(winners) > 0:
            places = states[1] + self.earlier(starts).view(-1, *[1] * carry.dim())
            place = places.gather(0, winners[-1:].clamp_min(0))[0].masked_fill(winners[-1] < 0, -1)
            place = place.masked_fill(place == total, -1)
        place = place.unsqueeze(self.dim)
        if self.reset is not None:  # an exclusive scan shows the identity at a head
            place = place.masked_fill(self.reset, -1)
        return ValuesIndices(values, torch.where(indices < 0, place, indices + starts[self.rank]))


class _Affine(_Scan):
    """A shard multiplies what enters it by the product of its gains, and may add to that."""

    operands: Sequence[Tensor]  # the gains first
    keywords: dict[str, Any]

    def states(self) -> Sequence[Tensor]:
        self.start = self.opening(*self.operands, **self.keywords)
        gain, *others = (x.detach() for x in self.operands)
        totals = self.totals(gain, *others)
        gain = gain.to(self.x.device, self.start.dtype if gain.dim() == 0 else None)
        dtype = accumulator(self.keywords.get("dtype", gain.dtype))
        product = ops._split_prod(gain.expand(self.x.shape), [self.dim], dtype=dtype)
        return self.start.detach(), *product, *totals

    def totals(self, *operands: Tensor) -> Sequence[Tensor]:
        return [self.op.state(*operands, return_state=True, **self.path, **self.keywords)[-1]]

    def carry(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Tensor:
        raise NotImplementedError

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        scan = partial(self.op.state, dim=self.dim, exclusive=self.exclusive, **self.keywords)
        headed_anywhere = None if self.reset is None else self.gathered[-1]
        fractions, exponents = self.gathered[:2]
        relay = Relay(self.ranks, scan, self.reverse, fractions, exponents, headed_anywhere)
        carry = self.carry(opening, headed, *states)
        return relay(carry, self.reset, self.start, *self.operands)


class _Recurrence(_Affine):
    def states(self) -> Sequence[Tensor]:
        self.operands, self.keywords = [self.own["a"], self.x], {}
        return super().states()

    def carry(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Tensor:
        for k, shard in enumerate(zip(*states, strict=True)):
            opening = over_shard(opening, None if headed is None else headed[k], *shard)
        return opening


class _Product(_Affine):
    """Integers wrap, so their products need no exponent. Nor have they a gradient."""

    def states(self) -> Sequence[Tensor]:
        x, dtype = cast("cumprod", self.x, self.own.get("dtype"))
        self.operands, self.keywords = [x], {"dtype": dtype}
        self.wraps = not (dtype.is_floating_point or dtype.is_complex)
        if self.wraps:
            return self.opening(x, dtype=dtype), *super().totals(x)
        return super().states()

    def totals(self, *operands: Tensor) -> Sequence[Tensor]:
        return () if self.reset is None else super().totals(*operands)

    def carry(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Tensor:
        for k, (fraction, exponent, *total) in enumerate(zip(*states, strict=True)):
            opening = times_gains(opening, fraction, exponent)
            opening = opening if headed is None else torch.where(headed[k], total[0], opening)
        return opening

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        if not self.wraps:
            return super().finish(opening, headed, *states)
        carry = self.over_ranks(opening, headed, states[0])[-1]
        return self.seeded(self.op.default, *self.operands, initial=carry, **self.keywords)


_SCANS = {
    "cumsum": _Sum,
    "logcumsumexp": _LogSum,
    "cummax": _Extreme,
    "cummin": _Extreme,
    "cumprod": _Product,
    "linear_recurrence": _Recurrence,
}


def scan(
    name: str,
    ranks: Ranks,
    x: Tensor,
    dim: int,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    initial: _Initial = None,
    reset: Tensor | None = None,
    **own: Any,
) -> Any:
    """This rank's shard of the result. `own` has the operator's `dtype`, `indices` or `a`."""
    return _SCANS[name](name, x, dim, reverse, exclusive, initial, reset, **own).run(ranks)
