"""The hooks that `pytest --gradwatch` adds around each test."""

import sys
from collections import ChainMap
from collections.abc import Generator
from pathlib import Path

import pytest

from gradwatch.hosts.console import text_for
from gradwatch.report import Report
from gradwatch.settings import read_settings
from gradwatch.trace.recording import Options
from gradwatch.watcher import Watcher
from gradwatch.wording import choose_language, labelled
from gradwatch.wording.languages import speaking

_SECTION = "gradwatch"
_DIAGNOSIS = pytest.StashKey[Report]()


class WatchedTests:
    def __init__(self, options: Options, root: Path, lang: str | None, opt_out_marker: str) -> None:
        self._options, self._settings = options, read_settings(root)
        # Refuse an unsupported torch only once.
        Watcher(Options(), namespace={}, settings=self._settings).start().stop()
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
        if _DIAGNOSIS in item.stash:
            report = item.stash[_DIAGNOSIS]
            del item.stash[_DIAGNOSIS]
            if outcome.failed:
                # pytest escapes a whole text, line breaks too, that the console cannot encode.
                _attach(outcome, text_for(sys.__stdout__, report.to_dict()))
        return outcome

    def _watch(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if item.get_closest_marker(self._opt_out_marker):
            return (yield)
        module_names = getattr(getattr(item, "module", None), "__dict__", {})
        names = ChainMap(getattr(item, "funcargs", {}), module_names)
        watcher = Watcher(
            self._options, namespace=names, lang=self._language, settings=self._settings
        )
        try:
            with watcher:
                result = yield
        finally:
            if watcher.alarmed:
                item.stash[_DIAGNOSIS] = watcher.report
        # An error that the test caught is its own business; a wrong gradient cannot be caught.
        for finding in watcher.report.findings if watcher.alarmed else ():
            if finding.went_unraised:
                with speaking(self._language):
                    verdict = labelled(finding.kind_label, finding.headline)
                pytest.fail(verdict, pytrace=False)
        return result


def _attach(outcome: pytest.TestReport, text: str) -> None:
    """As part of the failure where it can be, so that JUnit files hold it too."""
    if add_section := getattr(outcome.longrepr, "addsection", None):
        add_section(_SECTION, text)
    else:
        outcome.sections.append((_SECTION, text))
