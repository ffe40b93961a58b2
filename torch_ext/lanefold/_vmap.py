"""The rules by which torch.vmap batches torch.ops.lanefold: the batch is one more kept dim."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops


def _shifted(dim: int, rank: int) -> int:
    span = max(rank, 1)
    if not -span <= dim < span:
        raise IndexError(f"Dimension out of range (expected [{-span}, {span - 1}], but got {dim})")
    return dim % span + 1


def _fold(op: Any, _info: object, in_dims: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = op._schema.name.removeprefix("lanefold::")
    kwargs.update(zip((argument.name for argument in op._schema.arguments[1:]), args, strict=False))
    rank, dim = x.dim() - 1, kwargs.get("dim")
    if isinstance(dim, int):
        kwargs["dim"] = _shifted(dim, rank)
    elif dim or (dim is not None and name in ("any", "all")):
        kwargs["dim"] = [_shifted(one, rank) for one in dim]
    else:
        kwargs["dim"] = list(range(1, max(rank, 1) + 1))
    if op in (ops.max.default, ops.min.default):
        op = getattr(ops, f"a{name}").default

    # A scalar is folded as one element.
    batch = x.movedim(in_dims[0], 0)
    results = op(batch if rank > 0 else batch.unsqueeze(1), **kwargs)
    if isinstance(results, Tensor):
        return results if rank > 0 else results.flatten(), 0
    return tuple(result if rank > 0 else result.flatten() for result in results), (0, 0)


def _recurrence(_info: object, in_dims: Any, gain: Tensor, bias: Tensor, dim: int) -> Any:
    moved = (
        x if d is None else x.movedim(d, 0) for x, d in zip((gain, bias), in_dims, strict=False)
    )
    gain, bias = torch.broadcast_tensors(*moved)
    return ops._recurrence.default(gain, bias, _shifted(dim, gain.dim() - 1)), 0


def _register() -> torch.library.Library:
    library = torch.library.Library("lanefold", "FRAGMENT")
    plain = [getattr(ops, name).default for name in ops._choices()[0]]
    for op in [*plain, ops.max.dim, ops.min.dim]:
        torch.library.register_vmap(op, partial(_fold, op), lib=library)
    torch.library.register_vmap(ops._recurrence.default, _recurrence, lib=library)
    return library


_library = _register()
