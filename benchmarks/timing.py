"""Times rivals in turns, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Contender:
    call: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext


def _batch(contender: Contender, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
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
    for name, contender in contenders.items():
        _batch(contender, 1, device)  # which may compile
        calls[name] = max(1, round(seconds / turns / _batch(contender, 1, device)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            times[name].append(_batch(contender, calls[name], device))
    return {name: statistics.median(values) for name, values in times.items()}
