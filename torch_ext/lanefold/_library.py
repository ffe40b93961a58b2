"""Loads the shared library, which registers ``torch.ops.lanefold``."""

from pathlib import Path

import torch

PATH = Path(__file__).with_name("_native.so")
torch.ops.load_library(PATH)
ops = torch.ops.lanefold


def instruction_set() -> str:
    """The CPU kernels in use: "avx512", "avx2" or "baseline"."""
    name: str = ops._instruction_set()
    return name
