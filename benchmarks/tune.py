"""Tries alternatives to the constants of csrc/plan/device.h on a GPU, and prints the winners."""

import argparse
import re
import statistics
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from benchmarks import cases, contenders, journal, precompile
from benchmarks.tables import csv_rows
from benchmarks.timing import Contender, device_seconds, print_row, race

ALTERNATIVES = [
    *("threads=128,staged_bytes=320", "staged_bytes=100", "resident_threads=1024"),
    *("stream_blocks=2", "fanout=16", "least_fanout=16", "column_bytes=256"),
    *("row_loads=4", "column_loads=4", "costly_trips=1", "unsplit_trips=16", "split_blocks=1056"),
]


def candidates(input_bytes: int) -> list[cases.Case]:
    """Each monoid and size of element once, and the workloads that are not all host time."""
    floats = "cumsum|cumprod|cummax|logcumsumexp|sum|prod|max|var|logsumexp"
    return [
        *(c for c in cases.sweep(input_bytes, torch.float32) if re.fullmatch(floats, c.op)),
        *(c for c in cases.sweep(input_bytes, torch.bfloat16) if c.op in ("cumsum", "amax", "var")),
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


def compile_kernels(case: cases.Case, settings: list[str], device: torch.device) -> None:
    """Fills the disk cache. A setting may ask for more than a block can have."""
    contenders.first_call(case, device)
    for setting in settings:
        with tuned(setting), suppress(RuntimeError):
            contenders.first_call(case, device)


def seconds(contender: Contender, device: torch.device) -> float:
    if device.type == "cuda":
        return device_seconds(contender, calls=6, turns=3)
    return race({"": contender}, device, 0.01)[""]


def shares_of_copy(
    case: cases.Case, settings: list[str], device: torch.device
) -> tuple[float, list[float]]:
    """A copy's time for as many bytes, and the share of its speed by default and by each setting.

    A setting that does not compile has a share of 0.
    """
    x = case.make_input(device)
    floor = seconds(contenders.floor(case, x), device)
    ours = contenders.wrapper(case, x)
    shares = [floor / seconds(ours, device)]
    for setting in settings:
        with tuned(setting):
            try:
                ours.call()
            except RuntimeError:
                shares.append(0.0)
            else:
                shares.append(floor / seconds(ours, device))
    return floor, shares


def print_winners(settings: list[str], results: Collection[list[float]]) -> None:
    for k, setting in enumerate(settings, 1):
        gains = [shares[k] / shares[0] for shares in results if shares[k] > 0]
        if not gains:
            print(f"{setting:40} ran no case")
            continue
        mean = statistics.geometric_mean(gains)
        print(
            f"{setting:40} {mean:.3f} times the default over {len(gains)} cases, from "
            f"{min(gains):.2f} to {max(gains):.2f}{'  wins' if mean > 1.01 else ''}"
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("settings", nargs="*", default=ALTERNATIVES, help="such as threads=128")
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda"))
    parser.add_argument("--megabytes", type=float, default=256, help="of input, for the sweep")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for cases' names")
    parser.add_argument("--csv", type=Path, help="a file for each case's share of a copy's speed")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache of kernels")
    args = parser.parse_args(arguments)
    chosen = {
        f"{case.name} {case.dtype}": case
        for case in candidates(int(args.megabytes * 2**20))
        if args.only.search(case.name)
    }
    if args.compile_only:
        return precompile.in_parallel(
            {n: partial(compile_kernels, c, args.settings, args.device) for n, c in chosen.items()}
        )

    write = csv_rows(args.csv, ["case", "dtype", "copy", "default", *args.settings])

    def time_case(case: cases.Case) -> list[float]:
        floor, shares = shares_of_copy(case, args.settings, args.device)
        write([case.name, str(case.dtype), *(f"{n:.3f}" for n in (floor * 1e6, *shares))])
        print_row(f"{case.name} {case.dtype}", ["default", shares[0], "best", max(shares)])
        return shares

    results = journal.attempt({name: partial(time_case, case) for name, case in chosen.items()})
    print_winners(args.settings, results.values())
    return int(len(results) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
