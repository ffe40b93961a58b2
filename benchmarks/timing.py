"""Times rivals in turns, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

SLOW_CALL = 0.5  # seconds; such a call is timed once


@dataclass(frozen=True)
class Contender:
    call: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    wait: Callable[[], object] | None = None  # for its queued work, if that is not torch's


def _batch(contender: Contender, calls: int, device: torch.device) -> float:
    synchronize = contender.wait or torch.get_device_module(device).synchronize
    with contender.setting():
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            contender.call()
        synchronize()
        return (time.perf_counter() - start) / calls


def race(
    contenders: Mapping[str, Contender], device: torch.device, seconds: float, turns: int = 5
) -> dict[str, float]:
    """Each contender's median seconds for a call, from about `seconds` of calls."""
    calls = {}
    times: dict[str, list[float]] = {}
    for name, contender in contenders.items():
        _batch(contender, 1, device)  # which may compile
        once = _batch(contender, 1, device)
        calls[name] = max(1, round(seconds / turns / once))
        if once > SLOW_CALL:
            times[name] = [once]
    quick = [name for name in contenders if name not in times]
    for name in quick * turns:
        times.setdefault(name, []).append(_batch(contenders[name], calls[name], device))
    return {name: statistics.median(values) for name, values in times.items()}


def print_row(label: object, cells: Iterable[str | float]) -> None:
    print(
        f"{label!s:38}" + "".join(f"{c:>11}" if isinstance(c, str) else f"{c:11.2f}" for c in cells)
    )
