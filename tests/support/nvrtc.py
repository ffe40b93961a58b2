"""Compiles recorded kernels with the NVRTC that torch ships, and reads the machine code."""

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.emulator import compiler, native


@dataclass(frozen=True)
class MachineCode:
    registers: int
    stack_bytes: int
    shared_bytes: int
    cubin: bytes

    @functools.cached_property
    def text(self):
        """This takes as long as compiling does."""
        return _dump(self.cubin, "--dump-sass")


def build(source, architecture, cache=None):
    library = f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}"
    cache = cache or compiler.folder() / "cubins"
    with tempfile.NamedTemporaryFile() as file:
        arguments = (
            library.encode(),
            bytes(cache),
            source.encode(),
            architecture,
            file.name.encode(),
        )
        native.check(native.harness().emulator_run_nvrtc(*arguments))
        return file.read()


def _dump(cubin, option):
    # torch depends on Triton, which carries NVIDIA's disassembler.
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output(
            [tools / "cuobjdump", option, file.name],
            env={**os.environ, "NVDISASM_PATH": str(tools)},
            text=True,
        )


@functools.cache
def machine_code(source, architecture):
    cubin = build(source, architecture)
    usage = re.search(
        r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:0", _dump(cubin, "--dump-resource-usage")
    )
    return MachineCode(*map(int, usage.groups()), cubin)
