"""Each operation that a user's function may have gives what torch's does."""

import math
from contextlib import suppress
from functools import cache, partial

import lanefold
import pytest
import torch
from lanefold._programs import tracing, vocabulary
from lanefold._programs.expressions import evaluate, leaves, slopes, widened

from tests.emulator import emulate
from tests.support import nvrtc
from tests.support.marks import needs_emulator, needs_nvrtc
from tests.support.monoids import assert_same
from tests.support.vocabulary import (
    FLOATING,
    FLOATS,
    INTEGER,
    INTEGERS,
    WITH_A_NUMBER,
    edges,
    pairs,
    scattered,
)

# One program has every operation for each of these dtypes, which it casts its inputs to. On the CPU
# a narrow dtype has other lanes beside a wide one.
FAMILIES = {
    torch.float32: FLOATS[1:],
    torch.float64: FLOATS[:2],
    torch.int32: INTEGERS[1:],
    torch.int64: (torch.int64, torch.int32, torch.uint8),
}
# These jump, so that more digits would give another result.
ROUNDED = [name for name in FLOATING if name.endswith(("of a product", "by a tenth"))]
DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Stock's own loops disagree on the sign of a zero from these.
EITHER_ZERO = ("max", "min", "fmax", "fmin", "clamp", "scalar", "lerp")
CPU = torch.device("cpu")


def table_of(dtype):
    return FLOATING if dtype.is_floating_point else INTEGER


@cache
def entries(carrier):
    """Each dtype of a family with each operation that torch has for it."""
    found = []
    for dtype in FAMILIES[carrier]:
        for name, function in table_of(dtype).items():
            with suppress(RuntimeError, TypeError):
                function(*torch.ones(2, 1, dtype=dtype))
                found.append((dtype, name))
    return found


def any_of(carrier, x, y, index):
    """The bits of an index pick one of the entries."""
    cast = {dtype: (x.to(dtype), y.to(dtype)) for dtype in FAMILIES[carrier]}
    results = [table_of(dtype)[name](*cast[dtype]).to(carrier) for dtype, name in entries(carrier)]
    while len(results) > 1:
        odd, index = (index & 1).bool(), index >> 1
        chosen = map(partial(torch.where, odd), results[1::2], results[::2])
        results = [*chosen, *results[len(results) // 2 * 2 :]]
    return results[0]


def run(backend, carrier, cases):
    """The result of each case, which is a dtype, the name of an operation, and its two operands."""
    columns = zip(
        *(
            (
                x.to(carrier),
                y.to(carrier),
                torch.full(x.shape, entries(carrier).index((dtype, name))),
            )
            for dtype, name, x, y in cases
        ),
        strict=True,
    )
    x, y, index = (backend.put(torch.cat(column)[:, None]) for column in columns)
    found = lanefold.map_reduce(partial(any_of, carrier), "amax", x, y, index.int(), dim=1)
    return found.cpu().split([len(x) for *_, x, _ in cases])


def matches(name, found, expected):
    """To 4 units in the last place of a wide float and 1 of a 16-bit one. A zero has its sign."""
    if not expected.is_floating_point():
        return found == expected.to(found.dtype)
    limits, ulps = torch.finfo(expected.dtype), 4 if expected.dtype.itemsize > 2 else 1
    found, expected = found.double(), expected.double()
    allowed = ulps * limits.eps * expected.abs().clamp(min=limits.tiny)
    if name == "logaddexp":  # whose two terms may cancel
        allowed += limits.eps
    near = ((found - expected).abs() <= allowed) & expected.isfinite() | (found == expected)
    if not name.startswith(EITHER_ZERO):
        near &= (expected != 0) | (found != 0) | (found.signbit() == expected.signbit())
    return near | (found.isnan() & expected.isnan())


def mistakes(name, function, operands, found):
    """Where `found` is neither what stock gives, nor what it gives with more digits."""
    expected = function(*map(scattered, operands))
    right = matches(name, found, expected)
    if expected.is_floating_point() and name not in ROUNDED and not right.all():
        wide = [scattered(x.double()) if isinstance(x, torch.Tensor) else x for x in operands]
        right |= matches(name, found, function(*wide).to(expected.dtype))
    if right.all():
        return []
    shown = [torch.as_tensor(x, dtype=torch.float64) for x in (*operands, found, expected, right)]
    rows = torch.stack(torch.broadcast_tensors(*shown), -1).reshape(-1, len(shown))
    return [(name, expected.dtype, *row) for row in rows[rows[:, -1] == 0, :-1][:3].tolist()]


def operands_for(name, dtype, step):
    """Each edge, or one in every `step` of their pairs if the operation has two operands."""
    x = edges(dtype)
    if len(leaves(traced(table_of(dtype)[name], x, x)[0].results, "input")) < 2:
        return x, x
    x, y = (column[::step] for column in pairs(x, x))
    if dtype.is_floating_point or name not in (*DIVISIONS, "gcd"):
        return x, y
    # Stock raises or traps where an integer result does not exist or fit.
    least = min(torch.iinfo(dtype).min, -1)
    kept = (y != 0) & ((x.long() != least) | (y.long() != -1))
    if name == "gcd":
        kept = (x.long() != least) & (y.long() != least)
    return x[kept], y[kept]


def test_every_operation_is_tried():
    tried = {name.removesuffix("_") for name in (*FLOATING, *INTEGER)}
    assert {*vocabulary.ARITHMETIC, *vocabulary.TESTS} <= tried


@pytest.mark.slow
@pytest.mark.parametrize("carrier", FAMILIES, ids=str)
def test_values(backend, carrier):
    step = 7 if backend.emulated and carrier.is_floating_point else 1
    cases = [(dtype, name, *operands_for(name, dtype, step)) for dtype, name in entries(carrier)]
    results, wrong = run(backend, carrier, cases), []
    torch.set_flush_denormal(backend.is_metal)
    try:
        for (dtype, name, x, y), found in zip(cases, results, strict=True):
            wrong += mistakes(name, table_of(dtype)[name], (x, y), found)
    finally:
        torch.set_flush_denormal(False)
    assert not wrong, "\n".join(map(str, wrong))


def exact_cases(dtype):
    """Names of operations, each with rows of two operands and a result that the dtype holds."""
    limits = torch.finfo(dtype)
    twos = range(int(math.log2(limits.tiny)), math.frexp(limits.max)[1])
    tens = range(int(math.log10(limits.tiny)), int(math.log10(limits.max)) + 1)
    whole = int(2 / limits.eps)
    powers = [(a, k, a**k) for a in range(-40, 300) for k in range(54) if abs(a**k) <= whole]
    sides = torch.randint(1, math.isqrt(whole // 2), (2000, 2)).tolist()
    return {
        "log2": [(2.0**k, 0, k) for k in twos],
        "exp2": [(k, 0, 2.0**k) for k in twos],
        "log10": [(float(f"1e{k}"), 0, k) for k in tens],
        "log": [(1, 0, 0), *((math.exp(k), 0, k) for k in range(2, 80))],
        "exp": [(0, 0, 1)],
        "power of ten": [(k, 0, 10**k) for k in range(23) if 5**k <= whole],
        "pow": [
            *powers,
            *((a**4, k / 4, a**k) for a in range(1, 64) for k in range(1, 10) if a**k <= whole),
            *((a / 8, k, power / 8**k) for a, k, power in powers if 0 < k < 30),
            *((0.5, -k, 2.0**k) for k in twos),
        ],
        "hypot": [(m * m - n * n, 2 * m * n, m * m + n * n) for m, n in sides],
        "sqrt": [(m * m, 0, m) for m, _ in sides],
        "rsqrt": [(4.0**k, 0, 0.5**k) for k in range(-60, 60)],
        "lerp to the end": [(1e8, 1, 1), (-(2.0**100), 3, 3)],
        "lerp by a tensor": [(2.0**100, 1, 1), (2.0**-100, 0, 2.0**-100)],
        "bfloat16": [(k / 128, 0, k / 128) for k in range(256)],
        "sigmoid": [(0, 0, 0.5), (50, 0, 1)],
        "tanh": [(0, 0, 0), (-50, 0, -1)],
    }


@pytest.mark.slow
@pytest.mark.parametrize("carrier", [torch.float32, torch.float64], ids=str)
def test_exact_results_are_exact(backend, carrier):
    for dtype in {carrier, torch.float32}:
        table = {
            name: torch.tensor(rows, dtype=torch.float64).T.to(dtype)
            for name, rows in exact_cases(dtype).items()
        }
        cases = [(dtype, name, x, y) for name, (x, y, _) in table.items()]
        found = dict(zip(table, run(backend, carrier, cases), strict=True))
        assert_same(found, {name: rows[2].to(carrier) for name, rows in table.items()})


@pytest.mark.slow
@pytest.mark.parametrize("carrier", [torch.float32, torch.float64], ids=str)
def test_powers_keep_their_digits_over_the_whole_range(backend, carrier):
    limits = torch.finfo(carrier)
    logs = (torch.rand(2, 4000, dtype=torch.float64) * 2 - 1) * -math.log(limits.tiny)
    x = (logs[0] / torch.logspace(0, 5, 4000)).exp().to(carrier)
    y = (logs[1] / x.double().log()).to(carrier)
    [found] = run(backend, carrier, [(carrier, "pow", x, y)])
    expected = scattered(x.double()) ** scattered(y.double())
    assert_same(found.double(), expected, rtol=limits.eps, atol=0)


@pytest.mark.slow
def test_an_integer_divided_by_zero_is_zero(backend):
    x, y = torch.tensor([[5, -5, -(2**63), 7], [0, 0, -1, 2]])
    cases = [(torch.int64, name, x, y) for name in ("floor_divide", "div")]
    assert [q.tolist() for q in run(backend, torch.int64, cases)] == [[0, 0, -(2**63), 3]] * 2


@pytest.mark.slow
@pytest.mark.either_emulator
def test_captured_numbers_may_leave_the_range(backend):
    def function(x, factor, least, most):
        mixed = x * factor + x.byte().clamp(least, most)
        return mixed + (x.float() * factor).log2().long() + torch.full_like(x.bool(), least / 8)

    def found(*numbers):
        return lanefold.map_reduce(lambda v: function(v, *numbers), "sum", backend.put(x), dim=1)

    x = torch.tensor([[1], [255], [4]])
    for numbers in [(3, 1, 5), (2**63 + 5, -5, 300), (2**64 - 1, 0, 2**40)]:
        assert_same(found(*numbers), function(x, *numbers)[:, 0])
    with pytest.raises(OverflowError):
        found(2**64, 1, 5)
    with pytest.raises(RuntimeError, match="lamp"):
        found(3, 1, -5)


def test_captured_integers_stay_integers():
    """torch.export could not save a list that had a float beside them."""
    scale, step = 300, 700
    _, numbers = traced(lambda x: x * scale + (x.long() + step), torch.ones(1))
    assert [*map(type, numbers)] == [int, int]


@needs_nvrtc
@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("carrier", [torch.float32, torch.int64], ids=str)
def test_nvrtc_compiles_them(carrier):
    x = torch.empty(3, 1, dtype=carrier)
    with emulate("cuda", executes=False) as gpu:
        lanefold.map_reduce(partial(any_of, carrier), "amax", x, x, x.int(), dim=1)
    assert nvrtc.build(gpu.launches[0].source, 90).startswith(b"\x7fELF")


# The tests below need no kernel. They evaluate the traced expressions with torch's operators.


def moderate(dtype):
    """Stock's vectorised `fmod` gives NaN where the quotient overflows."""
    x = edges(dtype)
    sizes = x.double().abs().log10().abs()
    return x[(sizes < 31) | ~sizes.isfinite()]


def traced(function, *xs):
    zero_dim = tuple(k for k, x in enumerate(xs) if x.dim() == 0)
    return tracing.trace(function, tuple(x.dtype for x in xs), zero_dim=zero_dim)[:2]


def value_of(expr, numbers, *xs):
    return evaluate([expr], lambda k: scattered(xs[k].to(widened(xs[k].dtype))), numbers, CPU)[0]


def mistakes_in_tracing(name, function, tensors, *more):
    """Those of values. This also asserts torch's dtype, or its error."""

    def applied(*xs):
        return function(*xs, *more)

    try:
        expected = applied(*tensors)
    except (RuntimeError, OverflowError, TypeError) as error:
        if "ZeroDivisionError" not in str(error):
            with pytest.raises(type(error)):
                traced(applied, *tensors)
        return []
    result, numbers = traced(applied, *tensors)
    assert result.dtypes == (expected.dtype,), name
    found = value_of(result.results[0], numbers, *tensors).to(expected.dtype)
    return mistakes(name, function, (*tensors, *more), found.expand(expected.shape))


NUMBERS = [2, -5, 200, 300, -300, 70_000, 2**31, -(2**31) - 2, 2**63 + 5, 2**64, -(2**63) - 1]
NUMBERS += [2.5, 0.5, -0.5, 300.0, 1e5, -1e50, math.inf, math.nan, True]


@pytest.mark.parametrize("dtype", [*FLOATS[1:], *INTEGERS], ids=str)
def test_numbers_that_the_dtype_cannot_hold(dtype):
    """Each follows one that was taken, as a captured number does when it changes."""
    wrong = []
    for name, function in WITH_A_NUMBER.items():
        for number in NUMBERS:
            wrong += mistakes_in_tracing(name, function, [moderate(dtype)], number)
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.float32, torch.float64),
        (torch.uint8, torch.int64),
        (torch.int32, torch.float64),
        (torch.bool, torch.int8),
    ],
    ids=str,
)
def test_promotion(dtype, other):
    x, y = moderate(dtype), torch.tensor(259.5 if other.is_floating_point else 259).to(other)
    wrong = []
    for name, function in {**FLOATING, **INTEGER}.items():
        for operands in ((x, y), (y, x), (x, y.expand(x.shape)), (x[1], y)):
            wrong += mistakes_in_tracing(name, function, operands)
    assert not wrong, "\n".join(map(str, wrong))


def gradients(function, x, y):
    """Stock's, in each operand."""
    x, y = (scattered(t).detach().requires_grad_() for t in (x, y))
    result = function(x, y)
    if not result.requires_grad or function is torch.floor_divide:
        return torch.zeros_like(x), torch.zeros_like(y)
    return torch.autograd.grad(result.sum(), (x, y), materialize_grads=True)


def slopes_of(function, x, y):
    result, numbers = traced(function, x, y)
    found = (slopes(result.results, k)[0] for k in range(2))
    return [value_of(s, numbers, x, y).expand_as(x) if s else torch.zeros_like(x) for s in found]


@pytest.mark.parametrize("name", FLOATING)
def test_slopes(name):
    x, y = torch.rand(2, 50, dtype=torch.float64) * 3 + 0.1
    found = [slope.double() for slope in slopes_of(FLOATING[name], x, y)]
    assert_same(found, gradients(FLOATING[name], x, y), rtol=1e-9, atol=1e-12)


def test_slopes_at_ties_kinks_and_extremes():
    x, y = pairs(edges(torch.float32), edges(torch.float32))
    wrong = []
    for name, function in FLOATING.items():
        stock = gradients(function, x, y)
        precise = gradients(function, x.double(), y.double())
        for k, found in enumerate(slopes_of(function, x, y)):
            right = stock[k].isnan() | ~function(x, y).isfinite()
            # Stock finds these slopes from the result, which has lost their digits.
            floor = 1e-16 if name in ("expm1", "tanh", "sigmoid") else 1e-37
            for expected in (stock[k], precise[k].float()):
                right |= torch.isclose(found, expected, 1e-5, floor)
            rows = torch.stack([x, y, found, stock[k]], -1)[~right]
            wrong += [(name, k, *row) for row in rows[:3].tolist()]
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("function", "point", "slope"),
    [
        (lambda x: torch.xlogy(x, x + 2), 0, math.log(2)),
        (torch.sigmoid, 30, math.exp(-30)),
        (torch.tanh, -20, 4 * math.exp(-40)),
        (lambda x: x**-2, 1e-12, -2e36),
        (lambda x: x**-2, 0, -math.inf),
        (lambda x: x.atan2(torch.full_like(x, 1e20)), 1e20, 5e-21),
        (lambda x: x.atan2(torch.full_like(x, 1e-25)), 1e-25, 5e24),
    ],
)
def test_a_slope_that_fits_is_found(function, point, slope):
    x = torch.tensor([float(point)])
    found, _ = slopes_of(lambda x, y: function(x), x, x)
    assert found.item() == pytest.approx(slope, rel=1e-5, abs=0)


def test_a_smooth_function_bends_at_a_tie():
    x = torch.zeros(1)
    result, numbers = traced(torch.nn.functional.softplus, x)
    assert value_of(slopes(slopes(result.results, 0), 0)[0], numbers, x) == 0.25
