"""The way back from a broadcast, for the gradients that are written in Python."""

from collections.abc import Sequence

from torch import Tensor

from lanefold._library import ops


def summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of a tensor that was broadcast. Autograd's own sum depends on the threads."""
    padded = (1,) * (x.dim() - len(shape)) + tuple(shape)
    dims = [d for d, size in enumerate(x.shape) if padded[d] != size]
    return (ops.sum(x, dims) if dims else x).reshape(shape)
