"""Records each result of a stage as it comes, so that killing the stage loses none of them.

The journal is a file of JSON lines, which the GPU check names in the environment. A name is
"planned", then "started", and then "passed", "failed" or "skipped".
"""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

VARIABLE = "GPU_CHECK_JOURNAL"
T = TypeVar("T")


def _path() -> Path:
    return Path(os.environ.get(VARIABLE, os.devnull))


def record(names: Iterable[str], state: str, detail: str = "", path: Path | None = None) -> None:
    with (path or _path()).open("a") as file:
        for name in names:
            print(json.dumps({"name": name, "state": state, "detail": detail}), file=file)


def read(path: Path) -> dict[str, str]:
    """Each name's latest state. A failure stands, and so does a start when it is planned again."""
    states: dict[str, str] = {}
    # Whatever follows the last newline was cut off by a kill.
    for entry in map(json.loads, path.read_text().split("\n")[:-1]):
        name, state = entry["name"], entry["state"]
        if name not in states or (state != "planned" and states[name] != "failed"):
            states[name] = state
    return states


def begun() -> set[str]:
    """The names that this process, or an earlier one of the same stage, has started."""
    return {name for name, state in read(_path()).items() if state != "planned"}


def leave_if_device_is_lost() -> None:
    """After a fault in a kernel every CUDA call fails, so only a new process can go on."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            print("The process has lost its GPU.", flush=True)
            os._exit(1)


def attempt(jobs: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """Runs each job that has not begun, past any failure, and returns the others' results."""
    results = {}
    earlier = begun()
    record(jobs, "planned")
    for name, job in jobs.items():
        if name in earlier:
            continue
        record([name], "started")
        try:
            results[name] = job()
        except Exception:
            print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
            record([name], "failed", traceback.format_exc())
            leave_if_device_is_lost()
        else:
            record([name], "passed")
    return results
