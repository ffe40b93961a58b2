"""Sharded scans. Each rank finds the state of its shard, and then scans on from those before it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor
from lanefold._library import ops
from lanefold._sharding.exchange import Ranks, describe, gather_for_scan
from lanefold._sharding.relay import Relay
from lanefold._sharding.split import Split, scaled
from lanefold._sharding.states import (
    SHRUNK,
    accumulator,
    broadcast,
    cast,
    counted,
    finite,
    is_guarded,
    may_hold,
    needs_gradient,
    result_dtype,
    shrunk_total,
    unless_overflowed,
    with_slopes,
)
from lanefold._sharding.steps import Course, Lines, Steps, since_last_reset
from lanefold._types import ValuesIndices

_Initial = Tensor | complex | None

# An h up to this magnifies an underflow no more than one process allows.
_MODERATE = 256


class _Scan:
    """A subclass finds this shard's `states`, and can `finish` from those of all ranks."""

    def __init__(
        self,
        name: str,
        ranks: Ranks,
        x: Tensor,
        dim: int,
        reverse: bool,
        exclusive: bool,
        initial: _Initial,
        reset: Tensor | None,
        **own: Any,
    ) -> None:
        self.op, self.name, self.x, self.dim, self.own = getattr(ops, name), name, x, dim, own
        self.ranks, self.reverse, self.exclusive, self.reset = ranks, reverse, exclusive, reset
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
        """`headed` and the states have an entry for each rank. The first says if it has a reset."""
        raise NotImplementedError

    def run(self) -> Any:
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
        states = self.ranks.agreed(call, self.x.device, local)
        opening, *gathered = gather_for_scan(self.ranks, *states)
        return self.finish(opening, None if self.reset is None else gathered.pop(), *gathered)

    def earlier(self, stacked: Tensor) -> Tensor:
        """The entries of the ranks that come first, in the direction of travel."""
        rank = self.ranks.rank
        return stacked[rank + 1 :].flip(0) if self.reverse else stacked[:rank]

    def over_ranks(
        self, op: Any, opening: Tensor, headed: Tensor | None, totals: Tensor, **keywords: Any
    ) -> Any:
        """A scan of the earlier ranks' totals, with its state last."""
        headed = None if headed is None else self.earlier(headed)
        return op(self.earlier(totals), 0, opening, headed, return_state=True, **keywords)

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
        headed = None if headed is None else self.earlier(headed)
        for k, total in enumerate(self.earlier(totals)):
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
        def from_shrunk() -> Tensor:
            local = self.over(self.terms.detach().to(opening.dtype) * SHRUNK)[0]
            return (
                self.carried(local, opening.detach() * SHRUNK, headed, states[1].detach()) / SHRUNK
            )

        result = self.carried(self.local, opening, headed, states[0])
        return (unless_overflowed(result, from_shrunk) if states[1:] else result).to(self.dtype)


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
        carry = self.over_ranks(self.op.state, opening.detach(), headed, states[0].detach())[-1]
        result = self.seeded(self.op.default, self.x.detach(), initial=carry)
        if len(states) == 1:
            return result
        opening, (largest, rests) = finite(opening), states[1:]
        first = self.reference(opening.to(largest.dtype))
        shift = self.over_ranks(
            ops.cummax.values_state, first, headed, largest.detach(), indices=False
        )[-1]
        gaps = (largest.detach().to(rests) - shift) + rests
        rest = self.over_ranks(self.op.state, opening - shift, headed, gaps)[-1]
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
        _, winners, carry = self.over_ranks(self.op.state, opening, headed, states[0])
        if len(states) == 1:
            return self.seeded(self.op.values, self.x, initial=carry, indices=False)
        values, indices = self.seeded(self.op.default, self.x, initial=carry)
        starts, total = ops.cumsum.state(states[2], 0, exclusive=True, return_state=True)
        place = counted(-1, indices).expand(carry.shape)
        if len(winners) > 0:
            places = self.earlier(states[1] + starts.view(-1, *[1] * carry.dim()))
            place = places.gather(0, winners[-1:].clamp_min(0))[0].masked_fill(winners[-1] < 0, -1)
            place = place.masked_fill(place == total, -1)
        place = place.unsqueeze(self.dim)
        if self.reset is not None:  # an exclusive scan shows the identity at a head
            place = place.masked_fill(self.reset, -1)
        return ValuesIndices(
            values, torch.where(indices < 0, place, indices + starts[self.ranks.rank])
        )


class _Affine(_Scan):
    """A shard multiplies what enters it by the product of its gains, and may add to that."""

    def begin(self, dtype: torch.dtype, /, *operands: Tensor, **keywords: Any) -> Sequence[Tensor]:
        """The opening state, and the product of the gains."""
        self.start = self.opening(*operands, **keywords)
        course = Course(self.dim, self.reverse, self.exclusive, dtype, self.start.dtype)
        self.operands = operands
        self.steps = Steps(course, self.reset, *(x.detach() for x in operands))
        return self.start.detach(), *self.steps.product

    def needs_gradient(self) -> bool:
        return needs_gradient(self.start, *self.operands)

    def relayed(self, result: Tensor, gain: Split, total: Split, bounds: Tensor) -> Tensor:
        """`result` with its gradient, for a shard that takes h to gain h + total."""
        is_damped = ops.sum(bounds, 0, initial=self.start.detach().abs()) <= _MODERATE
        relay = Relay(self.ranks, self.steps.course, gain, total, is_damped)
        return relay(result, self.start, self.reset, *self.operands)


class _Recurrence(_Affine):
    """A carry has the dtype of the state, as h has in one process."""

    def states(self) -> Sequence[Tensor]:
        operands = self.own["a"], self.x
        results, total = self.op.state(
            *(x.detach() for x in operands), return_state=True, **self.path
        )
        states = self.begin(results.dtype, *operands)
        if not self.needs_gradient():
            return *states, total
        self.total = self.steps.total((results, total))
        return *states, total, self.steps.bound(total, results)

    def in_turn(self, carry: Tensor) -> Tensor:
        """This shard's carry, with each rank scanning on from the last, as a serial loop would."""
        order, own = self.ranks.in_order(self.reverse), carry
        for k, following in pairwise(order):
            state = self.steps.scan(carry)[1] if k == self.ranks.rank else carry
            carry = self.ranks.gather(state)[0][k]
            own = carry if following == self.ranks.rank else own
        return own

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Tensor:
        fractions, exponents, totals, *bounds = states
        order, carries = self.ranks.in_order(self.reverse), [opening]
        for k in order[:-1]:
            h = carries[-1]
            fraction, exponent = Split.of(h)
            moved = scaled(fractions[k] * fraction, exponents[k] + exponent).to(h.dtype)
            alone = h == 0 if headed is None else (h == 0) | headed[k]
            carries.append(torch.where(alone, totals[k], moved + totals[k]))
        carry = carries[order.index(self.ranks.rank)]
        # An infinity does not distribute over a sum. All ranks see these carries, and so agree.
        if carry.is_cpu and not (finite := torch.stack(carries).isfinite().all(0)).all():
            carry = carry.where(finite, self.in_turn(opening))
        result = self.steps.scan(carry, self.exclusive)[0]
        if not bounds:
            return result
        gain = self.steps.slope()
        gain = gain if headed is None else gain.zeroed(headed[self.ranks.rank])
        return self.relayed(result, gain, self.total, *bounds)


class _Product(_Affine):
    """Integers wrap, so their products need no exponent. Nor have they a gradient."""

    def states(self) -> Sequence[Tensor]:
        x, dtype = self.x, result_dtype("cumprod", self.x, self.own.get("dtype"))
        self.wraps = not (dtype.is_floating_point or dtype.is_complex)
        if self.wraps:
            total = self.op.state(x, dtype=dtype, return_state=True, **self.path)[-1]
            return self.opening(x, dtype=dtype), total
        if self.reset is not None:  # The operator itself checks it.
            self.op.default(x.to("meta"), self.dim, reset=self.reset.to("meta"))
        states = self.begin(dtype, x, dtype=dtype)
        return (*states, self.steps.bound(states[0], None)) if self.needs_gradient() else states

    def carry(self, opening: Tensor, headed: Tensor | None, *products: Tensor) -> Split:
        """The product of the opening state and the earlier shards, from the last reset."""

        def after(first: Tensor, stacked: Tensor) -> Tensor:
            return torch.cat([first[None], self.earlier(stacked)])

        fractions, exponents = map(after, Split.of(opening), products)
        counted = None
        if headed is not None:
            counted = since_last_reset(after(torch.zeros_like(headed[0]), headed), 0, False)
        product = Split.product(fractions, [0], where=counted)
        return product.shifted(ops.sum(exponents, 0, where=counted))

    def finish(self, opening: Tensor, headed: Tensor | None, *states: Tensor) -> Any:
        if self.wraps:
            carry = self.over_ranks(self.op.state, opening, headed, *states)[-1]
            return self.seeded(self.op.default, self.x, initial=carry, **self.own)
        fractions, exponents, *bounds = states
        steps, carry = self.steps, self.carry(opening, headed, fractions, exponents)
        result = steps.scan(carry.rounded(opening.dtype), self.exclusive)[0]
        if may_hold(doubtful := steps.doubtful_products(carry)):
            lines = Lines(steps, doubtful)
            lines.put(lines.products(carry), result)
        if not bounds:
            return result
        slope = steps.slope()
        restarts = torch.zeros_like(doubtful) if headed is None else headed[self.ranks.rank]
        return self.relayed(result, slope.zeroed(restarts), slope.zeroed(~restarts), *bounds)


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
    return _SCANS[name](name, ranks, x, dim, reverse, exclusive, initial, reset, **own).run()
