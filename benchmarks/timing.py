"""Times rivals in turns, so that a slow spell of the machine falls on all of them."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

SLOW_CALL = 0.5  # seconds; such a call is timed once
ALL_DEVICE = 0.01  # seconds; the host has no share to speak of in such a call
QUEUED_CALLS = 20  # which fit in the GPU's queue, so that the host does not wait


@dataclass(frozen=True)
class Contender:
    call: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    wait: Callable[[], object] | None = None  # for its queued work, if that is not torch's
    capturable: bool = True  # in a CUDA graph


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


def _queued(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        contender.call()
    return (time.perf_counter() - start) / calls


def host_seconds(contender: Contender, calls: int, turns: int = 5) -> float:
    """The time that the host takes to queue a call, while the GPU does not hold it up."""
    times = []
    with contender.setting():
        for _ in range(turns):
            torch.cuda.synchronize()
            times.append(_queued(contender, calls))
    return statistics.median(times)


def device_seconds(contender: Contender, calls: int, turns: int = 5) -> float:
    """The GPU's time for a call, from replays of a graph, in which the host plays no part."""
    graph = torch.cuda.CUDAGraph()
    with contender.setting():
        contender.call()  # which may compile
        with torch.cuda.graph(graph):
            _queued(contender, calls)
    # Each replay is queued while the one before it runs, so the first is not timed.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(turns + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times: list[float] = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(times) / 1e3 / calls


def apart(
    contenders: Mapping[str, Contender], wall: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    """The device's and the host's seconds for each contender on CUDA, given its wall time."""
    device, host = {}, {}
    for name, contender in contenders.items():
        if wall[name] > ALL_DEVICE:
            device[name] = wall[name]
            continue
        calls = min(max(round(1e-3 / wall[name]), 2), QUEUED_CALLS)
        host[name] = host_seconds(contender, calls)
        if contender.capturable:
            device[name] = device_seconds(contender, calls)
    return {"device": device, "host": host}


def print_row(label: object, cells: Iterable[str | float]) -> None:
    print(
        f"{label!s:38}" + "".join(f"{c:>11}" if isinstance(c, str) else f"{c:11.2f}" for c in cells)
    )
