"""Times users' own functions: against the built-in operators, eager torch and torch.compile."""

import argparse
import operator
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import lanefold
import torch
from torch import Tensor

from benchmarks import cases
from benchmarks.timing import Contender, print_row, race

Function = Callable[..., Tensor]


def own_cumsum(x: Tensor, dim: int) -> Any:
    return lanefold.scan(operator.add, x, dim, identity=0)


def own_sum(x: Tensor, dim: int) -> Any:
    return lanefold.reduce(operator.add, x, dim, identity=0)


def own_recurrence(a: Tensor, b: Tensor, dim: int) -> Any:
    """It writes the products of the gains too, which the built-in one does not."""
    return lanefold.scan(
        lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), dim, identity=(1.0, 0.0)
    )[1]


MONOIDS: dict[str, tuple[Function, Function, int]] = {
    "cumsum": (own_cumsum, lanefold.cumsum, 1),
    "sum": (own_sum, lanefold.sum, 1),
    "recurrence": (own_recurrence, lanefold.linear_recurrence, 2),
}

# A function, a reduction, and the shapes of the inputs with the dim to fold.
MAPS: dict[str, tuple[Function, str, list[tuple[list[tuple[int, ...]], int]]]] = {
    "distance": (
        lambda p, q: (p - q) ** 2,
        "sum",
        [
            ([(512, 1, 64), (1, 1024, 64)], -1),
            ([(2048, 1, 3), (1, 2048, 3)], -1),
            ([(20000, 768)] * 2, -1),
        ],
    ),
    "masked mean": (
        lambda x, mask: torch.where(mask, x, 0),
        "mean",
        [([(4096, 4000)] * 2, -1), ([(64, 384, 768), (64, 384, 1)], 1)],
    ),
    "absolute max": (
        torch.abs,
        "amax",
        [([(4096, 4000)], -1), ([(4096, 4000)], 0), ([(400_000, 32)], -1)],
    ),
}


def backward(function: Function, xs: list[Tensor]) -> Contender:
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in xs]
    result = function(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    return Contender(
        partial(torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True)
    )


def compare(
    ways: dict[str, Function], xs: list[Tensor], args: argparse.Namespace
) -> list[dict[str, float]]:
    """The times of each way, forward and backward. All must agree with the first."""
    first, *others = (way(*xs) for way in ways.values())
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-3, atol=1e-4 * first.abs().max().item())
    forward = {name: Contender(partial(way, *xs)) for name, way in ways.items()}
    back = {name: backward(way, xs) for name, way in ways.items() if name != "compile"}
    return [race(contenders, args.device, args.seconds) for contenders in (forward, back)]


def time_first_compiles(args: argparse.Namespace) -> None:
    print_row("", ["first s", "small us", "built-in"])
    for name, (own, built_in, count) in MONOIDS.items():
        xs = [torch.rand(64, device=args.device) for _ in range(count)]
        start = time.perf_counter()
        own(*xs, 0).cpu()
        first = time.perf_counter() - start
        calls = {way.__name__: Contender(partial(way, *xs, 0)) for way in (own, built_in)}
        print_row(
            name, [first, *(t * 1e6 for t in race(calls, args.device, args.seconds).values())]
        )


def time_monoids(args: argparse.Namespace) -> None:
    for name, (own, built_in, count) in MONOIDS.items():
        print_row(f"{name}, over the built-in's time", ["us", "forward", "backward"])
        for shape, dim in cases.sweep_shapes(int(args.megabytes * 2**18)).values():
            xs = [torch.rand(shape, device=args.device) for _ in range(count)]
            ways: dict[str, Function] = {
                "built-in": partial(built_in, dim=dim),
                "own": partial(own, dim=dim),
            }
            times = compare(ways, xs, args)
            print_row(
                f"{shape} dim {dim}",
                [times[0]["own"] * 1e6, *(t["own"] / t["built-in"] for t in times)],
            )


def time_map(name: str, shapes: list[tuple[int, ...]], dim: int, args: argparse.Namespace) -> None:
    fn, op, _ = MAPS[name]
    xs = [torch.randn(shape, device=args.device) for shape in shapes]
    if name == "masked mean":
        xs[1] = xs[1] > 0

    def eager(*xs: Tensor) -> Any:
        return getattr(torch, op)(fn(*xs), dim)

    torch.compiler.reset()
    ways: dict[str, Function] = {
        "eager": eager,
        "compile": torch.compile(eager, dynamic=False),
        "own": partial(lanefold.map_reduce, fn, op, dim=dim),
    }
    forward, back = compare(ways, xs, args)
    ratios = [
        forward["eager"] / forward["own"],
        forward["compile"] / forward["own"],
        back["eager"] / back["own"],
    ]
    print_row(f"{shapes[0]} dim {dim}", [forward["own"] * 1e6, *ratios])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.own", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--megabytes", type=float, default=64, help="of each input of a monoid")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender and shape")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["LANEFOLD_CACHE_DIR"]:
        time_first_compiles(args)
        time_monoids(args)
        for name, (_, _, calls) in MAPS.items():
            print_row(name, ["us", "x eager", "x compile", "x backward"])
            for shapes, dim in calls:
                time_map(name, shapes, dim, args)


if __name__ == "__main__":
    main()
