"""A pytest plug-in for runs that may be stopped at any moment."""

from __future__ import annotations

import zlib

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backwards", action="store_true", help="start with the last test")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Shuffle the tests, so that the first few are a sample of all.

    Triton's come last, since each compiles for seconds where the others take milliseconds.
    """

    def place(item: pytest.Item) -> tuple[bool, int]:
        return "gpu-triton" in item.name, zlib.crc32(item.nodeid.encode())

    items.sort(key=place, reverse=config.getoption("--backwards"))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """pytest itself would keep every traceback until its run has ended."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
