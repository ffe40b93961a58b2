"""Linear recurrences over a vector, u -> gain u + push, which a scan's gradient comes to.

Each solver returns what comes before every position, and the last value of each line or segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lanefold._library import ops
from lanefold._programs.chain_rule import times
from lanefold._programs.transforms import is_batched_or_dual

Matrix = Sequence[Sequence[Tensor]]
Multiply = Callable[[Tensor, Tensor], Tensor]
Solution = tuple[Sequence[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Path:
    """How a scan travels."""

    dim: int  # counted from the end
    reverse: bool
    reset: Tensor | None
    offsets: Tensor | None

    def keywords(self) -> dict[str, object]:
        return {
            "dim": self.dim,
            "reverse": self.reverse,
            "reset": self.reset,
            "offsets": self.offsets,
        }

    def split_first(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first position, which is none if the dim is empty, and the rest."""
        low, high = x.tensor_split([-1 if self.reverse else 1], self.dim)
        return (high, low) if self.reverse else (low, high)

    def back(self) -> "Path":
        """The other way. Its segments begin one place past where these do."""
        reset = self.reset
        if reset is not None:
            first, rest = self.split_first(reset)
            parts = [rest, torch.zeros_like(first)]
            reset = torch.cat(parts[::-1] if self.reverse else parts, self.dim)
        return Path(self.dim, not self.reverse, reset, self.offsets)


def _compose(multiply: Multiply, left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Affine maps of the line or the plane, each as its rows of gains and a push."""
    size = 1 if len(left) == 2 else 2
    composed = []
    for i in range(0, len(right), size + 1):
        for j in range(size + 1):
            terms = [multiply(right[i + k], left[k * (size + 1) + j]) for k in range(size)]
            terms += [right[i + size]] * (j == size)
            composed.append(sum(terms[1:], terms[0]))
    return composed


def _product(multiply: Multiply, a: Tensor, b: Tensor) -> Tensor:
    """Unlike matmul, this keeps its precision under autocast and TF32."""
    product: Tensor = ops.sum(multiply(a[..., None], b[..., None, :, :]), [-2])
    return product


def _by_halves(multiply: Multiply, gain: Tensor, push: Tensor, head: Tensor) -> Tensor:
    """The inclusive scan along dim 0, in linear work, of matrices, columns and flags."""
    if len(push) < 2:
        return push

    def step(at: slice, before: Tensor) -> Tensor:
        return torch.where(head[at], push[at], _product(multiply, gain[at], before) + push[at])

    pairs = len(push) // 2
    left, right = slice(0, 2 * pairs, 2), slice(1, None, 2)
    odd = _by_halves(
        multiply,
        _product(multiply, gain[right], gain[left]),
        step(right, push[left]),
        head[left] | head[right],
    )
    even = torch.cat([push[:1], step(slice(2, None, 2), odd[: len(push) - pairs - 1])])
    return torch.cat([torch.stack([even[:pairs], odd], 1).flatten(0, 1), even[pairs:]])


def _solve_many(
    gain: Matrix, push: Sequence[Tensor], initial: Sequence[Tensor], path: Path, multiply: Multiply
) -> Solution:
    """Each segment's initial value gets a position of its own, ahead of the segment."""
    shape, device = push[0].shape, push[0].device
    length = shape[path.dim]

    def ahead(x: Tensor) -> Tensor:
        x = x.movedim(path.dim, 0)
        return x.flip(0) if path.reverse else x

    def back(x: Tensor) -> Sequence[Tensor]:
        return [
            (f.flip(0) if path.reverse else f).movedim(0, path.dim)
            for f in x.squeeze(-1).unbind(-1)
        ]

    borders = (
        torch.arange(2, device=device) * length if path.offsets is None else path.offsets.long()
    )
    borders = length - borders.flip(0) if path.reverse else borders
    segments = torch.arange(len(borders) - 1, device=device)
    positions = torch.arange(length, device=device)
    places = positions + torch.searchsorted(borders, positions, right=True)
    seeds = [ahead(x.unsqueeze(path.dim) if path.offsets is None else x) for x in initial]

    def placed(x: Tensor, filler: float) -> Tensor:
        return x.new_full((length + len(segments), *x.shape[1:]), filler).index_copy(0, places, x)

    gains = torch.stack(
        [torch.stack([ahead(x.expand(shape)) for x in row], -1) for row in gain], -2
    )
    pushes = placed(torch.stack([ahead(x) for x in push], -1), 0)
    pushes = pushes.index_copy(0, borders[:-1] + segments, torch.stack(seeds, -1))
    reset = push[0].new_zeros((), dtype=torch.bool) if path.reset is None else path.reset
    reset = ahead(reset.expand(shape))[..., None, None]
    scanned = _by_halves(multiply, placed(gains, 0), pushes.unsqueeze(-1), placed(reset, True))
    last = back(scanned[borders[1:] + segments])
    return (
        back(torch.where(reset, 0, scanned[places - 1])),
        [x.squeeze(path.dim) for x in last] if path.offsets is None else last,
    )


def _solve_by_built_in(
    gain: Tensor, push: Tensor, initial: Tensor, path: Path
) -> tuple[Tensor, Tensor]:
    solution: tuple[Tensor, Tensor] = ops.linear_recurrence.state(
        gain, push, initial=initial, exclusive=True, return_state=True, **path.keywords()
    )
    return solution


def _solve_by_composing(
    gain: Matrix,
    push: Sequence[Tensor],
    initial: Sequence[Tensor],
    path: Path,
    scan: Callable[..., Solution],
    multiply: Multiply,
) -> Solution:
    size = len(push)
    # A larger matrix would take more fields than a scan has.
    if size > 2 or any(map(is_batched_or_dual, [*push, *initial])):
        return _solve_many(gain, push, initial, path, multiply)

    def rows(matrix: Sequence[Sequence[object]], column: Sequence[object]) -> list[object]:
        return [x for row, last in zip(matrix, column, strict=True) for x in (*row, last)]

    unit = [[int(i == j) for j in range(size)] for i in range(size)]
    before, last = scan(
        partial(_compose, multiply),
        rows(gain, push),
        identity=rows(unit, [0] * size),
        initial=rows(unit, initial),
        exclusive=True,
        return_state=True,
        check_associative=False,
        **path.keywords(),
    )
    return before[size :: size + 1], last[size :: size + 1]


def solve(
    gain: Matrix,
    push: Sequence[Tensor],
    initial: Sequence[Tensor],
    path: Path,
    scan: Callable[..., Solution],
    careful: bool,
) -> Solution:
    """`push` and `initial` have their full shapes. `scan` is lanefold's."""
    if len(push) > 1:
        return _solve_by_composing(gain, push, initial, path, scan, times if careful else torch.mul)
    operands = gain[0][0], push[0], initial[0]
    before, last = _solve_by_built_in(*operands, path)
    if not careful:
        return [before], [last]

    # The built-in recurrence has quick products, but its grouping never overflows. So what it finds
    # stands wherever that is finite.
    keeps_before, keeps_last = before.isfinite(), last.isfinite()
    if torch.is_grad_enabled():  # No NaN may reach a second derivative from what does not stand.
        finite_gain, finite_push, finite_initial = (x.nan_to_num(0, 0, 0) for x in operands)
        before, last = _solve_by_built_in(finite_gain, finite_push, finite_initial, path)
    [other_before], [other_last] = _solve_by_composing(gain, push, initial, path, scan, times)
    return (
        [torch.where(keeps_before, before, other_before)],
        [torch.where(keeps_last, last, other_last)],
    )
