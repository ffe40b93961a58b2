"""From a user's function to typed expressions, once for each distinct tape."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.proxy import TraceError
from torch.utils._python_dispatch import _disable_current_modes

from lanefold._programs.expressions import Expr, Function, Number, constant, widened
from lanefold._programs.recording import Dtypes, Step, Word, record
from lanefold._programs.vocabulary import ALIASES, ARITHMETIC, CASTS, TESTS


@contextmanager
def real_tensors() -> Iterator[None]:
    """Sets aside the caller's modes, such as fake tensors or a default device."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@dataclass(frozen=True)
class _Value:
    """`sample` is what torch would have in its place. A number is typed only by its use."""

    sample: Any
    expr: Expr | None = None
    source: int | None = None  # which number to pass, if it is not compiled in

    def as_(self, dtype: torch.dtype, *, rounds: bool = False) -> Any:
        if self.expr is None and not isinstance(self.sample, Number | Tensor):
            return self.sample
        held = widened(dtype)
        if self.expr is not None:
            expr = self.expr
        elif self.source is None:
            expr = constant(self.sample, held)
        else:
            expr = Expr("number", held, value=self.source)
        return (expr.to(dtype) if rounds else expr).to(held)


def _name_of(target: Any) -> str:
    name: str = target if isinstance(target, str) else target.__name__
    name = name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name
    return ALIASES.get(name, name.removeprefix("special_"))


def _apply(target: Any, args: list[_Value], kwargs: dict[str, _Value]) -> _Value:
    name = _name_of(target)
    samples = [arg.sample for arg in args]
    shown = samples[1] if name == "getattr" else name
    unsupported = TraceError(f"{shown} is not an elementwise operation that lanefold has")
    folds = name in ("maximum", "minimum") and not all(
        isinstance(x.sample, Tensor) for x in [*args, *kwargs.values()][1:2] or [_Value(None)]
    )
    if not (name in ARITHMETIC or name in TESTS or name in CASTS) or folds:
        raise unsupported
    # On empty tensors, torch itself says what the dtype is, and refuses what it would refuse.
    function = getattr(Tensor, target) if isinstance(target, str) else target
    sample = function(*samples, **{key: value.sample for key, value in kwargs.items()})
    if not isinstance(sample, Tensor) or sample.is_complex() or not sample.is_cpu:
        raise unsupported
    dtype = sample.dtype
    if name in CASTS:
        return _Value(sample, args[0].as_(dtype, rounds=True))

    if name == "where" and getattr(function, "__objclass__", None):  # the method: x.where(c, y)
        args[:2] = args[1::-1] if len(args) > 1 else [kwargs.pop("condition"), *args]
    if name in TESTS:
        dtype = torch.result_type(samples[0], [*args, *kwargs.values()][-1].sample)
    conditions = {"where": (0, "condition"), "masked_fill": (1, "mask")}.get(name, ())
    kwargs = {key: value for key, value in kwargs.items() if key not in ("dtype", "device")}

    def operand(key: int | str, value: _Value) -> Any:
        return value.as_(torch.bool if key in conditions else dtype, rounds=name in TESTS)

    try:
        expr = (TESTS.get(name) or ARITHMETIC[name])(
            *(operand(k, value) for k, value in enumerate(args)),
            **{key: operand(key, value) for key, value in kwargs.items()},
        )
    except TypeError as error:
        raise TraceError(f"lanefold's {name} does not take these arguments: {error}") from None
    return _Value(sample, expr)


@real_tensors()
def _build(
    tape: Sequence[Step],
    inputs: Dtypes,
    numbers: Sequence[Number],
    sources: Sequence[int | None],
) -> Function:
    values = [
        _Value(torch.empty(0, dtype=dtype), Expr("input", widened(dtype), value=k))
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

    for target, words, named in tape[:-1]:
        kwargs = {key: read(word) for key, word in named}
        values.append(_apply(target, list(map(read, words)), kwargs))
    results = list(map(read, tape[-1][1]))
    if not results or not all(isinstance(r.sample, Number | Tensor) for r in results):
        raise TraceError("the function must return a value or a tuple of values")
    dtypes = tuple(torch.as_tensor(result.sample).dtype for result in results)
    exprs = tuple(result.as_(dtype) for result, dtype in zip(results, dtypes, strict=True))
    return Function(inputs, exprs, dtypes, len(numbers))


_inferred: dict[object, torch.dtype] = {}


def _infer(tape: tuple[Step, ...], inputs: Dtypes, numbers: list[Number]) -> torch.dtype:
    key = tape, inputs, torch.get_default_dtype()
    if key not in _inferred:
        [_inferred[key]] = _build(tape, inputs, numbers, range(len(numbers))).dtypes
    return _inferred[key]


def literals_of(fn: Any) -> Any:
    return fn.__code__.co_consts if hasattr(fn, "__code__") else ()


def _guess_sources(fn: Any, numbers: Sequence[Number]) -> list[int | None]:
    """None for a literal of the function's own, else the first use of the same variable.

    A wrong guess costs a compile and no more, as each call checks that it still holds.
    """
    captured = []
    if inspect.isfunction(fn):
        captured += [*map(fn.__globals__.get, fn.__code__.co_names), *(fn.__defaults__ or ())]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # it is not yet assigned
                captured.append(cell.cell_contents)

    def source(k: int, number: Number) -> int | None:
        is_literal = any(number is literal for literal in literals_of(fn))
        holders = sum(number is value for value in captured)
        if is_literal != (holders > 0) and holders <= 1:
            return None if is_literal else next(j for j, n in enumerate(numbers) if n is number)
        return k

    return [source(k, number) for k, number in enumerate(numbers)]


@dataclass(frozen=True)
class _Known:
    function: Function
    first_numbers: Sequence[Number]
    sources: Sequence[int | None]

    def stale(self, numbers: Sequence[Number]) -> list[int]:
        return [
            k
            for k, source in enumerate(self.sources)
            if numbers[k] is not (self.first_numbers[k] if source is None else numbers[source])
        ]


_known: dict[object, _Known] = {}


def flattened(fn: Callable[..., Any], operands: int | None) -> Callable[..., Any]:
    """`fn`, or with a count of fields, a function of two operands that are tuples of so many."""
    return fn if operands is None else lambda *x: fn(x[:operands], x[operands:])


def trace(
    fn: Callable[..., Any], inputs: Dtypes, operands: int | None = None
) -> tuple[Function, list[Number], bool]:
    """The function, the numbers to call it with, and whether it returns a tuple."""
    tape, numbers = record(flattened(fn, operands), inputs, _infer)
    key = getattr(fn, "__code__", None), tape, inputs, torch.get_default_dtype()
    known = _known.get(key)
    stale = known.stale(numbers) if known and numbers else []
    if known is None or stale:
        guessed = known.sources if known else _guess_sources(fn, numbers)
        sources = [k if k in stale else source for k, source in enumerate(guessed)]
        function = _build(tape, inputs, numbers, sources)
        known = _known[key] = _Known(function, numbers, sources)
    return known.function, numbers, tape[-1][0]


def trace_anew(
    fn: Callable[..., Any], inputs: Dtypes, literals: Sequence[object]
) -> tuple[Function, list[Number]]:
    """For a function that torch.compile has already traced and guarded."""
    tape, numbers = record(fn, inputs, _infer)
    written = {(type(x), x) for x in literals if isinstance(x, Number)}
    sources = [None if (type(x), x) in written else k for k, x in enumerate(numbers)]
    return _build(tape, inputs, numbers, sources), numbers
