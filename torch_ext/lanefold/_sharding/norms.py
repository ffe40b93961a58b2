"""The plans of sharded norms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.extremes import plan_extreme
from lanefold._sharding.shard import Plan, Shard, nan_slopes
from lanefold._sharding.split import Split, choice, widest
from lanefold._sharding.states import (
    accumulator,
    may_hold,
    needs_gradient,
    with_slopes,
)

# From this order on, no count of float32 elements takes their norm out of the range of float64.
_STEEP = 0.1


def _unbounded_norm(sizes: Split, order: float) -> Split:
    """That of the last dim, with no end to its range."""
    is_regular = (sizes.fraction > 0) & sizes.fraction.isfinite()
    # Against the exponent that counts most, the last power magnifies no rounding of 1 / order.
    sign = math.copysign(1, order)
    ranked = (sizes.exponent * sign).where(is_regular, -math.inf)
    unit = ops.amax(ranked, [-1], True).nan_to_num(0, 0, 0) * sign
    return sizes.shifted(-unit).power(order).sum(-1).power(1 / order).shifted(unit.squeeze(-1))


def _own_norm(s: Shard, rounded: Tensor, order: float) -> Split:
    """The shard's norm, found again for the lines where `rounded` is no normal number."""
    norm = Split.of(rounded)
    doubtful = (rounded < torch.finfo(rounded.dtype).tiny) | (rounded == math.inf)
    if s.x.numel() > 0 and may_hold(doubtful):
        chosen = choice(doubtful)
        fraction, exponent = Split.of(s.rows(s.x)[chosen])
        sizes = fraction.abs().where(s.rows(s.kept())[chosen], 0 if order > 0 else math.inf)
        sure = _unbounded_norm(Split(sizes, exponent), order)
        norm = norm.mended(doubtful, sure)
    return norm


def _norm_of_powers(s: Shard, order: float, dtype: torch.dtype) -> Plan:
    """The norm of the shards' norms, which cross in the widest dtype.

    If one may leave even that range, each also crosses with its exponent apart.
    """
    x = s.x
    if order < 0 and needs_gradient(x):  # an infinity adds nothing, even on its own
        x = torch.where(x.isinf(), x.detach(), x)

    def plain(norms: Tensor) -> Tensor:
        result: Tensor = ops.vector_norm(norms.detach(), order, [0])
        if not needs_gradient(norms):
            return result
        # An infinite norm is the result, and has a slope of 1, not NaN.
        decides = (norms == math.inf) & (result == math.inf)
        nested = ops.vector_norm(torch.where(decides, norms.detach(), norms), order, [0])
        slopes = (
            (nested, torch.ones_like(result)),
            (norms, decides),
            (s.fold(ops.vector_norm, s.x, 1), nan_slopes(result)),
        )
        return with_slopes(result, *slopes)

    def merge(rounded: Tensor, *parts: Tensor) -> Sequence[Tensor]:
        if not parts:
            return [plain(rounded).to(dtype)]
        norms = Split(*parts)
        outside = norms.is_outside(rounded.dtype)
        if not may_hold(outside):
            return [plain(rounded).to(dtype)]
        whole = _unbounded_norm(norms.map(lambda part: part.movedim(0, -1)), order)
        ratios = Split(norms.fraction / whole.fraction, norms.exponent - whole.exponent)
        sure = with_slopes(
            whole.rounded(), (rounded, ratios.power(order - 1).zeroed(norms.fraction == 0))
        )
        # A zero, an infinity or a NaN may decide the result. Then any size does for the others.
        is_sure = ops.any(outside, 0) & (whole.fraction > 0) & whole.fraction.isfinite()
        moderate = with_slopes(rounded.masked_fill(outside, 1), (rounded, torch.ones_like(rounded)))
        return [torch.where(is_sure, sure, plain(moderate)).to(dtype)]

    rounded = s.fold(ops.vector_norm, x, order, dtype=widest(x))
    if accumulator(x.dtype) != widest(x) and abs(order) >= _STEEP:
        return [rounded], merge
    return [rounded, *_own_norm(s, rounded.detach(), order)], merge


def plan_norm(s: Shard) -> Plan:
    order, given = s.own.get("ord", 2), s.own.get("dtype")
    dtype = ops.vector_norm(s.x.new_empty(1), dtype=given).dtype
    if order not in (0, 1) and not math.isinf(order):
        return _norm_of_powers(s, order, dtype)
    local = s.fold(ops.vector_norm, s.x, order, dtype=accumulator(given or s.x.dtype))
    if order in (0, 1):
        return [local], lambda norms: [ops.sum(norms, 0).to(dtype)]
    sizes = s.x.to(accumulator(given or s.x.dtype)).abs() if needs_gradient(s.x) else s.x
    states, merge = plan_extreme(s, ops.amax if order > 0 else ops.amin, sizes, local)
    return states, lambda *gathered: [merge(*gathered)[0].to(dtype)]
