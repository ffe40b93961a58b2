"""The operations that a user's function may have, and values on which to try them."""

import math
import operator

import torch
import torch.nn.functional as F

FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool


def named(names):
    return {name: getattr(torch, name) for name in names.split()}


def unary(names, *others):
    functions = (*named(names).values(), *others)
    return {f.__name__: lambda x, y, f=f: f(x) for f in functions}


COMMON = {
    **named("add sub rsub mul maximum minimum lt le eq ne gt ge fmod remainder floor_divide"),
    **named("pow fmax fmin logical_and logical_or logical_xor"),
    **unary("neg abs sign square relu logical_not zeros_like ones_like floor isfinite isinf"),
    **unary("detach", operator.pos),
    "div": lambda x, y: x.div(y, rounding_mode="trunc"),
    "alpha": lambda x, y: torch.sub(x, y, alpha=3),
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: x.clamp(min=1, max=5),
    "clamp_max": lambda x, y: x.clamp_max(2),
    "clamp_min": lambda x, y: x.clamp_min(y),
    "clamp between": lambda x, y: x.clamp(y, torch.full_like(y, 2)),
    "clamp crossed": lambda x, y: torch.ones_like(x).clamp(x, y),
    "where": lambda x, y: x.where(x > y, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 3),
    "full_like": lambda x, y: torch.full_like(x, 2, dtype=y.dtype),
    "addcmul": lambda x, y: torch.addcmul(x, tensor1=x, tensor2=y),
}
FLOATING = {
    **COMMON,
    **named("true_divide hypot logaddexp atan2 copysign xlogy"),
    **unary("sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p tanh sigmoid"),
    **unary("sin cos tan atan round ceil trunc frac isnan isposinf isneginf nan_to_num"),
    **unary("", F.softplus, F.silu, F.logsigmoid),
    "steep softplus": lambda x, y: F.softplus(x, beta=4, threshold=8),
    "lerp": lambda x, y: x.lerp(y, 0.25),
    "lerp to the end": lambda x, y: x.lerp(y, 1.0),
    "lerp by a tensor": lambda x, y: torch.lerp(x, torch.ones_like(x), y),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y),
    "root": lambda x, y: x**0.5,
    "inverse root": lambda x, y: x**-0.5,
    "inverse square": lambda x, y: x**-2,
    "power of ten": lambda x, y: 10**x,
    "remainder by a tenth": lambda x, y: x % 0.1,
    "nan_to_num of a product": lambda x, y: (x * y).nan_to_num(neginf=-1),
    "floor of a product": lambda x, y: (x * y).floor(),
    "truth of a product": lambda x, y: (x * y).bool(),
    "half": lambda x, y: x.half(),
    "bfloat16": lambda x, y: x.to(torch.bfloat16),
    "int": lambda x, y: x.nan_to_num().clamp(-6e4, 6e4).int(),
    "scalar": lambda x, y: torch.maximum(x, torch.tensor(0.5)),
}
INTEGER = {
    **COMMON,
    **named("gcd bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    **unary("bitwise_not"),
    "wide clamp": lambda x, y: x.clamp(-5, 300),
    "wrapped comparison": lambda x, y: x < 300,
    "float": lambda x, y: x.float() == y.float(),
    "byte": lambda x, y: x.byte() + 200,
    "bool": lambda x, y: ~x.bool() + (y > 0),
}

# Each takes a tensor and a number.
WITH_A_NUMBER = {
    **named("add sub mul div floor_divide remainder fmod pow lt eq ge copysign xlogy"),
    **named("clamp_min clamp_max full_like bitwise_and bitwise_right_shift"),
    "clamp": lambda x, n: x.clamp(n, 100),
    "reflected sub": lambda x, n: n - x,
    "reflected pow": lambda x, n: n**x,
    "reflected remainder": lambda x, n: n % x.clamp(min=1),
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "where": lambda x, n: torch.where(x > 2, x, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 2, n),
    "nan_to_num": lambda x, n: x.nan_to_num(n, n),
    "lerp": lambda x, n: torch.zeros_like(x).lerp(x, n),
}


def edges(dtype):
    """Exact values, ties, the ends of each range, and what lies next to those."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, most, least, least + 1]
        # A conversion by way of float64 would round the first of these to the second.
        return torch.tensor([*values, 2**60 + 2**36 + 1, 2**60]).to(dtype)
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny, 1e-30, 1e-12, 3e-8, 1e-4, 0.1, 0.3, 0.5, 1 - limits.eps / 2, 1, 1.5]
    sizes += [2, 2.5, 3, 5, 7.3, 10, 25, 80, 300, 65519, 65520, 1.5 / limits.eps, 1e8, 1e20]
    sizes += [limits.max / 3, limits.max, math.inf]
    values = [*sizes, *(-float(size) for size in sizes), math.nan]
    return torch.tensor(values, dtype=torch.float64).to(dtype)


def pairs(first, second):
    x, y = torch.meshgrid(torch.arange(len(first)), torch.arange(len(second)), indexing="ij")
    return first[x.flatten()], second[y.flatten()]


def scattered(x):
    """Stock's vectorised loops and its scalar ones differ at the edges, and the latter are C's."""
    return x.repeat_interleave(2)[::2] if isinstance(x, torch.Tensor) and x.dim() else x
