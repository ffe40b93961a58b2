"""Times a scan's options against the plain scan, and the recurrence against its workarounds."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import lanefold
import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan

from benchmarks import cases, journal, precompile
from benchmarks.timing import Contender, print_row, race

Shape = tuple[tuple[int, ...], int]
RECURRENCE = "linear_recurrence"
RECURRENCES: list[Shape] = [
    ((1024, 512), 1),
    ((4, 2048, 512), 1),
    ((8, 256, 4096), 2),
    ((1, 2646000), 1),
]
MEAN_SEGMENT = 64
LOOP_STEPS = 4096  # a longer Python loop is timed on this many steps, and scaled


def options_for(x: Tensor, dim: int) -> dict[str, dict[str, Any]]:
    length = x.shape[dim]
    cuts = torch.rand(max(length // MEAN_SEGMENT, 1), device=x.device, dtype=torch.float32)

    def offsets(shares: Tensor) -> Tensor:
        inner = (shares.sort().values * length).long()
        return torch.cat([inner.new_zeros(1), inner, inner.new_full((1,), length)])

    return {
        "plain": {},
        "reverse": {"reverse": True},
        "exclusive": {"exclusive": True},
        "initial": {"initial": torch.ones_like(x.select(dim, 0))},
        "reset": {"reset": torch.rand_like(x) < 1 / MEAN_SEGMENT},
        "offsets": {"offsets": offsets(cuts)},
        "uneven": {"offsets": offsets(cuts**8)},
    }


def python_loop(a: Tensor, b: Tensor, dim: int) -> Tensor:
    h, steps = torch.zeros_like(b.select(dim, 0)), []
    for gain, bias in zip(a.unbind(dim), b.unbind(dim), strict=True):
        h = torch.addcmul(bias, gain, h)
        steps.append(h)
    return torch.stack(steps, dim)


def by_associative_scan(a: Tensor, b: Tensor, dim: int) -> Tensor:
    def compose(left: Any, right: Any) -> Any:
        return left[0] * right[0], torch.addcmul(right[1], right[0], left[1])

    h: Tensor = associative_scan(compose, (a, b), dim, combine_mode="generic")[1]
    return h


def backward_of(function: Callable[..., Tensor], a: Tensor, b: Tensor, dim: int) -> Contender:
    leaves = a.detach().requires_grad_(), b.detach().requires_grad_()
    h = function(*leaves, dim)
    return Contender(
        partial(torch.autograd.grad, h, leaves, torch.randn_like(h), retain_graph=True)
    )


def option_calls(op: str, shape: Shape, device: torch.device) -> dict[str, Contender]:
    sizes, dim = shape
    x = cases.Case("", op, sizes, torch.float32, (dim,), values="near_one").make_input(device)
    return {
        name: Contender(partial(getattr(lanefold, op), x, dim, **options))
        for name, options in options_for(x, dim).items()
    }


def compile_kernels(op: str, shape: Shape, device: torch.device) -> None:
    if op == RECURRENCE:
        a, b = (torch.empty(shape[0], device=device) for _ in range(2))
        lanefold.linear_recurrence(a, b, shape[1])
        backward_of(lanefold.linear_recurrence, a, b, shape[1]).call()
    else:
        for contender in option_calls(op, shape, device).values():
            contender.call()


def time_options(op: str, shape: Shape, first: bool, args: argparse.Namespace) -> None:
    times = race(option_calls(op, shape, args.device), args.device, args.seconds)
    plain = times.pop("plain")
    if first:
        print_row(f"{op}, times the plain one's", ["plain us", *times])
    print_row(f"{shape[0]} dim {shape[1]}", [plain * 1e6, *(t / plain for t in times.values())])


def time_recurrence(case: Shape, first: bool, args: argparse.Namespace) -> list[float]:
    """Returns the gains over the better rival, forward and backward, if the rivals ran."""
    if first:
        print_row(RECURRENCE, ["us", "of add's", "backward", "x rival", "x backward"])
    shape, dim = case
    a, b = torch.rand(shape, device=args.device), torch.randn(shape, device=args.device)
    ways: dict[str, tuple[Callable[..., Tensor], Tensor, Tensor]] = {
        "ours": (lanefold.linear_recurrence, a, b)
    }
    steps = min(shape[dim], LOOP_STEPS)
    if case in RECURRENCES and args.rivals:
        ways["loop"] = (python_loop, a.narrow(dim, 0, steps), b.narrow(dim, 0, steps))
        ways["scan"] = (by_associative_scan, a, b)
        torch.testing.assert_close(
            lanefold.linear_recurrence(a, b, dim), by_associative_scan(a, b, dim)
        )
    calls = {name: Contender(partial(f, x, y, dim)) for name, (f, x, y) in ways.items()}
    forward = race({**calls, "add": Contender(partial(torch.add, a, b))}, args.device, args.seconds)
    backward = race(
        {name: backward_of(*way, dim) for name, way in ways.items()}, args.device, args.seconds
    )
    gains = [
        min(t["loop"] * shape[dim] / steps, t["scan"]) / t["ours"]
        for t in (forward, backward)
        if "loop" in t
    ]
    of_add = [t["ours"] / forward["add"] for t in (forward, backward)]
    print_row(f"{shape} dim {dim}", [forward["ours"] * 1e6, *of_add, *gains])
    return gains


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--ops", nargs="*", default=["cumsum"], choices=cases.SCANS)
    parser.add_argument(
        "--megabytes", type=float, default=64, help="of input, for the large shapes"
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender and shape")
    parser.add_argument(
        "--rivals",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time a Python loop and associative_scan",
    )
    parser.add_argument("--compile-only", action="store_true", help="fill the cache of kernels")
    args = parser.parse_args()
    large = list(cases.sweep_shapes(math.ceil(args.megabytes * 2**18)).values())
    tables = {**dict.fromkeys(args.ops, large), RECURRENCE: RECURRENCES + large}
    rows = {f"{op} {shape}": (op, shape) for op, shapes in tables.items() for shape in shapes}
    if args.compile_only:
        return precompile.in_parallel(
            {name: partial(compile_kernels, *row, args.device) for name, row in rows.items()}
        )

    def time_row(op: str, shape: Shape) -> list[float]:
        first = shape == tables[op][0]
        if op == RECURRENCE:
            return time_recurrence(shape, first, args)
        time_options(op, shape, first, args)
        return []

    results = journal.attempt({name: partial(time_row, *row) for name, row in rows.items()})
    if gains := [pair for pair in results.values() if pair]:
        means = map(statistics.geometric_mean, zip(*gains, strict=True))
        print_row("geometric mean", ["", "", "", *means])
    return int(len(results) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
