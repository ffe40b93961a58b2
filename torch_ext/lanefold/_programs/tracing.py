"""From a user's function to typed expressions, once for each distinct tape."""

import inspect
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lanefold._programs.building import LIMITS, Argument, Dtypes, build
from lanefold._programs.building import Positions as Positions
from lanefold._programs.expressions import Function, Number
from lanefold._programs.recording import record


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


def _passed(arguments: Sequence[Argument], numbers: Sequence[Number]) -> list[Number]:
    return [convert(numbers[source]) for source, convert in arguments]


@dataclass(slots=True)
class _Known:
    function: Function
    arguments: Sequence[Argument]
    sources: Sequence[int | None]
    last_numbers: Sequence[Number]
    # Each number that torch has taken, by its position and its place among the limits.
    taken: set[tuple[int, int]]

    def stale(self, numbers: Sequence[Number]) -> list[int]:
        return [
            k
            for k, source in enumerate(self.sources)
            if numbers[k] is not (self.last_numbers[k] if source is None else numbers[source])
        ]


def _places(numbers: Sequence[Number]) -> set[tuple[int, int]]:
    return set(enumerate(map(partial(bisect, LIMITS), numbers)))


_known: dict[object, _Known] = {}


def flattened(fn: Callable[..., Any], operands: int | None) -> Callable[..., Any]:
    """`fn`, or with a count of fields, a function of two operands that are tuples of so many."""
    return fn if operands is None else lambda *x: fn(x[:operands], x[operands:])


def trace(
    fn: Callable[..., Any], inputs: Dtypes, operands: int | None = None, zero_dim: Positions = ()
) -> tuple[Function, list[Number], bool]:
    """The function, the numbers to call it with, and whether it returns a tuple."""
    tape, numbers = record(flattened(fn, operands), inputs, zero_dim)
    key = getattr(fn, "__code__", None), tape, inputs, zero_dim, torch.get_default_dtype()
    known = _known.get(key)
    stale = known.stale(numbers) if known and numbers else []
    if known is None or stale:
        guessed = known.sources if known else _guess_sources(fn, numbers)
        sources = [k if k in stale else source for k, source in enumerate(guessed)]
        built = build(tape, inputs, zero_dim, numbers, sources)
        known = _known[key] = _Known(*built, sources, numbers, _places(numbers))
    elif numbers != known.last_numbers:
        if not (places := _places(numbers)) <= known.taken:
            build(tape, inputs, zero_dim, numbers, known.sources)  # raises what torch would
            known.taken |= places
        known.last_numbers = numbers
    passed = _passed(known.arguments, numbers) if known.arguments else []
    return known.function, passed, tape[-1][0]


def trace_anew(
    fn: Callable[..., Any], inputs: Dtypes, literals: Sequence[object], zero_dim: Positions = ()
) -> tuple[Function, list[Number]]:
    """For a function that torch.compile has already traced and guarded."""
    tape, numbers = record(fn, inputs, zero_dim)
    written = {(type(x), x) for x in literals if isinstance(x, Number)}
    sources = [None if (type(x), x) in written else k for k, x in enumerate(numbers)]
    function, arguments = build(tape, inputs, zero_dim, numbers, sources)
    return function, _passed(arguments, numbers)
