"""`watch()`: one recording, from its start to its report."""

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from types import TracebackType
from typing import Any, Self

from gradwatch.diagnose.ending import Ending
from gradwatch.diagnose.report import diagnose_safely
from gradwatch.errors import GradwatchError
from gradwatch.own import checked_packages
from gradwatch.report import Report
from gradwatch.settings import Settings, read_settings
from gradwatch.trace.frames import PACKAGE_FOLDER, counting_as_own
from gradwatch.trace.processes import Follower
from gradwatch.trace.recording import Options, Recording
from gradwatch.trace.versions import files_in, remember_files
from gradwatch.wording import choose_language, say
from gradwatch.wording.languages import speaking

_last: "Watcher | Report | None" = None


class Watcher:
    """Records between `start()` and `stop()`, or for the length of a `with` block."""

    def __init__(
        self,
        options: Options,
        on_alarm: Callable[[Report], None] | None = None,
        namespace: Mapping[str, Any] | None = None,
        find_sources: Callable[[], None] | None = None,
        lang: str | None = None,
        settings: Settings | None = None,
        own: Iterable[str] = (),
    ) -> None:
        """`find_sources` lets a host register the running cell before a report is built."""
        self._find_sources = find_sources
        self._language = choose_language(lang)
        with speaking(self._language):
            settings = settings or read_settings(caller=_callers_globals().get("__file__"))
            self._own = checked_packages(own) + checked_packages(settings.own)
        self._while_running = ExitStack()
        self._recording = Recording(options, stop_message=self._stop_message, settings=settings)
        self._on_alarm = on_alarm
        self._namespace = namespace
        self._started = self._stopped = False
        self._ending: Ending | None = None

    def start(self) -> Self:
        from gradwatch.record import recorder  # `import gradwatch` must not import torch

        if self._started:
            raise GradwatchError(say("misuse.watcher_used"))
        self._started = True
        if self._namespace is None:
            self._namespace = _callers_globals()
        if self._on_alarm:
            self._recording.on_silent = self._announce
        try:
            self._while_running.enter_context(counting_as_own(self._own))
            recorder.start(self._recording)
        except BaseException:  # an interrupt, say
            self.stop()
            raise
        return self

    def stop(self, *, remember_empty: bool = True, error: BaseException | None = None) -> None:
        """`error` is the exception that ended the watched code, for the report to name."""
        from gradwatch.record import recorder

        if self._started and not self._stopped:
            self._stopped = True
            namespace, self._namespace = self._namespace or {}, None
            with self._while_running:
                recorder.stop(self._recording, namespace, error)
                self._ending = Ending.of(error)
                remember_files(files_in(self._recording.incidents.values()))
            if remember_empty or not self._recording.is_empty:
                remember(self)

    def follow_with(self, follower: Follower) -> None:
        """Hand it the processes that the watched code starts."""
        self._recording.follower = follower

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        from gradwatch.record.intercept.tracebacks import prune_traceback

        self.stop(error=error)
        if error:
            prune_traceback(error)

    @property
    def alarmed(self) -> bool:
        """Whether there is more than a quiet note to show. It builds no report."""
        return self._recording.alarmed

    @property
    def ran_past_an_alarm(self) -> bool:
        """A silent one, a NaN or a rescued error, even if the report has no room for it."""
        return self._recording.ran_past_an_alarm

    @property
    def faulted(self) -> bool:
        """Whether a fault of gradwatch's own left something unrecorded."""
        return bool(self._recording.faults)

    @property
    def report(self) -> Report:
        """The report. While the watcher runs, it covers what has happened so far."""
        return self._final_report if self._stopped else self._report_so_far()

    @cached_property
    def _final_report(self) -> Report:
        with speaking(self._language), counting_as_own(self._own):
            return Report(diagnose_safely(self._recording, self._ending))

    def _report_so_far(self) -> Report:
        from gradwatch.record import recorder

        if self._find_sources:
            self._find_sources()
        recorder.bring_up_to_date(self._recording, self._namespace or {})
        with speaking(self._language):
            return Report(diagnose_safely(self._recording))

    def _announce(self) -> None:
        if self._on_alarm:
            with speaking(self._language):  # it may come from another thread
                self._on_alarm(self._report_so_far())

    def _stop_message(self) -> str:
        findings = self._report_so_far().to_dict()["findings"]
        return next((str(f["headline"]) for f in findings if f.get("stopped")), "")


def watch(
    *,
    break_on_write: bool = False,
    deep: bool = False,
    values: bool = False,
    nan: bool = False,
    eager: bool = False,
    on_alarm: Callable[[Report], None] | None = None,
    lang: str | None = None,
    keep_going: bool = False,
    own: Iterable[str] = (),
) -> Watcher:
    """Watch a block: `with gradwatch.watch() as watcher: ...`, then read `watcher.report`.

    `break_on_write` raises at a write to a tensor that a live graph has saved. `deep` fingerprints
    every saved tensor, to catch writes by outside kernels. `values` keeps the values of tiny
    tensors. `on_alarm` is given a report at the first silent wrong gradient. `lang` is the
    report's language, `en` or `zh`. `keep_going` gives backward copies of the values that were
    overwritten, so that the block runs on with the right gradients. `nan` names the first
    operation that makes a gradient NaN. `own` names installed packages to treat as your code.
    `eager` runs `torch.compile` code uncompiled, so that its inside is watched too.
    """
    options = Options(break_on_write, deep, values, keep_going, nan, eager)
    return Watcher(options, on_alarm and partial(_call_back, on_alarm), lang=lang, own=own)


def _call_back(on_alarm: Callable[[Report], None], report: Report) -> None:
    """It runs within backward, where its error would leave the gradients half summed."""
    try:
        on_alarm(report)
    except Exception as error:
        print(say("misuse.on_alarm"), file=sys.stderr)
        traceback.print_exception(error)


def last() -> Report:
    """The report of the last watched cell or block."""
    if _last is None:
        raise GradwatchError(say("misuse.nothing_watched"))
    return _last.report if isinstance(_last, Watcher) else _last


def remember(latest: Watcher | Report) -> None:
    global _last
    _last = latest


def _callers_globals() -> Mapping[str, Any]:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    return frame.f_globals
