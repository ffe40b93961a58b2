"""Shards that are folded to opaque states and merged give the whole result, on every back end."""

import math

import lanefold
import pytest
import torch

from tests.emulator import emulate
from tests.support.inputs import REDUCTIONS
from tests.support.ranks import on_ranks
from tests.support.shards import as_list, check, draw

ops = torch.ops.lanefold
LENGTHS = [700, 0, 1, 299]


def by_steps(op, operands, dim=1, **options):
    """The results of each shard. One process stands in for the ranks, and stacks their states."""
    fold, merge = (getattr(ops, f"_{step}_{op}") for step in ("fold", "merge"))
    calls = []
    for place in range(len(LENGTHS)):
        mask = {
            k: v.split(LENGTHS, dim)[place] for k, v in options.items() if k in ("where", "reset")
        }
        calls.append(([x.split(LENGTHS, dim)[place] for x in operands], options | mask))
    with torch.no_grad():
        folded = [fold(*shard, dim=dim, **given, summarises=True) for shard, given in calls]
    gathered = [torch.stack(parts) for parts in zip(*folded, strict=True)]
    return [
        list(merge(*shard, dim=dim, **given, gathered=gathered, place=place, groups=[])[:-1])
        for place, (shard, given) in enumerate(calls)
    ]


def near_one(backend, dtype=torch.float32):
    return backend.put(1 + torch.randn(3, sum(LENGTHS), dtype=dtype) / 64)


@pytest.mark.either_emulator
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *((op, torch.float32) for op in REDUCTIONS if op not in ("max", "min", "argmax", "argmin")),
        ("sum", torch.complex64),
        ("prod", torch.complex64),
        ("var", torch.bfloat16),
    ],
    ids=str,
)
def test_each_shard_gets_the_whole_reduction_and_its_own_gradient(backend, op, dtype):
    x = near_one(backend, dtype).requires_grad_()
    whole, shards = as_list(getattr(lanefold, op)(x, dim=1)), by_steps(op, [x])
    tolerance = {"rtol": 2e-5, "atol": 1e-7} if dtype != torch.bfloat16 else {}
    torch.testing.assert_close(shards[0], whole, **tolerance)
    torch.testing.assert_close(shards[1:], shards[:1] * 3, rtol=0, atol=0)
    if whole[0].requires_grad:
        gradients = [
            torch.autograd.grad(results, x, [torch.ones_like(r) for r in results])
            for results in ([r for shard in shards for r in shard], whole)
        ]
        torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.either_emulator
@pytest.mark.parametrize("op", ["cumsum", "cumprod", "logcumsumexp", "linear_recurrence"])
def test_each_shard_gets_its_part_of_a_scan(backend, op):
    operands = [near_one(backend) for _ in range(1 + (op == "linear_recurrence"))]
    reset = backend.put(
        torch.arange(sum(LENGTHS)).expand(3, -1) == torch.tensor([[-1], [700], [800]])
    )
    options = {"reset": reset, "reverse": True, "initial": torch.tensor(0.5)}
    found = torch.cat([results[0] for results in by_steps(op, operands, **options)], 1)
    torch.testing.assert_close(
        found, getattr(lanefold, op)(*operands, 1, **options), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_a_cumsum_does_not_move_at_a_border_that_a_zero_follows(backend, dim):
    x = torch.rand(sum(LENGTHS), 200, dtype=backend.widest).index_fill(
        0, torch.tensor([700, 701]), 0
    )
    x = backend.put(x if dim == 0 else x.T.contiguous())
    sums = torch.cat([results[0] for results in by_steps("cumsum", [x], dim)], dim).movedim(dim, 0)
    assert (sums.diff(dim=0) >= 0).all()
    assert torch.equal(sums[699], sums[701])


@pytest.mark.parametrize("place", [3, 7, 15])
@pytest.mark.parametrize(("head", "power"), [(1e30, 120), (1e-44, -120)])
def test_a_product_keeps_its_range_after_a_head_at_the_end_of_a_vector(place, head, power):
    x = torch.ones(1, sum(LENGTHS))
    x[0, place], x[0, place + 1 : place + 9], x[0, 32:40] = head, 2.0**power, 2.0**-power
    shards = by_steps("cumprod", [x], reset=torch.arange(x.shape[1])[None] == place)
    assert shards[0][0][0, -1] == shards[-1][0][0, -1] == x[0, place]


@pytest.mark.parametrize("other", [math.nan, math.inf, 2])
@pytest.mark.parametrize("place", [1, 900])
def test_a_zero_stops_no_nan_in_the_gradient_of_a_products_initial_value(other, place):
    x, initial = torch.ones(1, sum(LENGTHS)), torch.ones(1, requires_grad=True)
    x[0, 0], x[0, place] = 0, other
    [found] = torch.autograd.grad(by_steps("prod", [x], initial=initial)[0], initial)
    [expected] = torch.autograd.grad(lanefold.prod(x, 1, initial=initial), initial)
    torch.testing.assert_close([found, found], [expected, x.prod(1)], equal_nan=True)


def test_the_states_of_another_call_are_refused():
    x = torch.ones(4, 3)
    gathered = [part[None] for part in ops._fold_var(x, [0], summarises=False)]
    with pytest.raises(RuntimeError, match="not those of this call"):
        ops._merge_sum(x, [0], gathered=gathered, place=0, groups=[])


def emulated_scans():
    with emulate("cuda"):
        for op in ("logcumsumexp", "linear_recurrence"):
            operands = [draw(torch.float32) for _ in range(1 + (op == "linear_recurrence"))]
            check(op, [4, 5], operands, options={"initial": draw(torch.float32, (2,))})


@pytest.mark.slow
def test_the_gradients_of_scans_on_a_gpu():
    on_ranks(2, emulated_scans)
