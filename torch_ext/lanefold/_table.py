"""The table of operators in csrc/ops/operators.cpp, and what its rules make of a call.

The rows are constants, which Dynamo can read. Python asks them instead of knowing names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._types import MinMax, ValuesIndices

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True, eq=False)
class Operator:
    """A row of the table. Rows may share a name, as ``max`` and ``max.dim`` do."""

    name: str
    overload: str
    is_public: bool
    is_scan: bool
    fold: str
    """The monoid, as csrc/monoids/table.h names it."""
    of_nothing: float
    """The first result of a fold of no elements."""
    selects: bool
    """Whether a result is one of the elements, as an extreme is."""
    casts_to_bool: bool
    """Whether the elements are folded as truth values."""
    returns_positions: bool
    """Whether the last result, the state aside, holds positions."""
    out_sets_dtype: bool
    """Whether the dtype of `out=` counts as `dtype=` where that is not given."""
    over_dims: str | None
    """If the schema has no `dim`, the operator that gives the same results over chosen dims."""
    result_type: Any
    """The named tuple of two results, or None."""
    stock: Any
    """The ATen operator that the swap-in serves with this row, or None."""
    input: str
    """The name of the argument whose dims are folded."""
    keywords: frozenset[str]
    """The names of the arguments of `plain`, among them the options."""
    plain: Any
    """The overload of ``torch.ops.lanefold``. The next two also take `out=` and `return_state`."""
    out: Any = None
    state: Any = None

    @property
    def key(self) -> str:
        """The name and overload, as in "sum" and "max.dim"."""
        return f"{self.name}.{self.overload}" if self.overload else self.name

    @property
    def with_dims(self) -> "Operator":
        """This row, or one with the same results that takes `dim`."""
        return self if self.over_dims is None else OPERATORS[self.over_dims]

    def packed(self, results: Sequence[Tensor]) -> Any:
        """The results, without a state, as the public function returns them."""
        if len(results) == 1:
            return results[0]
        return tuple(results) if self.result_type is None else self.result_type(*results)

    def keywords_for(self, outs: Sequence[Tensor], keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords with which an overload that has no `out=` gives results that fit `outs`."""
        implied = self.out_sets_dtype and "dtype" in self.keywords and keywords.get("dtype") is None
        return keywords | {"dtype": outs[0].dtype} if implied else keywords


def _row(columns: dict[str, Any]) -> Operator:
    for delivery in columns.keys() & {"plain", "out", "state"}:
        columns[delivery] = getattr(getattr(ops, columns["name"]), columns[delivery] or "default")
    result_types = {kind._fields: kind for kind in (MinMax, ValuesIndices)}
    names = tuple(columns.pop("result_names"))
    swaps = columns.pop("swaps")
    return Operator(
        stock=getattr(torch.ops.aten, swaps[0].partition(".")[0]) if swaps else None,
        result_type=result_types[names] if names else None,
        keywords=frozenset(argument.name for argument in columns["plain"]._schema.arguments),
        **columns,
    )


OPERATORS = {row.key: row for row in map(_row, ops._operators())}
# The first row of each function of the package.
PUBLIC = {name: row for name, row in OPERATORS.items() if row.is_public and not row.overload}
# The row of each overload that takes its options as tensors.
ROWS = {op: row for row in OPERATORS.values() for op in (row.plain, row.out, row.state) if op}


def reduction(name: str, dim: object) -> Operator:
    """The row that takes `dim`, and gives what ``lanefold.<name>(x, dim)`` does."""
    row = PUBLIC[name]
    return row.with_dims if dim is None or "dim" in row.keywords else OPERATORS[f"{name}.dim"]


class Resolved(NamedTuple):
    """What the arguments of a call come to. Sizes are symbolic if those of the arguments are."""

    dims: list[int]
    """The folded dims, rising from 0. A 0-d input has none."""
    shape: list[int]
    """The shape of each result."""
    end_shape: list[int]
    """The shape that `initial` broadcasts to, which is that of a scan's state."""
    element: torch.dtype
    """What the input is cast to."""
    accumulator: torch.dtype
    """The dtype of `initial` inside a kernel, and of a scan's state."""
    dtypes: list[torch.dtype]
    """The dtype of each result, without the state."""


def resolve(op: Any, /, *args: Any, **kwargs: Any) -> Resolved:
    """Checks a call of the overload `op` and raises its errors, but reads no data and runs nothing.

    Tensors may be fake, on the meta device, or subclasses such as DTensor. With symbolic sizes or
    `out=`, whether shapes broadcast is left for the call to check. Dynamo breaks its graph here.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(resolve)(op, *args, **kwargs)  # type: ignore[no-any-return]
    twin = getattr(getattr(torch.ops.lanefold_resolve, ROWS[op].name), op._overloadname)
    # This goes straight to the kernel, so that no mode or subclass sees the call.
    with torch._C.DisableTorchFunction():
        dims, shape, end_shape, names = twin._op_dk(_COMPOSITE, *args, **kwargs)
    element, accumulator, *dtypes = (getattr(torch, name) for name in names)
    return Resolved(dims, shape, end_shape, element, accumulator, dtypes)
