"""Threads, processes, giant shapes and a machine that lacks things."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import lanefold
import pytest
import torch
from torch.utils.data import DataLoader

from tests.emulator import compiler, emulate, native
from tests.support import differential
from tests.support.marks import needs_emulator, on, on_hardware


def python(script, **environment):
    command = [sys.executable, "-c", f"import lanefold, torch\n{script}"]
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result


@on(lambda backend: backend.device == "cpu")
def test_random_calls(backend):
    for number in range(10 if backend.emulated else 3000):
        differential.one_call(number + 10 * backend.is_metal, backend)


@on(lambda backend: backend.name in ("cpu", "cuda"))
def test_threads_call_while_another_flips_the_switch(backend):
    x = backend.put(torch.randint(100, (40, 1000)))
    calls = [
        lambda: x.cumsum(1),
        lambda: x.amax(0),
        lambda: x.float().mean(1).round(),
        lambda: x.argmin(1),
    ]
    expected, done = [call() for call in calls], threading.Event()
    lanefold.enable()

    def flip():
        while not done.is_set():
            lanefold.disable()
            with lanefold.enabled(["cumsum"]):
                lanefold.stats()
            lanefold.enable()

    def work(k):
        return all(torch.equal(calls[k % 4](), expected[k % 4]) for _ in range(300))

    with ThreadPoolExecutor(9) as pool:
        flipper = pool.submit(flip)
        try:
            assert all(pool.map(work, range(8)))
        finally:
            done.set()
        flipper.result()
    assert 0 < lanefold.stats()["cumsum"].served < 600


def _in_a_worker(rows):
    lanefold.reset_stats()
    own = lanefold.reduce(torch.maximum, rows[0], identity=-torch.inf)
    return rows[0].cumsum(0)[-1].item(), own.item(), lanefold.stats()["cumsum"].served


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.slow
def test_forked_workers_of_a_data_loader():
    """The parent's thread pool is running by then, and does not survive the fork."""
    data = torch.ones(4, 200_000)
    with lanefold.enabled():
        data.cumsum(1)
        loader = DataLoader(
            data,
            num_workers=2,
            collate_fn=_in_a_worker,
            multiprocessing_context="fork",
            timeout=100,
        )
        assert list(loader) == [(200_000, 1, 1)] * 4


@pytest.mark.slow
def test_exit_is_clean_with_the_swap_in_on_and_calls_at_exit():
    script = """
import atexit, threading
lanefold.enable()
x = torch.ones(300_000, requires_grad=True)
kept = lanefold.cumprod(x, 0)
worker = threading.Thread(target=lambda: [x.detach().cumsum(0) for _ in range(2000)])
worker.start()
atexit.register(lambda: print(int(x.sum()), int(lanefold.map_reduce(torch.neg, "amax", x))))
"""
    assert python(script).stdout == "300000 -1\n"


@on_hardware
def test_no_memory_left_is_an_error_and_the_next_call_works(backend):
    one = torch.ones(1, device=backend.device)
    for call in (lanefold.cumsum, lanefold.cummax, torch.cumsum):
        with lanefold.enabled(), pytest.raises(RuntimeError, match=r"memory|buffer size"):
            call(one.expand(2**46), 0)
    assert lanefold.cumsum(one.expand(3), 0).tolist() == [1, 2, 3]


@pytest.mark.slow
def test_a_cache_that_is_full_or_no_folder(tmp_path):
    """A limit on the size of files fails a write as a full disk does. The compiler is exempt."""
    (tmp_path / "file").touch()
    script = f"""
import os, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
x = torch.arange(5, dtype=torch.int32)
for fn, name in [(abs, "cache"), (torch.neg, "file")]:
    os.environ["LANEFOLD_CACHE_DIR"] = os.path.join({str(tmp_path)!r}, name)
    print(lanefold.map_reduce(fn, "amin", x).item())
"""
    unlimited = """sh -c 'ulimit -S -f unlimited; exec c++ "$@"' -"""
    assert python(script, CXX=unlimited, PYTHONDONTWRITEBYTECODE="1").stdout == "0\n-4\n"
    assert list((tmp_path / "cache").iterdir()) == []


def test_no_host_compiler_is_an_error_and_the_next_call_works(monkeypatch, tmp_path):
    monkeypatch.setenv("LANEFOLD_CACHE_DIR", str(tmp_path))
    x, out = torch.arange(4, dtype=torch.int16), torch.tensor(7, dtype=torch.int16)
    for command, cause in [
        ("absent", "needs a C\\+\\+ compiler"),
        ("false", "false did not compile"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=cause):  # noqa: PT012
            patch.setenv("CXX", command)
            lanefold.map_reduce(torch.square, "amax", x, out=out)
        assert out == 7
    assert lanefold.map_reduce(torch.square, "amax", x, out=out) == 9


@needs_emulator
@pytest.mark.slow
def test_no_nvrtc_is_an_error_that_names_it(tmp_path):
    arguments = b"libnvrtc.so.0", bytes(compiler.folder()), b"", 90, bytes(tmp_path / "image")
    with pytest.raises(RuntimeError, match=r"libnvrtc\.so\.0: cannot open"):
        native.check(native.harness().emulator_run_nvrtc(*arguments))


@on_hardware
@pytest.mark.slow
def test_more_than_2_to_the_32_elements_of_an_expanded_view(backend):
    row = torch.tensor([1, 3, 2], dtype=torch.uint8, device=backend.device)
    wide = torch.cat([row.new_zeros(4093), row])
    assert lanefold.sum(wide.expand(2**20 + 1, -1)) == 6 * (2**20 + 1)
    assert lanefold.sum(row[:1].expand(2**31 + 5)) == 2**31 + 5
    lines = lanefold.amax(torch.stack([wide, wide.flip(0)])[:, None].expand(2, 2**20 + 1, -1), 0)
    assert lines.numel() > 2**32
    assert lines[-1, -3:].tolist() == lines[2**19, :3].flip(0).tolist() == [1, 3, 2]


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "metal"])
@pytest.mark.parametrize("length", [2**31 + 1, 2**32 + 1, 2**40])
def test_the_planner_takes_giant_views(platform, length):
    x = torch.ones(8, 4).t()[:, None].expand(4, length // 8 + 1, 8)
    with emulate(platform, shrunk=False, executes=False) as gpu:
        lanefold.argmax(x, (1, 2))
        lanefold.var(x)
    for launch in gpu.launches:
        assert "using Index = i64" in launch.source
        assert launch.blocks < 2**31
        assert launch.scratch_bytes < 2**20


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((f"field{k}", ctypes.c_size_t) for k in range(10))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc what is allocated")
def test_a_million_calls_leak_nothing():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    x, leaf, unserved = (
        torch.rand(4, 9),
        torch.rand(9, requires_grad=True),
        torch.zeros(3, dtype=torch.complex64),
    )

    def allocated_after(rounds):
        for k in range(rounds):
            for _ in range(24):
                x.cumsum(1), x.max(0), x.var(), x.sum(0, dtype=torch.float64)
            unserved.var()
            lanefold.cumprod(leaf, 0, initial=2.0).backward(x[0])
            lanefold.map_reduce(lambda x: x * (k + 0.5), "sum", x)  # noqa: B023
            with suppress(IndexError):
                lanefold.sum(x, 5)
        gc.collect()
        info = mallinfo()
        return info.field4 + info.field7, sys.getallocatedblocks()  # mapped, and in use

    with lanefold.enabled():
        before, after = allocated_after(100), allocated_after(10_000)
    # The rarest of these calls, if it leaked one smallest block, would exceed a limit.
    assert after[0] - before[0] < 100_000
    assert after[1] - before[1] < 3000
