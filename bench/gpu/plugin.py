"""A pytest plugin: saves and shows each result at once, resumes, and replaces a spoilt worker."""

import os
import sys
from pathlib import Path
from typing import Any

import pytest

from .ledger import FAILED, PASSED, SKIPPED, Ledger


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path, help="the folder of a ledger to resume and add to")
    parser.addoption("--sample", type=int, help="run only this many tests, evenly spaced")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Worker(config.workerinput["passed"]))
    else:
        config.pluginmanager.register(Controller(config))


@pytest.hookimpl(trylast=True, specname="pytest_collection_modifyitems")
def pytest_take_a_sample(config: pytest.Config, items: list[pytest.Item]) -> None:
    if count := config.getoption("sample"):
        items[:] = items[:: max(len(items) // count, 1)][:count]


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        folder, self._config = config.getoption("ledger"), config
        self._ledger = Ledger(folder) if folder else None
        # Read once: a worker that replaces another has to collect the same tests.
        self._passed = sorted(self._ledger.passed("test")) if self._ledger else []
        self._results: dict[str, str] = {}

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["passed"] = self._passed

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._show_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._show_failure(report)
        name = report.nodeid
        if not report.passed:
            self._results[name] = FAILED if report.failed else SKIPPED
        over = report.failed or report.when == "teardown"
        if self._ledger and over and name not in self._passed:
            self._ledger.add(test=name, result=self._results.get(name, PASSED))

    def _show_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        """Now, since a deadline may come before pytest's summary."""
        if report.failed:
            text = f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}"
            self._config.get_terminal_writer().line(text)


class Worker:
    def __init__(self, passed: list[str]) -> None:
        self._passed, self._failed = set(passed), False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.nodeid in self._passed:
            item.add_marker(pytest.mark.skip("passed in an earlier run"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        if self._failed and not gpu_still_works():
            os._exit(1)  # xdist starts another
        self._failed = False


def gpu_still_works() -> bool:
    """A sticky error fails every later call, and a broken capture every later random draw."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.rand(1, device="cuda").item()
    except RuntimeError:
        return False
    return True
