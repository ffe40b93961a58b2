"""Numbers as a fraction and an exponent, for values that leave the range on the way to a result.

None of this has a derivative. A zero stops an infinity or a NaN, as a slope of zero must.
"""

import math
from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.chain_rule import times


def widest(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32 if x.is_mps else torch.float64)


def binades(dtype: torch.dtype) -> tuple[float, float]:
    """The exponents of the least and the greatest normal numbers."""
    limits = torch.finfo(dtype)
    return math.log2(limits.tiny), math.log2(limits.max)


def scaled(fraction: Tensor, exponent: Tensor) -> Tensor:
    """fraction x 2^exponent. Two steps span the whole range."""
    if fraction.is_complex():
        return torch.complex(scaled(fraction.real, exponent), scaled(fraction.imag, exponent))
    limit = 2044 if fraction.dtype == torch.float64 else 252
    exponent = exponent.to(fraction.dtype).clamp(-limit, limit)
    half = (exponent / 2).floor()
    return fraction * half.exp2() * (exponent - half).exp2()


def choice(lines: Tensor) -> Tensor | EllipsisType:
    """An index for the lines of a mask. A GPU would have to wait for their count, so takes all."""
    return lines if lines.is_cpu else ...


class Split(NamedTuple):
    """fraction x 2^exponent. The fraction is near 1, unless it is zero or not finite."""

    fraction: Tensor
    exponent: Tensor  # whole numbers, in a real floating dtype

    @staticmethod
    def of(x: Tensor) -> "Split":
        return Split.product(x[None], [0], dtype=widest(x))

    @staticmethod
    def product(x: Tensor, dim: list[int], **options: object) -> "Split":
        """`prod` itself, in which zero times infinity is NaN."""
        fraction, exponent = ops._split_prod(x.detach(), dim, **options)
        return Split(fraction, exponent.real)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Split":
        """Applies a function that only moves elements."""
        return Split(move(self.fraction), move(self.exponent))

    def conj(self) -> "Split":
        return Split(self.fraction.conj(), self.exponent)

    def zeroed(self, mask: Tensor) -> "Split":
        return Split(self.fraction.masked_fill(mask, 0), self.exponent)

    def mended(self, lines: Tensor, sure: "Split") -> "Split":
        """In the lines of a mask, `sure`, which has an entry for each of their `choice`."""

        def mend(own: Tensor, part: Tensor) -> Tensor:
            result = own.clone()
            result[choice(lines)] = part.to(own.dtype)
            return result.where(lines, own)

        return Split(*map(mend, self, sure))

    def shifted(self, exponent: Tensor) -> "Split":
        return Split(self.fraction, self.exponent + exponent)

    def times(self, other: "Split") -> "Split":
        return Split(times(self.fraction, other.fraction), self.exponent + other.exponent)

    def sum(self, dim: int) -> "Split":
        exponents = self.exponent.masked_fill(self.fraction == 0, -torch.inf)
        largest = ops.amax(exponents, [dim], True).nan_to_num(0, 0, 0)
        total = ops.sum(scaled(self.fraction, self.exponent - largest), dim)
        return Split.of(total).shifted(largest.squeeze(dim))

    def power(self, order: float) -> "Split":
        """For a positive fraction. The order's first bits multiply the exponent exactly, or the
        rounding of that product would swamp the fraction's digits.
        """
        digits, binade = math.frexp(order)
        first = math.ldexp(round(digits * 2**11), binade - 11)
        exact = self.exponent * first
        rest = self.exponent * (order - first) + self.fraction.log2() * order
        whole = (exact + rest).round().nan_to_num(0, 0, 0)
        return Split((exact - whole + rest).exp2(), whole)

    def is_outside(self, dtype: torch.dtype) -> Tensor:
        """Where a number is past either end of the normal ones of `dtype`, or close to that."""
        least, greatest = binades(dtype)
        is_far = (self.exponent <= least + 1) | (self.exponent >= greatest - 2)
        return is_far & (self.fraction != 0) & self.fraction.isfinite()

    def rounded(self, dtype: torch.dtype | None = None) -> Tensor:
        return scaled(*self).to(dtype)


def recurrence(
    gains: Tensor, terms: Tensor, exponents: Tensor | None, dim: int = -1, **options: object
) -> Split:
    """`linear_recurrence` of terms x 2^exponents, with no end to its range."""
    weight = None if exponents is None else exponents.to(terms.dtype)
    fraction, exponent = ops._unbounded_recurrence(gains, terms, dim, weight, **options)
    return Split(fraction, exponent.real)
