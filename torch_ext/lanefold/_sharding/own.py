"""Users' monoids along a sharded dim.

The state of such a monoid is its fields, so the plain functions both fold and merge, and give the
gradients. The identity must never reach `combine`, so a shard with no elements is masked out.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold_left
from typing import Any

import torch
from torch import Tensor

from lanefold import _own
from lanefold._library import ops
from lanefold._programs.expressions import widened
from lanefold._sharding.exchange import Ranks, describe, gather_for_reduction, gather_for_scan

Function = Callable[..., Any]


def _fields(operand: Any) -> tuple[Any, ...]:
    return tuple(operand) if isinstance(operand, (tuple, list)) else (operand,)


def _shaped_as(like: Any, fields: Sequence[Any]) -> Any:
    return tuple(fields) if isinstance(like, (tuple, list)) else fields[0]


def _widening(function: Function, results: Sequence[Tensor]) -> Function:
    """`function` with its 16-bit results as float32, so that no partial result is rounded."""
    if all(x.dtype == widened(x.dtype) for x in results):
        return function

    def wide(*operands: Any) -> Any:
        found = function(*operands)
        pairs = zip(_fields(found), results, strict=True)
        return _shaped_as(found, [x.to(widened(like.dtype)) for x, like in pairs])

    return wide


def _describe(name: str, xs: Sequence[Tensor], dims: Sequence[Any], **options: Any) -> str:
    others = {f"xs[{k}]": x for k, x in enumerate(xs) if k > 0}
    others |= {f"initial[{k}]": x for k, x in enumerate(_fields(options.pop("initial")))}
    return describe(name, torch.broadcast_tensors(*xs)[0], dims, **others, **options)


def scan(
    ranks: Ranks,
    combine: Function,
    xs: Any,
    dim: int,
    *,
    identity: Any,
    check_associative: bool = True,
    reverse: bool = False,
    exclusive: bool = False,
    initial: Any = None,
    reset: Tensor | None = None,
) -> Any:
    """This rank's shard of `lanefold.scan`."""
    inputs = _own.tensors_of(xs, "xs")
    whole = torch.broadcast_tensors(*inputs)
    run = partial(
        _own.scan, combine, dim=dim, identity=identity, check_associative=check_associative
    )

    def fold_shard() -> tuple[Any, list[Tensor]]:
        states = run(xs, reverse=reverse, reset=reset, return_state=True)[1]
        none = _shaped_as(xs, [x.detach().narrow(dim, 0, 0) for x in whole])
        first = _fields(run(none, initial=initial, return_state=True)[1])
        found = torch.full_like(first[0], whole[0].shape[dim] > 0, dtype=torch.bool)
        restarts = torch.zeros_like(found)
        if reset is not None:
            restarts = ops.any(reset.expand(whole[0].shape), dim)
        return first, [*_fields(states), found, restarts]

    options = {"reverse": reverse, "exclusive": exclusive, "initial": initial, "reset": reset}
    first, states = ranks.agreed(_describe("scan", inputs, [dim], **options), whole[0], fold_shard)
    gathered = gather_for_scan(ranks, first, states)
    # The initial value is one more state, which comes before those of the earlier ranks.
    found = torch.full_like(states[-1], initial is not None)
    *fields, found, restarts = (
        torch.cat([edge[None], ranks.earlier(stacked, reverse)])
        for edge, stacked in zip(
            [*gathered[: len(first)], found, found], gathered[len(first) :], strict=True
        )
    )
    found &= ~ops.cummax.values(restarts, 0, reverse=True, exclusive=True, indices=False)
    carry = _own.reduce(
        _widening(combine, inputs),
        _shaped_as(xs, fields),
        0,
        identity=identity,
        check_associative=False,
        where=found,
    )
    # A reset discards a carry of no elements. A GPU would have to wait to learn that there is none.
    lacks = ~ops.any(found, 0).unsqueeze(dim)
    if not lacks.is_cpu or lacks.any():
        length = whole[0].shape[dim]
        opens = torch.arange(length, device=lacks.device) == (length - 1 if reverse else 0)
        lacks = (lacks.movedim(dim, -1) & opens).movedim(-1, dim)
        reset = lacks if reset is None else lacks | reset
    return run(xs, reverse=reverse, exclusive=exclusive, initial=carry, reset=reset)


def reduce(
    ranks: Ranks,
    combine: Function,
    xs: Any,
    dims: Sequence[int],
    *,
    identity: Any,
    check_associative: bool = True,
    keepdim: bool = False,
    map: Function | None = None,
    initial: Any = None,
    where: Tensor | None = None,
    ignore_nan: bool = False,
) -> Any:
    """`lanefold.reduce` of all the shards. The first of `dims` is the sharded one."""
    inputs = _own.tensors_of(xs, "xs")
    whole = torch.broadcast_tensors(*inputs)
    shape = whole[0].shape
    mapping = map or (lambda *fields: _shaped_as(xs, fields))
    ends = {"identity": identity, "keepdim": keepdim, "initial": initial}

    def is_number(*operands: Any) -> Any:
        return fold_left(operator.and_, [x == x for x in _fields(mapping(*operands))])

    def fold_shard() -> tuple[Any, list[Tensor]]:
        # On no elements, the plain function checks the arguments and gives the dtypes.
        none = _shaped_as(xs, [x.detach().narrow(dims[0], 0, 0) for x in whole])
        like = _own.reduce(
            combine, none, dims, map=map, check_associative=check_associative, **ends
        )
        # Dims fold in row-major order, so those ahead of the sharded one wait for the other shards.
        inner = [dim for dim in dims if dim % len(shape) >= dims[0] % len(shape)]
        kept: dict[str, Any] = {"dim": inner, "keepdim": True, "where": where}
        wide = _widening(mapping, _fields(like))
        states = _own.reduce(
            _widening(combine, _fields(like)),
            xs,
            identity=identity,
            check_associative=False,
            map=map if wide is mapping else wide,
            ignore_nan=ignore_nan,
            **kept,
        )
        if ignore_nan:
            found = _own.map_reduce(is_number, "any", *inputs, **kept)
        elif where is not None:
            found = ops.any(where.expand(shape), inner, True)
        else:
            count = math.prod(shape[dim] for dim in inner)
            found = torch.full_like(_fields(states)[0], count > 0, dtype=torch.bool)
        return like, [*_fields(states), found]

    options = {"keepdim": keepdim, "initial": initial, "where": where, "ignore_nan": ignore_nan}
    like, states = ranks.agreed(_describe("reduce", inputs, dims, **options), whole[0], fold_shard)
    *fields, found = (torch.cat([*x], dims[0]) for x in gather_for_reduction(ranks, states))
    results = _own.reduce(
        _widening(combine, _fields(like)),
        _shaped_as(like, fields),
        dims,
        check_associative=False,
        where=found,
        **ends,
    )
    pairs = zip(_fields(results), _fields(like), strict=True)
    return _shaped_as(like, [x.to(narrow.dtype) for x, narrow in pairs])
