"""Users' functions along a sharded dim.

The state of a user's monoid is its fields, so plain calls both fold and merge, and give the
gradients. The identity must never reach `combine`, so a shard with no elements is masked out.
A built-in reduction of a user's map exchanges opaque states, as it does with no map.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.expressions import Expr, Function, widened
from lanefold._programs.map_derivatives import MapDerivatives
from lanefold._programs.operators import fold
from lanefold._programs.source import commutes, rounded
from lanefold._sharding import positions
from lanefold._sharding.exchange import GatherForReduction, GatherForScan, Ranks, needs_gradient
from lanefold._table import OPERATORS, Operator, resolve


@cache
def _widened(combine: Function) -> Function:
    """`combine` with its 16-bit fields as float32, so that no partial result is rounded."""
    dtypes = tuple(map(widened, combine.dtypes))
    wide = replace(combine, inputs=dtypes * 2, dtypes=dtypes)
    return combine if dtypes == combine.dtypes else wide


@cache
def _maps(combine: Function, given: Function | None) -> tuple[Function | None, Function]:
    """The map that feeds `_widened(combine)`, and one that says whether an element has no NaN."""
    dtypes = _widened(combine).dtypes
    fields = tuple(Expr("input", dtype, value=k) for k, dtype in enumerate(dtypes))
    mapping = given or Function(combine.dtypes, fields, dtypes, 0)
    wide = replace(mapping, results=tuple(rounded(mapping)), dtypes=dtypes)
    is_number = reduce(Expr.__and__, [x("eq", x) for x in wide.results])
    tests = replace(mapping, results=(is_number,), dtypes=(torch.bool,))
    return given if dtypes == combine.dtypes else wide, tests


def _merging(call: Call, dims: Sequence[int], keepdim: bool) -> Call:
    """The call that reduces gathered states, which a mask follows."""
    assert call.combine is not None
    numbers = call.numbers[: call.combine.numbers]
    return Call("reduce", _widened(call.combine), None, numbers, call.identity, dims, keepdim, {})


def _no_elements(call: Call, operands: Operands, dim: int) -> Sequence[Tensor]:
    """The call on none of the shard's elements, which checks `initial`."""
    none = [x.detach().narrow(dim, 0, 0) for x in torch.broadcast_tensors(*operands.inputs)]
    return fold(call, Operands(none, operands.initial))


def _scan(ranks: Ranks, call: Call, operands: Operands, dim: int) -> Sequence[Tensor]:
    count, shape, reset = len(operands.inputs), operands.shape(), operands.flags
    reverse = call.options.get("reverse", False)
    with_state = replace(call, options={"reverse": reverse, "return_state": True})
    states = fold(with_state, replace(operands, initial=()))[count:]
    first = _no_elements(with_state, operands, dim)[count:]
    found = torch.full_like(first[0], shape[dim] > 0, dtype=torch.bool)
    restarts = torch.zeros_like(found) if reset is None else ops.any(reset.expand(shape), dim)
    gathered = GatherForScan.apply(ranks, count, *first, *states, found, restarts)
    # The initial value is one more state, which comes before those of the earlier ranks.
    found = torch.full_like(found, bool(operands.initial))
    *fields, found, restarts = (
        torch.cat([edge[None], ranks.earlier(stacked, reverse)])
        for edge, stacked in zip([*gathered[:count], found, found], gathered[count:], strict=True)
    )
    found &= ~ops.cummax.values(restarts, 0, reverse=True, exclusive=True, indices=False)
    carry = fold(_merging(call, [0], False), Operands([*fields, found]))
    # A reset discards a carry of no elements. A GPU would have to wait to learn that there is none.
    lacks = ~ops.any(found, 0).unsqueeze(dim)
    if not lacks.is_cpu or lacks.any():
        opens = torch.arange(shape[dim], device=lacks.device) == (shape[dim] - 1 if reverse else 0)
        lacks = (lacks.movedim(dim, -1) & opens).movedim(-1, dim)
        reset = lacks if reset is None else lacks | reset
    return fold(call, Operands(operands.inputs, carry, reset))


def _reduce(ranks: Ranks, call: Call, operands: Operands, dims: Sequence[int]) -> Sequence[Tensor]:
    assert call.combine is not None
    shape, inputs = operands.shape(), operands.inputs
    _no_elements(call, operands, dims[0])
    # Dims fold in row-major order, so those ahead of the sharded one wait for the other shards.
    ahead = 0 if commutes(call.combine) else dims[0] % len(shape)
    inner = [dim for dim in dims if dim % len(shape) >= ahead]
    mapping, is_number = _maps(call.combine, call.map)
    wide = replace(call, combine=_widened(call.combine), map=mapping, dim=inner, keepdim=True)
    states = fold(wide, Operands(inputs))
    where = inputs[-1] if call.is_masked(operands) else None
    if call.options.get("ignore_nan"):
        numbers = call.numbers[call.combine.numbers :]
        tested = Operands([x.detach() for x in inputs[: len(is_number.inputs)]], (), where)
        [found] = Call("any", None, is_number, numbers, (), inner, True, {}).run(tested)
    elif where is not None:
        found = ops.any(where, inner, True)
    else:
        found = torch.full_like(states[0], math.prod(shape[d] for d in inner) > 0, dtype=torch.bool)
    gathered = [torch.cat([*x], dims[0]) for x in GatherForReduction.apply(ranks, *states, found)]
    results = fold(_merging(call, dims, call.keepdim), Operands(gathered, operands.initial))
    return [x.to(dtype) for x, dtype in zip(results, call.combine.dtypes, strict=True)]


def _map_reduce(
    ranks: Ranks, call: Call, operands: Operands, starts: Sequence[int] | None
) -> Sequence[Tensor]:
    assert call.map is not None
    assert call.dim is not None
    row, inputs = OPERATORS[call.op], operands.inputs
    mapped = inputs[0].new_empty((), dtype=call.map.dtypes[0]).expand(operands.shape())
    options = {"keepdim": call.keepdim, "where": operands.flags, **call.options}
    if operands.initial:
        options["initial"] = operands.initial[0]
    if row.returns_positions:

        def fold_shard(both: Operator, where: Tensor | None) -> Sequence[Tensor]:
            return fold(replace(call, op=both.key), Operands(inputs, flags=where))

        found = positions.reduce(row, ranks, mapped, call.dim, starts, options, fold_shard)
        return [found] if isinstance(found, Tensor) else list(found)

    with torch.no_grad():
        folded = replace(call, options=call.options | {"gathered": None}).run(operands)
    count = len(folded)
    if needs_gradient(*inputs, *operands.initial):
        # With a mask, even an extreme of no elements is a valid call.
        options["where"] = mapped.new_ones((), dtype=torch.bool)
        resolved = resolve(row.plain, mapped, dim=call.dim, **options)
        if (dtype := resolved.dtypes[0]).is_floating_point:
            folded += MapDerivatives(call, operands, fold, False).fold_shard(resolved.dims, dtype)
    gathered = ranks.gather(*folded)
    merge = {"gathered": gathered[count:], "place": ranks.rank, "groups": []}
    merging = replace(call, options=call.options | {"gathered": gathered[:count]}, merge=merge)
    *results, _ = fold(merging, operands)
    return results


def fold_across(
    ranks: Ranks, call: Call, operands: Operands, starts: Sequence[int] | None = None
) -> Sequence[Tensor]:
    """As `folds.fold`. The first of the call's dims is sharded."""
    others: dict[str, Any] = {key: x for key, x in call.options.items() if x is not False}
    others |= {f"xs[{k}]": x for k, x in enumerate(operands.inputs) if k > 0}
    others |= {f"initial[{k}]": x for k, x in enumerate(operands.initial)}
    others |= {"reset" if call.op == "scan" else "where": operands.flags, "keepdim": call.keepdim}
    dims, x = call.dim or (), operands.inputs[0].expand(operands.shape())
    ranks.describe(call.op, x, dims, **others, map=call.map and call.map.dtypes)
    if call.op == "scan":
        return _scan(ranks, call, operands, dims[0])
    if call.op == "reduce":
        return _reduce(ranks, call, operands, dims)
    return _map_reduce(ranks, call, operands, starts)
