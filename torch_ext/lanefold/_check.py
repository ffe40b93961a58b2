"""``python -m lanefold check``: every operator on every device, against stock torch in float64."""

import os
import platform
from typing import Any

import torch
from torch import Tensor

import lanefold
from lanefold._library import PATH
from lanefold._table import PUBLIC, Operator, resolve

# Short rows, a line that is split, and columns.
SHAPES = (((70, 12), 1), ((1, 100_003), 1), ((300, 64), 0))
VARIABLES = ("LANEFOLD_", "ATEN_CPU_CAPABILITY", "PYTORCH_MPS_", "OMP_NUM_THREADS")


def _environment() -> dict[str, object]:
    facts: dict[str, object] = {
        "lanefold": f"{lanefold.__version__} at {PATH.parent}",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "Python": platform.python_version(),
        "system": platform.platform(),
        "CPU": f"{lanefold.instruction_set()}, {torch.get_num_threads()} threads",
    }
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = f"{card.name}, sm_{card.major}{card.minor}"
    return facts | {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)}


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _inputs(row: Operator, shape: tuple[int, ...]) -> list[Tensor]:
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if resolve(row.plain, x).element == torch.bool:  # Some lines must be all false, or all true.
        return [x > 2, x > -2]
    # The sizes are near 1, so that a long product stays in range.
    return [(x / 1000).exp() * x.flip(0, 1).sign()]


def _check_operator(row: Operator, device: str) -> None:
    for shape, dim in SHAPES:
        for x in _inputs(row, shape):
            expected = _tensors(row.stock(x.double() if x.is_floating_point() else x, dim=dim))
            results = _tensors(getattr(lanefold, row.name)(x.to(device), dim=dim))
            for result, right in zip(results, expected, strict=True):
                scale = max(float(right.abs().max()), 1) if right.is_floating_point() else 0
                torch.testing.assert_close(
                    result.cpu(), right, rtol=0, atol=1e-4 * scale, check_dtype=False
                )


def check() -> bool:
    """Prints as it goes, and returns whether all is well."""
    for name, value in _environment().items():
        print(f"{name}: {value}")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices += ["mps"] * torch.backends.mps.is_available()
    rows = [row for row in PUBLIC.values() if row.stock is not None]
    well = True
    for device in devices:
        passed = 0
        for row in rows:
            try:
                _check_operator(row, device)
                passed += 1
            except (AssertionError, RuntimeError) as error:
                print(f"{row.name} FAILED on {device}: {error}", flush=True)
        print(f"{device}: {passed} of {len(rows)} operators passed", flush=True)
        well &= passed == len(rows)
    return well
