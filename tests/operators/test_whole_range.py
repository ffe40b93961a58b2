"""Values from the whole range of each dtype, against extended precision."""

import math

import lanefold
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.inputs import COMPLEXES, FLOATS
from tests.support.marks import on_cpu
from tests.support.reference import assert_equal, assert_same_bits, check
from tests.support.seeded_calls import assert_within

INF = math.inf
LINES = 64
# Short rows, rows, columns and narrow columns, as a number of lines, their length and their dim.
SHAPES = [(LINES, 5, 1), (LINES, 40, 1), (LINES, 300, 1), (LINES, 37, 0), (3, 200, 0)]


def extended(x):
    return (
        x.cdouble().numpy().astype(np.clongdouble)
        if x.is_complex()
        else x.double().numpy().astype(np.longdouble)
    )


def exponents_of(backend, dtype):
    """Of the least and the greatest binade. Metal flushes what falls below the normal range."""
    kind = torch.finfo(dtype)
    least = math.log2(kind.tiny) + (40 if backend.is_metal else math.log2(kind.eps))
    return max(least, -24) if dtype == torch.float16 else least, math.frexp(kind.max)[1] - 1


@st.composite
def wide_lines(draw, backend, dtype):
    """A tensor and a dim. Each line has a size of its own, and the first and last are extreme."""
    lines, length, dim = draw(st.sampled_from(SHAPES[1::2] if backend.emulated else SHAPES))
    torch.manual_seed(draw(st.integers(0, 2**31)))
    least, greatest = exponents_of(backend, dtype)
    tops = torch.empty(lines, 1, dtype=torch.float64).uniform_(least, greatest)
    tops[0], tops[-1] = least + 8, greatest
    spread = draw(st.sampled_from([1, 10, greatest - least]))
    x = (tops - spread * torch.rand(lines, length).double()).clamp_min(least).exp2()
    if draw(st.booleans()):
        x *= torch.randn(lines, length).sign()
    if draw(st.booleans()):  # a common offset, beside which only the last few digits differ
        x = x[:, :1] * (1 - 64 * torch.finfo(dtype).eps * torch.rand(lines, length).double())
    x[torch.rand(lines, length) < draw(st.sampled_from([0, 0.1, 0.97]))] = 0
    if dtype.is_complex:
        x = torch.polar(x, torch.rand_like(x) * 7)
    return x.to(dtype).movedim(1, dim).contiguous(), dim


def for_wide_lines(backend, dtype):
    def decorate(test):
        examples = given(wide_lines(backend, dtype))(lambda lines: test(*lines))
        settings(max_examples=10 if backend.emulated else 40, phases=[Phase.generate])(examples)()

    return decorate


@pytest.mark.either_emulator
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("op", ["vector_norm", "std_mean", "logsumexp", "logcumsumexp"])
def test_no_intermediate_leaves_the_range(backend, op, dtype):
    for_wide_lines(backend, dtype)(lambda x, dim: check(backend, op, x, dim))


@on_cpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["sum", "nansum", "mean", "cumsum"])
def test_no_partial_sum_overflows(backend, op, dtype):
    @for_wide_lines(backend, dtype)
    def _(x, dim):
        values = extended(x)
        fold = np.cumsum if op == "cumsum" else np.mean if op == "mean" else np.sum
        right, scale = fold(values, dim), fold(abs(values), dim)
        fits = abs(right) < 0.99 * torch.finfo(dtype).max
        result = backend.run(op, x, dim)[torch.from_numpy(fits)]
        assert_within(result, right[fits], scale[fits], 4 + (op == "cumsum") * x.shape[dim])


@pytest.mark.either_emulator
@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEXES], ids=str)
def test_no_power_in_a_norm_leaves_the_range(backend, dtype):
    @for_wide_lines(backend, dtype)
    @np.errstate(all="ignore")
    def _(x, dim):
        sizes = abs(extended(x))
        for order in (2, 3, 0.5, 100, 7777.5, 1e30, -1, -100):
            pivot = (sizes.max if order > 0 else sizes.min)(dim, keepdims=True)
            total = ((sizes / np.where(pivot > 0, pivot, 1)) ** np.longdouble(order)).sum(dim)
            right = pivot.squeeze(dim) * total ** (1 / np.longdouble(order))
            result = backend.run("vector_norm", x, order, dim)
            largest = torch.finfo(dtype).max
            assert result[torch.from_numpy(right > 1.01 * np.longdouble(largest))].isinf().all()
            fits = right < 0.99 * largest
            assert_within(result[torch.from_numpy(fits)], right[fits], right[fits], 8)


@pytest.mark.parametrize(
    ("values", "order", "right"),
    [
        ([3e19, 4e19], 2, 5e19),
        ([3e-25, 4e-25], 2, 5e-25),
        ([3, 1], 100, 3),
        ([3e-25, 4e-25], -100, 3e-25),
        ([], 1e9, 0),
        ([0, 0], 3, 0),
        ([0, 1], -3, 0),
        ([INF, 2], -3, 2),
        ([INF, INF], -3, INF),
        ([INF, 1], 3, INF),
        ([INF, math.nan], 3, math.nan),
        ([INF, math.nan], 2, math.nan),
    ],
)
def test_norm(backend, values, order, right):
    result = backend.run("vector_norm", torch.tensor(values, dtype=torch.float32), order)
    torch.testing.assert_close(result.item(), float(right), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.either_emulator
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("op", ["logsumexp", "logcumsumexp"])
def test_a_log_sum_keeps_a_small_term(backend, op, dtype):
    """Each line has a 0 somewhere, and the others are so far below that the result is near 0."""
    least = exponents_of(backend, dtype)[0] * math.log(2)
    for lines, length, dim in SHAPES[1::2]:
        x = torch.linspace(least, -5, lines)[:, None] - 30 * torch.rand(lines, length) ** 3
        x[torch.arange(lines), torch.randint(length, (lines,))] = 0
        check(backend, op, x.to(dtype).movedim(1, dim).contiguous(), dim)
    for pair in ([0, -40], [-40, 0]):
        result = backend.run(op, torch.tensor(pair, dtype=dtype), 0).flatten()[-1].item()
        assert result == pytest.approx(math.exp(-40), rel=2 * torch.finfo(dtype).eps, abs=0)


@on_cpu
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize(("length", "inner"), [(32, 1), (100, 1), (70_000, 1), (600, 3), (600, 80)])
def test_a_sum_fits_wherever_a_serial_loop_does(backend, dtype, length, inner):
    """The running sum swings from one end of the range to the other, at every alignment."""
    big = 2.0 ** exponents_of(backend, dtype)[1]
    right = (torch.randint(-1, 2, (length, inner)).double() * big).repeat_interleave(2, 0)[:length]
    right[1:-1:2] = right[:-2:2] / 2 + right[2::2] / 2  # so that each step fits too
    x = right.diff(dim=0, prepend=right.new_zeros(1, inner)).to(dtype)
    right = right.to(dtype)
    assert_equal(lanefold.cumsum(x, 0), right)
    assert_equal(lanefold.cumsum(x.flip(0), 0, reverse=True), right.flip(0))
    assert_equal(lanefold.cumsum(x, 0, reset=torch.arange(length)[:, None] == 0), right)
    assert_equal(lanefold.linear_recurrence(1, x, 0), right)
    assert_equal(lanefold.sum(x, 0), right[-1])
    assert_equal(lanefold.sum(x, 0, where=x != 0), right[-1])
    assert_equal(lanefold.sum(x[1:], 0, initial=x[0]), right[-1])
    assert_equal(lanefold.cumsum(x, 0, out=x), right)


@on_cpu
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize(("length", "inner"), [(300, 1), (300, 40), (700_000, 1)])
def test_small_terms_count_once_huge_ones_have_cancelled(backend, dtype, length, inner):
    top, tiny = exponents_of(backend, dtype)[1], torch.finfo(dtype).tiny * 8
    x = torch.zeros(2, length, inner, dtype=dtype)
    for power in range(top - 43, top - 36):
        for place, share in enumerate([1, -0.5, -0.5]):
            x[:, place * length // 4] = share * 2.0**power
        x[:, -1] = tiny
        assert (lanefold.cumsum(x, 1)[:, -1] == tiny).all()
        if inner > 1:
            assert (lanefold.sum(x, 1) == tiny).all()


@pytest.mark.parametrize("op", ["sum", "cumsum", "vector_norm", "logcumsumexp"])
def test_bits_do_not_depend_on_the_range_of_other_lines(backend, op):
    for lines, length, dim in SHAPES[1::2] if backend.emulated else SHAPES:
        x = torch.randn(lines, length)
        mixed = x * torch.tensor([1, 1e38, 1, 1e-30, 1, 0]).repeat(lines)[:lines, None]
        for dtype in [torch.float32] + [torch.bfloat16] * (not backend.emulated):
            plain, beside = (
                backend.run(op, y.to(dtype).movedim(1, dim).contiguous(), dim=dim)
                for y in (x, mixed)
            )
            if plain.dim() == 2:
                plain, beside = plain.movedim(dim, 1), beside.movedim(dim, 1)
            assert_same_bits(beside[::2], plain[::2])


@on_cpu
def test_a_long_variance_of_doubles_is_accurate(backend):
    x = torch.randn(2000, 2160, dtype=torch.float64)
    right = extended(x).var(1, ddof=1)
    assert_within(lanefold.var(x, 1), right, right, 1)
