"""Options, alone and combined, against plain serial loops."""

import pytest

from tests.support.inputs import REDUCTIONS
from tests.support.seeded_calls import ALL_SCANS, Drawer, check_reduction, check_scan


def pytest_generate_tests(metafunc):
    seeds = range(40 if metafunc.config.getoption("all_combinations") else 2)
    metafunc.parametrize("seed", seeds)


def drawers(backend, op, seed, count):
    """A call on a GPU compiles its kernels, so there are fewer of those."""
    count *= 1 if backend.is_gpu else 8
    return [Drawer(1000 * seed + number, backend, op) for number in range(count)]


@pytest.mark.parametrize("op", ALL_SCANS)
@pytest.mark.either_emulator
def test_scan(backend, op, seed):
    for number, drawer in enumerate(drawers(backend, op, seed, 6)):
        further = {"return_state": drawer.chance(0.4)}
        if op in ("cummax", "cummin"):
            further["indices"] = drawer.chance(0.6)
        with backend.context(seed=number, shrunk=number % 3 > 0):
            check_scan(backend, op, *drawer.scan(), **further)


@pytest.mark.either_emulator
@pytest.mark.parametrize("op", REDUCTIONS)
def test_reduction(backend, op, seed):
    for number, drawer in enumerate(drawers(backend, op, seed, 2)):
        with backend.context(seed=number, shrunk=(seed + number) % 3 > 0):
            check_reduction(backend, op, *drawer.reduction())
