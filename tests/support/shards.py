"""Compares a sharded call with what one process gives on the whole tensor."""

import math

import lanefold
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.inputs import SCANS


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


def exchanges(function):
    """The function's result, and the number of collectives that it made."""
    with torch.profiler.profile() as profiler:
        result = function()
    return result, sum(event.name.startswith("gloo:") for event in profiler.events())


class as_on_a_gpu(TorchDispatchMode):
    """Under any mode, the derivatives take the paths that look at no value."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))
