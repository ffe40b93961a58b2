"""The plan of sharded variances."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.shard import Plan, Shard, by_rank, nan_slopes
from lanefold._sharding.split import Split, widest
from lanefold._sharding.states import (
    needs_gradient,
    with_slopes,
)


def plan_moments(s: Shard) -> Plan:
    """Chan's formula, about the mean of the fullest shard and in a unit that cannot overflow."""
    ops.mean(s.x.new_empty(0))  # which refuses integers
    unbiased, correction = s.own.get("unbiased"), s.own.get("correction")
    if unbiased is not None and correction is not None:
        raise TypeError("give either unbiased or correction, not both")
    correction = float(next(c for c in (correction, unbiased, 1) if c is not None))

    spread, mean = s.fold(ops._std_mean, s.x, keepdim=False, correction=0, dtype=widest(s.x))
    rest = torch.zeros_like(mean)
    if mean.dtype == s.x.dtype:  # then the mean has no digits to spare, and this is what it lost
        rest = s.fold(ops.mean, s.x.detach() - s.spread(mean.detach())).nan_to_num(0, 0, 0)

    def merge(spreads: Tensor, means: Tensor, rests: Tensor, counts: Tensor) -> Sequence[Tensor]:
        counts = by_rank(counts, means).expand_as(means).to(means.dtype)
        count = ops.sum(counts, 0)
        shares, freedom = (
            counts / count.clamp_min(1),
            (count - correction).clamp_min(0) * (count > 0),
        )
        states = torch.stack([spreads, means, rests]).detach().where(counts > 0, 0)
        largest = ops.amax(states.abs().nan_to_num(0, 0, 0), [0, 1])
        unit = Split.of(largest.clamp_min(torch.finfo(largest.dtype).tiny)).exponent.exp2()
        widths, centres, rests = states / unit
        pivot = centres.gather(0, counts.argmax(0, keepdim=True)).nan_to_num(0, 0, 0)
        gaps = (centres - pivot + rests).where(counts > 0, 0)
        offset = ops.sum(gaps * shares, 0)
        terms = torch.stack([widths, gaps - offset])
        std = ops.vector_norm(terms * counts.sqrt(), 2, [0, 1]) / freedom.sqrt()
        slopes = terms * counts / freedom
        if s.name.startswith("std"):
            first, slopes = std * unit, (slopes / std).where(std != 0, 0)
        else:
            first, slopes = (std * unit).square(), 2 * slopes * unit
        # A line that a selection leaves too short is one NaN, and has no slope.
        sloped = (freedom > 0) | (not s.selects)
        pairs = [*zip((spreads, means), slopes.where(sloped, 0), strict=True)]
        if needs_gradient(s.x):
            pairs.append((s.fold(ops.sum, s.x), nan_slopes(first).where(sloped, 0)))
        results = (
            with_slopes(first, *pairs),
            with_slopes(((pivot[0] + offset) * unit).where(count > 0, math.nan), (means, shares)),
        )
        return [result.to(s.x.dtype) for result in results[: 1 + s.name.endswith("mean")]]

    return [spread, mean, rest, s.count()], merge
