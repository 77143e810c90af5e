"""`pytest --gradwatch`. pytest loads this module in every run, so it imports nothing heavy."""

from __future__ import annotations

import pytest

from gradwatch.errors import GradwatchError

OPT_OUT_MARKER = "no_gradwatch"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradwatch")
    group.addoption(
        "--gradwatch",
        action="store_true",
        help="explain in-place autograd errors, and fail tests with a silent wrong gradient",
    )
    group.addoption(
        "--gradwatch-deep",
        action="store_true",
        help="like --gradwatch, and fingerprint every saved tensor (slower)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{OPT_OUT_MARKER}: run this test unwatched by --gradwatch")
    deep = config.getoption("gradwatch_deep")
    if deep or config.getoption("gradwatch"):
        from gradwatch.hosts.pytest.watching import WatchedTests

        try:
            plugin = WatchedTests(deep=deep, opt_out_marker=OPT_OUT_MARKER)
        except GradwatchError as error:
            raise pytest.UsageError(f"--gradwatch: {error}") from None
        config.pluginmanager.register(plugin, "gradwatch-watching")
