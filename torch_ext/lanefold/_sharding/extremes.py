"""The plans of sharded extremes, and of their positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.shard import Plan, Shard, by_rank
from lanefold._sharding.split import widest
from lanefold._sharding.states import (
    counted,
    needs_gradient,
    with_slopes,
)
from lanefold._transfer import to_device


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a != a)


def plan_extreme(s: Shard, op: Any, x: Tensor, local: Tensor) -> Plan:
    """Tied elements share a gradient evenly, wherever they lie, so each shard counts its own."""
    states = [local]
    if needs_gradient(x, *([] if s.initial is None else [s.initial])):
        kept = s.spread(local.detach())
        ties = x == kept if s.selection.get("ignore_nan") else _same(x, kept)
        states.append(ops.sum(ties, s.dims, where=s.selection.get("where")))

    def merge(extremes: Tensor, counts: Tensor | None = None) -> Sequence[Tensor]:
        # The operator checks the initial value's range, more strictly if a mask could expose it.
        mask = extremes.new_ones((), dtype=torch.bool) if s.selects else None
        seed = None if s.initial is None else s.initial.detach()
        result = op(extremes.detach(), [0], initial=seed, where=mask)
        if counts is None:
            return [result]
        extremes = s.after_initial(extremes)
        counts = s.after_initial(counts, counts.new_ones(())) * _same(extremes, result)
        return [
            with_slopes(result, (extremes, counts.to(widest(result)) / counts.sum(0).clamp_min(1)))
        ]

    return states, merge


def plan_extremes(s: Shard) -> Plan:
    if s.name != "aminmax":
        op = ops.amax if s.name.endswith("max") else ops.amin
        return plan_extreme(s, op, s.x, s.fold(op, s.x))
    low, high = (
        plan_extreme(s, op, s.x, local)
        for op, local in zip((ops.amin, ops.amax), s.fold(ops.aminmax, s.x), strict=True)
    )
    half = len(low[0])
    return [*low[0], *high[0]], lambda *states: [*low[1](*states[:half]), *high[1](*states[half:])]


def plan_position(s: Shard) -> Plan:
    op = ops.max.dim if s.name.endswith("max") else ops.min.dim
    if s.name.startswith("arg"):
        getattr(ops, s.name)(s.x.new_empty(1))  # which refuses bool
    box = [[s.x.shape[d] for d in s.dims], s.starts or [0] * len(s.dims)]

    def merge(values: Tensor, places: Tensor, boxes: Tensor) -> Sequence[Tensor]:
        sizes, starts = boxes.clone().unbind(1)
        if s.starts is None:
            k = s.dims.index(s.sharded)
            starts[:, k] = ops.cumsum(sizes[:, k], 0, exclusive=True)
        found, rest, overall, stride = (
            places >= 0,
            places,
            torch.zeros_like(places),
            counted(1, places),
        )
        for k in reversed(range(len(s.dims))):
            size = by_rank(sizes[:, k].clamp_min(1), places)
            overall += (rest % size + by_rank(starts[:, k], places)) * stride
            rest, stride = rest // size, stride * (starts[:, k] + sizes[:, k]).max()
        # Of several dims, a later rank may hold an earlier position.
        overall, order = overall.masked_fill(~found, -1).sort(dim=0, stable=True)
        value, winner = op(values.gather(0, order), [0], initial=s.initial, where=overall >= 0)
        place = overall.gather(0, winner.clamp_min(0)[None])[0].masked_fill(winner < 0, -1)
        return [place] if s.name.startswith("arg") else [value, place]

    x = s.x.detach() if s.name.startswith("arg") else s.x
    return [*s.fold(op, x), to_device(torch.tensor(box), s.x.device)], merge
