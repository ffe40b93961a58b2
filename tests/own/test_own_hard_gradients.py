"""Gradients of users' functions pass on no NaN through a zero, and have the same bits each time."""

import math

import lanefold
import pytest
import torch
from torch import where

from tests.support.marks import on_cpu, on_hardware
from tests.support.monoids import QUATERNIONS, REAL_MATRICES, RECURRENCE, assert_same, loop

INF, NAN = math.inf, math.nan


def leaf(backend, values, dtype=torch.float32):
    return backend.put(torch.tensor(values, dtype=dtype)).requires_grad_()


def gradient(y, x, upstream=None, **options):
    upstream = torch.ones_like(y) if upstream is None else y.new_tensor(upstream)
    return torch.autograd.grad(y, x, upstream, **options)[0]


def roots(a):
    """The sum of five ways to write the root of the positive part."""
    parts = a.clamp(min=0), where(a > 0, a, 0), a.relu(), a * (a > 0)
    return sum(part.sqrt() for part in parts) + where(a > 0, a.sqrt(), 0)


@pytest.mark.either_emulator
def test_a_slope_of_zero_meets_an_infinite_one(backend):
    x = leaf(backend, [-1, 4])
    assert gradient(lanefold.map_reduce(roots, "sum", x), x).tolist() == [0, 1.25]


@on_hardware
@pytest.mark.parametrize("op", ["amax", "reduce"])
def test_first_and_second_derivatives_of_roots(backend, op):
    x = leaf(backend, [-1, 4])
    if op == "reduce":
        y = lanefold.reduce(torch.add, x, identity=0, map=roots)
    else:
        y = lanefold.map_reduce(roots, op, x)
    first = gradient(y, x, create_graph=True)
    assert first.tolist() == [0, 1.25]
    assert gradient(first, x).tolist() == [0, -5 / 32]


@pytest.mark.either_emulator
def test_a_gradient_of_zero_meets_an_infinite_slope(backend):
    x = leaf(backend, [[0, 4], [-1, NAN]])
    for y in (
        lanefold.map_reduce(torch.sqrt, "amax", x, dim=1),
        lanefold.reduce(torch.maximum, x, 1, identity=-INF, map=torch.sqrt),
    ):
        assert gradient(y, x, [1, 0]).tolist() == [[0, 0.25], [0, 0]]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.either_emulator
def test_an_infinite_gradient_reaches_only_what_was_chosen(backend, create_graph):
    """The line is long enough to be split."""
    x = leaf(backend, [-5, -4, 0, *[-1] * backend.long])
    found = gradient(
        lanefold.scan(torch.maximum, x, identity=-INF),
        x,
        [1, 1, 1, *[INF] * backend.long],
        create_graph=create_graph,
    )
    assert found.tolist() == [1, 1, INF, *[0] * backend.long]


@pytest.mark.either_emulator
def test_products_with_zeros_and_infinities(backend):
    x = leaf(backend, [[2, 0, 1e25, 1e25], [2, 3, INF, NAN], [2, 3, 4, 5]])
    y = lanefold.scan(torch.mul, x, 1, identity=1)
    found = gradient(y, x, [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 1]])
    assert found.tolist() == [[1, INF, 0, 0], [4, 2, 0, 0], [60, 40, 30, 24]]


@on_hardware
@pytest.mark.parametrize("monoid", [RECURRENCE, REAL_MATRICES, QUATERNIONS], ids=["1", "2", "4"])
def test_results_that_are_not_used_may_be_nan(backend, monoid):
    """As with padding. The ids are the sizes of the groups of fields that feed one another."""
    xs = [backend.put(x).to(backend.widest) for x in monoid.draw((9,))]
    padded = [torch.cat([x, x[:4] * NAN]).requires_grad_() for x in xs]
    found = lanefold.scan(monoid.combine, padded, 0, identity=monoid.identity)
    expected = loop(monoid, [x[:9] for x in padded], 0)[1]
    found, expected = (
        torch.autograd.grad(sum(y[:9].sum() for y in ys), padded) for ys in (found, expected)
    )
    assert_same(found, expected, rtol=1e-5, atol=1e-5)


@on_hardware
def test_second_derivatives_beside_padding(backend):
    x = leaf(backend, [2, 0, 3, NAN, NAN])
    first = gradient(lanefold.scan(torch.mul, x, identity=1)[2], x, create_graph=True)
    assert first.tolist() == [0, 6, 0, 0, 0]
    assert gradient(first[:3], x).tolist() == [3, 5, 2, 0, 0]


@on_hardware
def test_a_batch_of_gradients(backend):
    x = backend.put(torch.tensor([2, 3, INF]))
    jacobian = torch.func.jacrev(lambda x: lanefold.scan(torch.mul, x, identity=1))(x)
    assert jacobian.tolist() == [[1, 0, 0], [3, 2, 0], [INF, INF, 6]]


@on_hardware
def test_a_tangent_of_zero_passes_on_no_nan(backend):
    x = backend.put(torch.tensor([2, 3, INF]))
    jacobian = torch.func.jacfwd(lambda x: lanefold.scan(torch.mul, x, identity=1))(x)
    assert jacobian.tolist() == [[1, 0, 0], [3, 2, 0], [INF, INF, 6]]
    x = backend.put(torch.tensor([-1.0, 4]))
    for op in ("sum", "amax"):
        _, tangent = torch.func.jvp(lambda x, op=op: lanefold.map_reduce(roots, op, x), (x,), (x,))
        assert tangent == 5


@on_hardware
def test_a_share_too_small_for_float16_still_counts(backend):
    x, scale = (
        torch.ones(3000, dtype=torch.float16, device=backend.device),
        leaf(backend, 1, torch.float16),
    )
    for op in ("mean", "logsumexp"):
        assert gradient(lanefold.map_reduce(torch.mul, op, x, scale), scale, 2.0**-14) == 2.0**-14


@on_cpu
def test_the_same_bits_on_any_number_of_threads(backend):
    x, weights = torch.randn(2, 40_001, 4)
    scale, initial = leaf(backend, 0.3), leaf(backend, 0.1)
    found = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        ys = (
            lanefold.scan(RECURRENCE.combine, (scale, x), 1, identity=(1, 0), initial=(1, initial))[
                1
            ],
            lanefold.reduce(torch.add, (x, scale), 1, identity=0, map=torch.mul, initial=initial),
            lanefold.map_reduce(torch.mul, "logsumexp", x, scale, dim=1, initial=initial),
        )
        found.append(
            [
                torch.autograd.grad(y, (scale, initial), weights if y.dim() == 2 else weights[:, 0])
                for y in ys
            ]
        )
    assert_same(found[1:], found[:-1])


@on_cpu
def test_a_nan_in_one_row_changes_no_bit_of_another(backend):
    for monoid in (RECURRENCE, REAL_MATRICES):
        xs = torch.stack(monoid.draw((2, 300))).double()
        found = []
        for value in (1, NAN):
            xs[:, 1, 7] = value
            x = xs.clone().requires_grad_()
            y = lanefold.scan(monoid.combine, x.unbind(), 1, identity=monoid.identity)[1]
            found.append(gradient(y, x)[:, 0])
        assert_same(*found)
