"""The emulator's tests of lanefold.h and the collectives, built with nvcc and run on a CUDA GPU."""

import ctypes
import re
import subprocess
from contextlib import nullcontext

import pytest
import torch

from tests.gpu import test_collectives, test_header
from tests.support.marks import on_cuda

pytestmark = on_cuda

LAUNCHER = """
extern "C" int launch(int blocks, int threads, void** arguments) {
  return cudaLaunchKernel((const void*)NAME, blocks, threads, arguments, 0, nullptr);
}
"""


class RealGpu:
    """Has the emulator's `run_source`."""

    def __init__(self, folder):
        self.folder, self.libraries = folder, {}

    def build(self, source, name):
        if source not in self.libraries:
            path = self.folder / f"{len(self.libraries)}.cu"
            path.write_text(source + LAUNCHER.replace("NAME", name))
            flags = ["-arch=native", "-shared", "-Xcompiler=-fPIC"]
            subprocess.run(["nvcc", *flags, path, "-o", path.with_suffix(".so")], check=True)
            self.libraries[source] = ctypes.CDLL(str(path.with_suffix(".so")))
        return self.libraries[source]

    def run_source(self, source, name, blocks, threads, tensors, bare=False):
        library = self.build(source if bare else test_header.HEADER + source, name)
        parameters = re.search(rf"\b{name}\((.*?)\) {{", source, re.DOTALL)[1].split(",")
        copies = [tensor.cuda() for tensor in tensors]
        # A parameter that has no tensor gets a null pointer.
        addresses = torch.tensor([copy.data_ptr() for copy in copies] + [0] * len(parameters))
        values = [addresses[k] if "*" in text else tensors[k] for k, text in enumerate(parameters)]
        arguments = (ctypes.c_void_p * len(values))(*(value.data_ptr() for value in values))
        assert library.launch(blocks, threads, arguments) == 0
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)


@pytest.fixture(autouse=True)
def _real_gpu(backend, monkeypatch, tmp_path):
    for module in (test_header, test_collectives):
        monkeypatch.setattr(module, "emulate", lambda platform: nullcontext(RealGpu(tmp_path)))


def test_warps():
    test_header.test_warps("cuda")


@pytest.mark.parametrize(("threads", "items"), [(7, 1), (77, 3), (256, 2)])
def test_blocks(threads, items):
    test_header.test_blocks("cuda", threads, items)


def test_built_in_monoids():
    test_header.test_built_in_monoids("cuda")


@pytest.mark.parametrize("columns", [5, 1000])
def test_layer_norm(columns):
    test_header.test_layer_norm(columns)


@pytest.mark.parametrize(("laws", "team", "stride"), [("0", 8, 2), ("kMonotone", 256, 1)])
def test_order(laws, team, stride):
    test_collectives.test_order(laws, team, stride)
