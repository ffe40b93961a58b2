"""The linear recurrences over a vector, h = gain h + bias, that differentiate a user's scan."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from lanefold._library import ops
from lanefold._programs.call import Call, Fold, Operands
from lanefold._programs.chain_rule import with_care
from lanefold._programs.expressions import Expr, Function

Vector = Sequence[Tensor]
# The h before every position, and the last h of each line or segment.
Solution = tuple[Vector, Vector]


class Route(NamedTuple):
    """How a scan travels. These are keywords of the built-in scans."""

    dim: int
    reverse: bool
    reset: Tensor | None
    offsets: Tensor | None


@cache
def _composition(size: int, dtype: torch.dtype, careful: bool) -> Function:
    """Composes two affine maps. Each is given row by row, as that row's gains and then its bias."""
    width, count = size + 1, size * (size + 1)
    x = [Expr("input", dtype, value=k) for k in range(2 * count)]
    results = []
    for row in range(count, 2 * count, width):
        for j in range(width):
            total = reduce(Expr.__add__, (x[row + k] * x[k * width + j] for k in range(size)))
            total = total + x[row + size] if j == size else total
            results.append(with_care(total, ()) if careful else total)
    return Function((dtype,) * 2 * count, tuple(results), (dtype,) * count, 0)


def _by_composing(
    gain: Sequence[Vector], bias: Vector, initial: Vector, route: Route, fold: Fold, careful: bool
) -> Solution:
    size = len(bias)
    # A larger map has more fields than a kernel has results. The vmap of `is_grads_batched` cannot
    # call a user's kernel at all.
    if size > 2 or any(map(is_legacy_batchedtensor, [*bias, *initial])):
        rows = [torch.stack([x.expand(bias[0].shape) for x in row], -1) for row in gain]
        columns = [torch.stack([*x], -1).unsqueeze(-1) for x in (bias, initial)]
        before, last = ops._matrix_recurrence(torch.stack(rows, -2), *columns, *route, careful)
        return before.squeeze(-1).unbind(-1), last.squeeze(-1).unbind(-1)

    identity = [int(i == j) for i in range(size) for j in range(size + 1)]
    options = {"reverse": route.reverse, "exclusive": True, "return_state": True}
    combine = _composition(size, bias[0].dtype, careful)
    maps = [x for row, term in zip(gain, bias, strict=True) for x in (*row, term)]
    # The gains of the initial map reach no bias, so any values do for them.
    initial_maps = [x for x in initial for _ in range(size + 1)]
    results = fold(
        Call("scan", combine, None, (), identity, [route.dim], False, options),
        Operands(maps, initial_maps, route.reset, route.offsets),
    )[size :: size + 1]
    return results[:size], results[size:]


def solve(
    gain: Sequence[Vector], bias: Vector, initial: Vector, route: Route, fold: Fold, careful: bool
) -> Solution:
    """`bias` and `initial` have their full shapes."""
    if len(bias) > 1:
        return _by_composing(gain, bias, initial, route, fold, careful)
    options = {"exclusive": True, "return_state": True, **route._asdict()}
    operands = gain[0][0], bias[0], initial[0]
    found = ops.linear_recurrence.state(*operands[:2], initial=initial[0], **options)
    if careful:
        # The built-in recurrence has quick products, but its grouping never overflows. So its
        # results stand wherever they are finite.
        stands = [x.isfinite() for x in found]
        if torch.is_grad_enabled():  # No NaN may reach a second derivative from the other results.
            a, b, first = (x.nan_to_num(0, 0, 0) for x in operands)
            found = ops.linear_recurrence.state(a, b, initial=first, **options)
        [before], [last] = _by_composing(gain, bias, initial, route, fold, careful)
        found = [*map(torch.where, stands, found, (before, last))]
    return found[:1], found[1:]
