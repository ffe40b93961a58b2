"""Switches the swap-in on and off, and reports what it served."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from lanefold._library import ops as _ops

OpNames = str | Iterable[str] | None
Devices = str | torch.device | Iterable[str | torch.device] | None

_ALL_OPS, _ALL_DEVICES = _ops._choices()


@dataclass(frozen=True)
class OpStats:
    """The calls of one operator that lanefold ran, and those that it left to torch, by reason."""

    served: int = 0
    handed_back: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class _Scope:
    selection: tuple[list[str], list[str]] = ([], [])


# The last scope is in force. Blocks in different threads may end in any order.
_scopes = [_Scope()]
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _known(kind: str, given: Devices, choices: list[str]) -> list[str]:
    if given is None:
        return choices
    names = [str(name) for name in ([given] if isinstance(given, str | torch.device) else given)]
    for name in names:
        if name not in choices:
            raise ValueError(f"lanefold has no {kind} {name!r}; choose from {', '.join(choices)}")
    return names


def _selection(ops: OpNames, devices: Devices) -> tuple[list[str], list[str]]:
    selection = _known("operator", ops, _ALL_OPS), _known("device type", devices, _ALL_DEVICES)
    return ([], []) if os.environ.get("LANEFOLD_DISABLE", "0") not in ("", "0") else selection


def enable(ops: OpNames = None, devices: Devices = None) -> None:
    """Makes torch's own functions and methods run lanefold's kernels, in every thread.

    `ops` names operators, such as "cumsum", and `devices` types of device, such as "cuda". None
    means all. A call replaces the choice of the one before. Make the first call while no other
    thread is inside torch. With LANEFOLD_DISABLE=1 in the environment, this does nothing.
    """
    selection = _selection(ops, devices)
    with _lock:
        _scopes[-1].selection = selection
        _ops._select(*selection)


def disable() -> None:
    """Leaves every call to torch again."""
    enable(ops=(), devices=())


@contextmanager
def enabled(ops: OpNames = None, devices: Devices = None) -> Iterator[None]:
    """`enable` for the length of a block, in every thread. Blocks nest."""
    scope = _Scope(_selection(ops, devices))
    with _lock:
        _ops._select(*scope.selection)
        _scopes.append(scope)
    try:
        yield
    finally:
        with _lock:
            _scopes.remove(scope)
            _ops._select(*_scopes[-1].selection)


def stats() -> dict[str, OpStats]:
    """The operators that torch has called while they were enabled, since `reset_stats`."""
    counts = {op: _ops._counts(op) for op in _ALL_OPS}
    return {op: OpStats(count.pop("served", 0), count) for op, count in counts.items() if count}


def reset_stats() -> None:
    """Sets every count to zero."""
    _ops._reset_counts()
