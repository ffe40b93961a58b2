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
    clears: list = field(default_factory=list)  # the bytes of each

    def activate(self):
        native.harness().emulator_configure(self.runtime, self.settings)
        native.divert(native.harness().emulator_start, self.runtime)

    @contextmanager
    def stream(self, number, *, capturing=False):
        """Puts this thread's calls on another stream. A capture runs nothing until `replay`."""
        native.harness().emulator_set_stream(self.runtime, number, capturing)
        try:
            yield
        finally:
            native.harness().emulator_set_stream(self.runtime, 0, False)

    def replay(self):
        """Runs the last capture, whose tensors must still be alive."""
        native.check(native.harness().emulator_replay(self.runtime))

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
    if name is None:
        _active[-1].clears.append(numbers[2])
        return
    if source not in _sources:
        _sources[source] = source.decode()
    _active[-1].launches.append(
        Launch(name.decode(), _sources[source], *numbers[:-1], *numbers[-1].contents)
    )


@functools.cache
def _runtime(platform, executes, cache, torch_minor, *installation):
    paths = bytes(compiler.library()), bytes(cache)
    return native.harness().emulator_create(
        platform.encode(),
        *paths,
        torch_minor,
        native.Installation(*installation),
        executes,
        native.host_compiler,
        _report,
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
    architecture=90,
    nvrtc_patch=0,
    has_driver=True,
):
    """Sends lanefold's calls on CPU tensors to an emulated GPU, and yields it. Blocks nest.

    shrunk: use tiny tiles, so that small inputs reach every level of the tree.
    multiprocessors: what the planner is told, if not an H100's 132 or an Apple GPU's 40.
    forward_progress: without it, a split scan takes three passes.
    executes: if False, launches are only recorded, which suits shapes of any size.
    checks_kernels: if False, there are no known-answer checks, and so none of their launches.
    cache: a folder for compiled kernels. A new one also gives a runtime that has built none.
    architecture: the CUDA device to plan for, such as 75 for sm_75.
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
    cache = cache or compiler.folder() / "kernels"
    runtime = _runtime(
        platform, executes, cache, torch_minor, architecture, nvrtc_patch, has_driver
    )
    _active.append(Gpu(runtime, settings))
    _active[-1].activate()
    try:
        yield _active[-1]
    finally:
        _active.pop()
        if _active:
            _active[-1].activate()
        else:
            native.divert(None, None)
