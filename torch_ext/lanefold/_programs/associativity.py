"""Tries whether `combine` is associative, on samples of mixed signs and sizes.

The user's own values would make a GPU wait, and would say nothing of those in the next call.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from lanefold._programs.building import real_tensors
from lanefold._programs.expressions import Function, Number, leaves, walk
from lanefold._programs.grouping import Operand, Regrouping, Trial, Values

_SAMPLES = 256  # of each of the four kinds in `_draw`
_LARGEST_DIGIT = 12
# How far a trial moves each result, as a share of it. Both cover a constant that was cut short.
_SHAKE, _SHAKE_OF_FLOAT64 = 2.0**-22, 2.0**-32
# A count that is divided by often has a small number added to it.
_SHAKE_WITH_TALLIES = 2.0**-14
_REMEMBERED = 1024  # sets of captured numbers

# Functions that need no more trials, whatever their captured numbers, if the same ones are equal.
_accepted: set[tuple[Function, tuple[int, ...]]] = set()


def _between(low: int, high: int, shape: Sequence[int], random: torch.Generator) -> Tensor:
    return torch.randint(low, high + 1, shape, generator=random)


def _draw(dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """One field of x, y and z, as small digits times powers of two, which every dtype holds.

    The samples that are easiest to read come first, and have many ties. In the third kind the three
    operands have one size, and in the fourth each has its own.
    """
    shape = 3, _SAMPLES
    if dtype == torch.bool:
        return _between(0, 1, (3, 4 * _SAMPLES), random).bool()
    if dtype.is_floating_point:
        powers = -10, 12 if dtype == torch.float16 else 20
    else:
        powers = 0, (torch.iinfo(dtype).max // _LARGEST_DIGIT).bit_length() - 1
    sign = -1 if dtype.is_signed else 0
    few = _between(3 * sign, 3, shape, random)
    digits = _between(_LARGEST_DIGIT * sign, _LARGEST_DIGIT, (3, *shape), random).double()
    samples = [
        few,
        digits[0] / (8 if dtype.is_floating_point else 1),
        digits[1] * _between(*powers, shape[1:], random).double().exp2(),
        digits[2] * _between(*powers, shape, random).double().exp2(),
    ]
    return torch.cat(samples, 1).to(torch.float64 if dtype.is_floating_point else dtype)


class _Probe:
    def __init__(self, combine: Function, numbers: Sequence[Number]) -> None:
        self.combine, self.numbers = combine, numbers
        self.random = torch.Generator().manual_seed(0)
        self.fields = [_draw(dtype, self.random) for dtype in combine.dtypes]
        floats = {node.dtype for node in walk(combine.results) if node.dtype.is_floating_point}
        self.shake = _SHAKE_OF_FLOAT64 if floats == {torch.float64} else _SHAKE
        self.anywhere = self._regroup(self.fields, self.shake)

    def _regroup(self, fields: Sequence[Tensor], shake: float) -> Regrouping:
        operands = [[Values.exact(field[k]) for field in fields] for k in range(3)]
        return Trial(self.random, shake).regroup(self.combine, operands, self.numbers)

    def with_tallies(self, starts_at_zero: Sequence[bool]) -> Iterator[Regrouping]:
        """With counts, then flags, in the fields that look like those.

        Such a field has 0 for its identity, is associative itself, and steers one that is not.
        """
        failing, count = self.anywhere.failing_fields(), len(self.fields)
        read = leaves([self.combine.results[k] for k in failing], "input")
        steering = {leaf.value % count for leaf in read} - failing
        tallies = [k for k in sorted(steering) if starts_at_zero[k]]
        tallies = [k for k in tallies if self.fields[k].dtype != torch.bool]
        for low, high in ((1, _LARGEST_DIGIT), (0, 1)) if tallies else ():
            fields = list(self.fields)
            for k in tallies:
                fields[k] = _between(low, high, fields[k].shape, self.random).to(fields[k].dtype)
            yield self._regroup(fields, _SHAKE_WITH_TALLIES)

    def in_order(self) -> Iterator[Regrouping]:
        """With the fields rising, as an interval's do, then falling, as the two largest do."""
        if len(self.fields) > 1 and len(set(self.combine.dtypes)) == 1:
            rising = torch.stack(self.fields).sort(0).values.unbind()
            yield self._regroup(rising, self.shake)
            yield self._regroup(rising[::-1], self.shake)

    def on_range(self, map: Function) -> Regrouping:
        """With what `map` gives, and with folds of up to 2^12 copies of that."""
        trial = Trial(self.random, self.shake)
        inputs = [_draw(dtype, self.random) for dtype in map.inputs]

        def operand(k: int) -> Operand:
            given = [Values.exact(x[k]) for x in inputs]
            fields = trial.apply(map, given, self.numbers[self.combine.numbers :])
            doublings = _between(-12, 12, inputs[0].shape[1:], self.random)
            for step in range(12):
                doubled = trial.apply(self.combine, [*fields, *fields], self.numbers)
                fields = [
                    Values(
                        torch.where(doublings > step, new.value, old.value),
                        torch.where(doublings > step, new.spoilt, old.spoilt),
                    )
                    for old, new in zip(fields, doubled, strict=True)
                ]
            return fields

        return trial.regroup(self.combine, [operand(k) for k in range(3)], self.numbers)


@lru_cache(_REMEMBERED)
@real_tensors()
def _counterexample(
    combine: Function,
    map: Function | None,
    numbers: tuple[Number, ...],
    starts_at_zero: tuple[bool, ...],
) -> str:
    """Empty if there is none, or none among the values that the fields seem to be meant for."""
    probe = _Probe(combine, numbers)
    if not probe.anywhere.failing_fields():
        return ""
    if map is not None:
        found = probe.on_range(map)
        return found.example() if found.failing_fields() else ""
    with_tallies = [*probe.with_tallies(starts_at_zero)]
    if all(found.failing_fields() for found in (*with_tallies, *probe.in_order())):
        return [*with_tallies, probe.anywhere][0].example()
    return ""


@cache
def _captured(combine: Function) -> dict[int, torch.dtype]:
    """Which of a call's numbers are not compiled in."""
    return {leaf.value: leaf.dtype for leaf in leaves(combine.results, "number")}


@lru_cache(_REMEMBERED)
def _holds_for_any_numbers(
    combine: Function, firsts: tuple[int, ...], starts_at_zero: tuple[bool, ...]
) -> bool:
    """For each captured number, `firsts` has the place among them of the first that equals it."""
    for start, step in ((3, 2), (-2, -3)):
        numbers: list[Number] = [0] * combine.numbers
        for (k, dtype), first in zip(_captured(combine).items(), firsts, strict=True):
            number = (start + step * first) * (0.3 if dtype.is_floating_point else 1)
            numbers[k] = number > 0 if dtype == torch.bool else number
        if _counterexample(combine, None, tuple(numbers), starts_at_zero):
            return False
    return True


@real_tensors()
def holds_on_every_sample(combine: Function, numbers: Sequence[Number]) -> bool:
    return not _Probe(combine, numbers).anywhere.failing_fields()


def objection(
    combine: Function,
    map: Function | None,
    numbers: Sequence[Number],
    starts_at_zero: Iterable[bool],
) -> str:
    """Why `combine` is refused, or nothing. `starts_at_zero` says where the identity is 0."""
    if (combine, ()) in _accepted:  # It captures no number, as most do not.
        return ""
    captured = [numbers[k] for k in _captured(combine)]
    firsts = tuple([captured.index(x) for x in captured])
    if (combine, firsts) in _accepted:
        return ""
    zeros = tuple(starts_at_zero)
    example = _counterexample(combine, None, tuple(numbers[: combine.numbers]), zeros)
    if not example:
        if not captured or _holds_for_any_numbers(combine, firsts, zeros):
            _accepted.add((combine, firsts))
    elif map is not None:
        example = _counterexample(combine, map, tuple(numbers), zeros)
    return example and (
        f"combine is not associative: {example}. For a recurrence such as h = a * h + b, use "
        "lanefold.linear_recurrence. If combine is associative on all the values that you give it, "
        "pass check_associative=False."
    )
