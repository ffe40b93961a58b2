"""One shard of a product or a recurrence, as steps h -> gain h + term.

The operators take a carry that is rounded to the dtype of their state. `Steps` finds the lines for
which that will not do, and `Lines` scans those with their exponents apart. Each line is judged on
its own, so its bits do not depend on the batch. A GPU would have to wait for the verdict, so there
every line is doubted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lanefold._broadcasts import summed_to
from lanefold._library import ops
from lanefold._sharding.split import Split, binades, choice, recurrence
from lanefold._sharding.states import accumulator, may_hold

# The binades that the errors of all a line's elements may add up to, with a fraction's digits.
_MARGIN = 96


def since_last_reset(reset: Tensor, dim: int, reverse: bool) -> Tensor:
    """Where an element counts towards the end of its line."""
    later: Tensor = ops.cummax.values(
        reset, dim, reverse=not reverse, exclusive=True, indices=False
    )
    return ~later


@dataclass(frozen=True)
class Course:
    """All of a call but its tensors."""

    dim: int
    reverse: bool
    exclusive: bool
    dtype: torch.dtype  # of the results
    state_dtype: torch.dtype


class Steps:
    """The operands are those of `cumprod`, or of `linear_recurrence`."""

    def __init__(self, course: Course, reset: Tensor | None, *operands: Tensor) -> None:
        self.course, self.reset, self.operands = course, reset, operands
        self.shape, self.device = operands[-1].shape, operands[-1].device
        gains, *terms = (x.detach() for x in operands)
        is_whole = not (gains.is_floating_point() or gains.is_complex())
        if not terms and (
            is_whole or torch.promote_types(gains.dtype, course.dtype) != course.dtype
        ):
            gains = gains.to(course.dtype)  # as `cumprod` does
        elif is_whole or gains.dim() == 0:
            gains = gains.to(self.device, course.state_dtype)
        self.gains, self.terms = gains, next(iter(terms), None)

    def scan(self, carry: Tensor | None, exclusive: bool = False) -> tuple[Tensor, Tensor]:
        """The results and the state, from the operator itself."""
        course = self.course
        op, own = ops.linear_recurrence, {}
        if self.terms is None:
            op, own = ops.cumprod, {"dtype": course.dtype}
        results, state = op.state(
            *self.operands,
            course.dim,
            carry,
            self.reset,
            reverse=course.reverse,
            exclusive=exclusive,
            return_state=True,
            **own,
        )
        return results, state

    @cached_property
    def _counted(self) -> Tensor | None:
        if self.reset is None or self.terms is not None:
            return None
        return since_last_reset(self.reset.expand(self.shape), self.course.dim, self.course.reverse)

    @cached_property
    def product(self) -> Split:
        """That of each line's gains. A product's begins at its last reset."""
        dtype = accumulator(self.gains.dtype if self.terms is not None else self.course.dtype)
        gains = self.gains.expand(self.shape)
        return Split.product(gains, [self.course.dim], where=self._counted, dtype=dtype)

    def slope(self) -> Split:
        """`product` for a gradient, in which a zero stops an infinity or a NaN."""
        if not may_hold(self.product.fraction.isnan()):
            return self.product
        zeros = (self.gains == 0).expand(self.shape)
        return self.product.zeroed(ops.any(zeros, self.course.dim, where=self._counted))

    @cached_property
    def _grows(self) -> Tensor:
        """The lines that have a gain above 1 in size, or NaN."""
        if self.shape.numel() == 0:
            return torch.tensor(False)
        gains = self.gains.view((1,) * (len(self.shape) - self.gains.dim()) + self.gains.shape)
        largest: Tensor = ops.vector_norm(gains, math.inf, [self.course.dim])
        return ~(largest <= 1)

    @cached_property
    def _growth(self) -> Tensor | float:
        """A bound on the binades by which any of a line's gains can raise a number together."""
        if not self._grows.any():
            return 0
        sizes = self.gains.abs().clamp_min_(1).expand(self.shape)
        fraction, exponent = Split.product(sizes, [self.course.dim], dtype=accumulator(sizes.dtype))
        return fraction.log2() + exponent

    def _rise(self) -> Tensor | float:
        """The most binades by which a product's results are above its carry."""
        if not self._grows.any():
            return 0
        logs = self.gains.to(accumulator(self.gains.dtype)).abs().log2_()
        ops.cumsum.out(logs, self.course.dim, reverse=self.course.reverse, out=logs)
        highest: Tensor = ops.amax(logs, [self.course.dim], initial=0)
        return highest

    def _may_count(self, carry: Split, rise: Callable[[], Tensor | float]) -> Tensor:
        """The lines where a carry is out of range, unless it is too small even after a rise."""
        if not carry.fraction.is_cpu:
            return torch.ones_like(carry.fraction, dtype=torch.bool)
        outside = carry.is_outside(self.course.state_dtype)
        if not outside.any():
            return outside
        floor = binades(accumulator(self.course.dtype))[0] - _MARGIN
        return outside & ~(carry.exponent + rise() < floor)

    def doubtful_products(self, carry: Split) -> Tensor:
        """The lines whose results a rounded carry may spoil."""
        return self._may_count(carry, self._rise)

    def doubtful_gradients(self, carry: Split, of_state: Split) -> Tensor:
        """Likewise. Each end meets gains, and the other end or a sum of elements."""
        largest = binades(accumulator(self.course.dtype))[1] + _MARGIN

        def beside(other: Split) -> Callable[[], Tensor]:
            return lambda: other.exponent.clamp_min(largest) + self._growth

        return self._may_count(carry, beside(of_state)) | self._may_count(of_state, beside(carry))

    def bound(self, start: Tensor, from_zero: Tensor | None) -> Tensor:
        """The most that this shard adds to the size of an h, or infinity if that is not known.

        `from_zero` has a recurrence's own results.
        """
        bound = torch.full_like(start.real, 1 if start.is_cpu else math.inf)
        if not start.is_cpu or self.shape.numel() == 0:
            return bound
        if from_zero is not None:
            bound.copy_(ops.vector_norm(from_zero, math.inf, [self.course.dim]))
        return bound.masked_fill_(self._grows, math.inf)

    def _end(
        self,
        terms: Tensor,
        scanned: tuple[Tensor, Tensor],
        careful: Callable[["Lines"], Split],
        may_underflow: Tensor | bool = False,
    ) -> Split:
        """The state of a scan of `terms` from 0, mended where the scan has left the range."""
        results, state = scanned
        end, dim = Split.of(state), self.course.dim
        if results.numel() == 0:
            return end
        doubtful = torch.ones_like(state, dtype=torch.bool)
        if state.is_cpu:
            size = state.abs()
            doubtful ^= may_underflow
            if doubtful.any():
                least = ops.vector_norm(results, -math.inf, [dim]).minimum(size)
                doubtful &= least < torch.finfo(accumulator(results.dtype)).tiny
            if doubtful.any():  # What has underflowed may be too small to show.
                doubtful &= ~(size.log2() - self._growth > binades(state.dtype)[0] + _MARGIN)
            if doubtful.any():
                doubtful &= ops.any(terms, dim)
            doubtful |= ~(size < math.inf)
        return end.mended(doubtful, careful(Lines(self, doubtful))) if may_hold(doubtful) else end

    def total(self, scanned: tuple[Tensor, Tensor]) -> Split:
        """Where a recurrence ends that starts from 0, given its inclusive `scan`."""
        assert self.terms is not None
        return self._end(self.terms, scanned, Lines.total)

    def of_carry(self, g: Tensor, may_underflow: Tensor) -> Split:
        """The gradient of the carry, through this shard's own results."""
        course, gains, reset = self.course, self.gains, self.reset
        op, terms = ops._adjoint, g
        if course.exclusive:  # A result is the h before its element, unless that is a reset.
            op, gains = ops.linear_recurrence, gains.conj()
            terms = g if reset is None else g.masked_fill(reset, 0)
        scanned = op.state(
            gains, terms, course.dim, None, reset, reverse=not course.reverse, return_state=True
        )
        return self._end(terms, scanned, lambda lines: lines.of_carry(g), may_underflow)


class Lines:
    """The chosen lines of some steps, each as a row in the order of travel."""

    def __init__(self, steps: Steps, chosen: Tensor) -> None:
        self.steps, self.course = steps, steps.course
        self.chosen = choice(chosen)
        self.reset = None if steps.reset is None else self._rows(steps.reset, torch.bool)
        self.factors = self._rows(steps.gains)
        self.gains = self._unless_reset(self.factors)

    def _rows(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        rows = x.expand(self.steps.shape).movedim(self.course.dim, -1)[self.chosen]
        return (rows.flip(-1) if self.course.reverse else rows).to(dtype or self.course.state_dtype)

    def put(self, rows: Tensor, into: Tensor) -> Tensor:
        rows = rows.to(into.dtype) if into.is_complex() else rows.real.to(into.dtype)
        into.movedim(self.course.dim, -1)[self.chosen] = (
            rows.flip(-1) if self.course.reverse else rows
        )
        return into

    def _unless_reset(self, rows: Tensor, value: float = 0) -> Tensor:
        return rows if self.reset is None else rows.masked_fill(self.reset, value)

    def _terms(self) -> Tensor:
        """A product has them only at resets."""
        if self.steps.terms is not None:
            return self._rows(self.steps.terms)
        if self.reset is None:
            return torch.zeros_like(self.factors)
        return self.factors.where(self.reset, 0)

    def _from(self, end: Split, gains: Tensor, terms: Tensor, reverse: bool = False) -> Split:
        """A recurrence that starts from `end`, which is its first result."""

        def padded(edge: Tensor, rows: Tensor) -> Tensor:
            pair = [edge.to(rows.dtype)[..., None], rows]
            return torch.cat(pair[::-1] if reverse else pair, -1)

        fraction, exponent = end.map(lambda x: x[self.chosen])
        return recurrence(
            padded(torch.zeros_like(fraction), gains),
            padded(fraction, terms),
            padded(exponent, terms.new_zeros(()).expand(terms.shape)),
            reverse=reverse,
        )

    def _before(self, states: Split) -> Split:
        """Of the carry and each h, the one that each gain multiplies."""
        fraction, exponent = states.map(lambda x: x[..., :-1])
        identity = float(self.steps.terms is None)
        return Split(self._unless_reset(fraction, identity), self._unless_reset(exponent))

    def _adjoint(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """The gains and terms of a recurrence from the other end. Its results are the gradients of
        the carry and of each h.
        """
        g, pad = self._rows(g), torch.constant_pad_nd
        terms = pad(self._unless_reset(g), (0, 1)) if self.course.exclusive else pad(g, (1, 0))
        return pad(self.gains.conj(), (0, 1), 1), terms

    def total(self) -> Split:
        return recurrence(self.gains, self._terms(), None).map(lambda x: x[..., -1])

    def of_carry(self, g: Tensor) -> Split:
        return recurrence(*self._adjoint(g), None, reverse=True).map(lambda x: x[..., 0])

    def products(self, carry: Split) -> Tensor:
        states = self._from(carry, self.gains, self._terms())
        shown = self._before(states) if self.course.exclusive else states.map(lambda x: x[..., 1:])
        # There a zero stops everything. A result keeps its sign, and any NaN.
        factors = self.factors
        zeros = ops.cumprod(
            factors.sgn().where(factors.isfinite(), factors),
            -1,
            carry.fraction[self.chosen].to(factors.dtype),
            self.reset,
            exclusive=self.course.exclusive,
        )
        return shown.rounded().where(shown.fraction != 0, zeros)

    def gradients(
        self, g: Tensor, carry: Split, of_state: Split, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """Those of the operands that are wanted, in their shapes."""
        of_h = self._from(of_state, *self._adjoint(g), reverse=True).map(lambda x: x[..., 1:-1])
        found = []
        for k, x in enumerate(self.steps.operands):
            if not wanted[k]:
                continue
            rows = of_h
            if k == 0:
                rows = of_h.times(self._before(self._from(carry, self.gains, self._terms())).conj())
            wide = accumulator(torch.promote_types(x.dtype, self.course.dtype))
            whole = g.new_zeros(g.shape, dtype=wide if x.is_complex() else wide.to_real())
            found.append(summed_to(self.put(rows.rounded(), whole), x.shape).to(x.device))
        return found
