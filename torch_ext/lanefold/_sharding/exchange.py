"""What passes between ranks: a check that they agree, and then each one's states."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lanefold._library import ops


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Each row of dim 0 of all the tensors as bytes, with each tensor's aligned for any dtype."""
    # `contiguous` would leave a single element its stride, which a view as bytes refuses.
    dense = [x.resolve_conj().clone(memory_format=torch.contiguous_format) for x in tensors]
    rows = [x.view(-1).view(torch.uint8).view(len(x), x[0].nbytes) for x in dense]
    return torch.cat([torch.constant_pad_nd(row, (0, -row.shape[1] % 16)) for row in rows], 1)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split([x.nbytes + -x.nbytes % 16 for x in like], 1)
    return [
        part[:, : x.nbytes].contiguous().view(-1).view(x.dtype).view(len(packed), *x.shape)
        for part, x in zip(parts, like, strict=True)
    ]


@dataclass
class Ranks:
    """Those that share the folded dims of one call: a group, or one for each of a mesh's dims."""

    groups: Sequence[Any]
    unchecked: bool  # whether the ranks have yet to compare their calls
    call: str = "a call"

    def __post_init__(self) -> None:
        if any(dist.get_rank(group) < 0 for group in self.groups):
            raise ValueError("this rank is not in the group")

    @property
    def rank(self) -> int:
        rank = 0
        for group in self.groups:
            rank = rank * dist.get_world_size(group) + dist.get_rank(group)
        return rank

    @property
    def size(self) -> int:
        return math.prod(map(dist.get_world_size, self.groups))

    @property
    def names(self) -> list[str]:
        return [(group or dist.group.WORLD).group_name for group in self.groups]  # type: ignore[union-attr]

    def earlier(self, stacked: Tensor, reverse: bool) -> Tensor:
        """The entries of the ranks that come before this one, in the direction of travel."""
        return stacked[self.rank + 1 :].flip(0) if reverse else stacked[: self.rank]

    def gather_rows(self, rows: Tensor) -> Tensor:
        for group in reversed(self.groups):
            gathered = rows.new_empty(dist.get_world_size(group), *rows.shape)
            dist.all_gather(list(gathered), rows, group)
            rows = gathered.flatten(0, 1)
        return rows

    def gather(self, *states: Tensor) -> list[Tensor]:
        """Every rank's states, stacked, with no gradient."""
        self.compare(states[0].device)
        return _unpack(self.gather_rows(_pack([x.detach()[None] for x in states])), states)

    def swap_rows(self, rows: Tensor) -> Tensor:
        """Sends row k to rank k, and returns the row from each rank."""
        rows = rows.view(*map(dist.get_world_size, self.groups), -1)
        for dim, group in enumerate(self.groups):
            sent = rows.movedim(dim, 0).contiguous()
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=group)
            rows = received.movedim(0, dim)
        return rows.flatten(0, -2)

    def compare(self, device: torch.device, cause: Exception | None = None) -> None:
        """Raises on every rank if the calls differ, or if only some have failed with `cause`."""
        if not self.unchecked:
            return
        self.unchecked = False
        call = self.call if cause is None else f"{self.call}, which raised {cause!r}"
        digest = torch.tensor(
            [list(hashlib.sha256(call.encode()).digest()[:8])], dtype=torch.uint8, device=device
        )
        if bool((self.gather_rows(digest) == digest).all()):
            return
        text = call.encode()[:1000].ljust(1000)
        calls = self.gather_rows(
            torch.tensor([list(text)], dtype=torch.uint8, device=device)
        ).tolist()
        lines = [
            f"rank {k}: {bytes(row).decode(errors='replace').rstrip()}"
            for k, row in enumerate(calls)
        ]
        raise ValueError("\n  ".join(["the shards do not fit together:", *lines])) from cause

    def describe(self, name: str, x: Tensor, dims: Sequence[Any], **others: object) -> None:
        """Notes what the ranks' calls must have in common. The first of `dims` is sharded."""
        if not dims or not all(isinstance(dim, int) for dim in dims):
            raise TypeError(
                f"{name}(): dim must name the sharded dim, but is {dims[0] if dims else ()}"
            )
        if x.dim() == 0:
            raise ValueError(f"{name}(): a 0-d tensor has no dim to shard")
        if self.unchecked:
            dims = [dim + x.dim() if dim < 0 else dim for dim in dims]
            shape = ", ".join("*" if d == dims[0] else str(size) for d, size in enumerate(x.shape))
            given = [("x", x), ("dims", dims), *sorted(others.items())]
            texts = [f"{key} {_text(value)}" for key, value in given if value is not None]
            self.call = f"{name} over ({shape}) with {', '.join(texts)}"


def _text(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"= {value}"
    if needs_gradient(value):
        return f"of {value.dtype} with grad"
    return f"of {value.dtype}" + (f" = {value.item()}" if value.dim() == 0 and value.is_cpu else "")


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


class GatherForReduction(torch.autograd.Function):
    """Every rank's states, stacked. All ranks get the same gradient, so none is exchanged."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, *states: Tensor) -> tuple[Tensor, ...]:
        ctx.rank = ranks.rank
        return tuple(ranks.gather(*states))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_graph()
        return None, *(g[ctx.rank] for g in gradients)


class GatherForScan(torch.autograd.Function):
    """The first `count` tensors are initial values, which pass through, and the rest are stacked.

    Each rank must use the former, and so joins the exchange of the backward pass even if it has no
    use for any state.
    """

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.count = ranks, count
        return *(x.clone() for x in tensors[:count]), *ranks.gather(*tensors[count:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_graph()
        # Each rank has used the states of others, and so has a part of their gradients.
        wanted = ctx.needs_input_grad[2:]
        rows = [g.expand(ctx.ranks.size, *g.shape) for g in gradients[: ctx.count]]
        sent = [*compress([*rows, *gradients[ctx.count :]], wanted)]
        received = _unpack(ctx.ranks.swap_rows(_pack(sent)), [g[0] for g in sent])
        return None, None, *(ops.sum(received.pop(0), 0) if want else None for want in wanted)


def _refuse_graph() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("a fold along a sharded dim does not take create_graph=True")


def _gather_by_name(tensors: Sequence[Tensor], groups: Sequence[str]) -> list[Tensor]:
    c10d: Any = dist.distributed_c10d
    return Ranks([*map(c10d._resolve_process_group, groups)], False).gather(*tensors)


# The scans in csrc/ops/shards.h make their further exchanges through this.
_library = torch.library.Library("lanefold", "FRAGMENT")
_library.define("_gather(Tensor[] tensors, str[] groups) -> Tensor[]")
_library.impl("_gather", _gather_by_name, "CompositeExplicitAutograd")
