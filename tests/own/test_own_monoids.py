"""lanefold.scan and lanefold.reduce keep operands in order, and take every option."""

import functools
import operator

import lanefold
import pytest
import torch

from tests.support.marks import on
from tests.support.monoids import INTERVALS, MATRICES, MIXED, SOFTMAX, assert_same, loop, moved


def scan(backend, monoid, xs, dim, **options):
    xs, options = moved(backend, (xs, options))
    return lanefold.scan(monoid.combine, xs, dim, identity=monoid.identity, **options)


def reduce(backend, monoid, xs, dim, **options):
    xs, options = moved(backend, (xs, options))
    return lanefold.reduce(monoid.combine, xs, dim, identity=monoid.identity, **options)


def positions(shape, dim):
    length = shape[dim]
    line = torch.arange(length, dtype=torch.int32).view(-1, *[1] * (len(shape) - 1 - dim))
    return line.expand(shape).contiguous()


@pytest.mark.parametrize(("outer", "inner"), [(2, 1), (1, 3), (1, 70)])
@pytest.mark.either_emulator
def test_intervals_meet_only_their_neighbours(backend, outer, inner):
    """Each result is a prefix, so a long line checks the boundary of every group and tile."""
    torch.set_num_threads(3)
    shape = outer, backend.long // (1 + inner // 8) + 1, inner
    t = positions(shape, 1)
    assert_same(scan(backend, INTERVALS, (t, t + 1), 1), (t * 0, t + 1))
    assert_same(reduce(backend, INTERVALS, (t, t + 1), 1), (t[:, 0], t[:, -1] + 1))
    back = t.flip(1)
    assert_same(scan(backend, INTERVALS, (back, back + 1), 1, reverse=True), (t * 0, back + 1))


@on(lambda backend: not backend.is_gpu)
def test_intervals_end_anywhere(backend):
    for length in [*range(1, 70), *(16384 * k + d for k in (1, 2) for d in (-1, 0, 1))]:
        for inner in (1, 2, 3, 4, 17):
            t = positions((2, length, inner), 1)
            assert_same(scan(backend, INTERVALS, (t, t + 1), 1), (t * 0, t + 1))
            assert_same(reduce(backend, INTERVALS, (t, t + 1), 1), (t[:, 0], t[:, -1] + 1))


def test_several_dims_fold_in_row_major_order(backend):
    t = torch.arange(5 * 7, dtype=torch.int32).view(5, 1, 7).expand(5, 3, 7)
    t = t.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    begin, end = reduce(backend, INTERVALS, (t, t + 1), (2, 0), keepdim=True)
    assert (begin.tolist(), end.tolist()) == ([[[0]] * 3], [[[35]] * 3])
    assert_same(scan(backend, INTERVALS, (t[:, 0], t[:, 0] + 1), None)[1], t[:, 0] + 1)


@functools.cache
def matrix_products(length):
    """By doubling, which shares nothing with the kernels."""
    xs = products = MATRICES.draw((length,))
    for step in (1 << k for k in range(length.bit_length())):
        later = MATRICES.combine([x[:-step] for x in products], [x[step:] for x in products])
        products = tuple(torch.cat([x[:step], y]) for x, y in zip(products, later, strict=True))
    return xs, products


def test_matrices_multiply_in_order(backend):
    xs, products = matrix_products(backend.long + 1)
    assert_same(scan(backend, MATRICES, xs, 0), products)
    assert_same(reduce(backend, MATRICES, xs, 0), tuple(x[-1] for x in products))


@on(lambda backend: backend.emulated == "cuda")
@pytest.mark.parametrize("settings", [{"forward_progress": False}, {"multiprocessors": 1}])
def test_every_schedule_keeps_the_order(backend, settings):
    xs, products = matrix_products(backend.long + 1)
    with backend.context(**settings):
        found = scan(backend, MATRICES, tuple(x.expand(8, -1) for x in xs), 1)
    assert_same(found, tuple(x.expand(8, -1) for x in products))


OFFSETS = torch.tensor([0, 0, 1, 30, 30, 41])


@pytest.mark.parametrize(
    ("dim", "names"),
    [
        (1, "reverse exclusive initial reset"),
        (0, "initial offsets"),
        (1, "reverse exclusive offsets"),
        (0, "include_initial initial"),
    ],
)
@pytest.mark.either_emulator
def test_scan_options_on_mixed_dtypes(backend, dim, names):
    names = names.split()
    shape = (3, 41) if dim else (41, 3)
    xs = MIXED.draw(shape)
    ends = tuple(5 if size == 41 else 3 for size in shape) if "offsets" in names else (3,)
    given = {
        "reverse": True,
        "initial": MIXED.draw(ends),
        "reset": torch.rand(shape) < 0.1,
        "offsets": OFFSETS,
    }
    options = {name: given[name] for name in names if name in given}
    before, after, last = loop(MIXED, xs, dim, **options)
    if "include_initial" in names:
        after = tuple(torch.cat([b[:1], a]) for b, a in zip(before, after, strict=True))
    options |= {name: True for name in names if name not in given}
    results, state = scan(backend, MIXED, xs, dim, return_state=True, **options)
    assert_same(results, before if "exclusive" in names else after)
    assert_same(state, (last[0].float(), *last[1:]))


@pytest.mark.parametrize("by_offsets", [False, True])
def test_reduction_options_on_mixed_dtypes(backend, by_offsets):
    xs, where = MIXED.draw((3, 41)), torch.rand(3, 41) < 0.7
    where[1] = False
    xs[1][0, 5] = torch.nan
    options = {"offsets": OFFSETS} if by_offsets else {"initial": (1, 2.0, 7, 250, True)}
    found = reduce(backend, MIXED, xs, 1, where=where, ignore_nan=True, **options)
    assert_same(found, loop(MIXED, xs, 1, where=where & ~xs[1].isnan(), **options)[2])


@pytest.mark.parametrize(("shape", "dim"), [((6, 50, 8), (0, 2)), ((9, 301), 1), ((900, 32), 0)])
def test_a_function_that_commutes(backend, shape, dim):
    x = torch.randint(256, shape, dtype=torch.uint8)
    found = lanefold.reduce(operator.xor, backend.put(x), dim, identity=0, keepdim=True, initial=5)
    bits = ((x[..., None] >> torch.arange(8)) & 1).sum(dim, keepdim=True) % 2
    assert_same(found, (bits << torch.arange(8)).sum(-1).byte() ^ 5)


def test_the_identity_never_meets_the_function(backend):
    """Two identities would give exp(-inf + inf)."""
    x = torch.randn(2, 333)
    top, total = lanefold.reduce(
        SOFTMAX.combine, backend.put(x), 1, identity=SOFTMAX.identity, map=lambda x: (x, 1.0)
    )
    assert_same(top + total.log(), x.logsumexp(1), rtol=1e-6, atol=0)


def test_eight_wide_fields_fit_a_block(backend):
    xs = tuple(torch.randint(2**40, (8, 300, 40)))
    with backend.context(shrunk=False):
        found = lanefold.scan(
            lambda a, b: [*map(operator.add, a, b)], moved(backend, xs), 0, identity=[0] * 8
        )
    assert_same(found, tuple(x.cumsum(0) for x in xs))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), ()])
def test_empty_and_scalar_inputs(backend, shape):
    x, dim = backend.put(torch.full(shape, 3, dtype=torch.uint8)), -1
    expected = torch.full(x.sum(dim).shape, 3 * (shape == ()), dtype=torch.uint8)
    assert_same(lanefold.reduce(operator.xor, x, dim, identity=0), expected)
    if shape:
        results, state = lanefold.scan(
            operator.xor, x, dim, identity=0, initial=9, include_initial=True, return_state=True
        )
        assert results.shape == (shape[0], shape[1] + 1)
        assert_same((results[:, 0], state), (expected + 9, expected + 9))


@on(lambda backend: not backend.is_gpu)
def test_same_bits_for_any_threads_and_batch(backend):
    x = torch.randn(3, 100_001)
    found = []
    for threads, rows in [(1, x), (2, x[:1]), (5, x)]:
        torch.set_num_threads(threads)
        found.append(
            [f(operator.add, rows, 1, identity=0)[0] for f in (lanefold.scan, lanefold.reduce)]
        )
    assert_same(found[1:], found[:-1])
    assert_same(found[0][0], x[0].double().cumsum(0).float(), rtol=0, atol=1e-3)


def test_out_may_be_strided_or_an_input(backend):
    xs, products = matrix_products(backend.long + 1)
    xs = moved(backend, tuple(x.clone() for x in xs))
    wide = backend.put(torch.zeros(len(xs[0]), 2, dtype=torch.int32))
    out, version = (xs[1], xs[0], wide[:, 1], xs[0].new_empty(0)), wide._version
    found = lanefold.scan(MATRICES.combine, xs, 0, identity=MATRICES.identity, out=out)
    assert all(map(operator.is_, found, out))
    assert_same(out, products)
    assert wide._version > version
    assert not wide[:, 0].any()
