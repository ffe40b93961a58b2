"""Runs a workaround beside its replacement."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def compare(
    workaround: Callable[..., Tensor], ours: Callable[..., Tensor], *inputs: Tensor
) -> None:
    """Checks that the two agree, and prints their times."""
    torch.testing.assert_close(ours(*inputs), workaround(*inputs), rtol=1e-4, atol=1e-4)
    for function in (workaround, ours):
        seconds = min(timeit.repeat(partial(function, *inputs), number=1, repeat=5))
        print(f"{function.__name__:24}{seconds * 1e3:8.2f} ms")
