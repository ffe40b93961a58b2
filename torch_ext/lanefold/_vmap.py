"""The rules by which torch.vmap batches torch.ops.lanefold: the batch is one more kept dim."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanefold._broadcasts import summed_to
from lanefold._library import ops


def _shifted(dim: int, rank: int) -> int:
    span = max(rank, 1)
    if not -span <= dim < span:
        raise IndexError(f"Dimension out of range (expected [{-span}, {span - 1}], but got {dim})")
    return dim % span + 1


def _aligned(x: Tensor, rank: int) -> Tensor:
    """A batch whose entries have `rank` dims, so that they broadcast as they did alone."""
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _one_by_one(op: Any, size: int, kwargs: dict[str, Any], batched: set[str]) -> Any:
    calls = [op(**{**kwargs, **{name: kwargs[name][k] for name in batched}}) for k in range(size)]
    if isinstance(calls[0], Tensor):
        return torch.stack(calls)
    return tuple(None if xs[0] is None else torch.stack(xs) for xs in zip(*calls, strict=True))


def _at_once(op: Any, size: int, kwargs: dict[str, Any], batched: set[str]) -> Any:
    name = op._schema.name.removeprefix("lanefold::")
    input = "b" if "b" in kwargs else "self"
    scans = any(argument.name == "reverse" for argument in op._schema.arguments)
    x = kwargs[input] if input in batched else kwargs[input].expand(size, *kwargs[input].shape)
    shape, rank, dim = x.shape, x.dim() - 1, kwargs.get("dim")
    if "a" in batched and kwargs["a"].dim() == 1:  # each entry promotes as a number does
        entry = x if rank > 0 else x.new_empty(())
        kwargs["a"] = kwargs["a"].to(x.device, torch.result_type(entry, kwargs["a"].new_empty(())))
    for mask in batched & {"a", "reset", "where"}:
        kwargs[mask] = _aligned(kwargs[mask], rank)

    # A scalar is folded as one element.
    flattens = rank == 0 or (scans and dim is None)
    kwargs[input] = x
    for key in (input, "a", "reset", "where") if flattens else ():
        if kwargs.get(key) is not None and kwargs[key].dim() > 0:
            kwargs[key] = kwargs[key].expand(shape).unsqueeze(-1).flatten(1)
    if scans:
        kwargs["dim"] = 1 if dim is None else _shifted(dim, rank)
        folded = [kwargs["dim"]]
    else:
        keeps_all = dim is not None and name in ("any", "all")
        folded = [_shifted(one, rank) for one in dim or ([] if keeps_all else range(max(rank, 1)))]
        kwargs["dim"] = folded
    if "initial" in batched:
        keeps = kwargs.get("keepdim") or kwargs.get("offsets") is not None
        end_rank = kwargs[input].dim() - 1 - (0 if keeps else len(folded))
        kwargs["initial"] = _aligned(kwargs["initial"], end_rank).to(x.device)
    if op in (ops.max.default, ops.min.default):
        op = getattr(ops, f"a{name}").default

    result = op(**kwargs)
    results = [result] if isinstance(result, Tensor) else list(result)
    if flattens:
        for k in range(len(results) - bool(kwargs.get("return_state"))):
            results[k] = results[k].reshape(shape)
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
    scans = kwargs["name"] in ("cumprod", "linear_recurrence")
    for name in batched & {"a", "of_a", "flags"}:
        kwargs[name] = _aligned(kwargs[name], rank).to(device)
    gain = kwargs["a"]

    flattens = rank == 0 or (scans and rank > 1 and not kwargs["dim"])
    if flattens:
        if gain is not None and gain.dim() > 0:  # its gradient is summed before it is rounded
            kwargs["a"] = gain.to(torch.promote_types(gain.dtype, torch.float32))
        for name in ["self", "of_self", "a", "of_a", "flags"] + ["first", "of_first"] * scans:
            if kwargs[name] is not None and kwargs[name].dim() > 0:
                kwargs[name] = kwargs[name].expand(shape).unsqueeze(-1).flatten(1)
        kwargs["dim"], kwargs["keepdim"] = [1], False
    else:
        kwargs["dim"] = [dim + 1 for dim in kwargs["dim"] or range(rank)]
    end_rank = kwargs["first"].dim() - 1 - (scans and kwargs["offsets"] is None)
    for name in batched & {"initial", "of_initial"}:
        kwargs[name] = _aligned(kwargs[name], end_rank).to(device)

    results = dict(zip(values, op(**kwargs), strict=True))
    if flattens and "a" in wanted:
        results["a"] = summed_to(results["a"].reshape(shape), gain.shape).to(gain.dtype)
    return tuple(x if x is None else x.reshape(given[name].shape) for name, x in results.items())


def _rule(op: Any, at_once: Any, info: Any, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
    batched = set()
    for argument, value, dim in zip(op._schema.arguments, args, in_dims, strict=False):
        kwargs[argument.name] = value
        if isinstance(dim, int):
            kwargs[argument.name] = value.movedim(dim, 0)
            batched.add(argument.name)
    # Entries with segments of their own share no kernel's view of the axis.
    run = _one_by_one if "offsets" in batched else at_once
    results = run(op, info.batch_size, kwargs, batched)
    return results, 0 if isinstance(results, Tensor) else (0,) * len(results)


def _register() -> torch.library.Library:
    library = torch.library.Library("lanefold", "FRAGMENT")
    for name in [*ops._public_names(), "_unbounded_recurrence"]:
        packet = getattr(ops, name)
        for overload in packet.overloads():
            # Those that take numbers become the others.
            if not re.search("out|scalar", overload):
                op = getattr(packet, overload)
                torch.library.register_vmap(op, partial(_rule, op, _at_once), lib=library)
    op = ops._derivatives.default
    torch.library.register_vmap(op, partial(_rule, op, _derivatives_at_once), lib=library)
    return library


_library = _register()
