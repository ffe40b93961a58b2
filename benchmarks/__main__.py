"""Times the workloads, the sweep or random calls, checks each result, and prints a table."""

import argparse
import csv
import math
import re
import statistics
from pathlib import Path

import lanefold
import torch
from tqdm import tqdm

from benchmarks import cases, chart, contenders
from benchmarks.timing import race
from benchmarks.verify import verify

RIVALS = ("stock", "compile", "numpy", "cub", "mlx")
PEERS = {"cpu": "numpy", "cuda": "cub", "mps": "mlx"}
# Below this many elements, stock is also timed before the swap-in is ever registered.
SMALL = 1 << 16


def parse() -> argparse.Namespace:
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
    args = parser.parse_args()
    if args.against is None:
        args.against = ["compile", PEERS[args.device.type], "floor"]
    size = int(args.megabytes * 2**20)
    suite = {
        "workloads": cases.workloads(),
        "sweep": cases.sweep(size, getattr(torch, args.dtype)),
        "drawn": cases.drawn(args.count, args.seed, args.least_megabytes * 2**20, size),
    }[args.suite]
    absent = torch.float64 if args.device.type == "mps" else None
    args.cases = [
        case
        for case in suite
        if args.only.search(case.name) and absent not in (case.dtype, case.out_dtype or case.dtype)
    ]
    if not args.cases:
        parser.error(f"no case matches {args.only.pattern!r}")
    return args


def measure(case: cases.Case, names: list[str], args: argparse.Namespace) -> dict[str, float]:
    x = case.make_input(args.device)
    if "lanefold" in names:
        verify(case, x)
    made = {name: contenders.MAKERS[name](case, x) for name in names}
    return race({name: c for name, c in made.items() if c}, args.device, args.seconds)


def ratios(times: dict[str, float]) -> dict[str, float]:
    best = min(times[name] for name in RIVALS if name in times)
    bases = {"x stock": times["stock"], "x best": best, "of floor": times.get("floor", math.nan)}
    return {name: base / times["lanefold"] for name, base in bases.items()}


def main() -> None:
    args = parse()
    names = ["stock", *dict.fromkeys(args.against), "lanefold"]
    hardware = f"{torch.get_num_threads()} threads, {lanefold.instruction_set()}"
    if args.device.type != "cpu":
        hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "MPS"
    print(f"torch {torch.__version__}, {hardware}; times in microseconds")
    untouched = {
        case: measure(case, ["stock"], args)["stock"]
        for case in args.cases
        if math.prod(case.shape) < SMALL
    }

    header = ["case", *names, "x stock", "x best", "of floor"]
    width = max(len(case.name) for case in args.cases)
    print(f"{header[0]:{width}}" + "".join(f"{name:>11}" for name in header[1:]))
    rows: list[list[object]] = [list(header)]
    all_ratios = []
    for case in tqdm(args.cases, leave=False, disable=None):
        times = measure(case, names, args)
        times["stock"] = min(times["stock"], untouched.get(case, math.inf))
        all_ratios.append(ratios(times))
        cells = [f"{times[name] * 1e6:.1f}" if name in times else "-" for name in names]
        cells += ["-" if math.isnan(r) else f"{r:.2f}" for r in all_ratios[-1].values()]
        tqdm.write(f"{case.name:{width}}" + "".join(f"{cell:>11}" for cell in cells))
        rows.append([case.name, *cells])
        if args.csv:
            with args.csv.open("w", newline="") as file:
                csv.writer(file).writerows(rows)

    for name in all_ratios[0]:
        values = [row[name] for row in all_ratios]
        if not math.isnan(values[0]):
            worst = args.cases[values.index(min(values))].name
            mean = statistics.geometric_mean(values)
            print(f"{name}: geometric mean {mean:.2f}, worst {min(values):.2f} ({worst})")
    if args.chart:
        rivals = {
            "Stock torch": "x stock",
            f"The best of {', '.join(n for n in names if n in RIVALS)}": "x best",
        }
        series = {label: [row[name] for row in all_ratios] for label, name in rivals.items()}
        title = (
            f"{args.suite.capitalize()}: torch {torch.__version__.partition('+')[0]}, {hardware}"
        )
        chart.draw(args.chart, title, [case.name for case in args.cases], series)


if __name__ == "__main__":
    main()
