"""The CPU back end runs on torch's own threads, and on threads with little stack."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lanefold
import pytest
import torch
from lanefold._library import PATH

from tests.support.marks import on_cpu
from tests.support.reference import assert_same_bits

ON_A_SMALL_STACK = """
import threading
from concurrent.futures import ThreadPoolExecutor
import lanefold, torch

torch.set_num_threads(3)
x = torch.rand(2, 131072, requires_grad=True)
offsets = torch.tensor([0, 5, 131072])

def calls():
    results = [
        lanefold.cumsum(x[:, :32768], 1),
        lanefold.cumsum(x.flatten(), 0),
        lanefold.cummax(x[:, ::2], 1).values,
        lanefold.var(x.half(), 0),
        lanefold.sum(x, 1, offsets=offsets),
        lanefold.linear_recurrence(x, x, 1),
        lanefold.scan(torch.add, x, 1, identity=0.0),
    ]
    return results, [torch.autograd.grad(y.sum(), x) for y in results]

# Python's own deep work, which is importing and tracing, happens in this first round.
expected = calls()
threading.stack_size(256 << 10)
with ThreadPoolExecutor(1) as pool:
    torch.testing.assert_close(pool.submit(calls).result(), expected, rtol=0, atol=0)
"""


@on_cpu
def test_calls_fit_half_the_stack_that_macos_gives_a_thread(backend):
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", ON_A_SMALL_STACK],
        env={**os.environ, "OMP_STACKSIZE": "128K"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@on_cpu
def test_the_library_names_no_openmp_runtime(backend):
    """If it did, the loader could bind it to another package's."""
    assert re.findall(rb"GOMP_\w+|__kmpc_\w+|omp_get_\w+", PATH.read_bytes()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
def test_a_large_call_starts_torchs_threads():
    torch.set_num_threads(3)
    x = torch.ones(3, 300_000)

    def threads_started():
        before = {*Path("/proc/self/task").iterdir()}
        lanefold.sum(x, 1)
        return len({*Path("/proc/self/task").iterdir()} - before)

    # OpenMP gives a new thread a team of its own.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_started).result() >= 2


@on_cpu
@pytest.mark.parametrize("workers_flush", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_workers_flush_subnormals_as_the_caller_does(backend, dtype, workers_flush):
    x = torch.full((4, 100_000), torch.finfo(dtype).tiny / 4, dtype=dtype)

    def results(threads):
        torch.set_num_threads(threads)
        return [lanefold.sum(x, 1), lanefold.cumsum(x, 1), lanefold.cumsum(x.flatten(), 0)]

    def run():
        # Workers begin in the mode of the thread that starts them.
        torch.set_num_threads(4)
        assert torch.set_flush_denormal(workers_flush)
        before = x * 2
        torch.set_flush_denormal(not workers_flush)
        shared = results(4)
        torch.set_flush_denormal(workers_flush)
        after = x * 2
        torch.set_flush_denormal(not workers_flush)
        return (shared, results(1)), (after, before)

    with ThreadPoolExecutor(1) as pool:
        for found, right in pool.submit(run).result():
            assert_same_bits(found, right)
