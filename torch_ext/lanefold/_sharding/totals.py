"""The plans of sharded sums, means, products, log-sums and truths."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.shard import Plan, Shard, nan_slopes
from lanefold._sharding.split import Split, recurrence, widest
from lanefold._sharding.states import (
    SHRUNK,
    accumulator,
    broadcast,
    cast,
    is_guarded,
    needs_gradient,
    result_dtype,
    shrunk_total,
    unless_overflowed,
    with_slopes,
)


def _totals(x: Tensor, fold: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The shard's total and, where sums are guarded, the same `SHRUNK`."""
    total = fold(x)
    return [total, shrunk_total(total, x, fold)] if is_guarded(total) else [total]


def plan_sum(s: Shard) -> Plan:
    x, dtype = cast(s.name, s.x, s.own.get("dtype"))
    fold = partial(s.fold, ops.nansum if s.name == "nansum" else ops.sum, dtype=accumulator(dtype))

    def merge(totals: Tensor, shrunk: Tensor | None = None) -> Sequence[Tensor]:
        result = ops.sum(totals, 0, initial=s.initial, dtype=totals.dtype)
        if shrunk is not None:
            first = None if s.initial is None else s.initial.detach() * SHRUNK
            result = unless_overflowed(result, lambda: ops.sum(shrunk, 0, initial=first) / SHRUNK)
        return [result.to(dtype)]

    return _totals(x, fold), merge


def plan_mean(s: Shard) -> Plan:
    dtype = result_dtype("mean", s.x, s.own.get("dtype"))
    fold = partial(s.fold, ops.sum, dtype=accumulator(torch.promote_types(s.x.dtype, dtype)))

    def merge(counts: Tensor, totals: Tensor, shrunk: Tensor | None = None) -> Sequence[Tensor]:
        wide = widest(totals)
        count = ops.sum(counts, 0).to(wide.to_real())
        result = ops.sum(totals.detach(), 0, dtype=wide) / count
        if shrunk is not None:
            result = unless_overflowed(
                result, lambda: ops.sum(shrunk, 0, dtype=wide) / (count * SHRUNK)
            )
        slopes = (1 / count.clamp_min(1)).expand(totals.shape)
        return [with_slopes(result, (totals, slopes)).to(dtype)]

    return [s.count(), *_totals(s.x, fold)], merge


def _slopes_of_product(s: Shard, x: Tensor) -> Split:
    """For each element, the product of the rest of its line in this shard. Any left out has 0."""
    kept = s.kept()
    rows = s.rows(x.detach().where(kept, 1))
    side = partial(recurrence, rows, torch.zeros_like(rows), None, initial=x.new_ones(()))
    others = side(exclusive=True).times(side(exclusive=True, reverse=True))
    return others.map(s.from_rows).zeroed(~kept)


def plan_product(s: Shard) -> Plan:
    x, dtype = cast("prod", s.x, s.own.get("dtype"))
    if not (dtype.is_floating_point or dtype.is_complex):
        return [s.fold(ops.prod, x, dtype=dtype)], lambda parts: [
            ops.prod(parts, 0, initial=s.initial, dtype=dtype)
        ]

    def merge(
        fractions: Tensor, exponents: Tensor, zeros: Tensor | None = None
    ) -> Sequence[Tensor]:
        factors = s.after_initial(fractions.to(widest(fractions))).detach()
        exponents = s.after_initial(exponents, exponents.new_zeros(())).real
        places = torch.arange(len(factors), device=x.device).view(-1, *[1] * (factors.dim() - 1))

        def all_but(place: int) -> Split:
            kept = places != place
            product = Split.product(factors, [0], where=kept)
            if zeros is not None and place == own:  # a zero stops an infinity, as in one process
                stops = s.after_initial(zeros, zeros.new_zeros(())) | (factors == 0)
                product = product.zeroed(ops.any(stops, 0, where=kept))
            return product.shifted(ops.sum(exponents, 0, where=kept)).map(s.spread)

        own = s.rank + (s.initial is not None)
        result, slopes = all_but(-1).rounded(), []
        if zeros is not None:
            wide = x.to(accumulator(dtype))
            slopes.append((wide, _slopes_of_product(s, wide).times(all_but(own))))
        if s.initial is not None and needs_gradient(s.initial):
            slopes.append(
                (s.spread(broadcast(s.initial.to(result), factors.shape[1:])), all_but(0))
            )
        return [with_slopes(result, *slopes).to(dtype)]

    states = s.fold(ops._split_prod, x.detach(), dtype=accumulator(dtype))
    zeros = [ops.any((x == 0) & s.kept(), s.dims)] if needs_gradient(x) else []
    return [*states, *zeros], merge


def plan_log_sum(s: Shard) -> Plan:
    """A gradient needs each shard's largest term apart from the rest, which it may swamp."""
    dtype = ops.logsumexp(s.x.new_empty(0), [0]).dtype
    x = s.x.to(accumulator(dtype))
    local = s.fold(ops.logsumexp, x)
    if not needs_gradient(x, *([] if s.initial is None else [s.initial])):
        return [local], lambda parts: [ops.logsumexp(parts, [0], initial=s.initial).to(dtype)]
    largest = s.fold(ops.amax, x.detach())
    rest = s.fold(ops.logsumexp, x.detach() - s.spread(largest)).nan_to_num(0, 0, 0)

    def merge(parts: Tensor, largest: Tensor, rests: Tensor) -> Sequence[Tensor]:
        result = ops.logsumexp(parts, [0], initial=s.initial).detach()
        largest = s.after_initial(largest).detach().to(widest(largest))
        rests = s.after_initial(rests, rests.new_zeros(()))
        weights = ((largest - ops.amax(largest, [0])) + rests).exp().where(result != -math.inf, 0)
        shares = weights / ops.nansum(weights, 0).clamp_min(1)
        # A shard's own slopes are NaN just where its terms are infinite.
        shares[-len(parts) :].masked_fill_(parts == math.inf, 1)
        slopes = (s.after_initial(parts), shares), (s.fold(ops.sum, x), nan_slopes(result))
        return [with_slopes(result, *slopes).to(dtype)]

    return [local, largest, rest], merge


def plan_truth(s: Shard) -> Plan:
    op = getattr(ops, s.name)
    return [s.fold(op, s.x)], lambda truths: [op(truths, [0])]
