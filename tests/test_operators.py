"""Every operator, dtype and layout, against stock torch and extended precision."""

import itertools
import random

import pytest
import torch

from tests.inputs import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    OPS,
    REDUCTIONS,
    SCANS,
    SEVERAL_DIMS,
    SPREADS,
    TAKE_DTYPE,
    accepts,
    draw,
    lay_out,
)
from tests.marks import on_emulators
from tests.reference import assert_equal, check


def pairwise(combinations):
    """A seeded subset in which every two values that can meet do."""
    left = random.Random(0).sample(combinations, len(combinations))
    covered, chosen = set(), []
    for least in (3, 2, 1):
        for combination in left:
            pairs = set(itertools.combinations(combination, 2)) - covered
            if len(pairs) >= least:
                covered |= pairs
                chosen.append(combination)
    return chosen


def pytest_generate_tests(metafunc):
    if "combination" not in metafunc.fixturenames:
        return
    combinations = [
        (op, dtype, layout)
        for op in OPS
        for dtype in DTYPES
        for layout in [*LAYOUTS, *([] if op in SCANS else SEVERAL_DIMS)]
        if accepts(op, dtype)
    ]
    if not metafunc.config.getoption("all_combinations"):
        combinations = pairwise(combinations)
    metafunc.parametrize("combination", combinations, ids=lambda c: "-".join(map(str, c)))


def test_combination(backend, combination):
    op, dtype, layout = combination
    x, dim = lay_out(layout, op, dtype, backend.long)
    check(backend, op, x, dim, keepdim=None if op in SCANS else len(op + layout) % 2 == 0)


@on_emulators
@pytest.mark.parametrize(("number", "layout"), list(enumerate(LAYOUTS)))
def test_tiles_of_full_size(backend, number, layout):
    with backend.context(shrunk=False, seed=number):
        for op in (SCANS[number % 4], REDUCTIONS[number % len(REDUCTIONS)]):
            dtypes = [dtype for dtype in DTYPES if accepts(op, dtype) and backend.has(dtype)]
            check(backend, op, *lay_out(layout, op, dtypes[-1 - number % len(dtypes)], 60_000))


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_dtype_casts_each_element(backend, source, target):
    ops = [
        op for op in TAKE_DTYPE if accepts(op, target) and (target != torch.bool or op not in SCANS)
    ]
    op = ops[(DTYPES.index(source) + DTYPES.index(target)) % len(ops)]
    x = torch.rand(7, 5 if "prod" in op else 45, dtype=torch.float64) * 4
    x = (x if source == torch.uint8 else x - 2).to(source)
    check(backend, op, x, 1, dtype=target)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_survives_and_floats_round_to_nearest_even(backend, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)[:, None]
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    beyond = torch.tensor([[65519.9], [65520], [3.4e38], [1e-45]])
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), beyond, -beyond])
    for x, target in [(every, torch.float32), (near, dtype)]:
        result, right = backend.run("cumsum", x, 1, dtype=target), x.to(target)
        if backend.is_metal:  # where a subnormal float32 may become zero
            right[(result == 0) & (right.float().abs() < torch.finfo().tiny)] = 0
        assert_equal(result, right)


def test_any_nonzero_byte_is_true(backend):
    x = torch.tensor([0, 2, 255, 1] * 20, dtype=torch.uint8).view(torch.bool)
    assert backend.run("sum", x) == 60
    assert backend.run("max", x, 0)[1] == 1


@pytest.mark.parametrize("op", SPREADS)
@pytest.mark.parametrize("correction", [0, 1, 2.5, -3])
def test_correction(backend, op, correction):
    check(backend, op, torch.randn(6, 40), 1, correction=correction)


def test_unbiased_is_positional_as_in_torch(backend):
    x = torch.randn(6, 40)
    torch.testing.assert_close(backend.run("var", x, False), torch.var(x, False))
    torch.testing.assert_close(backend.run("std", x, 1, False, True), torch.std(x, 1, False, True))
    torch.testing.assert_close(backend.run("var", x, 1, unbiased=True), torch.var(x, 1))


def test_no_degrees_of_freedom_warns(backend):
    with pytest.warns(UserWarning, match="degrees of freedom"):
        result = backend.run("var", torch.tensor([[1.0, 1.0], [1.0, 2.0]]), 1, correction=2)
    assert_equal(result, torch.tensor([torch.nan, torch.inf]))


@pytest.mark.parametrize("op", OPS)
def test_scalars_and_empty_batches(backend, op):
    check(backend, op, torch.tensor(2.5), -1)
    check(backend, op, torch.empty(0, 3), 1)
    if "max" not in op and "min" not in op:
        check(backend, op, torch.empty(2, 0), 1)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_special_values_anywhere(backend, op, special):
    x = draw(op, (9, 333), FLOATS[2])
    for row, position in enumerate([0, 1, 16, 100, 255, 256, 332]):
        x[row, position] = special
    x[7, ::50] = special
    x[8] = special
    check(backend, op, x, 1)
    check(backend, op, x.t().contiguous(), 0)


def test_sixty_four_dims(backend):
    x = torch.randn([2, 1, 1, 1, 1, 1, 1, 1] * 8).permute(*range(63, -1, -1))
    expected = x.double().sum([7, 23, 63]).float()
    torch.testing.assert_close(backend.run("sum", x, [7, 23, 63]), expected)
    assert_equal(backend.run("cummax", x, 31), x.cummax(31))
