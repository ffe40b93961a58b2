"""The products and sums that the gradients of users' functions are made of.

A careful product is 0 if either factor is, even when the other is infinite or NaN. So a slope of
zero, a gradient of zero or an element that was not chosen passes on no NaN. A quick product is the
plain one. The two have the same bits wherever the quick one is not NaN.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lanefold._broadcasts import summed_to
from lanefold._programs.expressions import Expr, Number, evaluate, leaves, slopes, walk, where


def times(a: Tensor, b: Tensor) -> Tensor:
    """The careful product, of tensors or of the proxies in a traced function."""
    product = a * b
    lost = product.isnan() & ~torch.logical_and(a, b)
    if isinstance(product, Tensor) and product.requires_grad:
        # The product's own gradient would multiply by the factor that is not finite.
        return torch.where(lost, 0, a) * torch.where(lost, 0, b)
    return torch.where(lost, 0, product)


def needs_no_care(factor: Expr | None) -> bool:
    """Whether every product with this factor is the same, quick or careful."""
    return factor is not None and factor.op == "constant" and 0 < abs(factor.value) < math.inf


@cache
def with_care(slope: Expr, results: tuple[Expr, ...]) -> Expr:
    """`slope` with careful products, but for those that the results themselves are made of."""
    done = {node: node for node in walk(results)}
    for node in walk([slope]):
        if node in done:
            continue
        done[node] = made = replace(node, args=tuple(done[arg] for arg in node.args))
        if node.op == "mul" and not any(map(needs_no_care, node.args)):
            a, b = made.args
            done[node] = where(made("ne", made) & (a("eq", 0) | b("eq", 0)), 0, made)
    return done[slope]


class _Elementwise(torch.autograd.Function):
    """torch's derivatives of the same operations would multiply without care."""

    generate_vmap_rule = True

    @staticmethod
    def forward(expr: Expr, numbers: Sequence[Number], *xs: Tensor) -> Tensor:
        inputs = dict(zip(_inputs_of(expr), xs, strict=True))
        return evaluate([expr], inputs.__getitem__, numbers, xs[0].device)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.expr, ctx.numbers, *xs = inputs
        ctx.save_for_backward(*xs)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(_inputs_of(ctx.expr), ctx.saved_tensors, strict=True))

        def of_input(k: int, wanted: bool) -> Tensor | None:
            [slope] = slopes([ctx.expr], k)
            if not wanted or slope is None:
                return None
            slope = with_care(slope, (ctx.expr,))
            factor = elementwise(slope, inputs.__getitem__, ctx.numbers, g.device)
            return summed_to(times(factor, g), inputs[k].shape)

        return None, None, *map(of_input, inputs, ctx.needs_input_grad[2:])


@cache
def _inputs_of(expr: Expr) -> list[int]:
    return [leaf.value for leaf in leaves([expr], "input")]


def elementwise(
    expr: Expr, inputs: Callable[[int], Tensor], numbers: Sequence[Number], device: torch.device
) -> Tensor:
    """The value of an expression, whose own gradient is careful."""
    xs = {k: inputs(k) for k in _inputs_of(expr)}
    if expr.args and torch.is_grad_enabled() and any(x.requires_grad for x in xs.values()):
        value: Tensor = _Elementwise.apply(expr, numbers, *xs.values())
        return value
    return evaluate([expr], xs.__getitem__, numbers, device)[0]
