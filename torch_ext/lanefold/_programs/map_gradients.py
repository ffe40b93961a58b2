"""The gradients of `map_reduce`. That of the mapped tensor comes from the built-in reduction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.chain_rule import elementwise, with_care
from lanefold._programs.expressions import Expr, Function, leaves, slopes, substitute, widened
from lanefold._programs.source import rounded
from lanefold._transfer import to_device

# These compare the elements with the initial value in the elements' own dtype.
_EXTREMES = ("amax", "amin", "aminmax", "max.dim", "min.dim")


def built_in(
    op: str, x: Tensor, dim: Sequence[int] | None, keepdim: bool, **options: Any
) -> list[Tensor]:
    name, _, overload = op.partition(".")
    given = {key: value for key, value in options.items() if value is not None}
    results = getattr(getattr(ops, name), overload or "default")(
        x, dim=dim, keepdim=keepdim, **given
    )
    return [results] if isinstance(results, Tensor) else list(results)


@cache
def _term(
    function: Function, k: int, dtype: torch.dtype, careful: bool
) -> tuple[Function, list[int]] | None:
    """The slope in input k, times a new first input. The list has the others that it reads."""
    [slope] = slopes(function.results, k)
    if slope is None:
        return None
    weight = Expr("input", widened(dtype), value=-1)
    term = slope * weight.to(slope.dtype)
    if careful:
        term = with_care(term, function.results)
    used = [leaf.value for leaf in leaves([slope], "input")]
    order = [weight.value, *used]
    [term] = substitute(
        [term], lambda x: replace(x, value=order.index(x.value)) if x.op == "input" else x
    )
    inputs = dtype, *(function.inputs[j] for j in used)
    return Function(inputs, (term,), (term.dtype,), function.numbers), used


def _variable(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A broadcast of `x` with a node of its own in autograd's graph.

    A gradient that is asked for there stops there. One that was asked for at a tensor of the
    user's would run its hooks, and take in every path to it through the other arguments.
    """
    if not torch.is_grad_enabled():
        return x.detach().expand(shape).requires_grad_()
    if not (view := x.expand(shape)).requires_grad:  # torch.func allows no requires_grad_().
        view = (x + torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True)).expand(
            shape
        )
    return view


def _through_reduction(
    call: Call, operands: Operands, gradients: Sequence[Tensor | None], wants_initial: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The mapped tensor, its gradient, and that of the initial value of each result."""
    assert call.map is not None
    inputs, device, dtype = operands.inputs, operands.inputs[0].device, call.map.dtypes[0]
    given = {k: g for k, g in enumerate(gradients) if g is not None}
    like = next(iter(given.values()))
    # A sum's gradient is a broadcast view, and does not depend on what was summed.
    linear = call.op in ("sum", "mean") and not call.options.get("ignore_nan")
    # The gradient of one element may be too small for 16 bits, where that of an input is not.
    held = dtype if call.op in _EXTREMES else widened(dtype)
    if not held.is_floating_point:  # Only the initial value has a gradient.
        held = widened(like.dtype)
    options = dict(call.options)
    if options.get("dtype") is not None:
        options["dtype"] = widened(options["dtype"])

    if linear:
        mapped = torch.zeros((), dtype=held, device=device)
    else:
        [expr] = rounded(call.map)
        mapped = elementwise(
            expr, lambda k: inputs[k].to(widened(inputs[k].dtype)), call.numbers, device
        ).to(held)
    mapped = _variable(mapped, torch.broadcast_tensors(*inputs)[0].shape)
    initial = list(operands.initial)
    if wants_initial:
        initial = [_variable(to_device(initial[0].to(widened(like.dtype)), device), like.shape)]

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        results = built_in(
            call.op,
            mapped,
            call.dim,
            call.keepdim,
            initial=next(iter(initial), None),
            where=operands.flags,
            offsets=operands.offsets,
            **options,
        )
        weight, *of_initial = torch.autograd.grad(
            [results[k] for k in given],
            [mapped, *initial] if wants_initial else [mapped],
            list(given.values()),
            create_graph=create_graph,
        )
    return mapped, weight, next(iter(of_initial), None)


def map_gradients(
    call: Call,
    operands: Operands,
    fold: Callable[[Call, Operands], Sequence[Tensor]],
    gradients: Sequence[Tensor | None],
    wanted: Sequence[bool],
    careful: bool,
) -> list[Tensor | None]:
    """Those of the inputs that are wanted, then that of any initial value, to be summed."""
    inputs = operands.inputs
    mapped, weight, of_initial = _through_reduction(
        call, operands, gradients, any(wanted[len(inputs) :])
    )
    shape = mapped.shape

    kept = operands.flags
    if call.op == "nansum" or call.options.get("ignore_nan"):
        kept = mapped == mapped if kept is None else (mapped == mapped) & kept

    def of_input(k: int) -> Tensor | None:
        assert call.map is not None
        if not wanted[k] or (found := _term(call.map, k, weight.dtype, careful)) is None:
            return None
        term, xs = found[0], [weight, *(inputs[j] for j in found[1])]
        own = (1,) * (len(shape) - inputs[k].dim()) + inputs[k].shape
        dims = [d for d, size in enumerate(shape) if own[d] != size]
        flags = kept
        if not dims:  # a sum of one element each is still a single pass
            dims, xs, flags = (
                [-1],
                [x[..., None] for x in xs],
                None if flags is None else flags[..., None],
            )
        summed = Call("sum", None, term, call.numbers, (), dims, False, {})
        return fold(summed, Operands(xs, flags=flags))[0].reshape(inputs[k].shape)

    return [*map(of_input, range(len(inputs))), *[of_initial] * len(operands.initial)]
