"""From a function's arguments to an overload of ``torch.ops.lanefold``, and back to its results.

Arguments travel as a tuple and a dict, as each repacking would add a twentieth to a small call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lanefold._calls import as_tensor, copied_into
from lanefold._table import Operator


def _dispatch(op: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("initial") is not None:
        kwargs["initial"] = as_tensor(kwargs["initial"])
    if hasattr(args[0], "device_mesh") or (len(args) > 1 and hasattr(args[1], "device_mesh")):
        from lanefold._sharding import dtensors  # which is slow to import

        return dtensors.call(op, *args, **kwargs)
    return op(*args, **kwargs)


def _two(out: Any) -> Sequence[Tensor]:
    if isinstance(out, Tensor) or len(out) != 2:
        raise TypeError("out must be two tensors, one for each result")
    return tuple(out)


def call(row: Operator, out: Any, args: tuple[object, ...], kwargs: Any) -> Any:
    """The results of an operator, which are written to `out` if that is given."""
    result_type = row.result_type
    if out is not None:
        kwargs |= (
            dict(zip(result_type._fields, _two(out), strict=True)) if result_type else {"out": out}
        )
    results = _dispatch(row.plain if out is None else row.out, args, kwargs)
    return results if result_type is None else result_type(*results)


# The same function, typed for an operator that has one result.
one: Callable[..., Tensor] = call


def with_state(row: Operator, out: Any, args: tuple[object, ...], kwargs: Any) -> Any:
    """A scan's results and then its state. No overload has both that and `out`, so this copies."""
    kwargs["return_state"] = True
    if out is None:
        return _dispatch(row.state, args, kwargs)
    outs = [out] if row.result_type is None else _two(out)
    *results, state = _dispatch(row.state, args, row.keywords_for(outs, kwargs))
    return *copied_into(outs, results), state
