"""The torch operations that a function may use, as expressions."""

import math
from collections.abc import Callable
from functools import reduce

import torch

from lanefold._programs.expressions import Expr, Number, sign, where

Builder = Callable[..., Expr]


def _primitive(op: str) -> Builder:
    return lambda input, other=None: input(op) if other is None else input(op, other)


def _if_floating(builder: Builder) -> Builder:
    return lambda input: builder(input) if input.dtype.is_floating_point else input


def _ceil(x: Expr) -> Expr:
    return -(-x)("floor")


def _trunc(x: Expr) -> Expr:
    return x("abs")("floor")("copysign", x)


def _not(input: Expr) -> Expr:
    return input("eq", 0)


def _fused(total: Expr, a: Expr, b: Expr) -> Expr:
    """As in torch the product is not rounded, and so may lie out of range."""
    return total("addcmul", a, b) if total.dtype.is_floating_point else total + a * b


def _add(input: Expr, other: Expr, alpha: Expr | None = None) -> Expr:
    return _fused(input, other, alpha) if alpha else input + other


def _sub(input: Expr, other: Expr, alpha: Expr | None = None) -> Expr:
    return _add(input, other, -alpha) if alpha else input - other


def _lerp(input: Expr, end: Expr, weight: Expr) -> Expr:
    """It starts from the nearer end, so that both are exact."""
    early = weight("abs") < 0.5
    return _fused(where(early, input, end), where(early, weight, weight - 1), end - input)


def _opposed(rest: Expr, divisor: Expr) -> Expr:
    return rest("ne", 0) & (rest < 0)("ne", divisor < 0)


def _remainder(input: Expr, other: Expr) -> Expr:
    rest = input("fmod", other)
    return where(_opposed(rest, other), rest + other, rest)


def _floor_divide(input: Expr, other: Expr) -> Expr:
    """Python's, which floors the true quotient and not the rounded one."""
    quotient, rest = input / other, input("fmod", other)
    borrow = _opposed(rest, other).to(input.dtype)
    if not input.dtype.is_floating_point:
        return where(other("eq", 0), 0, quotient - borrow)
    near = (input - rest) / other - borrow
    whole = near("floor") + (near - near("floor") > 0.5).to(input.dtype)
    return where(other("eq", 0), quotient("detach"), whole("copysign", quotient))


def _div(input: Expr, other: Expr, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    quotient = input / other
    return _trunc(quotient) if rounding_mode and input.dtype.is_floating_point else quotient


def _pow(input: Expr, exponent: Expr) -> Expr:
    return input | _not(exponent) if input.dtype == torch.bool else input("pow", exponent)


def _pow_of_number(input: Expr, exponent: Expr) -> Expr:
    """torch takes a half for a square root, which differs from `pow` at -0 and -inf."""
    if exponent.op != "constant":
        if not input.dtype.is_floating_point:
            return _pow(input, exponent)
        root = where(exponent > 0, input("sqrt"), 1 / input("sqrt"))
        return where(exponent("abs")("eq", 0.5), root, _pow(input, exponent))
    if exponent.value in (1, 2, 3, 4):
        return math.prod([input] * int(exponent.value), start=input.like(1))
    short = {
        0.5: input("sqrt"),
        -0.5: 1 / input("sqrt"),
        -1: 1 / input,
        -2: input("inverse_square"),
    }
    return short.get(exponent.value) or _pow(input, exponent)


def _clamp(input: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    if min and max:
        return input("clamp", min, max)
    return min("maximum", input) if min else max("minimum", input) if max else input


def _clamp_to_numbers(input: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    """A tensor that ties with a bound gets half the gradient, but none if that is a number."""
    clamped = _clamp(input, min, max)
    if not input.dtype.is_floating_point:
        return clamped
    inside = [*([min < input] if min else []), *([input < max] if max else [])]
    return where(reduce(Expr.__and__, inside), input, clamped("detach"))


def _unless_nan(op: str) -> Builder:
    return lambda input, other: where(
        other("ne", other), input, where(input("ne", input), other, input(op, other))
    )


def _softplus(input: Expr, beta: Expr | Number = 1, threshold: Expr | Number = 20) -> Expr:
    return where(input * beta > threshold, input, (input * beta)("logaddexp", 0) / beta)


def _infinite(x: Expr, size: float) -> Expr:
    return x("eq", size) if x.dtype.is_floating_point else x("ne", x)


def _nan_to_num(
    input: Expr,
    nan: Expr | None = None,
    posinf: Expr | None = None,
    neginf: Expr | None = None,
    *,
    dtype: torch.dtype,
) -> Expr:
    most = torch.finfo(dtype).max
    finite = where(
        input("eq", math.inf), posinf or most, where(input("eq", -math.inf), neginf or -most, input)
    )
    return where(input("ne", input), nan or 0, finite)


_PRIMITIVES = (
    *("mul", "neg", "abs", "fmod", "gcd", "copysign", "maximum", "minimum", "detach"),
    *("sqrt", "hypot", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("logaddexp", "xlogy", "tanh", "sigmoid", "sin", "cos", "atan2"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
)

# These have their operands cast to the dtype of the result. Parameters have torch's names.
ARITHMETIC: dict[str, Builder] = {
    **{op: _primitive(op) for op in _PRIMITIVES},
    "add": _add,
    "sub": _sub,
    "rsub": lambda input, other, alpha=None: _sub(other, input, alpha),
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _pow,
    "pos": lambda input: input,
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / input("sqrt"),
    "tan": lambda input: input("sin") / input("cos"),
    "atan": lambda input: input("atan2", 1),
    "round": _if_floating(_primitive("round")),
    "floor": _if_floating(_primitive("floor")),
    "ceil": _if_floating(_ceil),
    "trunc": _if_floating(_trunc),
    "frac": lambda input: input - _trunc(input),
    "sign": lambda input: input if input.dtype == torch.bool else sign(input),
    "fmax": _unless_nan("maximum"),
    "fmin": _unless_nan("minimum"),
    "clamp": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input, inplace=False: input("relu"),
    "softplus": _softplus,
    "silu": lambda input, inplace=False: input * input("sigmoid"),
    "log_sigmoid": lambda input: 0 - (-input)("logaddexp", 0),
    "lerp": _lerp,
    "addcmul": lambda input, tensor1, tensor2, value=1: _fused(input, tensor1 * value, tensor2),
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + tensor1 * value / tensor2,
    "nan_to_num": _nan_to_num,
    "bitwise_not": lambda input: (
        _not(input) if input.dtype == torch.bool else input("bitwise_xor", -1)
    ),
    "logical_and": _primitive("bitwise_and"),
    "logical_or": _primitive("bitwise_or"),
    "logical_xor": _primitive("bitwise_xor"),
    "logical_not": _not,
    "zeros_like": lambda input: input.like(0),
    "ones_like": lambda input: input.like(1),
    "full_like": lambda input, fill_value: fill_value,
    # A condition is the one operand that stays a bool.
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
}

# torch has other overloads of these for when no operand but the first is a tensor.
WITH_NUMBERS: dict[str, Builder] = {
    "pow": _pow_of_number,
    "clamp": _clamp_to_numbers,
    "clamp_max": lambda input, max: _clamp_to_numbers(input, None, max),
}

# These have their operands cast to their common dtype.
TESTS: dict[str, Builder] = {
    **{op: _primitive(op) for op in ("lt", "le", "eq", "ne")},
    "gt": lambda input, other: other < input,
    "ge": lambda input, other: other("le", input),
    "isnan": lambda input: input("ne", input),
    "isinf": lambda input: _infinite(input, math.inf) | _infinite(input, -math.inf),
    "isposinf": lambda input: _infinite(input, math.inf),
    "isneginf": lambda input: _infinite(input, -math.inf),
    "isfinite": lambda input: (
        input("abs") < math.inf if input.dtype.is_floating_point else input("eq", input)
    ),
}

# These jump, so a 16-bit operand must be rounded as a tensor would have it. `div` jumps too if it
# has a rounding mode.
JUMPS = {
    *TESTS,
    *("round", "floor", "ceil", "trunc", "frac", "sign", "nan_to_num"),
    *("floor_divide", "remainder", "fmod"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
}

CASTS = {
    *("to", "type", "type_as", "clone", "contiguous"),
    *("bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"),
}

ALIASES = {
    alias: name
    for name, aliases in {
        "sub": "subtract",
        "mul": "multiply",
        "div": "truediv true_divide divide",
        "floor_divide": "floordiv",
        "remainder": "mod",
        "neg": "negative",
        "pos": "positive",
        "abs": "absolute",
        "sign": "sgn",
        "trunc": "fix",
        "atan": "arctan",
        "atan2": "arctan2",
        "sigmoid": "special_expit",
        "maximum": "max",
        "minimum": "min",
        "clamp": "clip clamp_min",
        "bitwise_and": "and",
        "bitwise_or": "or",
        "bitwise_xor": "xor",
        "bitwise_not": "invert",
        "bitwise_left_shift": "lshift",
        "bitwise_right_shift": "rshift",
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
        "ne": "not_equal",
    }.items()
    for alias in aliases.split()
}
