"""A built-in operator along a sharded dim: fold, gather, merge. See csrc/ops/shards.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanefold._calls import as_tensor
from lanefold._programs.call import shard_step
from lanefold._sharding import positions
from lanefold._sharding.exchange import Ranks, needs_gradient
from lanefold._table import Operator


def fold(
    row: Operator,
    ranks: Ranks,
    x: Tensor,
    dims: Sequence[Any],
    options: dict[str, Any],
    starts: Sequence[int] | None = None,
) -> Any:
    """This rank's shard of a scan, or the whole of a reduction.

    The first of `dims` is sharded, unless `starts` says where the shard begins in each dim.
    """
    if torch.compiler.is_dynamo_compiling():  # The steps take no symbolic sizes.
        return torch.compiler.disable(fold)(row, ranks, x, dims, options, starts)
    if options.get("initial") is not None:
        options = options | {"initial": as_tensor(options["initial"])}
    flags = ("reverse", "exclusive") if row.is_scan else ("keepdim", "ignore_nan")
    ranks.describe(row.name, x, dims, **(dict.fromkeys(flags, False) | options))
    if row.returns_positions or (row.is_scan and row.selects):
        if row.is_scan:
            return positions.scan(row, ranks, x, dims[0], **options)
        return positions.reduce(row, ranks, x, dims, starts, options)

    given = {row.input: x, "dim": dims[0] if row.is_scan else dims, **options}
    detached = {key: v.detach() if isinstance(v, Tensor) else v for key, v in given.items()}
    folded = shard_step("fold", row)(**detached, summarises=needs_gradient(*given.values()))
    *results, _ = shard_step("merge", row)(
        **given, gathered=ranks.gather(*folded), place=ranks.rank, groups=ranks.names
    )
    return row.packed(results)
