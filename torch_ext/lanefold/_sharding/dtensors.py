"""lanefold's functions on a DTensor. Only a dim that is sharded and folded needs an exchange."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lanefold._library import ops
from lanefold._sharding.exchange import Ranks
from lanefold._sharding.reductions import reduce
from lanefold._sharding.scans import scan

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
    schema = op._schema
    name = schema.name.removeprefix("lanefold::")
    names = [argument.name for argument in schema.arguments]
    kwargs |= dict(zip(names, args, strict=False))
    # On no data, the operator itself checks the arguments and gives the shapes.
    wholes = op(**{k: _meta(v) if isinstance(v, Tensor) else v for k, v in kwargs.items()})
    if outs := [kwargs.pop(argument.name) for argument in schema.arguments if argument.is_out]:
        if "dtype" in names and "ord" not in names and kwargs.get("dtype") is None:
            kwargs["dtype"] = outs[0].dtype
        results = call(
            getattr(getattr(ops, name), schema.overload_name[:-3].rstrip("_") or "default"),
            **kwargs,
        )
        copies = tuple(map(Tensor.copy_, outs, [results] if len(outs) == 1 else results))
        return copies[0] if len(outs) == 1 else copies

    input = "b" if "b" in names else "self"
    x = kwargs[input]
    if not isinstance(x, DTensor):
        raise TypeError(f"{name}(): b must be a DTensor if a is")
    mesh, dim = x.device_mesh, kwargs.get("dim")
    folded = [d % max(x.dim(), 1) for d in ([dim] if isinstance(dim, int) else dim or [])]
    if not folded and not (dim is not None and name in ("any", "all")):
        folded = list(range(x.dim()))
    sharding = [p.dim % x.dim() if type(p) is Shard else None for p in x.placements]
    crossed = [k for k, d in enumerate(sharding) if d in folded and mesh.size(k) > 1]
    scans, drops = "reverse" in names, not kwargs.get("keepdim") and kwargs.get("offsets") is None
    of_ends = [
        None if d is None or d in folded else d - drops * sum(f < d for f in folded)
        for d in sharding
    ]
    end_shape = [size for d, size in enumerate(x.shape) if d not in folded or not drops]

    layouts = {"initial": (of_ends, end_shape), "offsets": (sharding, ())}
    for key, value in kwargs.items():
        if isinstance(value, Tensor):
            kwargs[key] = _local(value, mesh, *layouts.get(key, (sharding, x.shape)))

    if crossed:
        results = _across(
            name,
            Ranks([mesh.get_group(k) for k in crossed], check=False),
            kwargs.pop(input),
            folded,
            _starts(x.shape, mesh, sharding),
            scans,
            kwargs,
        )
    else:
        results = op(**kwargs)
    several = not isinstance(wholes, Tensor)
    results, wholes = (list(results), wholes) if several else ([results], [wholes])
    for k, whole in enumerate(wholes):
        is_end = not scans or (kwargs.get("return_state") and k == len(wholes) - 1)
        placements = _placements(of_ends if is_end else sharding)
        results[k] = DTensor.from_local(
            results[k], mesh, placements, shape=whole.shape, stride=whole.stride()
        )
    return tuple(results) if several else results[0]


def _across(
    name: str,
    ranks: Ranks,
    x: Tensor,
    folded: list[int],
    starts: list[int],
    scans: bool,
    kwargs: dict[str, Any],
) -> Any:
    dim = kwargs.pop("dim", None)
    given = {key: value for key, value in kwargs.items() if value is not None}
    refused = [
        key
        for key in ("offsets", "include_initial", "return_state")
        if given.pop(key, False) is not False
    ]
    if refused or (scans and len(folded) > 1):
        raise NotImplementedError(
            f"{name}(): {(refused or ['dim=None'])[0]} does not go with a sharded dim"
        )
    if scans:
        return scan(name, ranks, x, folded[0], **given)
    name = f"a{name}" if name in ("max", "min") and dim is None else name
    return reduce(name, ranks, x, folded, starts=starts, **given)
