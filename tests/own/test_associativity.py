"""A combine that is not associative is refused, and no other is."""

import math
import operator
import re

import lanefold
import pytest
import torch
from lanefold._programs import associativity
from torch import maximum, where
from torch._subclasses import FakeTensorMode
from torch.nn.functional import softplus

from tests.support import monoids
from tests.support.marks import on_hardware

F16, BF16, F32, F64 = FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
SIGNED = torch.int8, torch.int16, torch.int32, torch.int64
LOG2 = math.log(2)
REFUSED = "combine is not associative"


def trace(combine, dtypes, identity, function=lanefold.scan, **options):
    """A whole call but for its kernel, which takes seconds to compile."""
    with FakeTensorMode():
        if isinstance(dtypes, torch.dtype):
            xs = torch.empty(5, dtype=dtypes)
        else:
            xs = [torch.empty(5, dtype=dtype) for dtype in dtypes]
        return function(combine, xs, 0, identity=identity, **options)


def chan(divisor):
    def merge(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / divisor(count)
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    return merge


def attention(a, b):
    top = maximum(a[0], b[0])
    left, right = a[1] * (a[0] - top).exp(), b[1] * (b[0] - top).exp()
    return top, left + right, (a[2] * left + b[2] * right) / (left + right).clamp(min=1e-9)


def compensated(a, b):
    total = a[0] + b[0]
    part = total - a[0]
    return total, a[1] + b[1] + ((a[0] - (total - part)) + (b[0] - part))


def argmax(a, b):
    keeps = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return where(keeps, a[0], b[0]), where(keeps, a[1], b[1])


def best_path(a, b):
    """A comparison of sums, which rounding may decide."""
    extends = a[1] + b[0] >= b[1]
    return a[0] + b[0], where(extends, a[1] + b[0], b[1]), where(extends, a[2], b[2])


def two_largest(a, b):
    return maximum(a[0], b[0]), where(a[0] > b[0], maximum(a[1], b[0]), maximum(b[1], a[0]))


def unit_quaternions(a, b):
    q = monoids.QUATERNIONS.combine(a, b)
    size = sum(x * x for x in q).sqrt()
    return [x / size for x in q]


def floor_at_zero(s, v):
    return (s + v).clamp(min=0)


ON_FLOATS = {
    "add": (operator.add, 0),
    "mul": (operator.mul, 1),
    "logaddexp": (torch.logaddexp, -math.inf),
    "log of sum": (lambda a, b: (a.exp() + b.exp()).log(), -math.inf),
    "log2 of sum": (lambda a, b: torch.logaddexp(a * LOG2, b * LOG2) / LOG2, -math.inf),
    "softplus": (lambda a, b: maximum(a, b) + softplus(-(a - b).abs()), -math.inf),
    "hypot": (torch.hypot, 0),
    "3-norm": (lambda a, b: (a.abs() ** 3 + b.abs() ** 3) ** (1 / 3), 0),
    "either": (lambda a, b: a + b - a * b, 0),
    "velocities": (lambda a, b: (a + b) / (1 + a * b), 0),
    "resistors": (lambda a, b: 1 / (1 / a + 1 / b), math.inf),
    "phase": (lambda a, b: (a + b) % 0.25, 0),
    "angle": (lambda a, b: torch.atan2((a + b).sin(), (a + b).cos()), 0),
    "casts": (lambda a, b: (a.float() + b.float()).bfloat16().to(a.dtype), 0),
    "largest size": (lambda a, b: where(b.abs() > a.abs(), b, a), 0),
    "fill": (lambda a, b: where(b.isnan(), a, b), math.nan),
    "affine": (monoids.RECURRENCE.combine, (1, 0)),
    "log affine": (lambda a, b: (a[0] + b[0], torch.logaddexp(a[1] + b[0], b[1])), (0, -math.inf)),
    "queue": (lambda a, b: (a[0] + b[0], maximum(a[1] + b[0], b[1])), (0, -math.inf)),
    "matrices": (monoids.REAL_MATRICES.combine, (1, 0, 0, 1)),
    "quaternions": (monoids.QUATERNIONS.combine, (1, 0, 0, 0)),
    "unit quaternions": (unit_quaternions, (1, 0, 0, 0)),
    "softmax": (monoids.SOFTMAX.combine, (-math.inf, 0)),
    "attention": (attention, (-math.inf, 0, 0)),
    "chan": (chan(lambda n: n), (0, 0, 0)),
    "chan with clamp": (chan(lambda n: n.clamp(min=1)), (0, 0, 0)),
    "chan with where": (chan(lambda n: where(n > 0, n, 1)), (0, 0, 0)),
    "chan with epsilon": (chan(lambda n: n + 1e-6), (0, 0, 0)),
    "compensated": (compensated, (0, 0)),
    "best path": (best_path, (0, -math.inf, 0)),
    "two largest": (two_largest, (-math.inf, -math.inf)),
    "segments": (lambda a, b: (maximum(a[0], b[0]), a[1] * (1 - b[0]) + b[1]), (0, 0)),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_rounding_and_overflow_refuse_nothing(name):
    combine, identity = ON_FLOATS[name]
    for dtype in FLOATS:
        dtypes = [dtype] * len(identity) if isinstance(identity, tuple) else dtype
        assert trace(combine, dtypes, identity)[0].dtype == dtype


@pytest.mark.parametrize(
    ("combine", "dtypes", "identity"),
    [
        *((torch.gcd, dtype, 0) for dtype in SIGNED),
        *((operator.mul, dtype, 1) for dtype in SIGNED),
        (lambda a, b: (a * b).abs() // torch.gcd(a, b), torch.int32, 1),
        (lambda a, b: a * b % 1_000_000_007, torch.int64, 1),
        (lambda a, b: (a + b) % 7, torch.uint8, 0),
        (lambda a, b: (a + b).clamp(max=100), torch.uint8, 0),
        (lambda a, b: (a.int() + b).clamp(max=255).byte(), torch.uint8, 0),
        (lambda a, b: where(a + b < a, 255, a + b), torch.uint8, 0),
        (lambda a, b: (a.float() + b.float()).int(), torch.int32, 0),
        (operator.eq, torch.bool, True),
        (argmax, (F32, torch.int64), (-math.inf, 0)),
        (lambda a, b: (a[0] | b[0], where(b[0], b[1], a[1] + b[1])), (torch.bool, F32), (False, 0)),
        (lambda a, b: (a[0] | b[0], where(b[0] == 1, b[1], a[1] + b[1])), SIGNED[2:], (0, 0)),
        (lambda a, b: (a[0] + b[0], where(b[0] > 0, b[1], a[1] + b[1])), SIGNED[2:], (0, 0)),
        (lambda a, b: (a[0] + b[0], (a[1] << b[0]) | b[1]), [torch.int64] * 2, (0, 0)),
        (chan(lambda n: n.clamp(min=1)), (torch.int64, F32, F32), (0, 0, 0)),
        (monoids.INTERVALS.combine, [torch.int32] * 2, (0, 0)),
        (monoids.MATRICES.combine, [torch.int8] * 4, (1, 0, 0, 1)),
    ],
)
def test_monoids_of_integers_and_mixed_dtypes_pass(combine, dtypes, identity):
    assert trace(combine, dtypes, identity)[-1].dtype in (
        dtypes if isinstance(identity, tuple) else [dtypes]
    )


@pytest.mark.parametrize(
    ("combine", "dtypes"),
    [
        *((floor_at_zero, dtype) for dtype in (*FLOATS, *SIGNED)),
        *((operator.sub, dtype) for dtype in (torch.uint8, torch.int8, F32)),
        *((lambda h, v: 0.9 * h + v, dtype) for dtype in FLOATS),
        (lambda h, v: 0.99999 * h + v, F32),
        (lambda h, v: (1 - 1e-8) * h + v, F64),
        (lambda h, v: (h + v).tanh(), F32),
        (lambda h, v: h * 31 + v, torch.int64),
        (lambda a, b: (a + b) / 2, F32),
        (lambda a, b: (a + b).abs(), F32),
        (lambda a, b: (a + b).round(), F32),
        (lambda a, b: (a + b).clamp(-1e6, 1e6), F32),
        (lambda a, b: (a + b).clamp(-(2**31), 2**31 - 1), torch.int64),
        (lambda a, b: (a.int() + b).clamp(-128, 127).char(), torch.int8),
        (lambda a, b: where(a > b, a - b, b - a), torch.uint8),
        (lambda a, b: where(b == 0, 0, a + b), F32),
        (lambda a, b: ~(a & b), torch.bool),
        (lambda a, b: (a[0] * b[0], a[0] * a[1] + b[1]), (F32, F32)),
        (lambda a, b: (a[0] + b[0], floor_at_zero(a[1], b[1])), (F32, F32)),
        (lambda a, b: (a[0] + b[0], (a[1] * a[0] + b[1]) / (a[0] + b[0])), (F32, F32)),
        (lambda a, b: (a[0] | b[0], where(b[0], b[1], 0.9 * a[1] + b[1])), (torch.bool, F32)),
        (lambda a, b: (b[0], where(a[0] == b[0], a[1] + b[1], b[1])), (torch.int64, F32)),
        (chan(lambda n: n + 1), (F32, F32, F32)),
    ],
)
def test_what_is_not_associative_is_refused(combine, dtypes):
    with pytest.raises(ValueError, match=f"{REFUSED}.*linear_recurrence.*check_associative=False"):
        trace(combine, dtypes, 0 if isinstance(dtypes, torch.dtype) else [0] * len(dtypes))


@pytest.mark.parametrize("function", [lanefold.scan, lanefold.reduce])
def test_the_example_is_true_and_nothing_is_written(backend, function):
    data = backend.put(torch.tensor([5.0, -1, -1, -1, -1, -1, -1]))
    out = torch.zeros_like(data)
    with pytest.raises(ValueError, match=REFUSED) as error:
        function(floor_at_zero, data, 0, identity=0, out=out)
    x, y, z, left, right = torch.tensor([*map(float, re.findall(r"-?\d+", str(error.value)))])
    assert floor_at_zero(floor_at_zero(x, y), z) == left != right
    assert floor_at_zero(x, floor_at_zero(y, z)) == right
    assert not out.any()


def add_hours(a, b):
    return where(a + b >= 4, a + b - 4, a + b)


@on_hardware
def test_the_keyword_admits_a_function_for_part_of_the_range(backend):
    x = backend.put(torch.tensor([3.0, 2, 0, 3, 1], requires_grad=True))
    found = lanefold.scan(add_hours, x, identity=0, check_associative=False)
    assert found.tolist() == [3, 1, 1, 0, 1]
    assert trace(add_hours, F32, 0, lanefold.reduce, check_associative=False).shape == ()
    assert torch.autograd.grad(found.sum(), x)[0].tolist() == [5, 4, 3, 2, 1]
    with pytest.raises(ValueError, match=REFUSED):
        lanefold.scan(add_hours, x, identity=0)
    with pytest.raises(ValueError, match="-1 is not the identity"):
        lanefold.scan(add_hours, x, identity=-1, check_associative=False)


def test_a_map_narrows_the_range():
    def capped(a, b):
        return (a + b).clamp(-50, 50)

    assert trace(capped, F32, 0, lanefold.reduce, map=torch.abs).shape == ()
    for mapping in (torch.neg, torch.sign):
        with pytest.raises(ValueError, match=REFUSED):
            trace(capped, F32, 0, lanefold.reduce, map=mapping)


def test_a_captured_number_that_breaks_it_is_caught():
    def decayed(decay):
        return trace(lambda h, v: decay * h + v, F32, 0)

    def rescaled(up, down):
        return trace(lambda a, b: (a + b) * up / down, F32, 0)

    decayed(1.0)
    rescaled(2.0, float("2"))
    for call in (lambda: decayed(0.9), lambda: rescaled(2.0, 3.0)):
        with pytest.raises(ValueError, match=REFUSED):
            call()


def test_later_calls_try_nothing(monkeypatch):
    def calls(t):
        trace(lambda a, b: t * torch.logaddexp(a / t, b / t), F32, -math.inf)
        trace(lambda a, b: b + a, F32, 0)
        return trace(floor_at_zero, F32, 0, lanefold.reduce, map=torch.exp)

    calls(0.5)
    monkeypatch.delattr(associativity, "_Probe")
    assert calls(0.25).shape == ()


def test_the_callers_state_is_left_alone():
    state = torch.get_rng_state()
    with torch.device("meta"), pytest.raises(ValueError, match=REFUSED):
        lanefold.scan(lambda a, b: a - 2 * b, torch.ones(3, device="cpu"), identity=0)
    with pytest.raises(ValueError, match=REFUSED):
        torch.vmap(lambda x: lanefold.scan(lambda a, b: a - 3 * b, x, identity=0))(torch.ones(2, 3))
    assert torch.equal(torch.get_rng_state(), state)


class Hours(torch.nn.Module):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def forward(self, x):
        return lanefold.scan(add_hours, x, identity=0, check_associative=self.check)


@pytest.mark.slow
def test_compile_and_export():
    x = torch.tensor([3.0, 2, 0, 3, 1])
    with pytest.raises(ValueError, match=REFUSED):
        torch.compile(Hours(True), backend="eager")(x)
    torch.compiler.reset()
    compiled = torch.compile(Hours(False), backend="eager", fullgraph=True)
    assert compiled(x).tolist() == [3, 1, 1, 0, 1]
    for strict in (False, True):
        with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match=REFUSED):
            torch.export.export(Hours(True), (x,), strict=strict)
        exported = torch.export.export(Hours(False), (x,), strict=strict)
        assert exported.module()(x).tolist() == [3, 1, 1, 0, 1]
