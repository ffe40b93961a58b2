"""The gradients of `map_reduce`. That of the mapped tensor comes from the built-in reduction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.call import Call, Operands
from lanefold._programs.expressions import (
    Expr,
    Function,
    evaluate,
    leaves,
    slopes,
    substitute,
    widened,
)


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
def _term(function: Function, k: int, dtype: torch.dtype) -> tuple[Function, list[int]] | None:
    """The slope in input k, times a new first input. The list has the others that it reads."""
    [slope] = slopes(function.results, k)
    if slope is None:
        return None
    used = [leaf.value for leaf in leaves([slope], "input")]
    [slope] = substitute(
        [slope], lambda x: replace(x, value=1 + used.index(x.value)) if x.op == "input" else x
    )
    term = slope * Expr("input", widened(dtype), value=0).to(slope.dtype)
    return Function(
        (dtype, *(function.inputs[j] for j in used)), (term,), (term.dtype,), function.numbers
    ), used


def map_gradients(
    call: Call,
    operands: Operands,
    fold: Callable[[Call, Operands], Sequence[Tensor]],
    gradients: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of the inputs that are wanted, then that of the initial value if it has one."""
    assert call.map is not None
    inputs, device = operands.inputs, operands.inputs[0].device
    shape = torch.broadcast_tensors(*inputs)[0].shape

    def elementwise(function: Function, xs: Sequence[Tensor]) -> Tensor:
        return evaluate(
            function.results, lambda k: xs[k].to(widened(xs[k].dtype)), call.numbers, device
        )[0]

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A sum's gradient is a broadcast view, and does not depend on what was summed.
        linear = call.op in ("sum", "mean") and not call.options.get("ignore_nan")
        dtype = call.map.dtypes[0]
        mapped = (
            None if linear and dtype.is_floating_point else elementwise(call.map, inputs).to(dtype)
        )
        if mapped is None or not mapped.requires_grad:
            zero = torch.zeros(
                (),
                dtype=dtype if dtype.is_floating_point else None,
                device=device,
                requires_grad=True,
            )
            mapped = zero if mapped is None else mapped + zero
        mapped = mapped.expand(shape)
        initial = next(iter(operands.initial), None)
        results = built_in(
            call.op,
            mapped,
            call.dim,
            call.keepdim,
            initial=initial,
            where=operands.flags,
            offsets=operands.offsets,
            **call.options,
        )
        used = [k for k, g in enumerate(gradients) if g is not None]
        variables = [mapped, *(x for x in operands.initial if x.requires_grad)]
        weight, *of_initial = torch.autograd.grad(
            [results[k] for k in used],
            variables,
            [g for g in gradients if g is not None],
            create_graph=create_graph,
        )

    kept = operands.flags
    if call.op == "nansum" or call.options.get("ignore_nan"):
        kept = mapped == mapped if kept is None else (mapped == mapped) & kept

    def of_input(k: int) -> Tensor | None:
        assert call.map is not None
        if not wanted[k] or (found := _term(call.map, k, weight.dtype)) is None:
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

    found = [*map(of_input, range(len(inputs))), *of_initial]
    return found + [None] * (len(operands.initial) - len(of_initial))
