"""Sharded reductions. Each rank reduces its shard to states, and all reduce those in rank order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor
from lanefold._library import ops
from lanefold._sharding.exchange import Ranks, describe, gather_for_reduction
from lanefold._sharding.states import (
    accumulator,
    cast,
    counted,
    needs_gradient,
    scaled,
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

    def count(self) -> Tensor:
        if not self.selects:
            return counted(math.prod(self.x.shape[d] for d in self.dims), self.x)
        kept = (
            self.x == self.x
            if self.selection.get("ignore_nan")
            else self.x.new_ones((), dtype=torch.bool)
        )
        count: Tensor = ops.sum(
            kept.expand(self.x.shape), self.dims, where=self.selection.get("where")
        )
        return count

    def after_initial(self, stacked: Tensor, first: Tensor | None = None) -> Tensor:
        """The states behind the initial value, or behind `first` in its stead."""
        if self.initial is None:
            return stacked
        first = self.initial if first is None else first
        return torch.cat([first.to(stacked).expand(1, *stacked.shape[1:]), stacked])


def _by_rank(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1)) if values.dim() == 1 else values


def _sum(s: _Shard) -> Plan:
    x, dtype = cast(s.name, s.x, s.own.get("dtype"))
    total = s.fold(ops.nansum if s.name == "nansum" else ops.sum, x, dtype=accumulator(dtype))
    if s.name == "mean":
        return [total, s.count()], lambda totals, counts: [
            (ops.sum(totals, 0) / ops.sum(counts, 0)).to(dtype)
        ]
    return [total], lambda totals: [
        ops.sum(totals, 0, initial=s.initial, dtype=totals.dtype).to(dtype)
    ]


def _product(s: _Shard) -> Plan:
    x, dtype = cast("prod", s.x, s.own.get("dtype"))
    if not (dtype.is_floating_point or dtype.is_complex):
        return [s.fold(ops.prod, x, dtype=dtype)], lambda parts: [
            ops.prod(parts, 0, initial=s.initial, dtype=dtype)
        ]

    def merge(fractions: Tensor, exponents: Tensor) -> Sequence[Tensor]:
        factors = s.after_initial(fractions).detach()
        exponents = s.after_initial(exponents, exponents.new_zeros(())).real
        places = torch.arange(len(factors), device=x.device).view(-1, *[1] * (factors.dim() - 1))

        def all_but(place: int) -> Tensor:
            kept = places != place
            fraction, exponent = ops._split_prod(factors, [0], dtype=widest(factors), where=kept)
            return scaled(fraction, exponent.real + ops.sum(exponents, 0, where=kept))

        result, slopes = all_but(-1), []
        if needs_gradient(x):
            local = s.fold(ops.prod, x, dtype=accumulator(dtype))
            slopes.append((local, all_but(s.rank + (s.initial is not None))))
        if s.initial is not None and needs_gradient(s.initial):
            slopes.append((s.initial.to(result).expand(result.shape), all_but(0)))
        return [with_slopes(result, *slopes).to(dtype)]

    return s.fold(ops._split_prod, x.detach(), dtype=accumulator(dtype)), merge


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a != a)


def _extreme(s: _Shard, op: Any, x: Tensor, local: Tensor) -> Plan:
    """Tied elements share a gradient evenly, wherever they lie, so each shard counts its own."""
    states = [local]
    if needs_gradient(x, *([] if s.initial is None else [s.initial])):
        kept = local.detach()[tuple(None if d in s.dims else slice(None) for d in range(x.dim()))]
        ties = x == kept if s.selection.get("ignore_nan") else _same(x, kept)
        states.append(ops.sum(ties, s.dims, where=s.selection.get("where")))

    def merge(extremes: Tensor, counts: Tensor | None = None) -> Sequence[Tensor]:
        extremes = s.after_initial(extremes)
        result = op(extremes.detach(), [0])
        if counts is None:
            return [result]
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

    def merge(spreads: Tensor, means: Tensor, counts: Tensor) -> Sequence[Tensor]:
        counts = _by_rank(counts, means).expand_as(means).to(means.dtype)
        spreads, means, count = (
            spreads.where(counts > 0, 0),
            means.where(counts > 0, 0),
            counts.sum(0),
        )
        pivot = means.detach().gather(0, counts.argmax(0, keepdim=True)).nan_to_num(0, 0, 0)
        gaps = (means - pivot).where(counts > 0, 0)
        offset = (gaps * (counts / count.clamp_min(1))).sum(0)
        terms = torch.stack([spreads, gaps - offset]) * counts.sqrt()
        sizes = terms.detach()
        unit = sizes.abs().amax((0, 1)).clamp_min(torch.finfo(sizes.dtype).tiny)
        norm = ops.vector_norm(sizes / unit, 2, [0, 1]) * unit
        if needs_gradient(terms):
            norm = with_slopes(norm, (terms, (sizes / norm).where(norm != 0, 0)))
        std = norm / (count - correction).clamp_min(0).where(count > 0, 0).sqrt()
        results = (
            std if s.name.startswith("std") else std * std,
            (pivot[0] + offset).where(count > 0, math.nan),
        )
        return [result.to(s.x.dtype) for result in results[: 1 + s.name.endswith("mean")]]

    return [
        *s.fold(ops._std_mean, s.x, keepdim=False, correction=0, dtype=widest(s.x)),
        s.count(),
    ], merge


def _nested(parts: Tensor, fold: Callable[[Tensor], Tensor]) -> Tensor:
    """Folds log-sums or norms. An infinite one is the result, and has a slope of 1, not NaN."""
    if not needs_gradient(parts):
        return fold(parts)
    decides = (parts == math.inf) & (fold(parts.detach()) == math.inf)
    result = fold(torch.where(decides, parts.detach(), parts))
    return with_slopes(result, (result, torch.ones_like(result)), (parts, decides))


def _log_sum(s: _Shard) -> Plan:
    dtype = ops.logsumexp(s.x.new_empty(0), [0]).dtype
    local = s.fold(ops.logsumexp, s.x.to(accumulator(dtype)))
    return [local], lambda parts: [
        _nested(parts, partial(ops.logsumexp, dim=[0], initial=s.initial)).to(dtype)
    ]


def _truth(s: _Shard) -> Plan:
    op = getattr(ops, s.name)
    return [s.fold(op, s.x)], lambda truths: [op(truths, [0])]


def _norm(s: _Shard) -> Plan:
    order, given = s.own.get("ord", 2), s.own.get("dtype")
    dtype = ops.vector_norm(s.x.new_empty(1), dtype=given).dtype
    x = s.x
    if -math.inf < order < 0 and needs_gradient(x):  # an infinity adds nothing, even on its own
        x = torch.where(x.isinf(), x.detach(), x)
    local = s.fold(ops.vector_norm, x, order, dtype=accumulator(given or x.dtype))
    if order in (0, 1):
        return [local], lambda norms: [ops.sum(norms, 0).to(dtype)]
    if not math.isinf(order):
        return [local], lambda norms: [
            _nested(norms, partial(ops.vector_norm, ord=order, dim=[0])).to(dtype)
        ]
    sizes = s.x.to(accumulator(given or s.x.dtype)).abs() if needs_gradient(s.x) else s.x
    states, merge = _extreme(s, ops.amax if order > 0 else ops.amin, sizes, local)
    return states, lambda *gathered: [merge(*gathered)[0].to(dtype)]


_PLANS: dict[str, Callable[[_Shard], Plan]] = {
    **dict.fromkeys(("sum", "nansum", "mean"), _sum),
    **dict.fromkeys(("amax", "amin", "aminmax"), _extremes),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _position),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _moments),
    **dict.fromkeys(("any", "all"), _truth),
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
            first = seed.expand(shape).squeeze(dims) if keepdim else seed.expand(shape)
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
