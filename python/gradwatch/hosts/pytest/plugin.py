"""`pytest --gradwatch`. pytest loads this module in every run, so it imports nothing heavy."""

from __future__ import annotations

import pytest

from gradwatch.errors import GradwatchError
from gradwatch.wording import say
from gradwatch.wording.languages import LANGUAGES

OPT_OUT_MARKER = "no_gradwatch"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradwatch")
    group.addoption(
        "--gradwatch",
        action="store_true",
        help=say("help.pytest"),
    )
    group.addoption(
        "--gradwatch-deep",
        action="store_true",
        help=say("help.pytest_deep"),
    )
    group.addoption("--gradwatch-lang", choices=LANGUAGES, help=say("help.lang"))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{OPT_OUT_MARKER}: {say('help.pytest_marker')}")
    deep = config.getoption("gradwatch_deep")
    if deep or config.getoption("gradwatch"):
        from gradwatch.hosts.pytest.watching import WatchedTests

        try:
            lang = config.getoption("gradwatch_lang")
            plugin = WatchedTests(deep=deep, lang=lang, opt_out_marker=OPT_OUT_MARKER)
        except GradwatchError as error:
            raise pytest.UsageError(f"--gradwatch: {error}") from None
        config.pluginmanager.register(plugin, "gradwatch-watching")
