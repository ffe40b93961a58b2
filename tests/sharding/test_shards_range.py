"""Sharded calls on values at the ends of each dtype's range, and on infinities and NaN."""

import contextlib
import itertools
import math

import lanefold
import pytest
import torch
import torch.distributed as dist

from tests.support.inputs import REDUCTIONS
from tests.support.ranks import on_ranks
from tests.support.shards import as_on_a_gpu, check

pytestmark = pytest.mark.slow


def extreme_values():
    def rows(*values):
        return torch.cartesian_prod(*[torch.tensor(values, dtype=torch.float64)] * 4)

    x = rows(0, 1.5, -2, math.inf, -math.inf, math.nan)
    for lengths in ([2, 0, 2], [1, 2, 1]):
        for op in ("cumsum", "cummax", "logcumsumexp", *REDUCTIONS):
            check(op, lengths, [x])
        check("logsumexp", lengths, [x], options={"initial": 0.0})
        for order in (0, 1, 3, math.inf):
            check("vector_norm", lengths, [x], options={"ord": order})
        check(
            "vector_norm",
            lengths,
            [x[:216].flip(1).abs().nan_to_num(1, math.inf) + 1],
            options={"ord": -1.5},
        )
        check("vector_norm", lengths, [x.new_tensor([[math.inf, 1, 2, math.nan]])], 1, {"ord": -2})
        check("var", lengths, [rows(0, 1.5, 1e200)[1:-1]])

    # The product of one shard overflows, and neither a result nor a gradient does.
    x = torch.tensor([[1e-300, 1e200, 1e200, 1e-200]], dtype=torch.float64)
    for op, operands in {"cumprod": [x], "linear_recurrence": [x, x * (x < 1e-250)]}.items():
        check(op, [1, 0, 3], operands)
    check("prod", [1, 2, 1], [x.new_tensor([[0, 1e200, 1e200, 0]])])
    # The first shard starts from 0, whatever the product of its gains is.
    gains = x.new_tensor([[0, math.inf, 1.5, 1.5]])
    check("linear_recurrence", [2, 0, 2], [gains, torch.ones_like(x)])
    infinite_gains(rows(0, 1.5, -2, math.inf))


def infinite_gains(gains):
    for lengths, reverse in (([1, 0, 3], False), ([1, 2, 1], False), ([1, 2, 1], True)):
        terms = torch.ones_like(gains).index_fill(1, torch.tensor([2, 3]), 0.5)
        for op, operands in {"cumprod": [gains], "linear_recurrence": [gains, terms]}.items():
            options = {"dim": 1, "reverse": reverse, "initial": -1.0}
            shards = [x.split(lengths, 1)[dist.get_rank()] for x in operands]
            whole = getattr(lanefold, op)(*operands, **options)
            torch.testing.assert_close(
                getattr(lanefold.distributed, op)(*shards, **options),
                whole.split(lengths, 1)[dist.get_rank()],
                equal_nan=True,
            )
    # A zero stops an infinity on the way to a gradient.
    check("cumprod", [2, 1, 1], [gains.new_tensor([[0, math.inf, 2, 3], [2, 3, math.inf, 0]])])

    # The carry cancels a term that the middle shard's gains would have overflowed.
    a, b = gains.new_tensor([[0, -1, 1e200, 1e200, 1], [1, 1, 0, 0, 7]]).split([1, 3, 1], 1)[
        dist.get_rank()
    ]
    assert lanefold.distributed.linear_recurrence(a, b, 0)[-1] == [1, 0, 7][dist.get_rank()]


def test_extreme_values_spoil_no_more_than_in_one_process():
    on_ranks(3, extreme_values)


def returning_products():
    """A product comes back from any distance."""

    def mine(x):
        return x.chunk(3)[dist.get_rank()]

    for dtype, paths in itertools.product(
        (torch.float16, torch.float32, torch.float64), (contextlib.nullcontext, as_on_a_gpu)
    ):
        for exponents in ([-3, 1, 2], [3, -1, -2]):
            logs = torch.tensor(exponents, dtype=torch.float64).repeat_interleave(1000)
            x, last = mine(logs.exp2().to(dtype)).requires_grad_(), torch.arange(3000) == 2999
            with paths():
                result = lanefold.distributed.cumprod(x, 0)
                (gradient,) = torch.autograd.grad(result, x, mine(last).to(dtype))
            assert torch.equal(result, mine(logs.cumsum(0).exp2().to(dtype)))
            assert torch.equal(gradient, 1 / x)

    # A broadcast gain gets this shard's part. Of these two lines, one stays in range.
    gain = torch.tensor(2.0 ** [-3, 1, 2][dist.get_rank()], requires_grad=True)
    terms = torch.zeros(3000, 2)
    terms[0, 0] = terms[-2, 1] = 1
    result = lanefold.distributed.linear_recurrence(gain, mine(terms), 0)
    (gradient,) = torch.autograd.grad(result, gain, mine(last)[:, None].expand(-1, 2).float())
    assert gradient == [999 * 64, 1000 * 4, 1000 * 2 + 1][dist.get_rank()]

    small = 2.0**-900
    x = torch.tensor([0, small, small, 1 / small, 0, math.nan, 1, 1, 1], dtype=torch.float64)
    result = lanefold.distributed.cumprod(mine(x), 0, reset=mine(torch.arange(9) == 1))
    expected = x.new_tensor([0, small, 0, small, 0, *[math.nan] * 4])
    torch.testing.assert_close(result, mine(expected), rtol=0, atol=0, equal_nan=True)


def whole_range():
    def close(op, *rows, dtype=torch.float32, **options):
        for lengths in ([2, 0, 2], [1, 2, 1], [3, 1, 0]):
            x = torch.tensor(rows, dtype=dtype)
            # With weights of one sign no gradient cancels, so each has a relative bound.
            check(
                op, lengths, [x], 1, options, torch.rand, rtol=32 * torch.finfo(dtype).eps, atol=0
            )

    seesaw = [1e-25, 1e-25, 1e25, 1e25]
    close("prod", seesaw, seesaw[::-1], [0, 0, 1e20, 1e20], [0, 1e30, 1e30, 1e-30])
    close("prod", [1e200, 1e200, 1e-200, 1e-200], [0, 1e-200, 1e200, 1e200], dtype=torch.float64)
    close("cumprod", seesaw, [0, 0, 1e20, 1e20])
    for dtype in (torch.float32, torch.float64):
        largest, tiny = torch.finfo(dtype).max, torch.finfo(dtype).tiny
        for op in ("logsumexp", "logcumsumexp"):
            close(op, [-1e9] * 4, [-largest] * 4, [-1e30, -1e30, 0, 1], dtype=dtype)
            close(op, [-1e30] * 4, dtype=dtype, initial=torch.tensor(-1e30, dtype=dtype))
        big = 2.0 ** math.floor(math.log2(largest) - 0.5)
        for op in ("sum", "cumsum"):
            close(op, [-big, big, big, -big], [big, -big, -big, big], [1, 2, 3, 4], dtype=dtype)
            close(op, [big, big, -big, 0], dtype=dtype, initial=torch.tensor(-big, dtype=dtype))
        signs = [-1, -0.75, 0.875, 1]
        close("std", [s * largest / 2 for s in signs], [s * tiny * 8 for s in signs], dtype=dtype)
        offset = 1 / torch.finfo(dtype).eps
        close("var", [offset, offset + 1, offset + 1, offset + 7], dtype=dtype)
    for order in (2, 100, -2):
        close("vector_norm", [3e19, 4e19, 4e19, 3e19], [3e-25] * 4, [3e38] * 4, ord=order)

    largest, tiny = torch.finfo(torch.float64).max, 2.0**-1070
    for order in (2, 3, 0.5, -0.5, -2):
        huge, small = [largest, largest / 2, largest / 3, largest], [tiny, 3 * tiny, tiny, 5 * tiny]
        close("vector_norm", huge, small, [1, 2, 3, 4], dtype=torch.float64, ord=order)
        with as_on_a_gpu():
            close("vector_norm", huge, small, [1, 2, 3, 4], dtype=torch.float64, ord=order)
    close("vector_norm", [largest, 0, largest, 1j * largest], dtype=torch.complex128)
    # A shard's norm is subnormal, and the whole is not.
    close("vector_norm", [tiny, 3 * tiny, tiny, 2.0**-1021], dtype=torch.float64, ord=0.25)
    returning_products()

    def mean(*shards, of=torch.float32, **options):
        shard = torch.tensor(shards[dist.get_rank()], dtype=of)
        return lanefold.distributed.mean(shard, 0, **options).item()

    assert mean([70000], [], [10000], dtype=torch.float16) == 40000
    assert mean([257], [-256], [], dtype=torch.bfloat16) == 0.5
    assert mean([2.0**127] * 3, [], [-(2.0**127)]) == 2.0**126
    assert mean([2.0**1023] * 2, [2.0**1023], [-(2.0**1023)], of=torch.float64) == 2.0**1022
    assert mean([2.0**127 * 1j] * 2, [], [], of=torch.complex64) == 2.0**127 * 1j


def test_values_and_gradients_over_the_whole_range():
    on_ranks(3, whole_range)
