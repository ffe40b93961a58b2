"""Every operator, dtype and layout, against stock torch and extended precision."""

import random

import lanefold
import numpy as np
import pytest
import torch
from lanefold._table import PUBLIC

from tests.support.inputs import (
    COMPLEXES,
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
from tests.support.marks import on_emulators
from tests.support.reference import assert_equal, check


def pairs_of(op, dtype, layout):
    """Operators that differ only in a comparison or a root meet a layout as one."""
    twin = op.replace("min", "max").replace("std", "var").replace("all", "any")
    return {(op, dtype), (dtype, layout), (twin, layout)}


def pairwise(combinations):
    """A seeded subset in which every two values that can meet do."""
    left = random.Random(0).sample(combinations, len(combinations))
    covered, chosen = set(), []
    for least in (3, 2, 1):
        for combination in left:
            pairs = pairs_of(*combination) - covered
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
        for dtype in DTYPES + COMPLEXES
        for layout in [*LAYOUTS, *([] if op in SCANS else SEVERAL_DIMS)]
        if accepts(op, dtype)
    ]
    if not metafunc.config.getoption("all_combinations"):
        combinations = pairwise(combinations)
    metafunc.parametrize("combination", combinations, ids=lambda c: "-".join(map(str, c)))


@pytest.mark.either_emulator
def test_combination(backend, combination):
    op, dtype, layout = combination
    x, dim = lay_out(layout, op, dtype, backend.long)
    check(backend, op, x, dim, keepdim=None if op in SCANS else len(op + layout) % 2 == 0)


@pytest.mark.either_emulator
@on_emulators
@pytest.mark.parametrize(("number", "layout"), list(enumerate(LAYOUTS)))
def test_tiles_of_full_size(backend, number, layout):
    with backend.context(shrunk=False, seed=number):
        for op in (SCANS[number % len(SCANS)], REDUCTIONS[number % len(REDUCTIONS)]):
            dtypes = [dtype for dtype in DTYPES if accepts(op, dtype) and backend.has(dtype)]
            check(backend, op, *lay_out(layout, op, dtypes[-1 - number % len(dtypes)], 60_000))


@pytest.mark.either_emulator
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
    x = backend.put(torch.tensor([[1.0, 1.0], [1.0, 2.0]]))
    with lanefold.enabled(), pytest.warns(UserWarning, match="degrees of freedom"):
        result = x.var(1, correction=2)
    assert lanefold.stats()["var"].served == 1
    assert_equal(result, torch.tensor([torch.nan, torch.inf]))


def test_the_suite_has_every_operator_of_the_table_that_torch_has():
    rows = {name: row for name, row in PUBLIC.items() if row.stock is not None}
    assert sorted(OPS) == sorted(rows)
    assert {*SCANS} == {name for name, row in rows.items() if row.is_scan}


@pytest.mark.parametrize("op", OPS)
def test_scalars_and_empty_batches(backend, op):
    check(backend, op, torch.tensor(2.5), -1)
    check(backend, op, torch.empty(0, 3), 1)
    if "max" not in op and "min" not in op:
        check(backend, op, torch.empty(2, 0), 1)


@pytest.mark.either_emulator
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_count_takes_in_subnormals_and_nan_but_no_zero(backend, dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.tensor([0.0, -0.0, tiny / 4, -tiny / 8, torch.nan, torch.inf], dtype=dtype)
    subnormals = 0 if backend.is_metal else 2  # Apple's GPUs read them as zero.
    assert backend.run("count_nonzero", x) == subnormals + 2
    assert backend.run("count_nonzero", x, ignore_nan=True) == subnormals + 1


def test_a_count_is_exact_past_the_digits_of_a_float():
    assert lanefold.count_nonzero(torch.ones(1).expand(2**24 + 1)) == 2**24 + 1


def test_sixty_four_dims(backend):
    x = torch.randn([2, 1, 1, 1, 1, 1, 1, 1] * 8).permute(*range(63, -1, -1))
    expected = x.double().sum([7, 23, 63]).float()
    torch.testing.assert_close(backend.run("sum", x, [7, 23, 63]), expected)
    assert_equal(backend.run("cummax", x, 31), x.cummax(31))


@pytest.mark.parametrize("op", TAKE_DTYPE)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.int16, torch.complex64),
        (torch.float32, torch.complex64),
        (torch.complex128, torch.complex64),
        (torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_casts_to_complex(backend, op, source, target):
    check(
        backend,
        op,
        (draw(op, (40, 6), torch.complex128) * 3).to(source)
        if source.is_complex
        else torch.randint(-3, 4, (40, 6)).to(source),
        1,
        dtype=target,
    )


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.9, -2.5, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.either_emulator
def test_orders_of_norm(backend, order, dtype):
    x = torch.randn(131, 70, dtype=dtype) * torch.logspace(-9, 9, 131)[:, None]
    x[:4, 5] = torch.tensor([0, torch.inf, torch.nan, -0.0])
    x[4] = 0
    wide = np.abs(x.numpy().astype(np.clongdouble))
    for dim in (0, 1):
        with np.errstate(divide="ignore"):
            right = torch.from_numpy(np.linalg.norm(wide, order, dim).astype(np.float64))
        # 1 / order is rounded, as in stock, and that costs a unit for each factor of e.
        units = 4 + (0 if order in (0, 1, 2, torch.inf, -torch.inf) else 21)
        result = backend.run("vector_norm", x, order, dim).double()
        torch.testing.assert_close(
            result, right, rtol=units * torch.finfo(dtype).eps, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("op", ["logcumsumexp", "logsumexp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("slope", [-1000, -3, 1e-3, 3, 1000])
def test_log_sums_of_ramps(backend, op, dtype, slope):
    x = torch.arange(700, dtype=dtype) * slope + torch.tensor([[0], [-1e4], [1e30]], dtype=dtype)
    check(backend, op, x, 1)
    check(backend, op, x.t().contiguous(), 0)


def test_any_and_all_fold_nothing_for_an_empty_list(backend):
    x = torch.tensor([[0.0, 2], [torch.nan, -0.0]])
    assert_equal(backend.run("any", x, ()), x.any(()))
    assert_equal(backend.run("all", x, ()), x.all(()))
