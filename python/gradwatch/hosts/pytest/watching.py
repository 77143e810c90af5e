"""The hooks that `pytest --gradwatch` adds around each test."""

import sys
from collections import ChainMap
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from gradwatch.hosts.console import text_for
from gradwatch.settings import read_settings
from gradwatch.trace.recording import Options
from gradwatch.trace.versions import process_start
from gradwatch.watcher import Watcher
from gradwatch.wording import choose_language, labelled
from gradwatch.wording.languages import speaking

_SECTION = "gradwatch"
_WATCHER = pytest.StashKey[Watcher]()


class WatchedTests:
    def __init__(self, options: Options, root: Path, lang: str | None, opt_out_marker: str) -> None:
        self._options, self._settings = options, read_settings(root)
        # Refuse an unsupported torch only once.
        Watcher(Options(), namespace={}, settings=self._settings).start().stop()
        process_start()  # a test may mock `open`
        self._language = choose_language(lang)
        self._opt_out_marker = opt_out_marker

    # Fixtures are watched too, because one may run the forward pass that the test breaks.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._watch(item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._watch(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        # A subtest is reported while its test, and so the watch, still runs.
        watcher = item.stash.get(_WATCHER, None)
        if watcher and outcome.when == "teardown":
            del item.stash[_WATCHER]
        elif watcher and watcher.alarmed and outcome.failed:
            # pytest escapes a whole text, line breaks too, that the console cannot encode.
            _attach(outcome, text_for(sys.__stdout__, watcher.report.to_dict()))
        elif watcher and watcher.faulted:
            outcome.user_properties.append((_SECTION, " ".join(watcher.report.notices)))
        return outcome

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """A test that passed with a hole in its recording proves nothing."""
        for outcome in terminalreporter.getreports("passed"):
            if notices := dict(outcome.user_properties).get(_SECTION):
                terminalreporter.write_line(f"{outcome.nodeid}: {notices}", yellow=True)

    def _watch(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if item.get_closest_marker(self._opt_out_marker):
            return (yield)
        module_names = getattr(getattr(item, "module", None), "__dict__", {})
        names = ChainMap(getattr(item, "funcargs", {}), module_names)
        watcher = Watcher(
            self._options, namespace=names, lang=self._language, settings=self._settings
        )
        item.stash[_WATCHER] = watcher
        with watcher:
            result = yield
        # An error that the test caught is its own business; a wrong gradient cannot be caught.
        if watcher.ran_past_an_alarm:
            unraised = (one for one in watcher.report.findings if one.went_unraised)
            with speaking(self._language):
                verdicts = (labelled(one.kind_label, one.headline) for one in unraised)
                pytest.fail(next(verdicts, watcher.report.headline), pytrace=False)
        return result


def _attach(outcome: pytest.TestReport, text: str) -> None:
    """As part of the failure where it can be, so that JUnit files hold it too."""
    if add_section := getattr(outcome.longrepr, "addsection", None):
        add_section(_SECTION, text)
    else:
        outcome.sections.append((_SECTION, text))
