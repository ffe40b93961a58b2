"""The tables that ``python -m lanefold run`` prints."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lanefold

MOST_COMPARED = 10
# A call's fixed cost, as a number of elements.
OVERHEAD = 2000


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def calls(stats: dict[str, lanefold.OpStats]) -> str:
    if not stats:
        return "\nlanefold: the program made no call that lanefold could serve"
    rows: list[Sequence[object]] = [("operator", "calls", "served", "handed back", "why")]
    for op, counts in stats.items():
        back = sum(counts.handed_back.values())
        why = ", ".join(f"{reason} ({count})" for reason, count in counts.handed_back.items())
        rows.append((op, counts.served + back, counts.served, back, why))
    return "\n" + _table(rows)


@dataclass(frozen=True)
class Sample:
    """One call of some shape, with the input that it had, and how many were like it."""

    op: str
    arguments: tuple[Any, ...]
    device: str
    calls: int

    def replay(self) -> Callable[[], tuple[Tensor, ...]]:
        name, _, overload = self.op.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        x = self.arguments[0]
        whole = x.as_strided([x.untyped_storage().size() // x.itemsize], [1])
        x = whole.to(self.device).as_strided(x.shape, x.stride())
        names = (argument.name for argument in op._schema.arguments[1:])
        keywords = dict(zip(names, self.arguments[1:], strict=True))

        def call() -> tuple[Tensor, ...]:
            result = op(x, **keywords)
            return (result,) if isinstance(result, Tensor) else result

        return call

    def __str__(self) -> str:
        x = self.arguments[0]
        rest = ", ".join(str(value) for value in self.arguments[1:] if value is not None)
        dtype = str(x.dtype).removeprefix("torch.")
        return f"{self.op.removeprefix('aten::')}({dtype}{list(x.shape)}{rest and ', '}{rest})"


def _seconds(call: Callable[[], object], device: str) -> float:
    """The median of five batches of calls, which take about 0.05 s in all."""
    synchronize = torch.get_device_module(torch.device(device)).synchronize

    def batch(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, round(0.01 / batch(1)))
    return statistics.median(batch(count) for _ in range(5))


def _difference(ours: Tensor, stock: Tensor) -> float:
    """The largest, relative to the largest finite result."""
    a, b = (
        x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (ours, stock)
    )
    if b.numel() == 0:
        return 0.0
    gaps = (
        (a - b).abs().nan_to_num(torch.inf, torch.inf).where((a != b) & ~(a.isnan() & b.isnan()), 0)
    )
    return float(gaps.max()) / (float(b.abs().nan_to_num(0, 0).max()) or 1)


def comparison(records: list[tuple[str, tuple[Any, ...], str, int]]) -> str:
    samples = [Sample(*record) for record in records]
    if not samples:
        return ""
    samples.sort(key=lambda s: s.calls * (s.arguments[0].numel() + OVERHEAD), reverse=True)
    rows: list[Sequence[object]] = [
        ("call", "device", "calls", "stock", "lanefold", "speed-up", "difference")
    ]
    saved = largest = 0.0
    for sample in samples[:MOST_COMPARED]:
        call = sample.replay()
        expected, stock = call(), _seconds(call, sample.device)
        with lanefold.enabled():
            results, ours = call(), _seconds(call, sample.device)
        difference = max(map(_difference, results, expected))
        saved += sample.calls * (stock - ours)
        largest = max(largest, difference)
        times = (f"{1e6 * seconds:.1f} us" for seconds in (stock, ours))
        figures = *times, f"{stock / ours:.2f}x", f"{difference:.1e}"
        rows.append((sample, sample.device, sample.calls, *figures))
    verdict = f"{1e3 * abs(saved):.1f} ms {'less' if saved >= 0 else 'more'}"
    return (
        f"\n{_table(rows)}\n\nThese calls take {verdict} with lanefold. "
        f"The largest difference is {largest:.1e} of a call's largest result."
    )
