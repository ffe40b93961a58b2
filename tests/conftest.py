import gc
import os
import sys
import zlib
from pathlib import Path

import lanefold
import pytest
import torch
from hypothesis import HealthCheck, settings
from lanefold._programs import host_compiler

from tests.support import precompiled
from tests.support.backends import BACKENDS, Backend

pytest.register_assert_rewrite("tests.support.reference")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# The user's own cache stays out of it.
os.environ["LANEFOLD_CACHE_DIR"] = str(Path(__file__).parents[1] / "build/cache")
# This makes functions compile sooner. Tests that start a process of their own go without it.
if sys.platform == "linux":
    host_compiler.subprocess = precompiled
# Inductor would otherwise compile and load a trial program for each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# At the default of 700 allocations, the collector keeps walking all of torch's objects.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=[backend.name for backend in BACKENDS],
        help="run only the tests that take a back end, and only on this one",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="run the tests of the CPU back end and those that take none, unless they are slow",
    )
    parser.addoption(
        "--all-combinations",
        action="store_true",
        help="every operator with every dtype and layout, and not only every pair",
    )


def _dtypes(value):
    if isinstance(value, tuple):
        return [dtype for part in value for dtype in _dtypes(part)]
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return [dtype] if isinstance(dtype, torch.dtype) else []


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_quick(item):
    backend = _parameters(item).get("backend")
    on_gpu = isinstance(backend, Backend) and backend.is_gpu
    return not on_gpu and not item.get_closest_marker("slow")


def _applies(item, wanted, shares):
    """Whether a test is for the wanted back end, and its dtypes exist there."""
    parameters = _parameters(item)
    if not isinstance(backend := parameters.get("backend"), Backend):
        return wanted is None
    dtypes = _dtypes(tuple(parameters.values()))
    if shares and backend.emulated and item.get_closest_marker("either_emulator"):
        case = item.name.replace(backend.name, "").encode()
        on_metal = zlib.crc32(case) % 2 == 0 and not {torch.float64, torch.complex128} & {*dtypes}
        return backend.is_metal == on_metal
    return wanted in (None, backend.name) and all(map(backend.has, dtypes))


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("backend")
    shares = wanted is None and not config.getoption("all_combinations")
    if config.getoption("quick"):
        items[:] = [item for item in items if _is_quick(item)]
    items[:] = [item for item in items if _applies(item, wanted, shares)]


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    # The known-answer check takes time, so by default only one of the emulators runs it throughout.
    checks = request.param.emulated != "metal" or request.config.getoption("all_combinations")
    with request.param.context(checks_kernels=checks):
        yield request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    lanefold.reset_stats()
    yield
    lanefold.disable()
    torch.set_num_threads(threads)
