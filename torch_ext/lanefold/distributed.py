"""Scans and reductions along a dim that is sharded across the ranks of a process group.

Each rank passes its own shard, and shards lie in rank order. They may be uneven or empty. A scan
returns this rank's shard of the result, and a reduction the whole result on every rank. Positions
count along the whole dim. The other keywords are those of ``lanefold.<name>``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lanefold import _own
from lanefold._arguments import torch_arguments
from lanefold._calls import as_tensor
from lanefold._sharding.exchange import Ranks
from lanefold._sharding.folds import fold
from lanefold._table import OPERATORS
from lanefold._types import Dim, Dims, MinMax, Numeric, ValuesIndices

if TYPE_CHECKING:  # not every build of torch has it
    from torch.distributed import ProcessGroup

_Result = TypeVar("_Result", covariant=True)


class Sharded(Protocol[_Result]):
    def __call__(
        self,
        x: Tensor,
        dim: Dims,
        *,
        group: ProcessGroup | None = None,
        check: bool = True,
        **options: Any,
    ) -> _Result:
        """`dim` is the sharded one. A reduction takes others after it, in a tuple.

        With `check`, a small exchange first makes sure that the ranks' calls agree, and if not
        raises ValueError on all of them. On a GPU that waits for the device.
        """


def _on_ranks(group: Any, check: bool, args: Any, work: Callable[[Ranks], Any]) -> Any:
    """Does this rank's work on the shards in `args`. If it fails before the exchange, all raise."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_on_ranks)(group, check, args, work)
    ranks = Ranks([group], check)
    try:
        return work(ranks)
    except Exception as error:
        if tensors := [x for x in tree_leaves(args) if isinstance(x, Tensor)]:
            ranks.compare(tensors[0].device, error)
        raise


def _refuse(name: str, keywords: set[str]) -> None:
    if keywords:
        raise TypeError(f"lanefold.distributed.{name} takes no keyword {sorted(keywords)[0]!r}")


def _sharded(name: str) -> Any:
    rows = [row for row in OPERATORS.values() if row.name == name]
    keywords = {key for row in rows for key in row.keywords}
    keywords -= {rows[0].input, "offsets", "include_initial"}

    def work(x: Tensor, dim: Dims, options: dict[str, Any], ranks: Ranks) -> Any:
        _refuse(name, options.keys() - keywords)
        if options.get("indices"):
            del options["indices"]
        # Of the rows that share a name, the first serves that takes all the arguments.
        row = next(row for row in rows if row.keywords >= {"dim", *options})
        dims = list(dim) if isinstance(dim, Sequence) and not row.is_scan else [dim]
        return fold(row, ranks, x, dims, options)

    def function(
        x: Tensor,
        dim: Dims,
        *,
        group: ProcessGroup | None = None,
        check: bool = True,
        **options: Any,
    ) -> Any:
        return _on_ranks(group, check, x, lambda ranks: work(x, dim, options, ranks))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`lanefold.{name}` along a sharded dim. See `Sharded`."
    # To the recurrence, `a` is the gain and no name for the input.
    return function if "a" in keywords else torch_arguments(function)


cumsum: Sharded[Tensor] = _sharded("cumsum")
cumprod: Sharded[Tensor] = _sharded("cumprod")
cummax: Sharded[Any] = _sharded("cummax")
cummin: Sharded[Any] = _sharded("cummin")
logcumsumexp: Sharded[Tensor] = _sharded("logcumsumexp")
_recurrence: Sharded[Tensor] = _sharded("linear_recurrence")

sum: Sharded[Tensor] = _sharded("sum")
count_nonzero: Sharded[Tensor] = _sharded("count_nonzero")
nansum: Sharded[Tensor] = _sharded("nansum")
mean: Sharded[Tensor] = _sharded("mean")
prod: Sharded[Tensor] = _sharded("prod")
amax: Sharded[Tensor] = _sharded("amax")
amin: Sharded[Tensor] = _sharded("amin")
aminmax: Sharded[MinMax] = _sharded("aminmax")
max: Sharded[ValuesIndices] = _sharded("max")
min: Sharded[ValuesIndices] = _sharded("min")
argmax: Sharded[Tensor] = _sharded("argmax")
argmin: Sharded[Tensor] = _sharded("argmin")
var: Sharded[Tensor] = _sharded("var")
std: Sharded[Tensor] = _sharded("std")
var_mean: Sharded[tuple[Tensor, Tensor]] = _sharded("var_mean")
std_mean: Sharded[tuple[Tensor, Tensor]] = _sharded("std_mean")
logsumexp: Sharded[Tensor] = _sharded("logsumexp")
any: Sharded[Tensor] = _sharded("any")
all: Sharded[Tensor] = _sharded("all")
vector_norm: Sharded[Tensor] = _sharded("vector_norm")


@torch_arguments
def linear_recurrence(
    a: Numeric,
    b: Tensor,
    dim: Dim,
    *,
    group: ProcessGroup | None = None,
    check: bool = True,
    **options: Any,
) -> Tensor:
    """`lanefold.linear_recurrence` along a sharded dim. `a` broadcasts to this rank's `b`."""
    return _recurrence(b, dim, group=group, check=check, a=as_tensor(a), **options)


def _of_own(plain: Any, args: Any, group: Any, check: bool, options: dict[str, Any]) -> Any:
    def work(ranks: Ranks) -> Any:
        _refuse(
            plain.__name__, options.keys() & {"offsets", "include_initial", "return_state", "out"}
        )
        return plain(*args, **options, _ranks=ranks)

    return _on_ranks(group, check, args, work)


@torch_arguments
def scan(
    combine: Callable[[Any, Any], Any],
    xs: Tensor | Sequence[Tensor],
    dim: Dim,
    *,
    group: ProcessGroup | None = None,
    check: bool = True,
    **options: Any,
) -> Any:
    """`lanefold.scan` along a sharded dim. It needs `identity`, as that does."""
    return _of_own(_own.scan, (combine, xs, dim), group, check, options)


@torch_arguments
def reduce(
    combine: Callable[[Any, Any], Any],
    xs: Tensor | Sequence[Tensor],
    dim: Dims,
    *,
    group: ProcessGroup | None = None,
    check: bool = True,
    **options: Any,
) -> Any:
    """`lanefold.reduce` along a sharded dim. It needs `identity`, as that does."""
    return _of_own(_own.reduce, (combine, xs, dim), group, check, options)


@torch_arguments
def map_reduce(
    fn: Callable[..., Any],
    op: str,
    *xs: Tensor,
    dim: Dims,
    group: ProcessGroup | None = None,
    check: bool = True,
    **options: Any,
) -> Any:
    """`lanefold.map_reduce` along a sharded dim. `xs` broadcast to this rank's shard."""
    return _of_own(_own.map_reduce, (fn, op, *xs), group, check, options | {"dim": dim})
