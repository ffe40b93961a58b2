"""The types of arguments and results."""

from collections.abc import Sequence
from typing import NamedTuple, SupportsComplex, SupportsFloat, SupportsIndex, TypedDict

from torch import Tensor

# Besides Python's numbers, these take in NumPy's and 0-d tensors.
Dim = SupportsIndex
Dims = Dim | Sequence[Dim]
Numeric = Tensor | complex | SupportsFloat | SupportsComplex


class ValuesIndices(NamedTuple):
    """Extreme values, and their positions as int64."""

    values: Tensor
    indices: Tensor


class MinMax(NamedTuple):
    min: Tensor
    max: Tensor


class ScanOptions(TypedDict, total=False):
    """The keywords of every scan."""

    axis: Dim | None
    """NumPy's name for `dim`."""
    reverse: bool
    """Travel from the last element to the first."""
    exclusive: bool
    """Leave each element out of its own result."""
    include_initial: bool
    """Begin with the initial value, which makes the result one longer."""
    initial: Numeric | None
    """What comes before the first element: for each line, or with `offsets` for each segment."""
    reset: Tensor | None
    """A mask that broadcasts to the input, true where the scan starts afresh."""
    offsets: Tensor | None
    """The borders of segments, rising from 0 to the length."""


class Selection(TypedDict, total=False):
    """The keywords of every reduction."""

    axis: Dims | None
    """NumPy's name for `dim`."""
    keepdims: bool
    """NumPy's name for `keepdim`."""
    where: Tensor | None
    """A mask that broadcasts to the input, true for the elements that count."""
    ignore_nan: bool
    """Leave out NaN."""
    offsets: Tensor | None
    """The borders of segments, rising from 0 to the length. Each gets a result."""


class InitialSelection(Selection, total=False):
    """Those of a reduction that can begin from a value."""

    initial: Numeric | None
    """One more element, which comes first. It broadcasts to the result."""
