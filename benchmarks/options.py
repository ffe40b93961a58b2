"""Times a scan's options against the plain scan, and the recurrence against its workarounds."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import lanefold
import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan

from benchmarks import cases
from benchmarks.timing import Contender, print_row, race

Shape = tuple[tuple[int, ...], int]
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


def time_options(op: str, shapes: list[Shape], args: argparse.Namespace) -> None:
    for number, (shape, dim) in enumerate(shapes):
        x = cases.Case("", op, shape, torch.float32, (dim,), values="near_one").make_input(
            args.device
        )
        calls = {
            name: Contender(partial(getattr(lanefold, op), x, dim, **options))
            for name, options in options_for(x, dim).items()
        }
        times = race(calls, args.device, args.seconds)
        plain = times.pop("plain")
        if number == 0:
            print_row(f"{op}, times the plain one's", ["plain us", *times])
        print_row(f"{shape} dim {dim}", [plain * 1e6, *(time / plain for time in times.values())])


def time_recurrences(shapes: list[Shape], args: argparse.Namespace) -> None:
    print_row("linear_recurrence", ["us", "of add's", "backward", "x rival", "x backward"])
    gains = []
    for shape, dim in shapes:
        a, b = torch.rand(shape, device=args.device), torch.randn(shape, device=args.device)
        ways: dict[str, tuple[Callable[..., Tensor], Tensor, Tensor]] = {
            "ours": (lanefold.linear_recurrence, a, b)
        }
        steps = min(shape[dim], LOOP_STEPS)
        if (shape, dim) in RECURRENCES and args.rivals:
            ways["loop"] = (python_loop, a.narrow(dim, 0, steps), b.narrow(dim, 0, steps))
            ways["scan"] = (by_associative_scan, a, b)
            torch.testing.assert_close(
                lanefold.linear_recurrence(a, b, dim), by_associative_scan(a, b, dim)
            )
        calls = {name: Contender(partial(f, x, y, dim)) for name, (f, x, y) in ways.items()}
        forward = race(
            {**calls, "add": Contender(partial(torch.add, a, b))}, args.device, args.seconds
        )
        backward = race(
            {name: backward_of(*way, dim) for name, way in ways.items()}, args.device, args.seconds
        )
        cells = [
            forward["ours"] * 1e6,
            forward["ours"] / forward["add"],
            backward["ours"] / forward["add"],
        ]
        if "loop" in ways:
            gains.append(
                [
                    min(t["loop"] * shape[dim] / steps, t["scan"]) / t["ours"]
                    for t in (forward, backward)
                ]
            )
            cells += gains[-1]
        print_row(f"{shape} dim {dim}", cells)
    if gains:
        print_row(
            "geometric mean",
            ["", "", "", *map(statistics.geometric_mean, zip(*gains, strict=True))],
        )


def main() -> None:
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
    args = parser.parse_args()
    large = list(cases.sweep_shapes(math.ceil(args.megabytes * 2**18)).values())
    for op in args.ops:
        time_options(op, large, args)
    time_recurrences(RECURRENCES + large, args)


if __name__ == "__main__":
    main()
