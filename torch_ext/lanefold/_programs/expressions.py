"""Typed expressions over one element. Their operations are those of csrc/monoids/functions.h."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lanefold._transfer import to_device

Number = bool | int | float

COMPARISONS = ("lt", "le", "eq", "ne")
_COMMUTATIVE = {
    *("add", "mul", "maximum", "minimum", "eq", "ne", "hypot", "logaddexp", "gcd"),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
}


def widened(dtype: torch.dtype) -> torch.dtype:
    """What a dtype computes in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


@dataclass(frozen=True)
class Expr:
    """An operation on arguments of one dtype, or a leaf: "input", "number" or "constant".

    Two are equal if they differ at most in the order of operands that commute.
    """

    op: str = field(compare=False)
    dtype: torch.dtype = field(compare=False)
    args: tuple[Expr, ...] = field(default=(), compare=False, repr=False)
    value: Any = field(default=None, compare=False)  # of a constant; else which input or number
    digest: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        below = [arg.digest for arg in self.args]
        text = repr(
            (self.op, self.dtype, self.value, sorted(below) if self.op in _COMMUTATIVE else below)
        )
        object.__setattr__(self, "digest", hashlib.sha256(text.encode()).digest())

    def __call__(self, op: str, *others: Expr | Number) -> Expr:
        args = (self, *map(self.like, others))
        return Expr(op, torch.bool if op in COMPARISONS else self.dtype, args)

    def like(self, x: Expr | Number) -> Expr:
        return x if isinstance(x, Expr) else constant(x, self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else Expr("to", dtype, (self,))

    def __add__(self, other: Expr | Number) -> Expr:
        return self("add", other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self("sub", other)

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Expr | Number) -> Expr:
        one, other = self.like(1), self.like(other)
        return self if other == one else other if self == one else self("mul", other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        """Integers round toward zero."""
        return self("div", other)

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self("neg")

    def __lt__(self, other: Expr | Number) -> Expr:
        return self("lt", other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return self.like(other) < self

    def __and__(self, other: Expr) -> Expr:
        return self("bitwise_and", other)

    def __or__(self, other: Expr) -> Expr:
        return self("bitwise_or", other)


def converted(number: Number, dtype: torch.dtype) -> Number:
    """As a number of this dtype's kind that 64 bits hold. An integer wraps."""
    if dtype.is_floating_point:
        return float(number)
    return int(bool(number)) if dtype == torch.bool else (int(number) + 2**63) % 2**64 - 2**63


def constant(value: Number, dtype: torch.dtype) -> Expr:
    return Expr("constant", dtype, value=converted(value, dtype))


def where(condition: Expr, a: Expr | Number, b: Expr | Number) -> Expr:
    typed = a if isinstance(a, Expr) else b
    assert isinstance(typed, Expr)
    return Expr("where", typed.dtype, (condition, typed.like(a), typed.like(b)))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct expression below the roots, after its arguments."""
    order: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        waiting = [arg for arg in pending[-1].args if arg not in order]
        if waiting:
            pending += waiting[::-1]
        else:
            order[pending.pop()] = None
    return list(order)


def leaves(roots: Iterable[Expr], op: str) -> list[Expr]:
    return [node for node in walk(roots) if node.op == op]


def substitute(roots: Sequence[Expr], leaf: Callable[[Expr], Expr]) -> list[Expr]:
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        done[node] = (
            replace(node, args=tuple(done[a] for a in node.args)) if node.args else leaf(node)
        )
    return [done[root] for root in roots]


def _whole_quotient(a: Tensor, b: Tensor) -> Tensor:
    """torch raises on a divisor of 0, and traps on the least integer over -1."""
    trivial = (b == 0) | ((b == -1) & b.dtype.is_signed)
    return torch.where(
        trivial, a * b, torch.div(a, b.masked_fill(trivial, 1), rounding_mode="trunc")
    )


def evaluate(
    roots: Sequence[Expr],
    inputs: Callable[[int], Tensor],
    numbers: Sequence[Number],
    device: torch.device,
) -> list[Tensor]:
    """With torch's own operators, which can be differentiated and traced in their turn."""
    order = walk(roots)
    last_use = {arg: node for node in order for arg in node.args if arg not in roots}
    done: dict[Expr, Tensor] = {}
    for node in order:
        args = [done[arg] for arg in node.args]
        if node.op == "input":
            done[node] = inputs(node.value)
        elif not args:
            value = numbers[node.value] if node.op == "number" else node.value
            wide = torch.float64 if node.dtype.is_floating_point else torch.int64
            value = torch.scalar_tensor(value, dtype=wide, device="cpu")
            done[node] = to_device(value.to(node.dtype), device)
        elif node.op == "to":
            done[node] = args[0].to(node.dtype)
        elif node.op == "inverse_square":
            done[node] = args[0].pow(-2)
        elif node.op in ("div", "fmod") and not node.dtype.is_floating_point:
            quotient = _whole_quotient(*args)
            done[node] = quotient if node.op == "div" else args[0] - quotient * args[1]
        else:
            done[node] = getattr(torch, node.op)(*args)
        for arg in set(node.args):
            if last_use.get(arg) is node:
                del done[arg]
    return [done[root] for root in roots]


def sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _lead(a: Expr, b: Expr) -> Expr:
    return where(a("eq", b) & a("abs")("eq", math.inf), 0, a - b)("sigmoid")


def _sigmoid_slope(x: Expr) -> Expr:
    """From the side where the sigmoid is small, as 1 - y has no digits left on the other."""
    small = where(x < 0, x, -x)("sigmoid")
    return small * (1 - small)


def _angle_slopes(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """No square leaves the range here. At the origin and at infinity they are 0."""
    size = a("hypot", b)
    flat = size("eq", 0) | size("eq", math.inf)
    return where(flat, 0, b / size / size), where(flat, 0, -a / size / size)


def _clamp_slopes(x: Expr, least: Expr, most: Expr) -> tuple[Expr, Expr, Expr]:
    """A bound shares a tie with x, unless the two bounds meet."""
    ties = [where(x("eq", end) & (least < most), x.like(0.5), 0) for end in (least, most)]
    return (
        where((x < least) | (most < x), 0, 1 - ties[0] - ties[1]),
        where((x < least) & least("le", most), 1, ties[0]),
        where((most < x) | (most < least), 1, ties[1]),
    )


def _win(loses: Expr, a: Expr, b: Expr) -> Expr:
    return where(a("eq", b), a.like(0.5), where(loses, 0, a.like(1)))


# From a result and its arguments to the slope in each of those. Other operations have none.
_SLOPES: dict[str, Callable[..., tuple[Expr | Number, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "addcmul": lambda y, total, a, b: (1, b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "inverse_square": lambda y, x: (y / x * -2,),
    "fmod": lambda y, a, b: (1, ((y - a) / b)("round")),
    "pow": lambda y, a, b: (
        where(b("eq", 0), 0, b * a("pow", b - 1)),
        where(a("eq", 0) & b.like(0)("le", b), 0, y * a("log")),
    ),
    "neg": lambda y, x: (-1,),
    "abs": lambda y, x: (sign(x),),
    "copysign": lambda y, a, b: (sign(a) * sign(y),),
    "maximum": lambda y, a, b: (_win(a < b, a, b), _win(b < a, a, b)),
    "minimum": lambda y, a, b: (_win(b < a, a, b), _win(a < b, a, b)),
    "relu": lambda y, x: (where(x("le", 0), 0, x.like(1)),),
    "clamp": lambda y, *args: _clamp_slopes(*args),
    "sqrt": lambda y, x: (0.5 / y,),
    "hypot": lambda y, a, b: (a / y, b / y),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (x("exp"),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "log10": lambda y, x: (math.log10(math.e) / x,),
    "log1p": lambda y, x: (1 / (x + 1),),
    "xlogy": lambda y, a, b: (
        where(a("eq", 0) & b("le", 0), 0, b("log")),
        where(a("eq", 0) & b("eq", 0), 0, a / b),
    ),
    "logaddexp": lambda y, a, b: (_lead(a, b), _lead(b, a)),
    "tanh": lambda y, x: (_sigmoid_slope(x * 2) * 4,),
    "sigmoid": lambda y, x: (_sigmoid_slope(x),),
    "sin": lambda y, x: (x("cos"),),
    "cos": lambda y, x: (-x("sin"),),
    "atan2": lambda y, a, b: _angle_slopes(a, b),
}


def slopes(roots: Sequence[Expr], index: int) -> list[Expr | None]:
    """The derivative of each root by one input, or None for zero.

    Going forward, `where` drops the side that it does not take, and any NaN with it.
    """
    found: dict[Expr, Expr] = {}
    for node in walk(roots):
        steps = [found.get(arg) for arg in node.args]
        if not node.dtype.is_floating_point:
            continue
        if node.op == "input" and node.value == index:
            found[node] = constant(1, widened(node.dtype))
        elif node.op == "to" and steps[0]:
            found[node] = steps[0].to(widened(node.dtype))
        elif node.op == "where" and any(steps):
            found[node] = where(node.args[0], steps[1] or 0, steps[2] or 0)
        elif node.op in _SLOPES and any(steps):
            pairs = zip(steps, _SLOPES[node.op](node, *node.args), strict=False)
            if terms := [step * slope for step, slope in pairs if step]:
                found[node] = sum(terms[1:], terms[0])
    return [found.get(root) for root in roots]


@dataclass(frozen=True, eq=False)
class Function:
    """A traced function. One that combines has its left operand's inputs, then its right's."""

    inputs: tuple[torch.dtype, ...]
    results: tuple[Expr, ...]
    dtypes: tuple[torch.dtype, ...]  # of the results, whose expressions are never of 16 bits
    numbers: int  # how many it is called with


def dumps(function: Function, numbers: Sequence[Number]) -> str:
    """A function and the numbers to call it with, as a graph of torch's can hold them."""
    order = {node: k for k, node in enumerate(walk(function.results))}
    nodes = [(node.op, node.dtype, [order[arg] for arg in node.args], node.value) for node in order]
    results = [order[result] for result in function.results]
    fields = nodes, function.inputs, results, function.dtypes, numbers
    return json.dumps(fields, default=lambda dtype: str(dtype).removeprefix("torch."))


@cache
def loads(text: str) -> tuple[Function, list[Number]]:
    nodes, inputs, results, dtypes, numbers = json.loads(text)
    made: list[Expr] = []
    for op, dtype, args, value in nodes:
        # An exported program is a file, and these reach a compiler.
        if not op.isidentifier() or not isinstance(value, Number | None):
            raise ValueError(f"{op!r} of {value!r} is no part of a traced function")
        made.append(Expr(op, getattr(torch, dtype), tuple(made[k] for k in args), value))
    inputs, dtypes = (tuple(getattr(torch, name) for name in names) for names in (inputs, dtypes))
    return Function(inputs, tuple(made[k] for k in results), dtypes, len(numbers)), numbers
