"""Finds values on which the grouping of a function changes its result, and not by rounding.

Floats of every dtype are computed in float64, several times over. Each pass but the first shakes
the result of every operation that may round. A gap between two groupings that comes from rounding,
or from a comparison that rounding decides, then differs from pass to pass. A true gap stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from lanefold._programs.expressions import Expr, Function, Number, evaluate, walk

# Each is made twice, with opposite signs, so that a tie falls both ways.
_SHAKES = 3
# Gradual underflow rounds by more than any share of the result.
_SMALLEST_SHAKE = 1e-300

_EXACT = {
    *("input", "number", "constant", "where", "to", "detach", "maximum", "minimum"),
    *("neg", "abs", "copysign", "floor", "round", "relu", "clamp"),
}
_MAY_WRAP = ("add", "sub", "mul", "neg", "abs", "pow", "addcmul", "to", "bitwise_left_shift")


@dataclass(frozen=True)
class Values:
    """One field of many samples. A tensor with two dims has a row for each pass."""

    value: Tensor
    spoilt: Tensor  # where an overflow or a NaN had a part in it

    @staticmethod
    def exact(value: Tensor) -> "Values":
        return Values(value, torch.zeros_like(value, dtype=torch.bool))


Operand = Sequence[Values]


def _operate(node: Expr, args: Sequence[Tensor], numbers: Sequence[Number]) -> Tensor:
    """The operation at the top of `node`, in float64 if it is floating."""
    dtype = torch.float64 if node.dtype.is_floating_point else node.dtype
    inputs = tuple(Expr("input", x.dtype, value=k) for k, x in enumerate(args))
    top = replace(node, dtype=dtype, args=inputs)
    return evaluate([top], args.__getitem__, numbers, torch.device("cpu"))[0]


def _wraps(node: Expr, args: Sequence[Tensor], value: Tensor) -> Tensor:
    """Where an integer result is not the one that unbounded integers would give."""
    wide = [x.double() for x in args]
    if node.op == "bitwise_left_shift":
        unbounded = wide[0] * wide[1].exp2()
    else:
        unbounded = _operate(replace(node, dtype=torch.float64), wide, ())
    return ~torch.isclose(unbounded, value.double(), rtol=1e-9, atol=1)


class Trial:
    """Applies functions to samples, with shakes of up to `shake` times each result."""

    def __init__(self, random: torch.Generator, shake: float) -> None:
        self.random, self.shake = random, shake

    def _shaken(self, x: Tensor) -> Tensor:
        shape = _SHAKES, x.shape[-1] if x.dim() else 1
        half = torch.rand(shape, generator=self.random, dtype=torch.float64) * 2 - 1
        shakes = torch.cat([torch.zeros_like(half[:1]), half, -half])
        return x + shakes * (x.abs() * self.shake + _SMALLEST_SHAKE)

    def _step(self, node: Expr, args: Operand, numbers: Sequence[Number]) -> Values:
        values = [arg.value for arg in args]
        value = _operate(node, values, numbers)
        if node.op == "where":
            condition, a, b = args
            return Values(
                value, condition.spoilt | torch.where(condition.value, a.spoilt, b.spoilt)
            )
        spoilt = [arg.spoilt for arg in args]
        if node.dtype.is_floating_point:
            if node.op not in _EXACT:
                spoilt.append(~value.isfinite())
                value = torch.where(spoilt[-1], value, self._shaken(value))
        elif node.dtype != torch.bool and node.op in _MAY_WRAP:
            spoilt.append(_wraps(node, values, value))
        return Values(value, reduce(torch.logical_or, spoilt, torch.tensor(False)))

    def apply(self, function: Function, inputs: Operand, numbers: Sequence[Number]) -> Operand:
        done: dict[Expr, Values] = {}
        for node in walk(function.results):
            args = [done[arg] for arg in node.args]
            done[node] = (
                inputs[node.value] if node.op == "input" else self._step(node, args, numbers)
            )
        shape = 1 + 2 * _SHAKES, inputs[0].value.shape[-1]
        results = [done[result] for result in function.results]
        return [Values(x.value.expand(shape), x.spoilt.expand(shape)) for x in results]

    def regroup(
        self, combine: Function, operands: Sequence[Operand], numbers: Sequence[Number]
    ) -> "Regrouping":
        x, y, z = operands
        left = self.apply(combine, [*self.apply(combine, [*x, *y], numbers), *z], numbers)
        right = self.apply(combine, [*x, *self.apply(combine, [*y, *z], numbers)], numbers)
        differs = torch.stack([_differs(a, b) for a, b in zip(left, right, strict=True)])
        return Regrouping(operands, left, right, differs)


def _differs(a: Values, b: Values) -> Tensor:
    if a.value.is_floating_point():
        gap = a.value - b.value
        stays = (gap - gap[0]).abs() < gap[0].abs() / 4
    else:
        stays = (a.value != b.value) & (a.value == a.value[0]) & (b.value == b.value[0])
    return (stays & ~(a.spoilt | b.spoilt)).all(0)


@dataclass(frozen=True)
class Regrouping:
    operands: Sequence[Operand]  # x, y and z
    left: Operand  # (x y) z
    right: Operand  # x (y z)
    differs: Tensor  # for each field and sample

    def failing_fields(self) -> set[int]:
        return set(self.differs.nonzero()[:, 0].tolist())

    def example(self) -> str:
        """The first sample that fails."""
        sample = self.differs.T.nonzero()[0, 0]

        def shown(operand: Operand) -> str:
            values = [torch.atleast_2d(x.value)[0, sample].item() for x in operand]
            texts = [f"{x:.9g}" if isinstance(x, float) else str(x) for x in values]
            return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

        x, y, z = map(shown, self.operands)
        return (
            f"for x = {x}, y = {y} and z = {z}, combine(combine(x, y), z) is {shown(self.left)}, "
            f"but combine(x, combine(y, z)) is {shown(self.right)}"
        )
