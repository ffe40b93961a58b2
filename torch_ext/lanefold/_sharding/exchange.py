"""What passes between ranks: a check that they agree, and then each one's states."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lanefold._library import ops
from lanefold._sharding.states import needs_gradient, refuse_second_derivative

T = TypeVar("T")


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


@dataclass(frozen=True)
class Ranks:
    """Those that share the folded dims: one group, or one for each of several dims of a mesh."""

    groups: Sequence[Any]
    check: bool

    def __post_init__(self) -> None:
        if any(dist.get_rank(group) < 0 for group in self.groups):
            raise ValueError("this rank is not in the group")

    @property
    def rank(self) -> int:
        rank = 0
        for group in self.groups:
            rank = rank * dist.get_world_size(group) + dist.get_rank(group)
        return rank

    def in_order(self, reverse: bool) -> range:
        """The ranks, in the direction of travel."""
        return range(math.prod(map(dist.get_world_size, self.groups)))[:: -1 if reverse else 1]

    def gather_rows(self, rows: Tensor) -> Tensor:
        for group in reversed(self.groups):
            gathered = rows.new_empty(dist.get_world_size(group), *rows.shape)
            dist.all_gather(list(gathered), rows, group)
            rows = gathered.flatten(0, 1)
        return rows

    def gather(self, *states: Tensor) -> list[Tensor]:
        """Every rank's states, stacked, with no gradient."""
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

    def agreed(self, call: str, device: torch.device, work: Callable[[], T]) -> T:
        """Does this rank's own work. If that fails on any, or their calls differ, all raise."""
        if not self.check:
            return work()
        try:
            result = work()
        except Exception as error:
            self._compare(f"{call}, which raised {error!r}", device, error)
            raise
        self._compare(call, device, None)
        return result

    def _compare(self, call: str, device: torch.device, cause: Exception | None) -> None:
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


def describe(name: str, x: Tensor, dims: Sequence[Any], **others: object) -> str:
    """All of a call that ranks must have in common. The first of `dims` is the sharded one."""
    if not dims or not all(isinstance(dim, int) for dim in dims):
        raise TypeError(
            f"{name}(): dim must name the sharded dim, but is {dims[0] if dims else ()}"
        )
    dims = [dim + x.dim() if dim < 0 else dim for dim in dims]
    shape = ", ".join("*" if d == dims[0] else str(size) for d, size in enumerate(x.shape))

    def text(value: object) -> str:
        if not isinstance(value, Tensor):
            return f"= {value}"
        if value.requires_grad and torch.is_grad_enabled():
            return f"of {value.dtype} with grad"
        return f"of {value.dtype}" + (
            f" = {value.item()}" if value.dim() == 0 and value.is_cpu else ""
        )

    given = [f"{key} {text(value)}" for key, value in sorted(others.items()) if value is not None]
    return f"{name} over ({shape}) with {', '.join([f'x {text(x)}', f'dims = {dims}', *given])}"


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ranks: Ranks, initial: Tensor | None, *states: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.ranks = ranks
        gathered = ranks.gather(*states)
        ctx.mark_non_differentiable(
            *(x for x in gathered if not (x.is_floating_point() or x.is_complex()))
        )
        return None if initial is None else initial.clone(), *gathered

    @staticmethod
    def backward(
        ctx: Any, of_initial: Tensor | None, *gradients: Tensor
    ) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        wanted = ctx.needs_input_grad[1:]
        if of_initial is None:
            found = [
                g[ctx.ranks.rank] for g, want in zip(gradients, wanted[1:], strict=True) if want
            ]
        else:
            # Each rank has used the states of others, and so has a part of their gradients.
            rows = of_initial.expand(len(gradients[0]), *of_initial.shape), *gradients
            sent = [g for g, want in zip(rows, wanted, strict=True) if want]
            received = _unpack(ctx.ranks.swap_rows(_pack(sent)), [g[0] for g in sent])
            found = [ops.sum(parts, 0) for parts in received]
        return None, *(found.pop(0) if want else None for want in wanted)


_gather: Any = _Gather.apply


def gather_for_reduction(ranks: Ranks, *states: Tensor) -> Sequence[Tensor]:
    """Every rank's states, stacked. All get the same gradient, so each has that of its own."""
    if not needs_gradient(*states):
        return ranks.gather(*states)
    gathered: Sequence[Tensor] = _gather(ranks, None, *states)[1:]
    return gathered


def gather_for_scan(ranks: Ranks, initial: Tensor, *states: Tensor) -> Sequence[Tensor]:
    """`initial`, then the stacked states. A rank joins the backward pass by using the first."""
    if not needs_gradient(initial, *states):
        return initial, *ranks.gather(*states)
    gathered: Sequence[Tensor] = _gather(ranks, initial, *states)
    return gathered
