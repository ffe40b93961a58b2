"""Times calls on 64 elements, where only the fixed cost of a call counts."""

import timeit
from collections.abc import Callable
from functools import partial

import lanefold
import torch

from benchmarks import cases, contenders


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Each call's best short batch, from many rounds over all of them."""
    rounds = [[timeit.timeit(call, number=100) for call in calls.values()] for _ in range(600)]
    return {
        name: min(times) * 1e4 for name, times in zip(calls, zip(*rounds, strict=True), strict=True)
    }


def main() -> None:
    x = torch.rand(8, 8)
    small = [cases.Case(op, op, (8, 8), x.dtype, (1,)) for op in cases.SCANS + cases.REDUCTIONS]
    calls = {case.name: contenders.stock(case, x).call for case in small}
    calls["handed back"] = partial(torch.var, x.to(torch.complex64), dim=1)

    columns = {"stock": microseconds(calls)}  # before anything is registered
    with lanefold.enabled():
        columns["enabled"] = microseconds(calls)
    columns["disabled"] = microseconds(calls)
    columns["lanefold.X"] = microseconds({c.name: contenders.wrapper(c, x).call for c in small})
    print(f"{'microseconds':14}" + "".join(f"{heading:>12}" for heading in columns))
    for name in calls:
        print(f"{name:14}" + "".join(f"{c[name]:12.2f}" for c in columns.values() if name in c))


if __name__ == "__main__":
    main()
