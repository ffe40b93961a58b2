"""Loads the shared library, which registers ``torch.ops.lanefold``."""

from pathlib import Path

import torch

PATH = Path(__file__).with_name("_native.so")
_built_for = PATH.with_name("torch_version.txt").read_text()
if _built_for != str(torch.__version__):
    raise ImportError(
        f"lanefold was built for torch {_built_for}, not {torch.__version__}, so in its source "
        "folder run: pip install --no-build-isolation --no-deps --force-reinstall ."
    )
torch.ops.load_library(PATH)
ops = torch.ops.lanefold


def instruction_set() -> str:
    """The CPU kernels in use: "avx512", "avx2" or "baseline"."""
    name: str = ops._instruction_set()
    return name
