"""A pytest plugin that writes each test's result to the journal, and can shuffle the tests."""

import os
import random

import pytest

from benchmarks import journal


def _record(names: list[str], state: str, detail: str = "") -> None:
    # Under xdist each worker's reports also reach the controller, which alone writes them.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        journal.record(names, state, detail)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a random order")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)
    _record([item.nodeid for item in items], "planned")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids: list[str]) -> None:
    _record(ids, "planned")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _record([report.nodeid], "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _record([nodeid], "started")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record([report.nodeid], report.outcome, report.longreprtext)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown() -> None:
    """xdist replaces a worker that leaves, so one fault does not fail the tests after it."""
    journal.leave_if_device_is_lost()
