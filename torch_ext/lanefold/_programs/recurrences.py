"""Linear recurrences over a vector, u -> gain u + push, which a scan's gradient comes to.

Each solver returns what comes before every position, and the last value of each line or segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lanefold._library import ops

Matrix = Sequence[Sequence[Tensor]]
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


def _compose(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Affine maps of the plane, each as its two rows of three."""
    products = [right[i] * left[j] + right[i + 1] * left[3 + j] for i in (0, 3) for j in range(3)]
    return [x + right[k] if k % 3 == 2 else x for k, x in enumerate(products)]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Unlike matmul, this keeps its precision under autocast and TF32."""
    product: Tensor = ops.sum(a[..., None] * b[..., None, :, :], [-2])
    return product


def _by_halves(gain: Tensor, push: Tensor, head: Tensor) -> Tensor:
    """The inclusive scan along dim 0, in linear work, of matrices, columns and flags."""
    if len(push) < 2:
        return push

    def step(at: slice, before: Tensor) -> Tensor:
        return torch.where(head[at], push[at], _product(gain[at], before) + push[at])

    pairs = len(push) // 2
    left, right = slice(0, 2 * pairs, 2), slice(1, None, 2)
    odd = _by_halves(
        _product(gain[right], gain[left]), step(right, push[left]), head[left] | head[right]
    )
    even = torch.cat([push[:1], step(slice(2, None, 2), odd[: len(push) - pairs - 1])])
    return torch.cat([torch.stack([even[:pairs], odd], 1).flatten(0, 1), even[pairs:]])


def _solve_many(
    gain: Matrix, push: Sequence[Tensor], initial: Sequence[Tensor], path: Path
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
    scanned = _by_halves(placed(gains, 0), pushes.unsqueeze(-1), placed(reset, True))
    last = back(scanned[borders[1:] + segments])
    return (
        back(torch.where(reset, 0, scanned[places - 1])),
        [x.squeeze(path.dim) for x in last] if path.offsets is None else last,
    )


def solve(
    gain: Matrix,
    push: Sequence[Tensor],
    initial: Sequence[Tensor],
    path: Path,
    scan: Callable[..., Solution],
) -> Solution:
    """`push` and `initial` have their full shapes. `scan` is lanefold's."""
    options = {**path.keywords(), "exclusive": True, "return_state": True}
    if len(push) == 1:
        before, last = ops.linear_recurrence.state(
            gain[0][0], push[0], initial=initial[0], **options
        )
        return [before], [last]
    if len(push) > 2:  # the matrix would take more fields than a scan has
        return _solve_many(gain, push, initial, path)
    rows = *gain[0], push[0], *gain[1], push[1]
    start = 1, 0, initial[0], 0, 1, initial[1]
    before, last = scan(_compose, rows, identity=(1, 0, 0, 0, 1, 0), initial=start, **options)
    return before[2::3], last[2::3]
