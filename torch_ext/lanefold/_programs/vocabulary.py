"""The torch operations that a function may use, as expressions."""

import math
from collections.abc import Callable
from functools import partial

import torch

from lanefold._programs.expressions import Expr, Number, where

Builder = Callable[..., Expr]


def _primitive(op: str) -> Builder:
    return lambda input, other=None: input(op) if other is None else input(op, other)


def _if_floating(builder: Builder) -> Builder:
    return lambda x: builder(x) if x.dtype.is_floating_point else x


def _ceil(x: Expr) -> Expr:
    return -(-x)("floor")


def _trunc(x: Expr) -> Expr:
    return x("abs")("floor")("copysign", x)


def _not(x: Expr) -> Expr:
    return x("eq", 0)


def _opposed(rest: Expr, divisor: Expr) -> Expr:
    return rest("ne", 0) & (rest < 0)("ne", divisor < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = a("fmod", b)
    return where(_opposed(rest, b), rest + b, rest)


def _div(input: Expr, other: Expr, *, rounding_mode: str | None = None) -> Expr:
    quotient, floating = input / other, input.dtype.is_floating_point
    if rounding_mode != "floor":
        return _trunc(quotient) if rounding_mode and floating else quotient
    rest = input("fmod", other)
    whole = (
        where(other("eq", 0), quotient, (input - rest) / other)("round") if floating else quotient
    )
    return whole - _opposed(rest, other).to(input.dtype)


def _pow(input: Expr, exponent: Expr) -> Expr:
    power = exponent.value if exponent.op == "constant" else None
    if power in (0.5, -0.5):
        return input("sqrt") if power > 0 else 1 / input("sqrt")
    if power in (1, 2, 3, 4) or (power in (-1, -2) and input.dtype.is_floating_point):
        product = math.prod([input] * int(abs(power)), start=input.like(1))
        return product if power > 0 else 1 / product
    return input("pow", exponent)


def _clamp(input: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    if min:
        input = where(min("le", input) | input("ne", input), input, min)
    return where(input("le", max) | input("ne", input), input, max) if max else input


def _softplus(input: Expr, beta: Expr | Number = 1, threshold: Expr | Number = 20) -> Expr:
    return where(input * beta > threshold, input, (input * beta)("logaddexp", 0) / beta)


def _infinite(x: Expr, size: float) -> Expr:
    return x("eq", size) if x.dtype.is_floating_point else x("ne", x)


def _nan_to_num(
    input: Expr, nan: Expr | None = None, posinf: Expr | None = None, neginf: Expr | None = None
) -> Expr:
    if not input.dtype.is_floating_point:
        return input
    most = torch.finfo(input.dtype).max
    finite = where(
        input("eq", math.inf), posinf or most, where(input("eq", -math.inf), neginf or -most, input)
    )
    return where(input("ne", input), nan or 0, finite)


# These have their operands cast to the dtype of the result.
ARITHMETIC: dict[str, Builder] = {
    **{
        op: _primitive(op)
        for op in (
            *(
                "mul",
                "neg",
                "abs",
                "fmod",
                "gcd",
                "copysign",
                "sqrt",
                "hypot",
                "exp",
                "expm1",
                "log",
            ),
            *("log1p", "logaddexp", "tanh", "sigmoid", "sin", "cos", "atan2", "maximum", "minimum"),
            *(
                "bitwise_and",
                "bitwise_or",
                "bitwise_xor",
                "bitwise_left_shift",
                "bitwise_right_shift",
            ),
            "detach",
        )
    },
    "add": lambda input, other, alpha=1: input + other * alpha,
    "sub": lambda input, other, alpha=1: input - other * alpha,
    "rsub": lambda input, other, alpha=1: other - input * alpha,
    "div": _div,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": _remainder,
    "pow": _pow,
    "pos": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x("sqrt"),
    "exp2": lambda x: x.like(2)("pow", x),
    "log2": lambda x: x("log") / math.log(2),
    "log10": lambda x: x("log") / math.log(10),
    "xlogy": lambda x, y: where(x("eq", 0) & y("eq", y), 0, x * y("log")),
    "tan": lambda x: x("sin") / x("cos"),
    "atan": lambda x: x("atan2", 1),
    "round": _if_floating(_primitive("round")),
    "floor": _if_floating(_primitive("floor")),
    "ceil": _if_floating(_ceil),
    "trunc": _if_floating(_trunc),
    "frac": lambda x: x - _trunc(x),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "fmax": lambda a, b: where(a("ne", a), b, where(b("ne", b), a, a("maximum", b))),
    "fmin": lambda a, b: where(a("ne", a), b, where(b("ne", b), a, a("minimum", b))),
    "clamp": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda x, inplace=False: where(x("le", 0), 0, x),
    "softplus": _softplus,
    "silu": lambda x, inplace=False: x * x("sigmoid"),
    "log_sigmoid": lambda x: -(-x)("logaddexp", 0),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "addcmul": lambda input, a, b, value=1: input + a * value * b,
    "addcdiv": lambda input, a, b, value=1: input + a * value / b,
    "nan_to_num": _nan_to_num,
    "bitwise_not": lambda x: _not(x) if x.dtype == torch.bool else x("bitwise_xor", -1),
    "logical_and": _primitive("bitwise_and"),
    "logical_or": _primitive("bitwise_or"),
    "logical_xor": _primitive("bitwise_xor"),
    "logical_not": _not,
    "zeros_like": lambda x: x.like(0),
    "ones_like": lambda x: x.like(1),
    "full_like": lambda x, fill_value: fill_value,
    # A condition is the one operand that stays a bool.
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
}

# These have them cast to their common dtype.
TESTS: dict[str, Builder] = {
    **{op: _primitive(op) for op in ("lt", "le", "eq", "ne")},
    "gt": lambda input, other: other < input,
    "ge": lambda input, other: other("le", input),
    "isnan": lambda x: x("ne", x),
    "isinf": lambda x: _infinite(x, math.inf) | _infinite(x, -math.inf),
    "isposinf": lambda x: _infinite(x, math.inf),
    "isneginf": lambda x: _infinite(x, -math.inf),
    "isfinite": lambda x: (x - x)("eq", 0),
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
