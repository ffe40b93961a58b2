"""Sharded reductions. Each rank reduces its shard to states, and all reduce those in rank order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor, check_storage
from lanefold._library import ops
from lanefold._sharding.exchange import Ranks, describe, gather_for_reduction
from lanefold._sharding.states import (
    SHRUNK,
    Split,
    accumulator,
    broadcast,
    cast,
    counted,
    is_guarded,
    needs_gradient,
    scaled,
    shrunk_total,
    unless_overflowed,
    widest,
    with_slopes,
)
from lanefold._transfer import to_device
from lanefold._types import MinMax, ValuesIndices

# This shard's states, and the way from everyone's to the results.
Plan = tuple[Sequence[Tensor], Callable[..., Sequence[Tensor]]]


@dataclass
class _Shard:
    name: str
    x: Tensor
    dims: list[int]  # rising
    sharded: int
    rank: int
    starts: Sequence[int] | None  # of the shard in each folded dim, if they are known
    initial: Tensor | None
    selection: dict[str, Any]
    selects: bool  # on every rank; an empty shard has a mask of its own
    own: dict[str, Any]

    def fold(self, op: Any, x: Tensor, *args: Any, **keywords: Any) -> Any:
        return op(x, *args, dim=self.dims, **self.selection, **keywords)

    def spread(self, y: Tensor) -> Tensor:
        """A value for each line, in a shape that broadcasts to the shard."""
        return y[tuple(None if d in self.dims else slice(None) for d in range(self.x.dim()))]

    def kept(self) -> Tensor:
        kept: Tensor = self.selection.get("where", self.x.new_ones((), dtype=torch.bool))
        return kept & (self.x == self.x) if self.selection.get("ignore_nan") else kept

    def count(self) -> Tensor:
        if not self.selects:
            return counted(math.prod(self.x.shape[d] for d in self.dims), self.x)
        count: Tensor = ops.sum(self.kept().expand(self.x.shape), self.dims)
        return count

    def after_initial(self, stacked: Tensor, first: Tensor | None = None) -> Tensor:
        """The states behind the initial value, or behind `first` in its stead."""
        if self.initial is None:
            return stacked
        first = self.initial if first is None else first
        return torch.cat([broadcast(first.to(stacked), (1, *stacked.shape[1:])), stacked])


def _by_rank(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1)) if values.dim() == 1 else values


def _sum(s: _Shard) -> Plan:
    x, dtype = cast(s.name, s.x, s.own.get("dtype"))
    fold = partial(s.fold, ops.nansum if s.name == "nansum" else ops.sum, dtype=accumulator(dtype))
    total = fold(x)

    def merge(totals: Tensor, shrunk: Tensor | None = None) -> Sequence[Tensor]:
        result = ops.sum(totals, 0, initial=s.initial, dtype=totals.dtype)
        if shrunk is not None:
            first = None if s.initial is None else s.initial.detach() * SHRUNK
            result = unless_overflowed(result, lambda: ops.sum(shrunk, 0, initial=first))
        return [result.to(dtype)]

    if not is_guarded(total):
        return [total], merge
    return [total, shrunk_total(total, x, fold)], merge


def _mean(s: _Shard) -> Plan:
    """Totals keep every digit. Where one overflows, the shards' own means take their place."""
    dtype = ops.mean(s.x.new_empty(0), dtype=s.own.get("dtype")).dtype
    wide = accumulator(torch.promote_types(s.x.dtype, dtype))
    total, count = s.fold(ops.sum, s.x, dtype=wide), s.count()
    mean = total.detach() / count
    if not (total.is_cpu and total.isfinite().all()):
        x = s.x.detach().to(wide) if wide.is_complex else s.x.detach()
        parts = [
            s.fold(ops._std_mean, part, keepdim=False, correction=0, dtype=wide.to_real())[1]
            for part in ((x.real, x.imag) if wide.is_complex else (x,))
        ]
        mean = mean.where(mean.isfinite(), torch.complex(*parts) if wide.is_complex else parts[0])

    def merge(totals: Tensor, means: Tensor, counts: Tensor) -> Sequence[Tensor]:
        counts = _by_rank(counts, totals).to(widest(totals).to_real())
        count = ops.sum(counts, 0)
        plain = ops.sum(totals.detach(), 0, dtype=widest(totals)) / count
        weighted = ops.sum(means * (counts / count), 0, where=counts != 0)
        result = plain.where(plain.isfinite() | (count == 0), weighted)
        return [
            with_slopes(result, (totals, (1 / count.clamp_min(1)).expand(totals.shape))).to(dtype)
        ]

    return [total, mean, count], merge


def _product_of_others(s: _Shard, x: Tensor) -> Split:
    """For each element, that of the rest of its line in this shard, or 0 if it is left out."""
    kept, last = s.kept(), list(range(-len(s.dims), 0))
    moved = x.detach().where(kept, 1).movedim(s.dims, last)
    lines = moved.flatten(last[0])

    def side(reverse: bool) -> Split:
        parts = ops._unbounded_recurrence(
            lines,
            torch.zeros_like(lines),
            -1,
            None,
            x.new_ones(()),
            reverse=reverse,
            exclusive=True,
        )
        fraction, exponent = (part.view(moved.shape).movedim(last, s.dims) for part in parts)
        return Split(fraction.where(kept, 0), exponent.real)

    return side(False).times(side(True))


def _product(s: _Shard) -> Plan:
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
            fraction, exponent = ops._split_prod(factors, [0], where=kept)
            if zeros is not None and place == own:  # a zero stops an infinity, as in one process
                stops = s.after_initial(zeros, zeros.new_zeros(())) | (factors == 0)
                fraction = fraction.masked_fill(ops.any(stops, 0, where=kept), 0)
            exponent = exponent.real + ops.sum(exponents, 0, where=kept)
            return Split(s.spread(fraction), s.spread(exponent))

        own = s.rank + (s.initial is not None)
        result, slopes = scaled(*all_but(-1)), []
        if zeros is not None:
            wide = x.to(accumulator(dtype))
            slopes.append((wide, _product_of_others(s, wide).times(all_but(own))))
        if s.initial is not None and needs_gradient(s.initial):
            slopes.append(
                (s.spread(broadcast(s.initial.to(result), factors.shape[1:])), all_but(0))
            )
        return [with_slopes(result, *slopes).to(dtype)]

    states = s.fold(ops._split_prod, x.detach(), dtype=accumulator(dtype))
    zeros = [ops.any((x == 0) & s.kept(), s.dims)] if needs_gradient(x) else []
    return [*states, *zeros], merge


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a != a)


def _extreme(s: _Shard, op: Any, x: Tensor, local: Tensor) -> Plan:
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


def _extremes(s: _Shard) -> Plan:
    if s.name != "aminmax":
        op = ops.amax if s.name.endswith("max") else ops.amin
        return _extreme(s, op, s.x, s.fold(op, s.x))
    low, high = (
        _extreme(s, op, s.x, local)
        for op, local in zip((ops.amin, ops.amax), s.fold(ops.aminmax, s.x), strict=True)
    )
    half = len(low[0])
    return [*low[0], *high[0]], lambda *states: [*low[1](*states[:half]), *high[1](*states[half:])]


def _position(s: _Shard) -> Plan:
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
            size = _by_rank(sizes[:, k].clamp_min(1), places)
            overall += (rest % size + _by_rank(starts[:, k], places)) * stride
            rest, stride = rest // size, stride * (starts[:, k] + sizes[:, k]).max()
        # Of several dims, a later rank may hold an earlier position.
        overall, order = overall.masked_fill(~found, -1).sort(dim=0, stable=True)
        value, winner = op(values.gather(0, order), [0], initial=s.initial, where=overall >= 0)
        place = overall.gather(0, winner.clamp_min(0)[None])[0].masked_fill(winner < 0, -1)
        return [place] if s.name.startswith("arg") else [value, place]

    x = s.x.detach() if s.name.startswith("arg") else s.x
    return [*s.fold(op, x), to_device(torch.tensor(box), s.x.device)], merge


def _moments(s: _Shard) -> Plan:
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
        counts = _by_rank(counts, means).expand_as(means).to(means.dtype)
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
            pairs.append((s.fold(ops.sum, s.x), _nan_slopes(first).where(sloped, 0)))
        results = (
            with_slopes(first, *pairs),
            with_slopes(((pivot[0] + offset) * unit).where(count > 0, math.nan), (means, shares)),
        )
        return [result.to(s.x.dtype) for result in results[: 1 + s.name.endswith("mean")]]

    return [spread, mean, rest, s.count()], merge


def _nan_slopes(result: Tensor) -> Tensor:
    """Through a sum, these make every gradient NaN if the result is, as one process does."""
    return result.detach().where(result.isnan(), 0)


def _log_sum(s: _Shard) -> Plan:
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
        slopes = (s.after_initial(parts), shares), (s.fold(ops.sum, x), _nan_slopes(result))
        return [with_slopes(result, *slopes).to(dtype)]

    return [local, largest, rest], merge


def _truth(s: _Shard) -> Plan:
    op = getattr(ops, s.name)
    return [s.fold(op, s.x)], lambda truths: [op(truths, [0])]


def _norm_of_powers(s: _Shard, order: float, dtype: torch.dtype) -> Plan:
    """The norm of the shards' norms, which cross in the widest dtype so that none overflows."""
    x = s.x
    if order < 0 and needs_gradient(x):  # an infinity adds nothing, even on its own
        x = torch.where(x.isinf(), x.detach(), x)

    def merge(norms: Tensor) -> Sequence[Tensor]:
        result = ops.vector_norm(norms.detach(), order, [0])
        if not needs_gradient(norms):
            return [result.to(dtype)]
        # An infinite norm is the result, and has a slope of 1, not NaN.
        decides = (norms == math.inf) & (result == math.inf)
        nested = ops.vector_norm(torch.where(decides, norms.detach(), norms), order, [0])
        slopes = (
            (nested, torch.ones_like(result)),
            (norms, decides),
            (s.fold(ops.vector_norm, x, 1), _nan_slopes(result)),
        )
        return [with_slopes(result, *slopes).to(dtype)]

    return [s.fold(ops.vector_norm, x, order, dtype=widest(x))], merge


def _norm(s: _Shard) -> Plan:
    order, given = s.own.get("ord", 2), s.own.get("dtype")
    dtype = ops.vector_norm(s.x.new_empty(1), dtype=given).dtype
    if order not in (0, 1) and not math.isinf(order):
        return _norm_of_powers(s, order, dtype)
    local = s.fold(ops.vector_norm, s.x, order, dtype=accumulator(given or s.x.dtype))
    if order in (0, 1):
        return [local], lambda norms: [ops.sum(norms, 0).to(dtype)]
    sizes = s.x.to(accumulator(given or s.x.dtype)).abs() if needs_gradient(s.x) else s.x
    states, merge = _extreme(s, ops.amax if order > 0 else ops.amin, sizes, local)
    return states, lambda *gathered: [merge(*gathered)[0].to(dtype)]


_PLANS: dict[str, Callable[[_Shard], Plan]] = {
    **dict.fromkeys(("sum", "nansum"), _sum),
    **dict.fromkeys(("amax", "amin", "aminmax"), _extremes),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _position),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _moments),
    **dict.fromkeys(("any", "all"), _truth),
    "mean": _mean,
    "prod": _product,
    "logsumexp": _log_sum,
    "vector_norm": _norm,
}


def reduce(
    name: str,
    ranks: Ranks,
    x: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    starts: Sequence[int] | None = None,
    initial: Tensor | complex | None = None,
    where: Tensor | None = None,
    ignore_nan: bool = False,
    **own: Any,
) -> Any:
    """The whole result. The first of `dim` is sharded, unless `starts` locates the shard."""
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    seed = None if initial is None else as_tensor(initial)
    shape: list[int] = []

    def local() -> Plan:
        if x.dim() == 0:
            raise ValueError(f"{name}(): a 0-d tensor has no dim to shard")
        check_storage(x)
        if seed is not None:  # the operator itself checks its dtype
            checked = ops.amax if name in ("max", "min") else getattr(ops, name)
            checked(x.new_empty(0), initial=seed.new_zeros(()), **own)
        shape[:] = ops.sum(x.to("meta"), given, keepdim).shape
        dims = sorted(d % x.dim() for d in given)
        selection: dict[str, Any] = {"ignore_nan": True} if ignore_nan else {}
        if where is not None or x.numel() == 0:  # with a mask, no elements give the identity
            selection["where"] = x.new_ones((), dtype=torch.bool) if where is None else where
        first = seed
        if seed is not None and seed.dim() > 0:
            first = broadcast(seed, shape).squeeze(dims if keepdim else ())
        located = starts and [starts[d] for d in dims]
        return _PLANS[name](
            _Shard(
                name,
                x,
                dims,
                given[0] % x.dim(),
                ranks.rank,
                located,
                first,
                selection,
                where is not None or ignore_nan,
                own,
            )
        )

    call = describe(
        name, x, given, keepdim=keepdim, initial=seed, where=where, ignore_nan=ignore_nan, **own
    )
    states, merge = ranks.agreed(call, x.device, local)
    results = [result.reshape(shape) for result in merge(*gather_for_reduction(ranks, *states))]
    if len(results) == 1:
        return results[0]
    return (
        MinMax(*results)
        if name == "aminmax"
        else ValuesIndices(*results)
        if name in ("max", "min")
        else tuple(results)
    )
