"""Sharded extremes with their positions.

A position means nothing to another rank until the shards' lengths are known, so it cannot hide in
an opaque state. An extreme loses nothing in its results, though, and so those serve as its states.
The operator itself merges them, and this file only makes the positions count along the whole dim.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.exchange import GatherForReduction, GatherForScan, Ranks
from lanefold._table import OPERATORS, Operator, resolve
from lanefold._transfer import to_device


def _by_rank(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def _whole_positions(positions: Tensor, sizes: Tensor, starts: Tensor) -> Tensor:
    """Row-major positions in each rank's box of the folded dims, as positions in the whole."""
    whole, rest, stride = torch.zeros_like(positions), positions, positions.new_ones(())
    for size, start in reversed([*zip(sizes.unbind(1), starts.unbind(1), strict=True)]):
        span = _by_rank(size.clamp_min(1), positions)
        whole += (rest % span + _by_rank(start, positions)) * stride
        rest, stride = rest // span, stride * (start + size).max()
    return whole.masked_fill(positions < 0, -1)


def reduce(
    row: Operator,
    ranks: Ranks,
    x: Tensor,
    dims: Sequence[int],
    starts: Sequence[int] | None,
    options: dict[str, Any],
    fold_shard: Callable[[Operator, Tensor | None], Sequence[Tensor]] | None = None,
) -> Any:
    """The arguments are those of `folds.fold`.

    If `x` only stands for the elements, `fold_shard` reduces them with a given row and mask.
    """
    both = next(r for r in OPERATORS.values() if r.fold == row.fold and r.result_type)
    if row.result_type is None:  # which returns only positions
        x = x.detach()
    where = options.get("where")
    if x.numel() == 0 and where is None:  # With a mask, no elements give -1.
        where = x.new_ones((), dtype=torch.bool)
    options = options | {"where": where}
    rising = resolve(row.plain, x, dims, **options).dims
    box = torch.tensor([[x.shape[d] for d in rising], [starts[d] if starts else 0 for d in rising]])
    no_initial = options | {"initial": None}
    states = fold_shard(both, where) if fold_shard else both.plain(x, dims, **no_initial)
    values, positions, boxes = GatherForReduction.apply(ranks, *states, to_device(box, x.device))
    sizes, begins = boxes.clone().unbind(1)
    if starts is None:
        k = rising.index(dims[0] % x.dim())
        begins[:, k] = ops.cumsum(sizes[:, k], 0, exclusive=True)
    # Of several dims, a later rank may hold an earlier position.
    positions, order = _whole_positions(positions, sizes, begins).sort(dim=0, stable=True)
    value, winner = both.plain(
        values.gather(0, order), [0], initial=options.get("initial"), where=positions >= 0
    )
    position = positions.gather(0, winner.clamp_min(0)[None])[0].masked_fill(winner < 0, -1)
    return row.packed([value, position] if row.result_type else [position])


def scan(
    row: Operator,
    ranks: Ranks,
    x: Tensor,
    dim: int,
    *,
    initial: Tensor | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    **options: Any,
) -> Any:
    """As `reduce`. A row that returns no positions has ``indices=False`` among the options."""
    path = {"reverse": reverse, **options}
    *results, extreme = row.state(x, dim, None, reset, return_state=True, **path)
    first = row.state(x.detach().narrow(dim, 0, 0), dim, initial, return_state=True, **path)[-1]
    states = [extreme]
    if row.returns_positions:
        # An empty shard wins only if all before it is the identity, and means the last of that.
        last = torch.full_like(extreme, reverse - 1, dtype=torch.int64)
        if x.shape[dim] > 0:
            last = results[1].select(dim, 0 if reverse else -1).clone()
        states += [last, last.new_full((), x.shape[dim])]
    del results  # They are as large as the shard.
    if reset is not None:
        states.append(ops.any(reset.expand(x.shape), dim))
    first, extremes, *gathered = GatherForScan.apply(ranks, 1, first, *states)
    resets = None if reset is None else ranks.earlier(gathered.pop(), reverse)
    *running, carry = row.state(
        ranks.earlier(extremes, reverse), 0, first, resets, return_state=True, **options
    )
    results = row.plain(x, dim, carry, reset, exclusive=exclusive, **path)
    if not row.returns_positions:
        return results

    (values, indices), winners, (lasts, lengths) = results, running[1], gathered
    starts, total = ops.cumsum.state(lengths, 0, exclusive=True, return_state=True)
    carried = indices.new_full(carry.shape, -1)
    if len(winners) > 0:
        positions = ranks.earlier(lasts + _by_rank(starts, lasts), reverse)
        carried = positions.gather(0, winners[-1:].clamp_min(0))[0]
        carried = carried.masked_fill((winners[-1] < 0) | (carried == total), -1)
    carried = carried.unsqueeze(dim)
    if reset is not None:  # An exclusive scan shows the identity at a reset.
        carried = carried.masked_fill(reset, -1)
    return row.packed([values, torch.where(indices < 0, carried, indices + starts[ranks.rank])])
