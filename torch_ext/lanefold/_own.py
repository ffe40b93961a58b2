"""Scans and reductions with functions of your own."""

import json
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lanefold._arguments import torch_arguments
from lanefold._calls import as_tensor, copied_into
from lanefold._library import ops
from lanefold._programs import associativity, tracing
from lanefold._programs.call import Call, Operands
from lanefold._programs.expressions import Number, dumps
from lanefold._programs.operators import fold
from lanefold._programs.source import type_name
from lanefold._sharding import own
from lanefold._sharding.exchange import Ranks
from lanefold._table import PUBLIC, reduction
from lanefold._types import Dims

Tensors = Tensor | Sequence[Tensor]
Initial = Tensor | Number | Sequence[Tensor | Number]

_Function = TypeVar("_Function", bound=Callable[..., Any])

MOST_TENSORS = 8
_REDUCTIONS = [name for name, row in PUBLIC.items() if not row.is_scan]


def include_dir() -> str:
    """The folder of ``lanefold.h``, which has the collectives for a GPU kernel of your own."""
    return str(Path(__file__).with_name("include"))


def tensors_of(xs: Any, name: str) -> Sequence[Tensor]:
    if isinstance(xs, Tensor):
        return (xs,)
    if not isinstance(xs, (tuple, list)) or not all(isinstance(x, Tensor) for x in xs):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors")
    if not 1 <= len(xs) <= MOST_TENSORS:
        raise ValueError(f"{name} has {len(xs)} tensors, but may have 1 to {MOST_TENSORS}")
    return xs


def _dtypes(tensors: Sequence[Tensor]) -> tuple[torch.dtype, ...]:
    dtypes = tuple([x.dtype for x in tensors])
    for dtype in dtypes:
        type_name(dtype)  # raises for a dtype that no kernel takes
    return dtypes


def _zero_dim(tensors: Sequence[Tensor]) -> tracing.Positions:
    return tuple([k for k, x in enumerate(tensors) if not x.ndim])


def _each(values: Any, count: int, name: str) -> Sequence[Any]:
    """An argument that has a value for each field."""
    each = values if isinstance(values, (tuple, list)) else (values,)
    if len(each) != count:
        raise ValueError(f"{name} needs {count} values, one for each field, but has {len(each)}")
    return each


def _dims(dim: Dims | None) -> Sequence[int] | None:
    return dim if dim is None or isinstance(dim, (tuple, list)) else [dim]  # type: ignore[list-item]


def _trace(
    fn: Callable[..., Any],
    inputs: tuple[torch.dtype, ...],
    operands: int | None = None,
    zero_dim: tracing.Positions = (),
) -> tuple[Any, tuple[torch.dtype, ...], list[Number], bool]:
    """The function, the dtypes of its results, its numbers, and whether it returns a tuple."""
    if torch.compiler.is_dynamo_compiling():
        from lanefold._programs import under_compile

        text, dtypes, several = under_compile.trace(fn, inputs, operands, zero_dim)
        return text, dtypes, [], several
    function, numbers, several = tracing.trace(fn, inputs, operands, zero_dim)
    return function, function.dtypes, numbers, several


def _trace_combine(
    combine: Callable[..., Any], fields: tuple[torch.dtype, ...], several: bool, identity: Any
) -> tuple[Any, list[Number], Sequence[Number]]:
    function, dtypes, numbers, _ = _trace(combine, fields * 2, len(fields) if several else None)
    if len(dtypes) != len(fields):
        raise ValueError(
            f"combine returns {len(dtypes)} results, but its operands have {len(fields)}"
        )
    if dtypes != fields:
        raise TypeError(f"combine returns {dtypes} for operands of {fields}; cast with .to(dtype)")
    identity = _each(identity, len(fields), "identity")
    for value in identity:
        if not isinstance(value, (int, float)):
            raise TypeError(
                f"identity must be made of Python numbers, but has a {type(value).__name__}"
            )
    return function, numbers, identity


def _check_associative(
    combine: Any, map: Any, numbers: Sequence[Number], identity: Sequence[Number]
) -> None:
    """It runs as the call is traced, so a program that was exported is not tried again."""
    if torch.compiler.is_dynamo_compiling():
        from lanefold._programs import under_compile

        zeros = tuple([bool(x == 0) for x in identity])
        if objection := under_compile.objection(combine, map, zeros):
            raise under_compile.Untraceable(objection)
    elif objection := associativity.objection(combine, map, numbers, (x == 0 for x in identity)):
        raise ValueError(objection)


def _as_text(call: Call) -> tuple[Any, Any, str]:
    """The functions and the identity. Under Dynamo the functions are text already."""
    if torch.compiler.is_dynamo_compiling():
        from lanefold._programs import under_compile

        return call.combine, call.map, under_compile.as_text(call.identity)
    count = call.combine.numbers if call.combine else 0
    return (
        call.combine and dumps(call.combine, call.numbers[:count]),
        call.map and dumps(call.map, call.numbers[count:]),
        json.dumps(call.identity),
    )


def _fold(
    call: Call, operands: Operands, out: Tensors | None, ranks: Ranks | None
) -> Sequence[Tensor]:
    """`ranks` are those of `lanefold.distributed`."""
    if ranks is not None:
        return own.fold_across(ranks, call, call.with_mask(operands))
    outs = None if out is None else tensors_of(out, "out")
    for x in operands.inputs:
        if type(x) is not Tensor and hasattr(x, "device_mesh"):
            if torch.compiler.is_dynamo_compiling():
                from lanefold._programs import under_compile

                raise under_compile.Untraceable("own operators take DTensors outside the graph")
            from lanefold._sharding import dtensors  # which is slow to import

            return dtensors.fold_own(call, operands, outs)
    operands = call.with_mask(operands)
    if not torch.compiler.is_compiling():
        return fold(call, operands, outs)
    tensors = operands.inputs, operands.initial, operands.flags, operands.offsets
    rest = call.dim, call.keepdim, *tensors
    results: Sequence[Tensor]
    if torch.compiler.is_exporting():
        results = ops._traced.text(call.op, *_as_text(call), *rest, **call.options)
    elif torch.compiler.is_dynamo_compiling():
        traced = call.combine, call.map, call.identity
        results = ops._traced.default(call.op, *traced, *rest, **call.options)
    else:
        results = fold(call, operands)
    return [*copied_into(outs, results[: len(outs)]), *results[len(outs) :]] if outs else results


def _compilable(function: _Function) -> _Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        from lanefold._programs import under_compile

        try:
            return function(*args, **kwargs)
        except under_compile.Untraceable as error:
            reasons = error.args
        if reasons:  # With fullgraph=True the call below never runs, so this has to say it.
            torch._dynamo.graph_break(msg=reasons[0])
        return under_compile.eagerly(function, *args, **kwargs)

    return cast(_Function, call)


def _initial(initial: Initial | None, count: int) -> Sequence[Tensor]:
    return () if initial is None else [as_tensor(x) for x in _each(initial, count, "initial")]


@torch_arguments
@_compilable
def scan(
    combine: Callable[[Any, Any], Any],
    xs: Tensors,
    dim: int | None = None,
    *,
    identity: Number | Sequence[Number],
    check_associative: bool = True,
    reverse: bool = False,
    exclusive: bool = False,
    include_initial: bool = False,
    initial: Initial | None = None,
    reset: Tensor | None = None,
    offsets: Tensor | None = None,
    return_state: bool = False,
    out: Tensors | None = None,
    _ranks: Ranks | None = None,
) -> Any:
    """Running results of an associative `combine` along `dim`, shaped as `xs` is.

    `xs` is a tensor, or a tuple of up to 8 that broadcast together. `combine` takes two such
    operands, the earlier one first, and is made of elementwise torch operations. The other keywords
    are those of `ScanOptions`. With `return_state`, this returns ``(results, state)``.

    The first call tries `combine` on sample values, and raises ValueError if grouping changes its
    result. Pass ``check_associative=False`` for one that is associative on your values only.
    """
    inputs, several = tensors_of(xs, "xs"), not isinstance(xs, Tensor)
    function, numbers, identity = _trace_combine(combine, _dtypes(inputs), several, identity)
    if check_associative:
        _check_associative(function, None, numbers, identity)
    if isinstance(dim, (tuple, list)):
        raise TypeError(f"a scan takes one dim, but dim is {dim}")
    options = {}
    if reverse or exclusive or include_initial or return_state:
        options = {
            "reverse": reverse,
            "exclusive": exclusive,
            "include_initial": include_initial,
            "return_state": return_state,
        }
    count = len(inputs)
    call = Call("scan", function, None, numbers, identity, _dims(dim), False, options)
    results = _fold(call, Operands(inputs, _initial(initial, count), reset, offsets), out, _ranks)
    if not several:
        return tuple(results) if return_state else results[0]
    return (tuple(results[:count]), tuple(results[count:])) if return_state else tuple(results)


@torch_arguments
@_compilable
def reduce(
    combine: Callable[[Any, Any], Any],
    xs: Tensors,
    dim: Dims | None = None,
    *,
    identity: Number | Sequence[Number],
    check_associative: bool = True,
    keepdim: bool = False,
    map: Callable[..., Any] | None = None,
    initial: Initial | None = None,
    where: Tensor | None = None,
    ignore_nan: bool = False,
    offsets: Tensor | None = None,
    out: Tensors | None = None,
    _ranks: Ranks | None = None,
) -> Any:
    """The fold of an associative `combine` over `dim`, in row-major order. See `scan`.

    With `map`, what is folded is ``map(*xs)``, which is never stored and may be a tuple. The other
    keywords are those of `InitialSelection`.
    """
    inputs, several = tensors_of(xs, "xs"), not isinstance(xs, Tensor)
    fields, mapping = _dtypes(inputs), None
    map_numbers: list[Number] = []
    if map is not None:
        mapping, fields, map_numbers, several = _trace(map, fields, None, _zero_dim(inputs))
        if len(fields) > MOST_TENSORS:
            raise ValueError(
                f"map returns {len(fields)} results, but may return {MOST_TENSORS} at most"
            )
    function, numbers, identity = _trace_combine(combine, fields, several, identity)
    numbers = numbers + map_numbers
    if check_associative:
        _check_associative(function, mapping, numbers, identity)
    if where is not None and (kind := getattr(where, "dtype", type(where))) != torch.bool:
        raise TypeError(f"where must be a tensor of bool, but is {kind}")
    options = {"ignore_nan": True} if ignore_nan else {}
    call = Call("reduce", function, mapping, numbers, identity, _dims(dim), keepdim, options)
    operands = Operands(inputs, _initial(initial, len(fields)), where, offsets)
    results = _fold(call, operands, out, _ranks)
    return tuple(results) if several else results[0]


@torch_arguments
@_compilable
def map_reduce(
    fn: Callable[..., Any],
    op: str,
    *xs: Tensor,
    dim: Dims | None = None,
    keepdim: bool = False,
    initial: Tensor | Number | None = None,
    where: Tensor | None = None,
    offsets: Tensor | None = None,
    out: Tensors | None = None,
    _ranks: Ranks | None = None,
    **options: Any,
) -> Any:
    """The built-in reduction `op` of ``fn(*xs)``, which is never stored.

    `xs` are up to 8 tensors that broadcast together, and `fn` is made of elementwise torch
    operations. Further keywords are those of ``lanefold.<op>``, such as `dtype` and `ord`.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, but is {op!r}")
    row = reduction(op, dim)
    for name in options if initial is None else [*options, "initial"]:
        if name not in row.keywords:
            raise TypeError(f"{op} takes no keyword {name!r}")
    function, dtypes, numbers, _ = _trace(fn, _dtypes(tensors_of(xs, "xs")), None, _zero_dim(xs))
    if len(dtypes) != 1:
        raise ValueError(f"fn returns {len(dtypes)} results, but {op} takes one")

    options = {name: value for name, value in options.items() if value is not None}
    if "unbiased" in options:
        if "correction" in options:
            raise TypeError("give either unbiased or correction, not both")
        options["correction"] = float(options.pop("unbiased"))
    if out is not None:
        options = row.keywords_for(tensors_of(out, "out"), options)
    call = Call(row.key, None, function, numbers, (), _dims(dim), keepdim, options)
    return row.packed(_fold(call, Operands(xs, _initial(initial, 1), where, offsets), out, _ranks))
