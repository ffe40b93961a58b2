"""Each operation that a user's function may have gives what torch's does."""

import math
import operator
from functools import partial

import lanefold
import pytest
import torch
import torch.nn.functional as F
from lanefold._programs import tracing, vocabulary
from lanefold._programs.expressions import evaluate, slopes

from tests import nvrtc
from tests.emulator import emulate
from tests.marks import needs_emulator, needs_nvrtc, on
from tests.monoids import assert_same


def unary(*functions):
    return {f.__name__: lambda x, y, f=f: f(x) for f in functions}


def named(names):
    return {name: getattr(torch, name) for name in names.split()}


COMMON = {
    **named("add sub rsub mul maximum minimum lt le eq ne gt ge fmod remainder floor_divide"),
    **named("pow fmax fmin logical_and logical_or logical_xor"),
    **unary(
        *named(
            "neg abs sign square relu logical_not zeros_like ones_like floor isfinite isinf"
        ).values()
    ),
    **unary(operator.pos, torch.detach),
    "div": lambda x, y: x.div(y, rounding_mode="trunc"),
    "alpha": lambda x, y: torch.sub(x, y, alpha=3),
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: x.clamp(min=1, max=5),
    "clamp_max": lambda x, y: x.clamp_max(2),
    "where": lambda x, y: x.where(x > y, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, 3),
    "full_like": lambda x, y: torch.full_like(x, 2, dtype=y.dtype),
    "addcmul": lambda x, y: torch.addcmul(x, x, y),
}
FLOATING = {
    **COMMON,
    **named("true_divide hypot logaddexp atan2 copysign xlogy"),
    **unary(
        *named("sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p tanh sigmoid").values()
    ),
    **unary(
        *named("sin cos tan atan round ceil trunc frac isnan isposinf isneginf nan_to_num").values()
    ),
    **unary(F.softplus, F.silu, F.logsigmoid),
    "lerp": lambda x, y: x.lerp(y, 0.25),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y),
    "root": lambda x, y: x.abs().clamp(max=1e30) ** -0.5,
    "half": lambda x, y: x.half(),
    "bfloat16": lambda x, y: x.to(torch.bfloat16),
    "long": lambda x, y: x.nan_to_num().clamp(-1e9, 1e9).int(),
    "scalar": lambda x, y: torch.maximum(x, torch.tensor(0.5)),
}
INTEGER = {
    **COMMON,
    **named("gcd bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    **unary(operator.invert),
    "byte": lambda x, y: x.byte() + 200,
    "bool": lambda x, y: ~x.bool() + (y > 0),
}


def pairs(dtype):
    if dtype.is_floating_point:
        sizes = [
            0,
            1e-30,
            3e-8,
            1e-4,
            0.3,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            7.3,
            25,
            80,
            65519,
            65520,
            1e20,
            math.inf,
        ]
        x = torch.tensor([*sizes, *(-size for size in sizes), -0.0, math.nan], dtype=dtype)
    else:
        limits = torch.iinfo(dtype)
        x = torch.tensor(
            [1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, limits.max, limits.min + 1], dtype=dtype
        )
    return torch.cartesian_prod(x, x).T.contiguous()


def any_of(table, x, y, index):
    """One program has them all, and an index picks one."""
    result = x
    for k, function in enumerate(table.values()):
        result = torch.where(index == k, function(x, y).to(x.dtype), result)
    return result


@needs_nvrtc
@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_nvrtc_compiles_them(dtype):
    x, table = torch.empty(3, 1, dtype=dtype), FLOATING if dtype.is_floating_point else INTEGER
    with emulate("cuda", executes=False) as gpu:
        lanefold.map_reduce(partial(any_of, table), "amax", x, x, x.int(), dim=1)
    assert nvrtc.build(gpu.launches[0].source, 90).startswith(b"\x7fELF")


def test_every_operation_is_tried():
    tried = {name.removesuffix("_") for name in (*FLOATING, *INTEGER)} | {"bitwise_not"}
    assert {*vocabulary.ARITHMETIC, *vocabulary.TESTS} <= tried


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int64], ids=str)
def test_values(backend, dtype):
    table = FLOATING if dtype.is_floating_point else INTEGER
    x, y = pairs(dtype)
    index = torch.arange(len(table), dtype=torch.int32)
    inputs = (backend.put(t[..., None]) for t in (x, y, index[:, None]))
    found = lanefold.map_reduce(partial(any_of, table), "amax", *inputs, dim=-1).cpu()
    limits = torch.finfo(dtype) if dtype.is_floating_point else None
    for (name, function), row in zip(table.items(), found, strict=True):
        # Stock's vectorised loops and its scalar ones differ at the edges, and the latter are C's.
        expected = function(x.repeat_interleave(2)[::2], y.repeat_interleave(2)[::2]).to(dtype)
        ulps = 200 if name in ("pow", "exp2") else 4
        tolerance = {"rtol": ulps * limits.eps, "atol": limits.tiny} if limits else {}
        if name == "logaddexp":  # whose two terms may cancel
            tolerance["atol"] = limits.eps
        assert_same({name: row}, {name: expected}, **tolerance)


@pytest.mark.parametrize("name", FLOATING)
def test_slopes(name):
    x, y = (torch.rand(2, 50, dtype=torch.float64) * 3 + 0.1).requires_grad_()
    function, numbers, _ = tracing.trace(FLOATING[name], (x.dtype, y.dtype))
    result = FLOATING[name](x, y)
    expected = (None, None)
    if result.requires_grad and name != "floor_divide":
        expected = torch.autograd.grad(result.sum(), (x, y), allow_unused=True)
    for k, right in enumerate(expected):
        [slope] = slopes(function.results, k)
        found = evaluate([slope], [x, y].__getitem__, numbers, x.device)[0] if slope else x * 0
        assert_same(
            found.expand(50).double(), x * 0 if right is None else right, rtol=1e-9, atol=1e-12
        )


@on(lambda backend: not backend.is_gpu)
def test_dividing_by_zero_does_not_trap(backend):
    x = torch.tensor([5, -(2**63), 7])
    y = torch.tensor([0, -1, 2])
    assert lanefold.map_reduce(
        operator.floordiv, "amax", x[:, None], y[:, None], dim=1
    ).tolist() == [0, -(2**63), 3]
