"""lanefold's functions on a DTensor. Only a dim that is sharded and folded needs an exchange."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.operators import fold
from lanefold._programs.source import commutes
from lanefold._sharding import folds
from lanefold._sharding.exchange import Ranks, needs_gradient
from lanefold._sharding.own import fold_across
from lanefold._table import OPERATORS, ROWS, Resolved, resolve

# For each dim of the mesh, the dim of the input that it shards.
Sharding = Sequence[int | None]


def _placements(sharding: Sharding) -> list[Placement]:
    return [Replicate() if dim is None else Shard(dim) for dim in sharding]


def _sharding(tensors: Sequence[Tensor], shape: Sequence[int]) -> Sharding:
    """Each dim of the mesh follows the first DTensor that it shards on a dim of full size."""

    def shards(x: Tensor, placement: Placement) -> int | None:
        if type(placement) is not Shard:
            return None
        dim = placement.dim % x.dim() - x.dim()
        return dim + len(shape) if x.shape[dim] == shape[dim] else None

    each = [[shards(x, p) for p in x.placements] for x in tensors if isinstance(x, DTensor)]
    return [next((d for d in dims if d is not None), None) for dims in zip(*each, strict=True)]


class _Layout:
    """Where the tensors of a call lie on a mesh. Its ends are a scan's state or a reduction."""

    def __init__(self, mesh: Any, shape: Sequence[int], sharding: Sharding, call: Resolved) -> None:
        self.mesh, self.shape, self.sharding, self.call = mesh, shape, sharding, call
        drops = len(call.end_shape) < len(shape)
        self.of_ends = [
            None if d is None or d in call.dims else d - drops * sum(f < d for f in call.dims)
            for d in sharding
        ]
        self.crossed = {k: d for k, d in enumerate(sharding) if d in call.dims and mesh.size(k) > 1}

    def local(self, t: Any, argument: str = "") -> Any:
        """This rank's part of an argument, which by default broadcasts to the input."""
        if not isinstance(t, DTensor):
            if not isinstance(t, Tensor) or (t.dim() == 0 and not t.requires_grad):
                return t
            t = DTensor.from_local(t, self.mesh, run_check=False)
        if t.device_mesh != self.mesh:
            raise ValueError(f"the DTensors are on both {self.mesh} and {t.device_mesh}")
        others = {"initial": (self.of_ends, self.call.end_shape), "offsets": (self.sharding, ())}
        sharding, shape = others.get(argument, (self.sharding, self.shape))

        def in_argument(dim: int | None) -> int | None:
            if dim is None or not shape or dim - len(shape) < -t.dim():
                return None
            return dim - len(shape) + t.dim() if t.shape[dim - len(shape)] == shape[dim] else None

        placements = _placements([*map(in_argument, sharding)])
        # Where ranks apply the same values to different shards, their gradients add up.
        of_gradient = [
            Partial() if dim is not None and in_argument(dim) is None else placement
            for dim, placement in zip(sharding, placements, strict=True)
        ]
        if list(t.placements) != placements:
            t = t.redistribute(placements=placements)
        return t.to_local(grad_placements=of_gradient)

    def ranks(self, name: str, is_scan: bool, options: dict[str, Any]) -> Ranks:
        """Those that share the folded dims. This takes the options that they refuse out."""
        keys = "offsets", "include_initial", "return_state"
        refused = [
            key for key in keys if (x := options.pop(key, None)) is not None and x is not False
        ]
        if refused or (is_scan and len(self.call.dims) > 1):
            raise NotImplementedError(
                f"{name}(): {(refused or ['dim=None'])[0]} does not go with a sharded dim"
            )
        return Ranks([self.mesh.get_group(k) for k in self.crossed], False)

    def starts(self) -> list[int]:
        """Where this rank's shard begins in each dim. Shards are cut as `torch.chunk` cuts."""
        starts, sizes = [0] * len(self.shape), list(self.shape)
        for k, dim in enumerate(self.sharding):
            if dim is not None:
                chunk = -(-sizes[dim] // self.mesh.size(k))
                start = min(chunk * self.mesh.get_local_rank(k), sizes[dim])
                starts[dim], sizes[dim] = starts[dim] + start, min(chunk, sizes[dim] - start)
        return starts

    def whole(self, results: Sequence[Tensor], scanned: int) -> list[Tensor]:
        """The results as DTensors. The first `scanned` are a scan's, and the rest are ends."""
        wholes: list[Tensor] = []
        for k, x in enumerate(results):
            shape = self.call.shape if k < scanned else self.call.end_shape
            like = torch.empty(shape, device="meta")
            placements = _placements(self.sharding if k < scanned else self.of_ends)
            form: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
            wholes.append(DTensor.from_local(x, self.mesh, placements, **form))
        return wholes


def _copied(outs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    if needs_gradient(*outs, *results):
        raise RuntimeError("out= has no automatic differentiation, but an argument requires grad")
    if (found := [x.shape for x in outs]) != (shapes := [x.shape for x in results]):
        raise RuntimeError(f"out= must have the shapes {shapes}, but has {found}")
    return list(map(Tensor.copy_, outs, results))


def call(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As the overload `op` of torch.ops.lanefold would."""
    row, arguments = ROWS[op], op._schema.arguments
    kwargs |= {argument.name: value for argument, value in zip(arguments, args, strict=False)}
    resolved = resolve(op, **kwargs)
    if outs := [kwargs.pop(argument.name) for argument in arguments if argument.is_out]:
        results = call(row.plain, **row.keywords_for(outs, kwargs))
        return _copied(outs, [results])[0] if len(outs) == 1 else tuple(_copied(outs, results))
    x = kwargs[row.input]
    if not isinstance(x, DTensor):
        raise TypeError(f"{row.name}(): b must be a DTensor if a is")
    layout = _Layout(x.device_mesh, x.shape, _sharding([x], x.shape), resolved)
    kwargs = {key: layout.local(value, key) for key, value in kwargs.items()}
    if layout.crossed:
        given = {key: value for key, value in kwargs.items() if value is not None and key != "dim"}
        ranks, shard = layout.ranks(row.name, row.is_scan, given), given.pop(row.input)
        results = folds.fold(row.with_dims, ranks, shard, resolved.dims, given, layout.starts())
    else:
        results = op(**kwargs)
    scanned = len(resolved.dtypes) * row.is_scan
    if isinstance(results, Tensor):
        return layout.whole([results], scanned)[0]
    return tuple(layout.whole(results, scanned))


def fold_own(call: Call, operands: Operands, outs: Sequence[Tensor] | None) -> Sequence[Tensor]:
    """As `fold` would, where any of the inputs is a DTensor."""
    inputs, is_scan = operands.inputs, call.op == "scan"
    mesh = next(x.device_mesh for x in inputs if isinstance(x, DTensor))
    shape = torch.broadcast_shapes(*(x.shape for x in inputs))
    # A built-in operator has the same dims and shapes, and checks the tensors that broadcast.
    x = torch.empty((), device=inputs[0].device).expand(shape)
    op = OPERATORS["sum" if call.combine else call.op].plain
    given: dict[str, Any] = {"dim": call.dim, "keepdim": call.keepdim, "where": operands.flags}
    if is_scan:
        op, given = ops.cumsum.state, {"dim": call.dim and call.dim[0], "reset": operands.flags}
        given |= call.options | {"return_state": True}
    for initial in [{"initial": value} for value in operands.initial] or [{}]:
        resolved = resolve(op, x, offsets=operands.offsets, **given, **initial)

    sharding = _sharding(inputs, shape)
    layout = _Layout(mesh, shape, sharding, resolved)
    first = min(layout.crossed.values(), default=None)
    if call.combine and not is_scan and not commutes(call.combine):
        # Shards of two folded dims would interleave, so the outermost takes the cuts of the others.
        sharding = [first if k in layout.crossed else d for k, d in enumerate(sharding)]
        layout = _Layout(mesh, shape, sharding, resolved)
    local = Operands(
        [layout.local(x) for x in inputs],
        [layout.local(x, "initial") for x in operands.initial],
        layout.local(operands.flags),
        layout.local(operands.offsets, "offsets"),
    )
    local = call.with_mask(local)
    if first is None:
        results = fold(call, local)
    else:
        ranks = layout.ranks(call.op, is_scan, call.options | {"offsets": operands.offsets})
        dims = [first, *(d for d in resolved.dims if d != first)]
        results = fold_across(ranks, replace(call, dim=dims), local, layout.starts())
    count = len(inputs) if is_scan else len(results)
    results = layout.whole(results, count * is_scan)
    if not outs:
        return results
    if (found := [x.dtype for x in outs]) != (dtypes := [x.dtype for x in results[:count]]):
        raise RuntimeError(f"Expected out tensors to have dtypes {dtypes}, but got {found} instead")
    return [*_copied(outs, results[:count]), *results[count:]]
