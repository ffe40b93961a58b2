"""Marks that several files use."""

import sys

import pytest
import torch

from tests.support.backends import BACKENDS


def on(wanted):
    """Narrows a test's `backend` fixture to the back ends that `wanted` accepts."""
    chosen = [backend for backend in BACKENDS if wanted(backend)]
    return pytest.mark.parametrize("backend", chosen, indirect=True, ids=lambda b: b.name)


on_cpu = on(lambda backend: not backend.is_gpu)
on_hardware = on(lambda backend: not backend.emulated)
on_emulators = on(lambda backend: backend.emulated)
on_cuda = on(lambda backend: backend.device == "cuda")
needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="this torch ships no NVRTC")
on_mps = on(lambda backend: backend.device == "mps")
needs_emulator = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
