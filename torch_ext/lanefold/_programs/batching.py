"""The rule by which torch.vmap batches a call: the batch is one more kept dim, ahead of all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch._prims_common import canonicalize_dim

from lanefold._programs.call import Call, Fold, Operands
from lanefold._vmap import _aligned


def batch_first(xs: Sequence[Any], in_dims: Sequence[Any], rank: int | None = None) -> list[Any]:
    """Gives the entries of each batch `rank` dims, which by default is the most that any has."""
    pairs = list(zip(xs, in_dims, strict=True))
    rank = max(x.dim() - (d is not None) for x, d in pairs) if rank is None else rank
    # A tensor with too many dims must fail to broadcast, and not spread over the batch.
    pairs = [(x[None], 0) if d is None and x.dim() > rank else (x, d) for x, d in pairs]
    return [x if d is None else _aligned(x.movedim(d, 0), rank) for x, d in pairs]


def fold_batch(call: Call, operands: Operands, in_dims: Any, size: int, fold: Fold) -> list[Tensor]:
    """`in_dims` has the form of `operands`. The results have the batch first."""
    inputs = batch_first(operands.inputs, in_dims.inputs)
    if all(d is None for d in in_dims.inputs):
        inputs[0] = inputs[0].expand(size, *operands.shape())
    shape = Operands(inputs).shape()
    rank, flags = len(shape) - 1, operands.flags
    if flags is not None:
        [flags] = batch_first([flags], [in_dims.flags], rank)
    dims = [canonicalize_dim(rank, d) + 1 for d in call.dim or range(rank)]

    # A scalar is folded as one element.
    flattens = rank == 0 or (call.op == "scan" and call.dim is None)
    if flattens:
        inputs, dims = [x.expand(shape).unsqueeze(-1).flatten(1) for x in inputs], [1]
        flags = flags if flags is None else flags.expand(shape).unsqueeze(-1).flatten(1)
    dropped = 0 if call.keepdim or operands.offsets is not None else len(dims)
    initial = batch_first(operands.initial, in_dims.initial, (1 if flattens else rank) - dropped)
    initial = [x.to(inputs[0].device) if x.dim() > 0 else x for x in initial]

    results = fold(replace(call, dim=dims), Operands(inputs, initial, flags, operands.offsets))
    count = len(results) // 2 if call.options.get("return_state") else len(results)
    return [*(x.reshape(shape) if flattens else x for x in results[:count]), *results[count:]]
