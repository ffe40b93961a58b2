"""One rank's part of a reduction, as every plan sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.states import (
    broadcast,
    counted,
)

# This shard's states, and the way from everyone's to the results.
Plan = tuple[Sequence[Tensor], Callable[..., Sequence[Tensor]]]


@dataclass
class Shard:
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

    def rows(self, x: Tensor) -> Tensor:
        """A tensor that broadcasts to the shard, with the folded dims as one, which is last."""
        return x.expand(self.x.shape).movedim(self.dims, self._last).flatten(self._last[0])

    def from_rows(self, rows: Tensor) -> Tensor:
        sizes = [self.x.shape[d] for d in self.dims]
        return torch.unflatten(rows, -1, sizes).movedim(self._last, self.dims)

    @property
    def _last(self) -> list[int]:
        return list(range(-len(self.dims), 0))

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


def by_rank(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1)) if values.dim() == 1 else values


def nan_slopes(result: Tensor) -> Tensor:
    """Through a sum, these make every gradient NaN if the result is, as one process does."""
    return result.detach().where(result.isnan(), 0)
