"""Tracing under torch.compile. Importing this imports Dynamo, so nothing else does.

Dynamo cannot follow fx proxies. So the function is applied to empty tensors, which gives Dynamo's
graph its operations and Dynamo's guards all that it reads. The operations are then read back from
that graph, and die there.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg
from torch.fx.proxy import TraceError

from lanefold._programs import associativity
from lanefold._programs.expressions import Number, dumps, loads
from lanefold._programs.tracing import Positions, flattened, literals_of, trace_anew

_found: list[str] = []  # Dynamo compiles one frame at a time
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Untraceable(Exception):
    """The call must run outside the graph, where it either works or says what is wrong."""


@torch.compiler.disable(reason="lanefold cannot put this function in a graph")  # type: ignore[untyped-decorator]
def eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _read_graph(context: Any) -> None:
    def nodes(name: str) -> Any:
        proxies = context.get_local(name).as_proxy()
        return torch.fx.node.map_aggregate(proxies, lambda p: getattr(p, "node", p))

    samples, results = nodes("samples"), nodes("results")
    # A captured number that has varied is symbolic. This guards on its value.
    numbers: dict[Node, Any] = {}

    def specialise(node: Node) -> None:
        example = node.meta.get("example_value")
        if type(example) in _SYMBOLIC:
            numbers[node] = _SYMBOLIC[type(example)](example)
        elif node not in numbers and node not in samples:
            numbers[node] = None
            for source in node.all_input_nodes:
                specialise(source)

    # One that changes a value in place need not be an ancestor of a result.
    applied = set(samples)
    for node in samples[0].graph.nodes:
        if applied.intersection(node.all_input_nodes):
            applied.add(node)
    map_arg((results, [*applied]), specialise)

    def replay(*symbols: Any) -> Any:
        values = dict(zip(samples, symbols, strict=True))
        for node in samples[0].graph.nodes:
            if node not in numbers:
                continue
            if numbers[node] is not None:
                values[node] = numbers[node]
            elif node.op in ("call_function", "call_method"):
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                if node.op == "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    values[node] = node.target(*args, **kwargs)
            else:
                raise TraceError("the function captures a tensor")
        return map_arg(results, values.__getitem__)

    inputs, literals, zero_dim = (
        context.get_local(name).as_python_constant() for name in ("inputs", "literals", "zero_dim")
    )
    try:
        _found[:] = [dumps(*trace_anew(replay, inputs, literals, zero_dim))]
    except TraceError:
        _found[:] = [""]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_found() -> str:
    return _found[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def objection(combine: str, map: str | None, starts_at_zero: tuple[bool, ...]) -> str:
    """That of associativity.py, for functions as `trace` gives them."""
    combining, numbers = loads(combine)
    mapping, more = loads(map) if map else (None, [])
    return associativity.objection(combining, mapping, numbers + more, starts_at_zero)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _json(numbers: tuple[Number, ...]) -> str:
    return json.dumps(numbers)


def as_text(numbers: Sequence[Number]) -> str:
    text: str = _json(tuple([guard_scalar(x) for x in numbers]))
    return text


def trace(
    fn: Callable[..., Any],
    inputs: tuple[torch.dtype, ...],
    operands: int | None,
    zero_dim: Positions,
) -> tuple[str, tuple[torch.dtype, ...], bool]:
    """The function as text, the dtypes of its results, and whether they are a tuple."""
    samples = [
        torch.empty(() if k in zero_dim else 0, dtype=dtype, device="cpu")
        for k, dtype in enumerate(inputs)
    ]
    results = flattened(fn, operands)(*samples)
    literals = [x for x in literals_of(fn) if isinstance(x, (int, float))]  # noqa: F841
    comptime(_read_graph)  # which reads these variables
    if not (text := _last_found()):
        raise Untraceable
    several = isinstance(results, (tuple, list))
    dtypes = [torch.as_tensor(result).dtype for result in (results if several else [results])]
    return text, tuple(dtypes), several
