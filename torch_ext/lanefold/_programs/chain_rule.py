"""The products and sums that the derivatives of users' functions are made of.

A careful product is 0 if either factor is, even when the other is infinite or NaN. So a slope of
zero, a gradient of zero or an element that was not chosen passes on no NaN. A quick product is the
plain one. The two have the same bits wherever the quick one is not NaN.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from lanefold._library import ops
from lanefold._programs.batching import batch_first
from lanefold._programs.call import Change
from lanefold._programs.expressions import Expr, Number, evaluate, leaves, slopes, walk, where
from lanefold._programs.transforms import is_followed, split_duals

times: Callable[[Tensor, Tensor], Tensor] = ops._careful_product.default


def total(terms: Iterable[Change]) -> Change:
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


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

    @staticmethod
    def forward(expr: Expr, numbers: Sequence[Number], *xs: Tensor) -> Tensor:
        inputs = dict(zip(_inputs_of(expr), xs, strict=True))
        return evaluate([expr], inputs.__getitem__, numbers, xs[0].device)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.expr, ctx.numbers, *xs = inputs
        ctx.save_for_backward(*xs)
        ctx.save_for_forward(*xs, output)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Change, ...]:
        xs = ctx.saved_tensors
        terms = _terms(ctx, xs, [g if wanted else None for wanted in ctx.needs_input_grad[2:]])
        pairs = zip(terms, xs, strict=True)
        return None, None, *(None if t is None else ops._conformed(t, x) for t, x in pairs)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        *xs, output = ctx.saved_tensors
        with _set_fwd_grad_enabled(True):  # or an outer forward mode would see constants
            return total([torch.zeros_like(output), *_terms(ctx, *split_duals(xs))])

    @staticmethod
    def vmap(info: Any, in_dims: Any, expr: Expr, numbers: Any, *xs: Tensor) -> tuple[Tensor, int]:
        return _Elementwise.apply(expr, numbers, *batch_first(xs, in_dims[2:])), 0


def _terms(ctx: Any, xs: Sequence[Tensor], changes: Sequence[Change]) -> Iterable[Change]:
    """The slope of `ctx.expr` in each of its inputs, times a change for that input."""
    inputs = dict(zip(_inputs_of(ctx.expr), xs, strict=True))
    for k, change in zip(inputs, changes, strict=True):
        if change is None or (slope := slopes([ctx.expr], k)[0]) is None:
            yield None
        else:
            slope = with_care(slope, (ctx.expr,))
            yield times(elementwise(slope, inputs.__getitem__, ctx.numbers, change.device), change)


@cache
def _inputs_of(expr: Expr) -> list[int]:
    return [leaf.value for leaf in leaves([expr], "input")]


def elementwise(
    expr: Expr, inputs: Callable[[int], Tensor], numbers: Sequence[Number], device: torch.device
) -> Tensor:
    """The value of an expression, whose own derivatives are careful."""
    xs = {k: inputs(k) for k in _inputs_of(expr)}
    if expr.args and xs and expr.dtype.is_floating_point and is_followed(xs.values()):
        value: Tensor = _Elementwise.apply(expr, numbers, *xs.values())
        return value
    return evaluate([expr], xs.__getitem__, numbers, device)[0]
