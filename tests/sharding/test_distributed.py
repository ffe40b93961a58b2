"""lanefold.distributed gives what one process gives on the whole tensor."""

import contextlib
import itertools
import math
from functools import partial
from unittest import mock

import lanefold
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from tests.support.inputs import REDUCTIONS, SCANS
from tests.support.ranks import on_ranks
from tests.support.shards import as_list, as_on_a_gpu, check, draw

pytestmark = pytest.mark.slow

# The lengths of the shards, for each number of ranks.
CUTS = {
    1: [[9], [9]],
    2: [[4, 5], [0, 9]],
    3: [[3, 0, 6], [1, 8, 0]],
    4: [[0, 2, 6, 1], [5, 0, 0, 4]],
}
SCAN_OPTIONS = [
    subset
    for size in range(5)
    for subset in itertools.combinations(("reverse", "exclusive", "initial", "reset"), size)
]
worlds = pytest.mark.parametrize("world", CUTS)


def scans(world):
    for op in [*SCANS, "linear_recurrence"]:
        for number, subset in enumerate(SCAN_OPTIONS):
            given = {"initial": draw(shape=(2,)), "reset": torch.rand(3, 9, 1) < 0.2}
            operands = [draw() for _ in range(1 + (op == "linear_recurrence"))]
            check(
                op,
                CUTS[world][number % 3 % 2],
                operands,
                1,
                {name: given.get(name, True) for name in subset},
            )
    if world > 1:
        far_carries(CUTS[world][0], SCAN_OPTIONS[world - 2 :: 3])


def far_gains(dtype):
    """Lines of 9 whose running products leave the range, and one whose products do not."""
    step = 900 if dtype.to_real() == torch.float64 else 100
    signs = torch.tensor([[-1, -1, -1, -1, 0, 1, 1, 1, 1], [-1, -1, 1, 1, 1, 1, 0, -1, -1]])
    gains = (torch.cat([signs, -signs, signs[:1] * 0]).double() * step).exp2()
    return gains.to(dtype) * (1j if dtype.is_complex else -1)


def far_carries(lengths, subsets):
    """Carries and their gradients leave the range. One process may lose the results."""
    dtypes = itertools.cycle([torch.bfloat16, torch.float64, torch.complex128, torch.complex64])
    for subset, dtype in zip(subsets, dtypes, strict=False):
        gains, reverse = far_gains(dtype), "reverse" in subset
        first = torch.arange(9) == (8 if reverse else 0)
        reset = (torch.arange(9) == (7 if reverse else 1)) & (torch.arange(5)[:, None] % 2 == 0)
        given = {"initial": torch.full((5,), 2, dtype=dtype), "reset": reset}
        options = {name: given.get(name, True) for name in subset}
        terms = (first | reset).to(dtype) * (1 if "initial" in subset else 3)

        for operands, paths in itertools.product(
            ([gains], [gains, terms * gains]), (contextlib.nullcontext, as_on_a_gpu)
        ):
            with paths():
                check(
                    "cumprod" if len(operands) == 1 else "linear_recurrence",
                    lengths,
                    operands,
                    1,
                    options,
                    first.flip(0).expand,
                    values=False,
                    rtol=2 * torch.finfo(dtype).eps,
                    atol=0,
                )


def reductions(world):
    for op, lengths in itertools.product(REDUCTIONS, CUTS[world]):
        check(op, lengths, [draw()])
        x, where = draw(), torch.rand(3, 9, 2) < 0.6
        x[1, 4, 0] = torch.nan
        options = {
            "keepdim": True,
            "where": where | (torch.arange(9) % 4 == 0)[:, None],
            "ignore_nan": True,
        }
        if "initial" in str(getattr(torch.ops.lanefold, op).default._schema):
            options["initial"] = draw(shape=(1, 1, 2))
        check(op, lengths, [x], (1, 0), options)
    for order in (0, 1, -1.5, math.inf, -math.inf):
        check("vector_norm", CUTS[world][0], [draw() + 0.25], -2, {"ord": order})


@worlds
@pytest.mark.parametrize("family", [scans, reductions])
def test_values_and_gradients(family, world):
    on_ranks(world, family, world)


def dtypes():
    lengths = [3, 0, 6]
    for op in ("cumsum", "cumprod", "cummax", "sum", "prod", "max", "amin", "any"):
        for dtype in (torch.int8, torch.bfloat16):
            check(op, lengths, [draw(dtype)], rtol=0.02, atol=0.02)
        check(op, lengths, [draw() > 0])
    for op in ("cumsum", "cumprod", "sum", "prod", "mean", "vector_norm"):
        check(op, lengths, [draw(torch.complex128)])
        check(op, lengths, [draw(torch.complex128, (9,))], 0)
    for op in ("cumsum", "cumprod", "sum", "prod"):
        check(op, lengths, [draw(torch.int64)], options={"dtype": torch.float32})
        check(op, lengths, [draw(torch.int64)], options={"dtype": torch.int8})
        # The gradient of a wider input need not fit the dtype that it was cast to.
        x = torch.tensor([[2.0**-10] * 2 + [2.0**10] * 2 + [1] * 5])
        weigh = partial(torch.full, fill_value=2.0**14)
        check(op, lengths, [x], 1, {"dtype": torch.float16}, weigh, values=False)
    check("linear_recurrence", lengths, [draw(torch.complex64), draw(torch.float32)])
    check("cummin", lengths, [draw()], options={"indices": False, "initial": 0.25})
    x = draw(torch.float16)
    found = lanefold.distributed.linear_recurrence(0.99, x.split(lengths, 1)[dist.get_rank()], 1)
    torch.testing.assert_close(
        found, lanefold.linear_recurrence(0.99, x, 1).split(lengths, 1)[dist.get_rank()]
    )


def test_dtypes():
    on_ranks(3, dtypes)


def hard_cases():
    def run(op, *shards, dtype=torch.float32, **options):
        return getattr(lanefold.distributed, op)(
            torch.tensor(shards[dist.get_rank()], dtype=dtype), 0, **options
        )

    def whole(shard):
        parts = [None] * 3
        dist.all_gather_object(parts, shard)
        return torch.cat(parts)

    twos, halves = [2.0] * 3000, [0.5] * 3000
    assert not run("cumprod", [0.0], twos, twos).any()
    assert run("prod", halves, twos, [3.0]) == 3
    assert run("var", [2**24 - 2], [], [2**24 - 1]) == 0.5
    assert run("std", [0.1] * 3, [0.1] * 3, [0.1], dtype=torch.float64) == 0
    assert run("std", [-3e200], [3e200], [], correction=0, dtype=torch.float64) == pytest.approx(
        3e200
    )
    assert run("sum", [4] * 35000, [-4] * 35000, [], dtype=torch.float16) == 0
    assert run("argmax", [2, 7], [math.nan], [math.nan]) == 2
    assert run("mean", [], [], []).isnan()
    assert whole(run("cumsum", [-0.0], [], [-0.0])).signbit().all()
    assert whole(run("cummax", [-math.inf], [], [1.0], exclusive=True).indices).tolist() == [-1, 0]
    gains = torch.tensor([[1.0], twos, [1.0]][dist.get_rank()])
    assert not lanefold.distributed.linear_recurrence(gains, torch.zeros_like(gains), 0).any()

    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = torch.rand(3, 500, 400, dtype=dtype)[dist.get_rank()]
        x[0] = 0
        sums = whole(lanefold.distributed.cumsum(x, 0))
        assert (sums.diff(dim=0) >= 0).all()
        assert torch.equal(sums[500::500], sums[499:-1:500])


def test_hard_cases():
    on_ranks(3, hard_cases)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return None


def unusual_gradients():
    first = dist.get_rank() == 0
    for op in ("cumsum", "cumprod", "cummax"):
        x = torch.ones(2, requires_grad=True)
        result = as_list(getattr(lanefold.distributed, op)(x, 0))[0]
        (result if first else _NoGradient.apply(result)).sum().backward()
        assert x.grad.tolist() == ([0, 0] if not first else [1, 1] if op == "cummax" else [2, 1])

    x = torch.ones(2, dtype=torch.complex64, requires_grad=True)
    lanefold.distributed.cumsum(x, 0).backward(
        x.new_tensor([1, 1 if first else complex(2, math.inf)])
    )
    assert x.grad[0] == complex(5 if first else 3, math.inf)

    # The gradient of the first shard's state is below the range of float32.
    x, last = torch.tensor([[1e30, 1, 1e-30, 1e-30, 1]]), torch.arange(5) == 4
    check("cumprod", [2, 3], [x], 1, {"exclusive": True}, last.expand, rtol=1e-6, atol=0)

    for op in ("cumprod", "logcumsumexp", "var", "prod"):
        x = torch.ones(3, 2, device="meta", requires_grad=True)
        with mock.patch.object(dist, "all_gather"):
            result = getattr(lanefold.distributed, op)(x, 0, check=False)
            (gradient,) = torch.autograd.grad(result.sum(), x)
        assert (result.shape, gradient.shape) == (getattr(lanefold, op)(x, 0).shape, x.shape)


def test_unusual_gradients_and_tensors_with_no_data():
    on_ranks(2, unusual_gradients)


def broadcast_gradients():
    x = torch.randn(200_000, 2)
    for op, dim in (("cumsum", 0), ("sum", 1), ("prod", 1), ("amax", 1), ("logsumexp", 1)):
        initial, found = torch.tensor(0.5, requires_grad=True), []
        shard = x[:, 0] if op == "cumsum" else x
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            result = getattr(lanefold.distributed, op)(shard, dim, initial=initial)
            found.append(torch.autograd.grad(result, initial, x[:, 1])[0].item())
        assert found[0] == found[1] == found[2], op


def test_a_broadcast_gradient_has_the_same_bits_on_any_threads():
    on_ranks(2, broadcast_gradients)


def traffic(op, length):
    x = torch.rand(5, length, requires_grad=True)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap,
        torch.profiler.profile() as profiler,
    ):
        operands = [x] * (1 + (op == "linear_recurrence"))
        result = as_list(getattr(lanefold.distributed, op)(*operands, 1, check=False))[0]
        if result.requires_grad:
            result.sum().backward()
    sent = [call.args[1].nbytes for call in gather.call_args_list + swap.call_args_list]
    assert sum(event.name.startswith("c10d::") for event in profiler.events()) == len(sent)
    return sent


def bytes_exchanged():
    for op in [*SCANS, "linear_recurrence", *REDUCTIONS]:
        short, long = traffic(op, 10), traffic(op, 10_000)
        assert short == long
        assert len(long) == (1 if op in REDUCTIONS else 2)
        assert max(long) <= 2 * 5 * 64


def test_traffic_is_one_exchange_whatever_the_length():
    on_ranks(2, bytes_exchanged)


def disagreements():
    odd, x = dist.get_rank() == 1, torch.ones(4, 3)
    for cause, call in {
        r"rank 1: cumsum over \(\*, 3\) with x of torch.float64": lambda: (
            lanefold.distributed.cumsum(x.double() if odd else x, 0)
        ),
        r"rank 1: var over \(\*, 2\)": lambda: lanefold.distributed.var(x[:, :2] if odd else x, 0),
        r"rank 1: sum over \(\*\)": lambda: lanefold.distributed.sum(x[0] if odd else x, 0),
        "with grad": lambda: lanefold.distributed.cummax(x.clone().requires_grad_(odd), 0),
        "rank 1: .* does not broadcast": lambda: lanefold.distributed.cumprod(
            x, 0, reset=torch.ones(5 if odd else 4, 1) > 0
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    for option in ({"keepdim": odd}, {"initial": 100.0 * odd}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} .*= (True|100)"):
            lanefold.distributed.sum(x, 0, **option)
    assert lanefold.distributed.var(x, -2 if odd else 0, unbiased=False).tolist() == [0] * 3
    with pytest.raises(TypeError, match="can't be cast"):
        lanefold.distributed.amax(x.long(), 0, initial=7.5)
    with pytest.raises(TypeError, match="dim must name the sharded dim"):
        lanefold.distributed.cumsum(x, None)
    leaf = x.clone().requires_grad_()
    for op in ("prod", "cumprod", "var"):
        result = getattr(lanefold.distributed, op)(leaf, 0).sum()
        with pytest.raises(NotImplementedError, match="create_graph"):
            torch.autograd.grad(result, leaf, create_graph=True)
    for op in ("sum", "prod", "amax", "cumsum", "cumprod"):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            getattr(lanefold.distributed, op)(forward_ad.make_dual(x, x.clone()), 0)
    with pytest.raises(IndexError, match="out of range"):
        lanefold.distributed.cumsum(x, 2)
    with pytest.raises(TypeError, match="takes no keyword 'offsets'"):
        lanefold.distributed.sum(x, 0, offsets=x)
    assert lanefold.distributed.sum(x, 0).tolist() == [12] * 3

    group = dist.new_group([0, 2])
    if odd:
        with pytest.raises(ValueError, match="not in the group"):
            lanefold.distributed.sum(x, 0, group=group)
    else:
        assert lanefold.distributed.cumsum(x[:, 0], 0, group=group)[-1] == 4 + 2 * dist.get_rank()


def test_shards_that_disagree_raise_on_every_rank():
    on_ranks(3, disagreements)
