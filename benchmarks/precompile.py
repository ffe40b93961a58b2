"""Fills the disk cache of kernels from many processes, so that no timed process has to compile."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor

from benchmarks import journal

WORKERS = min(os.cpu_count() or 1, 16)


def in_parallel(first_calls: Mapping[str, Callable[[], None]]) -> int:
    """Makes each call in some worker, and returns an exit status."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        done = journal.attempt({name: pool.submit(f).result for name, f in first_calls.items()})
    return int(len(done) < len(first_calls))
