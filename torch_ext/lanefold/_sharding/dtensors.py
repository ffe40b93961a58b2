"""lanefold's functions on a DTensor. Only a dim that is sharded and folded needs an exchange."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lanefold._sharding.exchange import Ranks
from lanefold._sharding.folds import fold
from lanefold._table import ROWS, Operator, resolve

# For each dim of the mesh, the dim of the input that it shards.
Sharding = Sequence[int | None]


def _placements(sharding: Sharding) -> list[Placement]:
    return [Replicate() if dim is None else Shard(dim) for dim in sharding]


def _local(t: Tensor, mesh: Any, sharding: Sharding, shape: Sequence[int]) -> Tensor:
    """This rank's part of an argument that broadcasts to `shape`, or all of it if that is empty."""
    if not isinstance(t, DTensor):
        if t.dim() == 0 and not t.requires_grad:
            return t
        t = DTensor.from_local(t, mesh, run_check=False)

    def own(dim: int | None) -> int | None:
        if dim is None or not shape or dim - len(shape) < -t.dim():
            return None
        return dim - len(shape) + t.dim() if t.shape[dim - len(shape)] == shape[dim] else None

    placements = _placements([*map(own, sharding)])
    # Where ranks apply the same values to different shards, their gradients add up.
    of_gradient = [
        Partial() if dim is not None and own(dim) is None else placement
        for dim, placement in zip(sharding, placements, strict=True)
    ]
    if list(t.placements) != placements:
        t = t.redistribute(placements=placements)
    return t.to_local(grad_placements=of_gradient)


def _starts(shape: Sequence[int], mesh: Any, sharding: Sharding) -> list[int]:
    """Where this rank's shard begins in each dim. Shards are cut as `torch.chunk` cuts."""
    starts, sizes = [0] * len(shape), list(shape)
    for k, dim in enumerate(sharding):
        if dim is not None:
            chunk = -(-sizes[dim] // mesh.size(k))
            start = min(chunk * mesh.get_local_rank(k), sizes[dim])
            starts[dim], sizes[dim] = starts[dim] + start, min(chunk, sizes[dim] - start)
    return starts


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As the overload `op` of torch.ops.lanefold would."""
    row, arguments = ROWS[op], op._schema.arguments
    kwargs |= {argument.name: value for argument, value in zip(arguments, args, strict=False)}
    # On no data, the operator itself checks the arguments and gives the shapes.
    metas = {key: _meta(x) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    wholes = op(**metas)
    if outs := [kwargs.pop(argument.name) for argument in arguments if argument.is_out]:
        results = call(row.plain, **row.keywords_for(outs, kwargs))
        copies = tuple(map(Tensor.copy_, outs, [results] if len(outs) == 1 else results))
        return copies[0] if len(outs) == 1 else copies

    x = kwargs[row.input]
    if not isinstance(x, DTensor):
        raise TypeError(f"{row.name}(): b must be a DTensor if a is")
    mesh, resolved = x.device_mesh, resolve(op, **metas)
    folded, end_shape = resolved.dims, resolved.end_shape
    sharding = [p.dim % x.dim() if type(p) is Shard else None for p in x.placements]
    crossed = [k for k, d in enumerate(sharding) if d in folded and mesh.size(k) > 1]
    drops = len(end_shape) < x.dim()
    of_ends = [
        None if d is None or d in folded else d - drops * sum(f < d for f in folded)
        for d in sharding
    ]

    layouts = {"initial": (of_ends, end_shape), "offsets": (sharding, ())}
    for key, value in kwargs.items():
        if isinstance(value, Tensor):
            kwargs[key] = _local(value, mesh, *layouts.get(key, (sharding, x.shape)))

    if crossed:
        ranks = Ranks([mesh.get_group(k) for k in crossed], check=False)
        results = _across(row, ranks, folded, _starts(x.shape, mesh, sharding), kwargs)
    else:
        results = op(**kwargs)
    several = not isinstance(wholes, Tensor)
    results, wholes = (list(results), wholes) if several else ([results], [wholes])
    for k, whole in enumerate(wholes):
        is_end = not row.is_scan or (kwargs.get("return_state") and k == len(wholes) - 1)
        placements = _placements(of_ends if is_end else sharding)
        results[k] = DTensor.from_local(
            results[k], mesh, placements, shape=whole.shape, stride=whole.stride()
        )
    return tuple(results) if several else results[0]


def _across(
    row: Operator, ranks: Ranks, folded: list[int], starts: list[int], kwargs: dict[str, Any]
) -> Any:
    given = {key: value for key, value in kwargs.items() if value is not None and key != "dim"}
    refused = [
        key
        for key in ("offsets", "include_initial", "return_state")
        if given.pop(key, False) is not False
    ]
    if refused or (row.is_scan and len(folded) > 1):
        raise NotImplementedError(
            f"{row.name}(): {(refused or ['dim=None'])[0]} does not go with a sharded dim"
        )
    x = given.pop(row.input)
    return fold(row.with_dims, ranks, x, folded, given, starts)
