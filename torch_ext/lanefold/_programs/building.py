"""From a tape to typed expressions. torch itself gives each dtype, and each error."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.fx.proxy import TraceError
from torch.utils._python_dispatch import _disable_current_modes

from lanefold._programs.expressions import Expr, Function, Number, constant, converted, widened
from lanefold._programs.vocabulary import ALIASES, ARITHMETIC, CASTS, JUMPS, TESTS, WITH_NUMBERS

# A function of this many compiles in seconds.
MOST_OPERATIONS = 2000
# A GPU kernel has 4 KB of arguments, which describe the tensors too.
MOST_CAPTURED = 320

# An argument on the tape is the index of a value; the type of the next number, or the dtype of the
# 0-d tensor that held it; or a tuple of one thing that stands for itself.
Word = int | type | torch.dtype | tuple[object]
Step = tuple[Any, tuple[Word, ...], tuple[tuple[str, Word], ...]]

Dtypes = tuple[torch.dtype, ...]
# Which inputs are 0-d. As in torch, those have less say in a result's dtype.
Positions = tuple[int, ...]
# A number that a kernel takes: which of the tape's it is, and what converts that.
Argument = tuple[int, Callable[[Number], Number]]


@contextmanager
def real_tensors() -> Iterator[None]:
    """Sets aside the caller's modes and transforms, such as fake tensors or vmap."""
    vmap_mode = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._ExcludeDispatchKeyGuard(vmap_mode),  # which forbids random numbers
        temporarily_clear_interpreter_stack(),
    ):
        yield


@dataclass(frozen=True)
class _Value:
    """`sample` is what torch would have in its place. A number is typed only by its use."""

    sample: Any
    expr: Expr | None = None
    source: int | None = None  # which number to pass, if it is not compiled in

    @property
    def has_dims(self) -> bool:
        return isinstance(self.sample, Tensor) and self.sample.dim() > 0


def _sample(dtype: torch.dtype, has_dims: bool) -> Tensor:
    return torch.ones((0,) if has_dims else (), dtype=dtype)


def _fitted(dtype: torch.dtype, number: Number) -> Number:
    """It keeps its type where it can, as torch.export saves no list of both ints and floats."""
    if dtype is torch.bool:
        return type(number)(bool(number))
    return number if -(2**63) <= number < 2**63 else converted(number, dtype)


def _saturated(least: int, most: int, number: Number) -> Number:
    return min(max(number, least), most)


def _name_of(target: Any) -> str:
    name: str = target if isinstance(target, str) else target.__name__
    name = name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name
    return ALIASES.get(name, name.removeprefix("special_"))


def _result_sample(target: Any, operands: dict[int | str, _Value]) -> Tensor:
    """Raises what torch would raise, or TraceError if the operation is not in the vocabulary."""
    name = _name_of(target)
    samples = {key: value.sample for key, value in operands.items()}
    shown = samples[1] if name == "getattr" else name
    unsupported = TraceError(f"{shown} is not an elementwise operation that lanefold has")
    other = samples.get(1, samples.get("other"))
    folds = name in ("maximum", "minimum") and not isinstance(other, Tensor)
    if not (name in ARITHMETIC or name in TESTS or name in CASTS) or folds:
        raise unsupported
    # A 0-d sample has an element, which torch would refuse to divide by an integer 0.
    divides = name in ("div", "floor_divide", "remainder", "fmod")
    emptied = divides and not any(value.has_dims for value in operands.values())
    if emptied:
        samples = {key: x.expand(0) if isinstance(x, Tensor) else x for key, x in samples.items()}
    function = getattr(Tensor, target) if isinstance(target, str) else target
    result = function(
        *(x for key, x in samples.items() if isinstance(key, int)),
        **{key: x for key, x in samples.items() if isinstance(key, str)},
    )
    if not isinstance(result, Tensor) or result.is_complex() or not result.is_cpu:
        raise unsupported
    return _sample(result.dtype, result.dim() > 0 and not emptied)


class _Builder:
    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        self._numbers: dict[object, Expr] = {}

    def _number(self, value: _Value, dtype: torch.dtype, saturates: bool) -> Expr:
        convert = partial(_fitted, dtype)
        if saturates:
            convert = partial(_saturated, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if value.source is None:
            literal = value.sample.item() if isinstance(value.sample, Tensor) else value.sample
            return constant(convert(literal), dtype)
        key = value.source, dtype, saturates
        if key not in self._numbers:
            self._numbers[key] = Expr("number", dtype, value=len(self.arguments))
            self.arguments.append((value.source, convert))
        return self._numbers[key]

    def typed(self, value: _Value, dtype: torch.dtype, saturates: bool = False) -> Expr:
        """In what the dtype computes in. An integer that it cannot hold wraps, or `saturates`."""
        return (value.expr or self._number(value, widened(dtype), saturates)).to(widened(dtype))

    def rounded(self, value: _Value, dtype: torch.dtype) -> Expr:
        """As a tensor of its own dtype would hold it, and then one of this."""
        expr = value.expr.to(value.sample.dtype) if value.expr else self.typed(value, dtype)
        if expr.dtype != dtype:
            expr = expr.to(widened(expr.dtype)).to(dtype)
        return expr.to(widened(dtype))

    def apply(self, target: Any, operands: dict[int | str, _Value]) -> _Value:
        """The keys of `operands` are positions, and then keywords."""
        name, sample = _name_of(target), _result_sample(target, operands)
        dtype = sample.dtype
        first = operands.get(0) or operands.get("input") or next(iter(operands.values()))
        if name in CASTS:
            return _Value(sample, self.rounded(first, dtype))

        if target in ("where", Tensor.where):  # the method, x.where(condition, y)
            condition = operands.pop(1, None) or operands.pop("condition")
            operands = {**operands, 0: condition, 1: operands[0]}
        operands = {key: x for key, x in operands.items() if key not in ("dtype", "device")}
        others = [x.sample for x in operands.values() if x is not first]
        if name in TESTS:
            dtype = torch.result_type(first.sample, others[0] if others else first.sample)
        build = TESTS.get(name) or ARITHMETIC[name]
        if not any(isinstance(x, Tensor) for x in others):
            build = WITH_NUMBERS.get(name, build)
        if name == "nan_to_num":
            if not dtype.is_floating_point:
                return first
            build = partial(build, dtype=dtype)

        conditions = {"where": (0, "condition"), "masked_fill": (1, "mask")}.get(name, ())
        divides = name in ("div", "floor_divide")
        jumps = name in JUMPS or (divides and any(isinstance(x, str) for x in others))
        bounds = name in ("clamp", "clamp_max") and not dtype.is_floating_point

        def operand(key: int | str) -> Any:
            value = operands[key]
            if not isinstance(value.sample, Number | Tensor):
                return value.sample
            if key in conditions:
                return self.typed(value, torch.bool)
            if jumps:
                # torch keeps the digits of a divisor that is one number.
                kept = divides and key in (1, "other") and not value.has_dims
                return self.rounded(value, widened(dtype) if kept else dtype)
            is_integer = type(value.sample) is int and dtype != torch.bool
            return self.typed(value, dtype, saturates=bounds and is_integer)

        try:
            expr = build(
                *map(operand, sorted(key for key in operands if isinstance(key, int))),
                **{key: operand(key) for key in operands if isinstance(key, str)},
            )
        except TypeError as error:
            raise TraceError(f"lanefold's {name} does not take these arguments: {error}") from None
        return _Value(sample, expr)


@real_tensors()
def build(
    tape: Sequence[Step],
    inputs: Dtypes,
    zero_dim: Positions,
    numbers: Sequence[Number],
    sources: Sequence[int | None],
) -> tuple[Function, list[Argument]]:
    """`sources` has None for each number to compile in, else which number to pass in its place."""
    if len(tape) - 1 > MOST_OPERATIONS:
        raise TraceError(
            f"the function has {len(tape) - 1} operations, but may have {MOST_OPERATIONS} at most"
        )
    values = [
        _Value(_sample(dtype, k not in zero_dim), Expr("input", widened(dtype), value=k))
        for k, dtype in enumerate(inputs)
    ]
    slots = iter(zip(numbers, sources, strict=True))

    def read(word: Word) -> _Value:
        if isinstance(word, int):
            return values[word]
        if isinstance(word, tuple):
            return _Value(word[0])
        number, source = next(slots)
        return _Value(
            number if isinstance(word, type) else torch.tensor(number, dtype=word), None, source
        )

    builder = _Builder()
    for target, words, named in tape[:-1]:
        # The recorder meets the numbers of keywords first.
        keywords = [(key, read(word)) for key, word in named]
        values.append(builder.apply(target, dict([*enumerate(map(read, words)), *keywords])))
    results = list(map(read, tape[-1][1]))
    if not results or not all(isinstance(r.sample, Number | Tensor) for r in results):
        raise TraceError("the function must return a value or a tuple of values")
    dtypes = tuple(torch.as_tensor(result.sample).dtype for result in results)
    exprs = tuple(map(builder.typed, results, dtypes))
    if (count := len(builder.arguments)) > MOST_CAPTURED:
        raise TraceError(
            f"the function uses {count} captured numbers, but may use {MOST_CAPTURED} at most"
        )
    return Function(inputs, exprs, dtypes, count), builder.arguments


def _limits() -> list[Number]:
    floats = [torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)]
    highest = [0, 1, 2**7 - 1, 2**8 - 1, 2**15 - 1, 2**31 - 1, *floats]
    lowest = [0, 1, -(2**7), -(2**8 - 1), -(2**15), -(2**31), -(2**63), *(-x for x in floats)]
    past = [math.nextafter(x, math.inf) for x in (*highest, -math.inf)]
    return sorted([*lowest, *past, 2**63, 2**64, math.inf])


# torch takes or refuses alike all the numbers from one of these up to the next.
LIMITS = _limits()
