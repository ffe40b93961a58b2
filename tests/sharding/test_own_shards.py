"""Users' monoids give along a sharded dim what they give on the whole tensors."""

import math

import lanefold
import pytest
import torch
import torch.distributed as dist

from tests.support.monoids import RECURRENCE, SOFTMAX
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def check(op, monoid, lengths, fields, dim, initial=None, **options):
    """Compares values and gradients. Fields and masks are sharded on dim 1."""

    def mine(x):
        return x.split(lengths, 1)[dist.get_rank()]

    def run(module, shard):
        leaves = [x.clone().requires_grad_() for x in (*map(shard, fields), *(initial or ()))]
        given = {k: shard(v) if k in ("reset", "where") else v for k, v in options.items()}
        xs, first = tuple(leaves[: len(fields)]), tuple(leaves[len(fields) :]) or None
        function = getattr(module, op)
        return function(
            monoid.combine, xs, dim, identity=monoid.identity, initial=first, **given
        ), leaves

    part = mine if op == "scan" else lambda x: x
    (whole, whole_leaves), (found, leaves) = (
        run(lanefold, lambda x: x),
        run(lanefold.distributed, mine),
    )
    torch.testing.assert_close(found, tuple(map(part, whole)), equal_nan=True)
    weights = [torch.randn_like(r) for r in whole]
    expected = torch.autograd.grad(whole, whole_leaves, weights)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, [*map(part, weights)]),
        (*map(mine, expected[: len(fields)]), *expected[len(fields) :]),
        equal_nan=True,
    )


def fields_of(monoid, shape=(3, 9)):
    return [x.double() for x in monoid.draw(shape)]


def scans():
    for lengths in ([3, 0, 6], [0, 8, 1]):
        for reverse, exclusive, seeded in (
            (False, False, False),
            (True, True, True),
            (False, True, False),
        ):
            check(
                "scan",
                RECURRENCE,
                lengths,
                fields_of(RECURRENCE),
                1,
                fields_of(RECURRENCE, (3,)) if seeded else None,
                reverse=reverse,
                exclusive=exclusive,
                reset=torch.rand(3, 9) < 0.2,
            )
    # This monoid makes NaN of an identity that meets a first element of -inf.
    top = torch.tensor([[], [-math.inf, 0.0], [0.0]][dist.get_rank()], dtype=torch.float64)
    xs = top, torch.ones_like(top)
    total = lanefold.distributed.scan(SOFTMAX.combine, xs, 0, identity=SOFTMAX.identity)[1]
    assert total.tolist() == [[], [1, 1], [2]][dist.get_rank()]


def reductions():
    for lengths in ([3, 0, 6], [0, 8, 1]):
        fields = fields_of(RECURRENCE)
        check("reduce", RECURRENCE, lengths, fields, 1, where=torch.rand(3, 9) < 0.5)
        check(
            "reduce", RECURRENCE, lengths, fields, (1, 0), fields_of(RECURRENCE, ()), keepdim=True
        )

    def add(shards, **options):
        x = torch.tensor(shards[dist.get_rank()], dtype=torch.float16)
        return lanefold.distributed.reduce(lambda a, b: a + b, x, 0, identity=0, **options)

    # Neither shard's sum fits float16.
    found = add([[60000] * 2, [math.nan], [-60000, -59968]], ignore_nan=True)
    assert (found.dtype, found) == (torch.float16, 32)
    with pytest.raises(ValueError, match=r"keepdim = True"):
        add([[1]] * 3, keepdim=dist.get_rank() == 1)
    with pytest.raises(TypeError, match="offsets"):
        add([[1]] * 3, offsets=torch.tensor([0, 1]))


def both():
    scans()
    reductions()


def test_values_and_gradients():
    on_ranks(3, both)
