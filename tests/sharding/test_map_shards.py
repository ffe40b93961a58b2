"""`map_reduce` along a sharded dim gives what the reduction of the whole mapped tensor does."""

import math
from contextlib import nullcontext

import lanefold
import pytest
import torch
import torch.distributed as dist
from lanefold._programs import map_derivatives
from torch.autograd import forward_ad

from tests.emulator import emulate
from tests.support.ranks import on_ranks
from tests.support.shards import as_list, draw, exchanges

pytestmark = pytest.mark.slow


def check(op, lengths, x, y, gpu=None, dim=1, fn=torch.mul, **options):
    """Compares values and gradients. All is sharded on dim 1 that does not broadcast there."""

    def mine(t):
        return t.split(lengths, 1)[dist.get_rank()] if t.dim() > 1 and t.shape[1] > 1 else t

    initial = [options.pop("initial")] if "initial" in options else []
    whole = [t.clone().requires_grad_() for t in (x, y, *initial)]
    leaves = [mine(t).clone().requires_grad_() for t in (x, y, *initial)]
    seeds = [{"initial": each[2]} if initial else {} for each in (whole, leaves)]
    reduction = getattr(lanefold, op)
    if hasattr(torch, op) and not options and not initial and dim == 1:
        reduction = getattr(torch, op)
    expected = as_list(reduction(fn(*whole[:2]), dim=dim, **options, **seeds[0]))
    if "where" in options:
        options["where"] = mine(options["where"])
    weights = [torch.randn_like(r) for r in expected if r.requires_grad]
    with emulate(gpu, checks_kernels=False) if gpu else nullcontext():
        found = as_list(
            lanefold.distributed.map_reduce(fn, op, *leaves[:2], dim=dim, **options, **seeds[1])
        )
        torch.testing.assert_close(found, expected, equal_nan=True, msg=lambda m: f"{op}: {m}")
        if not weights:
            return
        gradients = torch.autograd.grad(found[: len(weights)], leaves, weights)
    if y.shape[1] == 1:  # Each rank has its part of this gradient.
        dist.all_reduce(gradients[1])
    expected = [*map(mine, torch.autograd.grad(expected[: len(weights)], whole, weights))]
    torch.testing.assert_close(gradients, expected, equal_nan=True, msg=lambda m: f"{op}: {m}")


def on_a_gpu():
    map_derivatives._MOST_STORED = 16  # so that the lines are cut into pieces
    x, y = draw(), draw()
    for op in ("prod", "logsumexp", "max"):
        check(op, [0, 9] if op == "max" else [4, 5], x, y, "cuda")
    mask = torch.rand(x.shape) < 0.7
    check("amax", [0, 9], x, y, "cuda", (1, 2), where=mask, initial=draw(shape=(3,)))
    check("vector_norm", [4, 5], x, y[:, :1], "cuda", ord=3, keepdim=True)
    check("mean", [4, 5], x.float(), y.float(), "metal", where=mask)


def test_each_kind_of_reduction_on_a_gpu():
    on_ranks(2, on_a_gpu)


def on_the_cpu():
    x, y = draw(shape=(4, 9)), draw(shape=(4, 9))
    for lengths in ([2, 7], [0, 9]):
        check("var", lengths, x, y)
        check("var", lengths, x, y, correction=0, keepdim=True)
        check("sum", lengths, x, y, initial=draw(shape=(4,)))

    def var(x, **options):
        return lanefold.distributed.map_reduce(torch.mul, "var", x, y, dim=1, **options)

    result, count = exchanges(lambda: var(x.requires_grad_(), check=False))
    assert (count, exchanges(result.sum().backward)[1]) == (1, 0)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(var(x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):
        var(forward_ad.make_dual(y.clone(), y))
    with pytest.raises(ValueError, match="correction = 1"):
        var(x, correction=dist.get_rank())
    with pytest.raises(ValueError, match=r"rank 1: .*takes no keyword 'ord'"):
        var(x, **[{}, {"ord": math.inf}][dist.get_rank()])
    with pytest.raises(TypeError, match="takes no keyword 'offsets'"):
        var(x, offsets=torch.tensor([0, 9]))
    # A rank whose arguments are refused at once must not leave the other waiting.
    with pytest.raises(ValueError, match=r"rank 1: .*takes no keyword 'offsets'"):
        var(x, **[{}, {"offsets": torch.tensor([0, 9])}][dist.get_rank()])
    with pytest.raises(ValueError, match=r"rank 1: .*must be a tensor"):
        var([x, None][dist.get_rank()])
    with pytest.raises(ValueError, match=r"rank 1: .*takes no keyword 'ord'"):
        lanefold.distributed.sum(x, 1, **[{}, {"ord": 1}][dist.get_rank()])


def test_values_gradients_exchanges_and_errors_on_the_cpu():
    on_ranks(2, on_the_cpu)
