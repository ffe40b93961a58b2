"""Runs the GPU path on CPU tensors: the real planner, kernel source and runtime, with no GPU."""

import functools
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.emulator import compiler, native


@dataclass(frozen=True)
class Launch:
    name: str
    source: str = field(repr=False)
    blocks: int
    threads: int
    scratch_bytes: int
    # See `Traffic` in memory.h. These are 0 unless traffic is counted.
    bytes: int
    sectors: int
    moved: int
    shared_requests: int
    bank_conflicts: int
    barriers: int

    def constant(self, name):
        """A constant of the kernel's configuration, such as "Schedule", as it is written."""
        return re.search(rf"struct Config {{.*? k{name} = (\w+);", self.source, re.DOTALL)[1]


@dataclass
class Gpu:
    runtime: int
    settings: native.Settings
    launches: list = field(default_factory=list)

    def activate(self):
        native.harness().emulator_configure(self.runtime, self.settings)
        native.divert(self.runtime)

    def run_source(self, source, name, blocks, threads, tensors, scratch=None, bare=False):
        """Runs a kernel on dense tensors. It may write the second to the fourth, and scratch."""
        buffers = native.Buffers()
        for slot, t in [*enumerate(tensors), *([] if scratch is None else [(-1, scratch)])]:
            buffers[slot] = (t.data_ptr(), t.nbytes, t.data_ptr())
        native.check(
            native.harness().emulator_run_source(
                self.runtime, source.encode(), name.encode(), blocks, threads, buffers, bare
            )
        )


TORCH_MINOR = int(torch.__version__.split(".")[1])
_active = []
_sources = {}  # so that the launches of one kernel share one copy


@native.Report
def _report(name, source, *numbers):
    if source not in _sources:
        _sources[source] = source.decode()
    _active[-1].launches.append(
        Launch(name.decode(), _sources[source], *numbers[:-1], *numbers[-1].contents)
    )


@functools.cache
def _runtime(platform, executes, cache, torch_minor):
    paths = bytes(compiler.library()), bytes(cache)
    return native.harness().emulator_create(
        platform.encode(), *paths, torch_minor, executes, native.host_compiler, _report
    )


@contextmanager
def emulate(
    platform,
    *,
    seed=0,
    shrunk=True,
    resident_blocks=3,
    multiprocessors=0,
    forward_progress=True,
    counts_traffic=False,
    executes=True,
    checks_kernels=True,
    cache=None,
    torch_minor=TORCH_MINOR,
):
    """Sends lanefold's calls on CPU tensors to an emulated GPU, and yields it. Blocks nest.

    shrunk: use tiny tiles, so that small inputs reach every level of the tree.
    multiprocessors: what the planner is told, if not an H100's 132 or an Apple GPU's 40.
    forward_progress: without it, a split scan takes three passes.
    executes: if False, launches are only recorded, which suits shapes of any size.
    checks_kernels: if False, Metal skips its known-answer checks, and so their launches.
    cache: a folder for compiled kernels. A new one also gives a runtime that has built none.
    """
    if platform not in ("cuda", "metal"):
        raise ValueError(f"there is no emulator for {platform!r}")
    settings = native.Settings(
        seed,
        resident_blocks,
        multiprocessors,
        shrunk,
        forward_progress,
        counts_traffic,
        checks_kernels,
    )
    runtime = _runtime(platform, executes, cache or compiler.folder() / "kernels", torch_minor)
    _active.append(Gpu(runtime, settings))
    _active[-1].activate()
    try:
        yield _active[-1]
    finally:
        _active.pop()
        if _active:
            _active[-1].activate()
        else:
            native.divert(None)
