"""`gradwatch train.py`: run a program under watch, and print the diagnosis to standard error."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from gradwatch.errors import GradwatchError, ReportError
from gradwatch.hosts.cli.options import SILENT_FAILURE_STATUS, Options, language_for, parse
from gradwatch.hosts.cli.program import LaunchError, without_launch_frames
from gradwatch.hosts.cli.ranks import TerminationDelay, current_rank, path_for_rank
from gradwatch.hosts.console import Console
from gradwatch.report import Report, check_save_path, load
from gradwatch.trace import recording
from gradwatch.watcher import Watcher
from gradwatch.wording import say
from gradwatch.wording.languages import speaking

USAGE_STATUS = 2


def main(arguments: list[str] | None = None) -> int:
    """Return the exit status. The program takes this process over, as it would Python's."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with ExitStack() as stack:
        try:
            stack.enter_context(speaking(language_for(arguments)))
            return _carry_out(parse(arguments))
        except GradwatchError as error:
            Console().say(say("command.error", error=error))
            return USAGE_STATUS


def _carry_out(options: Options) -> int:
    options.program.check()
    if options.repairs:
        from gradwatch.hosts.cli.repair.command import repair  # it imports NumPy

        return repair(options)
    if options.names_a_report:
        return _show_saved_report(options)
    return _Run(options).execute()


def _show_saved_report(options: Options) -> int:
    report = load(options.program.target)
    for path in options.save:
        report.save(path)
    if _is_alarming(report) or not options.quiet:
        Console(options.colour).show(report.to_dict())
    return SILENT_FAILURE_STATUS if options.fail_on_silent and _has_silent_finding(report) else 0


class _Run:
    def __init__(self, options: Options) -> None:
        rank = current_rank()
        self._options = options
        self._console = Console(options.colour, rank)
        # Absolute, because the program may change the working directory.
        self._paths = [path_for_rank(check_save_path(p), rank).absolute() for p in options.save]
        self._shown_early: list[object] = []

    def execute(self) -> int:
        options, process, termination = self._options, os.getpid(), TerminationDelay()
        module = ModuleType("__main__")
        asked = recording.Options(
            options.break_on_write, options.deep, options.values, options.keep_going, options.nan
        )
        settings = options.program.settings()
        watcher = Watcher(asked, self._show_first_alarm, vars(module), settings=settings)
        watcher.start()  # here, so that an unsupported torch is not taken for the program's fault
        ending: BaseException | None = None
        try:
            options.program.run(module)
        except BaseException as error:
            ending = error
        termination.hold()
        try:
            watcher.__exit__(None if ending is None else type(ending), ending, None)
            if isinstance(ending, LaunchError):
                raise ending
            status = _announce_ending(ending)
            wanted = watcher.alarmed or self._paths or not options.quiet
            if wanted and os.getpid() == process:  # a forked child also ends up here
                own_status = self._conclude(watcher.report)
                status = status or own_status
        finally:
            termination.release()
        if isinstance(ending, KeyboardInterrupt):
            # Left to Python, which exits in the way that tells the shell about Ctrl-C.
            sys.excepthook = lambda *already_printed: None
            raise ending
        return status

    def _show_first_alarm(self, report: Report) -> None:
        self._shown_early = _stories(report)
        self._console.show(report.to_dict(), then=say("command.goes_on"))

    def _conclude(self, report: Report) -> int:
        if self._shown_early and self._shown_early == _stories(report):
            # Only the counts and the sizes are news.
            self._console.show(report.to_dict() | {"findings": []})
            for finding in report.alarms[1:]:
                self._console.announce(finding.headline)
        elif _is_alarming(report) or not self._options.quiet:
            self._console.show(report.to_dict())
        saved = [self._save(report, path) for path in self._paths]
        if self._options.fail_on_silent and _has_silent_finding(report):
            return SILENT_FAILURE_STATUS
        return 0 if all(saved) else USAGE_STATUS

    def _save(self, report: Report, path: Path) -> bool:
        try:
            report.save(path)
        except ReportError as error:
            self._console.say(say("command.error", error=error))
            return False
        if _is_alarming(report) or not self._options.quiet:
            self._console.say(say("command.saved", path=path))
        return True


def _announce_ending(ending: BaseException | None) -> int:
    """Print what Python would for a program that ended so, and return its exit status."""
    if ending is None:
        return 0
    if not isinstance(ending, SystemExit):
        sys.excepthook(type(ending), ending, without_launch_frames(ending).__traceback__)
        return 1
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    print(ending.code, file=sys.stderr)
    return 1


def _is_alarming(report: Report) -> bool:
    return report.status not in ("clean", "incomplete")


def _has_silent_finding(report: Report) -> bool:
    return any(finding.went_unraised for finding in report.findings)


def _stories(report: Report) -> list[object]:
    """What tells the findings apart, leaving out the counts that grow as a loop runs."""
    return [
        (
            finding.kind,
            [place.site and (place.site.line, place.site.code) for place in finding.places],
        )
        for finding in report.findings
        if not finding.quiet
    ]
