"""The rules by which torch.vmap batches torch.ops.lanefold: the batch is one more kept dim."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._table import OPERATORS, ROWS, resolve


def _aligned(x: Tensor, rank: int) -> Tensor:
    """A batch whose entries have `rank` dims, so that they broadcast as they did alone."""
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _flatten(kwargs: dict[str, Any], names: Iterable[str], shape: torch.Size) -> None:
    """Gives one dim to each entry of these arguments, which broadcast to a batch of `shape`."""
    for name in names:
        if kwargs[name] is not None and kwargs[name].dim() > 0:
            kwargs[name] = kwargs[name].expand(shape).unsqueeze(-1).flatten(1)


def _one_by_one(op: Any, size: int, kwargs: dict[str, Any], batched: set[str]) -> Any:
    calls = [op(**{**kwargs, **{name: kwargs[name][k] for name in batched}}) for k in range(size)]
    if isinstance(calls[0], Tensor):
        return torch.stack(calls)
    return tuple(None if xs[0] is None else torch.stack(xs) for xs in zip(*calls, strict=True))


def _at_once(op: Any, size: int, kwargs: dict[str, Any], batched: set[str]) -> Any:
    row = ROWS[op]
    entries = {name: kwargs[name].new_empty(()).expand(kwargs[name].shape[1:]) for name in batched}
    call = resolve(op, **(kwargs | entries))

    x = kwargs[row.input]
    x = kwargs[row.input] = x if row.input in batched else x.expand(size, *x.shape)
    rank = x.dim() - 1
    if "a" in batched and kwargs["a"].dim() == 1:  # Each entry promotes as a number does.
        kwargs["a"] = kwargs["a"].to(x.device, call.element)
    # All tensors but two broadcast to the input.
    operands = {name for name, value in kwargs.items() if isinstance(value, Tensor)}
    operands -= {"initial", "offsets"}
    for name in batched & operands:
        kwargs[name] = _aligned(kwargs[name], rank)
    if "initial" in batched:
        kwargs["initial"] = _aligned(kwargs["initial"], len(call.end_shape)).to(x.device)

    dims = [dim + 1 for dim in call.dims]
    # A 0-d entry is folded as one element, and a scan takes only one dim.
    flattens = rank == 0 or (row.is_scan and len(dims) > 1)
    if flattens:
        _flatten(kwargs, sorted(operands), x.shape)
        kwargs.pop("keepdim", None)
        dims = [1]
    kwargs["dim"] = dims[0] if row.is_scan else dims

    result = (op if row.over_dims is None else row.with_dims.plain)(**kwargs)
    results = [result] if isinstance(result, Tensor) else list(result)
    for k in range(len(call.dtypes) if flattens else 0):
        results[k] = results[k].reshape(x.shape)
    return results[0] if isinstance(result, Tensor) else tuple(results)


def _derivatives_at_once(op: Any, size: int, kwargs: dict[str, Any], batched: set[str]) -> Any:
    """Each result has the shape of a value, so a value whose result is wanted becomes a batch."""
    values = ["self", "a", "initial", "first", "second"]
    wanted = {name for name, wants in zip(values, kwargs["wanted"], strict=True) if wants}
    device = kwargs["self"].device
    for name in {*wanted, "self", "first", "second", "of_self", "of_first", "of_second"} - batched:
        if kwargs[name] is not None:
            kwargs[name] = kwargs[name].expand(size, *kwargs[name].shape)
            batched.add(name)
    given = dict(kwargs)
    shape, rank = given["self"].shape, given["self"].dim() - 1
    scans = OPERATORS[kwargs["name"]].is_scan
    for name in batched & {"a", "of_a", "flags"}:
        kwargs[name] = _aligned(kwargs[name], rank).to(device)
    gain = kwargs["a"]

    flattens = rank == 0 or (scans and len(kwargs["dim"]) > 1)
    if flattens:
        if gain is not None and gain.dim() > 0:  # Its gradient is summed before it is rounded.
            kwargs["a"] = gain.to(torch.promote_types(gain.dtype, torch.float32))
        operands = ["self", "of_self", "a", "of_a", "flags"] + ["first", "of_first"] * scans
        _flatten(kwargs, operands, shape)
        kwargs["dim"], kwargs["keepdim"] = [1], False
    else:
        kwargs["dim"] = [dim + 1 for dim in kwargs["dim"]]
    end_rank = kwargs["first"].dim() - 1 - (scans and kwargs["offsets"] is None)
    for name in batched & {"initial", "of_initial"}:
        kwargs[name] = _aligned(kwargs[name], end_rank).to(device)

    results = dict(zip(values, op(**kwargs), strict=True))
    if flattens and "a" in wanted:
        results["a"] = ops._conformed(results["a"].reshape(shape), gain).to(gain.dtype)
    return tuple(x if x is None else x.reshape(given[name].shape) for name, x in results.items())


def _rule(op: Any, at_once: Any, info: Any, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
    batched = set()
    for argument, value, dim in zip(op._schema.arguments, args, in_dims, strict=False):
        kwargs[argument.name] = value
        if isinstance(dim, int):
            kwargs[argument.name] = value.movedim(dim, 0)
            batched.add(argument.name)
    # A kernel takes one set of offsets for all its lines.
    rule = _one_by_one if "offsets" in batched else at_once
    results = rule(op, info.batch_size, kwargs, batched)
    return results, 0 if isinstance(results, Tensor) else (0,) * len(results)


_library = torch.library.Library("lanefold", "FRAGMENT")
# The overloads that take numbers call these, and as in torch `out=` has no rule.
_RULES = {op: _at_once for op, row in ROWS.items() if op is not row.out}
for _op, _batcher in (_RULES | {ops._derivatives.default: _derivatives_at_once}).items():
    torch.library.register_vmap(_op, partial(_rule, _op, _batcher), lib=_library)
