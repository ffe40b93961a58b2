"""Sharded reductions. Each rank reduces its shard to states, and all reduce those in rank order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor, check_storage
from lanefold._library import ops
from lanefold._sharding.exchange import Ranks, describe, gather_for_reduction
from lanefold._sharding.extremes import plan_extremes, plan_position
from lanefold._sharding.moments import plan_moments
from lanefold._sharding.norms import plan_norm
from lanefold._sharding.shard import Plan, Shard
from lanefold._sharding.states import (
    broadcast,
)
from lanefold._sharding.totals import plan_log_sum, plan_mean, plan_product, plan_sum, plan_truth
from lanefold._types import MinMax, ValuesIndices

_PLANS: dict[str, Callable[[Shard], Plan]] = {
    **dict.fromkeys(("sum", "nansum"), plan_sum),
    **dict.fromkeys(("amax", "amin", "aminmax"), plan_extremes),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), plan_position),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), plan_moments),
    **dict.fromkeys(("any", "all"), plan_truth),
    "mean": plan_mean,
    "prod": plan_product,
    "logsumexp": plan_log_sum,
    "vector_norm": plan_norm,
}


def reduce(
    name: str,
    ranks: Ranks,
    x: Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    starts: Sequence[int] | None = None,
    initial: Tensor | complex | None = None,
    where: Tensor | None = None,
    ignore_nan: bool = False,
    **own: Any,
) -> Any:
    """The whole result. The first of `dim` is sharded, unless `starts` locates the shard."""
    given = list(dim) if isinstance(dim, Sequence) else [dim]
    seed = None if initial is None else as_tensor(initial)
    shape: list[int] = []

    def local() -> Plan:
        if x.dim() == 0:
            raise ValueError(f"{name}(): a 0-d tensor has no dim to shard")
        check_storage(x)
        if seed is not None:  # the operator itself checks its dtype
            checked = ops.amax if name in ("max", "min") else getattr(ops, name)
            checked(x.new_empty(0), initial=seed.new_zeros(()), **own)
        shape[:] = ops.sum(x.to("meta"), given, keepdim).shape
        dims = sorted(d % x.dim() for d in given)
        selection: dict[str, Any] = {"ignore_nan": True} if ignore_nan else {}
        if where is not None or x.numel() == 0:  # with a mask, no elements give the identity
            selection["where"] = x.new_ones((), dtype=torch.bool) if where is None else where
        first = seed
        if seed is not None and seed.dim() > 0:
            first = broadcast(seed, shape).squeeze(dims if keepdim else ())
        located = starts and [starts[d] for d in dims]
        return _PLANS[name](
            Shard(
                name,
                x,
                dims,
                given[0] % x.dim(),
                ranks.rank,
                located,
                first,
                selection,
                where is not None or ignore_nan,
                own,
            )
        )

    call = describe(
        name, x, given, keepdim=keepdim, initial=seed, where=where, ignore_nan=ignore_nan, **own
    )
    states, merge = ranks.agreed(call, x.device, local)
    results = [result.reshape(shape) for result in merge(*gather_for_reduction(ranks, *states))]
    if len(results) == 1:
        return results[0]
    return (
        MinMax(*results)
        if name == "aminmax"
        else ValuesIndices(*results)
        if name in ("max", "min")
        else tuple(results)
    )
