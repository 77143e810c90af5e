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
    group.addoption("--gradwatch-keep-going", action="store_true", help=say("rescue.pytest_help"))
    group.addoption("--gradwatch-nan", action="store_true", help=say("nan.pytest_help"))
    group.addoption("--gradwatch-eager", action="store_true", help=say("compiled.pytest_help"))
    group.addoption("--gradwatch-lang", choices=LANGUAGES, help=say("help.lang"))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{OPT_OUT_MARKER}: {say('help.pytest_marker')}")
    flags = ("deep", "keep_going", "nan", "eager")
    asked = {name: config.getoption(f"gradwatch_{name}") for name in flags}
    if any(asked.values()) or config.getoption("gradwatch"):
        from gradwatch.hosts.pytest.watching import WatchedTests
        from gradwatch.trace.recording import Options

        try:
            lang = config.getoption("gradwatch_lang")
            plugin = WatchedTests(Options(**asked), config.rootpath, lang, OPT_OUT_MARKER)
        except GradwatchError as error:
            raise pytest.UsageError(f"--gradwatch: {error}") from None
        config.pluginmanager.register(plugin, "gradwatch-watching")
