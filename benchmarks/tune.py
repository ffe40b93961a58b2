"""Tries alternatives to the constants of csrc/plan/device.h on a GPU, and prints the winners."""

import argparse
import csv
import itertools
import multiprocessing
import os
import re
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import cases, contenders
from benchmarks.timing import Contender

CUDA = torch.device("cuda")
ALTERNATIVES = [
    *("threads=128,staged_bytes=320", "staged_bytes=100", "resident_threads=1024"),
    *("stream_blocks=2", "fanout=16", "least_fanout=16", "column_bytes=256"),
    *("row_loads=4", "column_loads=4", "costly_trips=1", "unsplit_trips=16", "split_blocks=1056"),
]


def candidates() -> list[cases.Case]:
    """Each monoid and size of element once, and the workloads that are not all host time."""
    floats = "cumsum|cumprod|cummax|logcumsumexp|sum|prod|max|var|logsumexp"
    return [
        *(c for c in cases.sweep(256 << 20, torch.float32) if re.fullmatch(floats, c.op)),
        *(c for c in cases.sweep(256 << 20, torch.bfloat16) if c.op in ("cumsum", "amax", "var")),
        *(c for c in cases.workloads() if torch.Size(c.shape).numel() >= 1 << 16),
    ]


@contextmanager
def tuned(setting: str) -> Iterator[None]:
    pairs = [pair.split("=") for pair in setting.split(",") if pair]
    before = [(name, torch.ops.lanefold._tune(name, int(value))) for name, value in pairs]
    try:
        yield
    finally:
        for name, value in before:
            torch.ops.lanefold._tune(name, value)


def compile_kernels(setting: str, case: cases.Case) -> None:
    """Fills the disk cache. A setting may ask for more than a block can have."""
    layout = case.make_input(torch.device("meta"))
    x = torch.empty_strided(layout.shape, layout.stride(), dtype=case.dtype, device=CUDA)
    with tuned(setting), suppress(RuntimeError):
        contenders.wrapper(case, x).call()


def device_microseconds(contender: Contender, calls: int = 6) -> float:
    """The GPU's time for a call. The calls queue behind a sleep, so the host's does not count."""
    contender.call()
    times: list[float] = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)
        start.record()
        for _ in range(calls):
            contender.call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times)


def shares_of_copy(case: cases.Case, settings: list[str]) -> tuple[float, list[float]]:
    """The time of a copy of as many bytes, and each setting's speed as a share of that copy's."""
    x = case.make_input(CUDA)
    floor = device_microseconds(contenders.floor(case, x))
    shares = []
    for setting in settings:
        try:
            with tuned(setting):
                shares.append(floor / device_microseconds(contenders.wrapper(case, x)))
        except RuntimeError:
            shares.append(0.0)
    return floor, shares


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("settings", nargs="*", default=ALTERNATIVES, help="such as threads=128")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for cases' names")
    parser.add_argument("--csv", type=Path, help="a file for each case's share of a copy's speed")
    args = parser.parse_args()
    settings = ["", *args.settings]
    chosen = [case for case in candidates() if args.only.search(case.name)]

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        # Many settings leave a case's kernels as they were, and in this order find them cached.
        jobs = zip(*itertools.product(settings, chosen), strict=True)
        list(
            tqdm(
                pool.map(compile_kernels, *jobs),
                "compiling",
                len(chosen) * len(settings),
                mininterval=5,
            )
        )

    results = []
    with (args.csv or Path(os.devnull)).open("w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(["case", "dtype", "copy", "default", *args.settings])
        for case in tqdm(chosen, "timing", mininterval=5):
            floor, shares = shares_of_copy(case, settings)
            writer.writerow([case.name, case.dtype, *(f"{n:.2f}" for n in (floor, *shares))])
            results.append(shares)
    for k, setting in enumerate(args.settings, 1):
        gains = {c: s[k] / s[0] for c, s in zip(chosen, results, strict=True) if s[k] > 0}
        if not gains:
            print(f"{setting:40} does not compile")
            continue
        mean = statistics.geometric_mean(gains.values())
        print(
            f"{setting:40} {mean:.3f} times the default, from {min(gains.values()):.2f} to "
            f"{max(gains.values()):.2f}{'  wins' if mean > 1.01 else ''}"
        )


if __name__ == "__main__":
    main()
