import lanefold
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends import BACKENDS

pytest.register_assert_rewrite("tests.reference")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=[backend.name for backend in BACKENDS],
        help="run only the tests that take a back end, and only on this one",
    )
    parser.addoption(
        "--all-combinations",
        action="store_true",
        help="every operator with every dtype and layout, and not only every pair",
    )


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        return backend and backend.name

    if wanted := config.getoption("backend"):
        config.hook.pytest_deselected(items=[item for item in items if backend_of(item) != wanted])
        items[:] = [item for item in items if backend_of(item) == wanted]


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with request.param.context():
        yield request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    lanefold.reset_stats()
    yield
    lanefold.disable()
    torch.set_num_threads(threads)
