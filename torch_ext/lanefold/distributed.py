"""Scans and reductions along a dim that is sharded across the ranks of a process group.

Each rank passes its own shard, and shards lie in rank order. They may be uneven or empty. A scan
returns this rank's shard of the result, and a reduction the whole result on every rank. Positions
count along the whole dim. The other keywords are those of ``lanefold.<name>``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor

from lanefold._arguments import torch_arguments
from lanefold._calls import as_tensor
from lanefold._library import ops
from lanefold._sharding.exchange import Ranks
from lanefold._sharding.reductions import reduce
from lanefold._sharding.scans import scan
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


def _sharded(name: str, run: Callable[..., Any]) -> Any:
    packet = getattr(ops, name)
    keywords = {
        argument.name
        for overload in packet.overloads()
        if "out" not in overload
        for argument in getattr(packet, overload)._schema.arguments
    }
    keywords -= {"self", "b", "offsets", "include_initial", "return_state"}

    def function(
        x: Tensor,
        dim: Dims,
        *,
        group: ProcessGroup | None = None,
        check: bool = True,
        **options: Any,
    ) -> Any:
        if unknown := options.keys() - keywords:
            raise TypeError(f"lanefold.distributed.{name} takes no keyword {unknown.pop()!r}")
        return run(name, Ranks([group], check), x, dim, **options)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`lanefold.{name}` along a sharded dim. See `Sharded`."
    # To the recurrence, `a` is the gain and no name for the input.
    return function if "a" in keywords else torch_arguments(function)


cumsum: Sharded[Tensor] = _sharded("cumsum", scan)
cumprod: Sharded[Tensor] = _sharded("cumprod", scan)
cummax: Sharded[Any] = _sharded("cummax", scan)
cummin: Sharded[Any] = _sharded("cummin", scan)
logcumsumexp: Sharded[Tensor] = _sharded("logcumsumexp", scan)
_recurrence: Sharded[Tensor] = _sharded("linear_recurrence", scan)

sum: Sharded[Tensor] = _sharded("sum", reduce)
nansum: Sharded[Tensor] = _sharded("nansum", reduce)
mean: Sharded[Tensor] = _sharded("mean", reduce)
prod: Sharded[Tensor] = _sharded("prod", reduce)
amax: Sharded[Tensor] = _sharded("amax", reduce)
amin: Sharded[Tensor] = _sharded("amin", reduce)
aminmax: Sharded[MinMax] = _sharded("aminmax", reduce)
max: Sharded[ValuesIndices] = _sharded("max", reduce)
min: Sharded[ValuesIndices] = _sharded("min", reduce)
argmax: Sharded[Tensor] = _sharded("argmax", reduce)
argmin: Sharded[Tensor] = _sharded("argmin", reduce)
var: Sharded[Tensor] = _sharded("var", reduce)
std: Sharded[Tensor] = _sharded("std", reduce)
var_mean: Sharded[tuple[Tensor, Tensor]] = _sharded("var_mean", reduce)
std_mean: Sharded[tuple[Tensor, Tensor]] = _sharded("std_mean", reduce)
logsumexp: Sharded[Tensor] = _sharded("logsumexp", reduce)
any: Sharded[Tensor] = _sharded("any", reduce)
all: Sharded[Tensor] = _sharded("all", reduce)
vector_norm: Sharded[Tensor] = _sharded("vector_norm", reduce)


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
