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
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.inputs import REDUCTIONS, SCANS
from tests.support.ranks import on_ranks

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


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def check(op, lengths, operands, dim=1, options=None, weigh=torch.randn, values=True, **tolerance):
    """Compares gradients, and `values`. Operands and masks are sharded on the first of `dim`."""
    options, axis = options or {}, dim if isinstance(dim, int) else dim[0]

    def mine(x):
        return x.split(lengths, axis)[dist.get_rank()]

    def leaf(x):
        return x.clone().requires_grad_(x.is_floating_point() or x.is_complex())

    def run(module, shard):
        leaves = {k: leaf(shard(x)) for k, x in enumerate(operands)}
        given = {k: shard(v) if k in ("reset", "where") else v for k, v in options.items()}
        if isinstance(options.get("initial"), torch.Tensor):
            given["initial"] = leaves["initial"] = leaf(options["initial"])
        inputs = [leaves[k] for k in range(len(operands))]
        return as_list(getattr(module, op)(*inputs, dim=dim, **given)), leaves

    def gradients(results, leaves, weights):
        pairs = [(r, w) for r, w in zip(results, weights, strict=True) if r.requires_grad]
        if not pairs:
            return {}
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, list(leaves.values()), weights, materialize_grads=True)
        # A complex number that has overflowed may have NaN in either part.
        return [g.where(g.isfinite(), math.nan) if g.is_complex() else g for g in found]

    part = mine if op in (*SCANS, "linear_recurrence") else lambda x: x
    (whole, whole_leaves), (found, leaves) = (
        run(lanefold, lambda x: x),
        run(lanefold.distributed, mine),
    )
    weights = [weigh(r.shape).to(r.dtype) for r in whole]
    expected = zip(whole_leaves, gradients(whole, whole_leaves, weights), strict=False)
    torch.testing.assert_close(
        (found * values, list(gradients(found, leaves, map(part, weights)))),
        (
            list(map(part, whole)) * values,
            [g if key == "initial" else mine(g) for key, g in expected],
        ),
        equal_nan=True,
        msg=lambda message: f"{op} {lengths} {list(options)} {operands[-1].dtype}: {message}",
        **tolerance,
    )


def draw(dtype=torch.float64, shape=(3, 9, 2)):
    """Few distinct values, so that extremes tie across shards."""
    x = torch.randint(-2, 4, shape)
    return (x / 2 if dtype.is_floating_point else x).to(dtype) + (0.5j if dtype.is_complex else 0)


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


class as_on_a_gpu(TorchDispatchMode):
    """Under any mode, the derivatives take the paths that look at no value."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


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
