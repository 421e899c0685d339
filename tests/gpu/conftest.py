"""These run on the simulator, or with --real-gpu on this machine's first card, and then end in a table."""

from contextlib import closing

import pynvml
import pytest
from rich.console import Console
from rich.table import Table

from tests.support.machine import Machine

cards = set()


@pytest.fixture
def machine(request, simulate, tmp_path):
    if not request.config.getoption("--real-gpu"):
        yield simulate("A40")
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        pytest.skip(f"NVML doesn't start: {error}")
    with closing(Machine(tmp_path)) as real:
        cards.add("{1}, driver {2}".format(*real.outside.describe_card()))
        yield real


@pytest.fixture
def figure(record_property):
    return lambda text: record_property("figure", text)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--real-gpu"):
        return
    table = Table("Check", "Result", "Measured", title=", ".join(cards) or "No GPU")
    for outcome, word in (
        ("passed", "passed"),
        ("failed", "FAILED"),
        ("error", "FAILED"),
        ("skipped", "not run"),
    ):
        for report in terminalreporter.stats.get(outcome, ()):
            figures = [text for name, text in report.user_properties if name == "figure"]
            notes = [report.longrepr[2].removeprefix("Skipped: ")] if outcome == "skipped" else figures
            name = report.nodeid.partition("::test_")[2].replace("_", " ")
            table.add_row(name, word, "; ".join(notes))
    Console(markup=False, width=150).print(table)


def pytest_sessionfinish(session):
    if session.config.getoption("--real-gpu") and not cards:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED  # nothing was checked, so nothing passed
