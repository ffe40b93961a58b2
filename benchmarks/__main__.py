"""Times the workloads, the sweep or random calls, checks each result, and prints a table."""

import argparse
import itertools
import math
import re
import statistics
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import lanefold
import torch

from benchmarks import cases, chart, contenders, journal, precompile
from benchmarks.tables import csv_rows
from benchmarks.timing import apart, race
from benchmarks.verify import verify

RIVALS = ("stock", "compile", "numpy", "cub", "cub.stable", "mlx")
PEERS = {"cpu": ["numpy"], "cuda": ["cub", "cub.stable"], "mps": ["mlx"]}
RATIOS = ("x stock", "x best", "of floor")
# Below this many elements, stock is also timed before the swap-in is ever registered.
SMALL = 1 << 16

# Each contender's seconds by the wall clock, and on CUDA by the device's and the host's too.
Clocks = dict[str, dict[str, float]]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suite", nargs="?", default="workloads", choices=["workloads", "sweep", "drawn"]
    )
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for cases' names")
    parser.add_argument(
        "--against",
        nargs="*",
        choices=[name for name in contenders.MAKERS if name not in ("stock", "lanefold")],
        help="besides stock and the swap-in (default: compile, the device's peer, floor)",
    )
    parser.add_argument(
        "--megabytes", type=float, default=64, help="of input, or the most when drawn"
    )
    parser.add_argument("--least-megabytes", type=float, default=1, help="of a drawn input")
    parser.add_argument("--count", type=int, default=200, help="of drawn calls")
    parser.add_argument("--seed", type=int, default=0, help="for drawn calls")
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=[
            "uint8",
            "int8",
            "int16",
            "int32",
            "int64",
            "float16",
            "bfloat16",
            "float32",
            "float64",
        ],
        help="for the sweep",
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender and case")
    parser.add_argument("--csv", type=Path, help="a file that gets each row as it is measured")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file for the speed-ups")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache of kernels")
    args = parser.parse_args(arguments)
    if args.against is None:
        args.against = ["compile", *PEERS[args.device.type], "floor"]
    size = int(args.megabytes * 2**20)
    suite = {
        "workloads": cases.workloads(),
        "sweep": cases.sweep(size, getattr(torch, args.dtype)),
        "drawn": cases.drawn(args.count, args.seed, args.least_megabytes * 2**20, size),
    }[args.suite]
    absent = torch.float64 if args.device.type == "mps" else None
    args.cases = {
        case.name: case
        for case in suite
        if args.only.search(case.name) and absent not in (case.dtype, case.out_dtype or case.dtype)
    }
    if not args.cases:
        parser.error(f"no case matches {args.only.pattern!r}")
    return args


def measure(case: cases.Case, names: list[str], args: argparse.Namespace) -> Clocks:
    x = case.make_input(args.device)
    if "lanefold" in names:
        verify(case, x)
    made = {name: c for name in names if (c := contenders.MAKERS[name](case, x))}
    wall = race(made, args.device, args.seconds)
    return {"wall": wall, **(apart(made, wall) if x.is_cuda and "lanefold" in names else {})}


def ratios(times: dict[str, float]) -> dict[str, float]:
    best = min((times[name] for name in RIVALS if name in times), default=math.nan)
    bases = times.get("stock", math.nan), best, times.get("floor", math.nan)
    ours = times.get("lanefold", math.nan)
    return {name: base / ours for name, base in zip(RATIOS, bases, strict=True)}


def print_means(results: dict[str, Clocks]) -> None:
    for clock, ratio in itertools.product(("wall", "device", "host"), RATIOS):
        values = {case: ratios(clocks.get(clock, {}))[ratio] for case, clocks in results.items()}
        if known := {case: value for case, value in values.items() if not math.isnan(value)}:
            worst = min(known, key=known.__getitem__)
            mean = statistics.geometric_mean(known.values())
            print(
                f"{ratio}, {clock}: geometric mean {mean:.2f}, worst {known[worst]:.2f} ({worst})"
            )


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    if args.compile_only:
        return precompile.in_parallel(
            {name: partial(contenders.first_call, c, args.device) for name, c in args.cases.items()}
        )
    names = ["stock", *dict.fromkeys(args.against), "lanefold"]
    hardware = f"{torch.get_num_threads()} threads, {lanefold.instruction_set()}"
    if args.device.type != "cpu":
        hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "MPS"
    print(f"torch {torch.__version__}, {hardware}; times in microseconds")
    untouched = {}
    for name, case in args.cases.items():
        if math.prod(case.shape) < SMALL:
            with suppress(RuntimeError):  # The case's own row will report it.
                untouched[name] = measure(case, ["stock"], args)["wall"]["stock"]

    width = max(map(len, ["case", *args.cases]))
    header = ["case", "clock", *names, *RATIOS]
    write = csv_rows(args.csv, header)

    def show(row: list[str]) -> None:
        print(f"{row[0]:{width}}" + "".join(f"{cell:>11}" for cell in row[1:]), flush=True)

    def time_case(name: str) -> Clocks:
        clocks = measure(args.cases[name], names, args)
        clocks["wall"]["stock"] = min(clocks["wall"]["stock"], untouched.get(name, math.inf))
        for clock, times in clocks.items():
            cells = [f"{times[n] * 1e6:.1f}" if n in times else "-" for n in names]
            cells += ["-" if math.isnan(r) else f"{r:.2f}" for r in ratios(times).values()]
            show([name, clock, *cells])
            write([name, clock, *cells])
        return clocks

    show(header)
    results = journal.attempt({name: partial(time_case, name) for name in args.cases})
    print_means(results)
    if len(results) < len(args.cases):
        print(f"The means cover only {len(results)} of {len(args.cases)} cases.")
        return 1
    if args.chart:
        rivals = {
            "Stock torch": "x stock",
            f"The best of {', '.join(n for n in names if n in RIVALS)}": "x best",
        }
        rows = [ratios(clocks["wall"]) for clocks in results.values()]
        series = {label: [row[name] for row in rows] for label, name in rivals.items()}
        title = (
            f"{args.suite.capitalize()}: torch {torch.__version__.partition('+')[0]}, {hardware}"
        )
        chart.draw(args.chart, title, list(results), series)
    return 0


if __name__ == "__main__":
    sys.exit(main())
