"""Writes traced functions as the C++ struct that csrc/monoids/program.h describes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch

from lanefold._programs.expressions import (
    COMPARISONS,
    Expr,
    Function,
    Number,
    constant,
    leaves,
    substitute,
    walk,
    where,
    widened,
)

TYPES = {
    torch.bool: "boolean",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}
_LOGIC = (*COMPARISONS, "where", "maximum", "minimum", "clamp", "relu")
# In rough instructions. Any other operation takes one.
_COSTS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "xlogy"), 30),
    **dict.fromkeys(("logaddexp", "tanh", "sigmoid", "hypot", "div", "inverse_square"), 30),
    **dict.fromkeys(("fmod", "gcd"), 30),
    **dict.fromkeys(("sin", "cos", "atan2", "pow"), 100),
}
_COST_OF_ROUNDING = 20  # to 16 bits
# The kernels have dozens of copies of a function that is inlined. Past the first of these costs the
# CPU calls it instead, and past the second a GPU does. Past the third, it calls its own costly
# operations in turn.
_LONG, _CALLED, _CALLING = 150, 400, 2000
# More numbers than this are read from memory where they are used.
_MOST_HELD = 16
# Each takes a field of the state, and a GPU's shared memory has room for only so many.
MOST_NUMBERS = 16


@dataclass(frozen=True)
class Program:
    source: str
    form: str  # the other members of a plan::Program; see csrc/ops/programs.cpp
    numbers: tuple[int, ...]  # which of a call's numbers it takes


def type_name(dtype: torch.dtype) -> str:
    if dtype not in TYPES:
        raise NotImplementedError(f"lanefold runs no function of yours on {dtype}")
    return TYPES[dtype]


def _word(node: Expr) -> str:
    """See `Math::from_bits`."""
    value = node.value
    if node.dtype == torch.float64:
        [value] = struct.unpack("Q", struct.pack("d", value))
    elif node.dtype.is_floating_point:
        overflows = abs(value) >= 2.0**128 - 2.0**103
        [value] = struct.unpack("I", struct.pack("f", value * math.inf if overflows else value))
    return f"i64({value % 2**64:#x}UL)"


def _cost(node: Expr) -> int:
    rounds = node.op == "to" and node.dtype != widened(node.dtype)
    return _COST_OF_ROUNDING if rounds else _COSTS.get(node.op, 1)


def _math(node: Expr) -> str:
    return f"Math<L, {type_name(node.dtype)}>"


def _function(
    name: str, parameters: str, results: Sequence[Expr], leaf_names: dict[Expr, str]
) -> str:
    names = dict(leaf_names)
    nodes = [node for node in walk(results) if node not in names]
    cost = sum(map(_cost, nodes))
    lines: list[str] = []
    callees: dict[str, str] = {}
    for node in nodes:
        args = ", ".join(names[arg] for arg in node.args)
        if node.op == "constant":
            value = f"{_math(node)}::from_bits({_word(node)})"
        elif node.op in _LOGIC:
            value = f"Logic<L, {type_name(node.args[-1].dtype)}>::{node.op}({args})"
        elif node.op == "detach":
            value = args
        elif cost > _CALLING and _cost(node) > 1:
            callee = f"{name}_{node.op}_{type_name(node.dtype)}"
            callees[callee] = (
                "  template <class L, class... X>\n"
                f"  static LF_CALLED_FN typename {_math(node)}::V {callee}(X... x) {{\n"
                f"    return {_math(node)}::{node.op}(x...);\n  }}\n"
            )
            value = f"{callee}<L>({args})"
        else:
            value = f"{_math(node)}::{node.op}({args})"
        names[node] = f"v{len(lines)}"
        lines.append(f"    const auto {names[node]} = {value};\n")
    kind = "LF_CALLED_FN" if cost > _CALLED else "LF_LONG_FN" if cost > _LONG else "LF_FN"
    return (
        f"{''.join(callees.values())}  template <class L>\n"
        f"  static {kind} Values<L, Fields> {name}({parameters}) {{\n{''.join(lines)}"
        f"    return tuple_of({', '.join(names[result] for result in results)});\n  }}\n"
    )


def _program(
    inputs: Sequence[torch.dtype],
    mapped: Sequence[Expr],
    fields: Sequence[torch.dtype],
    results: int = 0,
    commutes: bool = False,
    identity: Sequence[Expr] = (),
    combined: Sequence[Expr] = (),
) -> Program:
    numbers = leaves(mapped, "number")
    names = {leaf: f"at<{leaf.value}>(x)" for leaf in leaves(mapped, "input")}
    # A 16-bit input needs no rounding to its own dtype.
    names |= {leaf.to(inputs[leaf.value]): name for leaf, name in names.items()}
    held = len(numbers) <= _MOST_HELD
    for k, leaf in enumerate(numbers):
        names[leaf] = f"at<{k}>(n)" if held else f"{_math(leaf)}::from_bits(n[{k}])"
    functions = _function("map", "Values<L, Inputs> x, Values<L, Numbers> n", mapped, names)
    if combined:
        names = {
            leaf: f"at<{leaf.value % len(fields)}>({'ab'[leaf.value // len(fields)]})"
            for leaf in leaves(combined, "input")
        }
        functions += _function("identity", "", identity, {})
        functions += _function(
            "combine", "Values<L, Fields> a, Values<L, Fields> b", combined, names
        )
    dtypes = {*inputs, *(node.dtype for node in walk([*mapped, *combined]))}
    wide = any(dtype.itemsize == 8 for dtype in dtypes)
    types = [[*map(type_name, of)] for of in (inputs, [leaf.dtype for leaf in numbers], fields)]
    source = (
        "struct UserProgram {\n"
        f"  using Inputs = Types<{', '.join(types[0])}>;\n"
        f"  using Numbers = {'Types' if held else 'Table'}<{', '.join(types[1])}>;\n"
        f"  using Fields = Types<{', '.join(types[2])}>;\n"
        f"  LF_CONST int kResults = {results};\n"
        f"  LF_CONST bool kCommutes = {str(commutes).lower()};\n"
        f"  LF_CONST bool kWide = {str(wide).lower()};\n"
        f"{functions}}};\n"
    )
    form = " / ".join([*map(" ".join, types), f"{results} {commutes} {wide}".lower()])
    return Program(source, form, tuple(leaf.value for leaf in numbers))


def rounded(function: Function) -> list[Expr]:
    """A map's results, as the tensors that it stands for would hold them."""
    pairs = zip(function.results, function.dtypes, strict=True)
    return [result.to(dtype).to(widened(dtype)) for result, dtype in pairs]


def map_program(function: Function, for_nan: Number | None) -> Program:
    [value] = rounded(function)
    if for_nan is not None:
        value = where(value("eq", value), value, for_nan)
    return _program(function.inputs, [value], function.dtypes)


def commutes(combine: Function) -> bool:
    count = len(combine.results)

    def swap(leaf: Expr) -> Expr:
        other = (leaf.value + count) % (2 * count) if leaf.op == "input" else leaf.value
        return replace(leaf, value=other)

    return substitute(combine.results, swap) == list(combine.results)


def monoid_program(
    combine: Function,
    map: Function | None,
    identity: Sequence[Number],
    masked: bool,
    ignore_nan: bool,
) -> Program:
    """The numbers of `map` follow those of `combine`, and a mask follows the other inputs.

    The state has two kinds of field besides the user's. Captured numbers come with each element, as
    `combine` has no other argument. The last says whether the state holds any element at all. So
    the identity never meets the user's function, where it might divide 0 by 0.
    """
    count = len(combine.results)
    inputs = [*(map.inputs if map else combine.dtypes), *[torch.bool] * masked]
    values = [Expr("input", widened(dtype), value=k) for k, dtype in enumerate(combine.dtypes)]
    if map:
        values = substitute(
            rounded(map),
            lambda x: replace(x, value=x.value + combine.numbers) if x.op == "number" else x,
        )
    tests = [Expr("input", torch.bool, value=len(inputs) - 1)] * masked
    tests += [x("eq", x) for x in values if ignore_nan and x.dtype.is_floating_point]
    empty = [constant(x, widened(dtype)) for x, dtype in zip(identity, combine.dtypes, strict=True)]
    kept = constant(True, torch.bool)
    if tests:
        kept = reduce(Expr.__and__, tests)
        values = [where(kept, x, otherwise) for x, otherwise in zip(values, empty, strict=True)]

    numbers = leaves(combine.results, "number")
    if len(numbers) > MOST_NUMBERS:
        raise ValueError(
            f"combine uses {len(numbers)} captured numbers, but may use {MOST_NUMBERS} at most"
        )
    fields = [*combine.dtypes, *(number.dtype for number in numbers), torch.bool]
    a, b = (
        [Expr("input", widened(dtype), value=start + k) for k, dtype in enumerate(fields)]
        for start in (0, len(fields))
    )

    def field_for(leaf: Expr) -> Expr:
        if leaf.op == "number":
            return b[count + numbers.index(leaf)]
        return [*a[:count], *b][leaf.value] if leaf.op == "input" else leaf

    both = [*substitute(combine.results, field_for), *b[count:-1]]
    combined = [where(b[-1], where(a[-1], x, b[k]), a[k]) for k, x in enumerate(both)]
    return _program(
        inputs,
        [*values, *numbers, kept],
        fields,
        count,
        commutes(combine),
        [*empty, *(number.like(0) for number in numbers), kept.like(False)],
        [*combined, a[-1] | b[-1]],
    )
