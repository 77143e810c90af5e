"""`gradwatch train.py`: run a program under watch, and print the diagnosis to standard error."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from pathlib import Path
from types import ModuleType
from typing import Any

from gradwatch.diagnose.ending import Ending
from gradwatch.errors import GradwatchError, ReportError
from gradwatch.format import types as fmt
from gradwatch.hosts.cli import job
from gradwatch.hosts.cli.options import SILENT_FAILURE_STATUS, Options, language_for, parse
from gradwatch.hosts.cli.program import LaunchError, without_launch_frames
from gradwatch.hosts.cli.ranks import (
    TerminationDelay,
    current_rank,
    folder_of_launch,
    path_for_rank,
)
from gradwatch.hosts.cli.telling import Teller
from gradwatch.hosts.cli.workers import Result, Ticket, Workers
from gradwatch.hosts.console import Console
from gradwatch.report import Report, check_save_path, load
from gradwatch.trace import recording
from gradwatch.watcher import Watcher
from gradwatch.wording import say
from gradwatch.wording.languages import speaking

WORKER_FAILURE_STATUS = 1
USAGE_STATUS = 2
_SECONDS_FOR_RANKS = 30.0
_SECONDS_AFTER_FAILURE = 3.0
"""The other ranks may then be waiting for this one, in a collective."""


def main(arguments: list[str] | None = None) -> int:
    """Return the exit status. The program takes this process over, as it would Python's."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with ExitStack() as stack:
        try:
            stack.enter_context(speaking(language_for(arguments)))
            return _carry_out(parse(arguments))
        except GradwatchError as error:
            return _refuse(error)


def _refuse(error: GradwatchError) -> int:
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
    if job.is_alarming(report.to_dict()) or not options.quiet:
        Console(options.colour).show(report.to_dict())
    return SILENT_FAILURE_STATUS if options.fail_on_silent and _has_silent_finding(report) else 0


def run_as_worker(ticket: Ticket) -> int:
    """Run the program of a rank that was started as a command."""
    with speaking(ticket.language):
        try:
            return _Run(ticket.options, ticket).execute()
        except GradwatchError as error:
            return _refuse(error)


def call_as_worker(ticket: Ticket, function: Callable[..., Any], /, *arguments: Any) -> Any:
    """Call the function of a process that `multiprocessing` started."""
    with speaking(ticket.language):
        return _Run(ticket.options, ticket).call(function, arguments)


class _Run:
    """One process under watch: the program's first, or a worker, which has a ticket."""

    def __init__(self, options: Options, ticket: Ticket | None = None) -> None:
        self._rank = rank = ticket.child.rank if ticket else current_rank()
        self._options, self._ticket, self._process = options, ticket, os.getpid()
        self._console = Console(options.colour, rank)
        # Absolute, because the program may change the working directory.
        checked = options.save if ticket else map(check_save_path, options.save)
        paths = [path_for_rank(path, rank).absolute() for path in checked]
        self._paths = [] if ticket and rank is None else paths
        claims = ticket.claims if ticket else None if rank is None else folder_of_launch()
        inherited = replace(options, save=paths)
        self._workers = Workers(inherited, call_as_worker, claims, self._note_first_pass)
        name = str(self._process if ticket else rank)
        self._teller = Teller(self._console, name, lambda: self._workers.claims)

    def execute(self) -> int:
        module, termination = ModuleType("__main__"), TerminationDelay()
        # Before the `try`, so that an unsupported torch is not taken for the program's fault.
        watcher = self._watcher(module).start()
        ending: BaseException | None = None
        try:
            self._options.program.run(module)
        except BaseException as error:
            ending = error
        termination.hold()
        try:
            watcher.__exit__(None if ending is None else type(ending), ending, None)
            if isinstance(ending, LaunchError):
                raise ending
            status = _announce_ending(ending)
            own_status = self._conclude(watcher, failed=bool(status))
        finally:
            termination.release()
        if isinstance(ending, KeyboardInterrupt):
            # Left to Python, which exits in the way that tells the shell about Ctrl-C.
            sys.excepthook = lambda *already_printed: None
            raise ending
        return status or own_status

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        watcher, termination = self._watcher(sys.modules["__main__"]), TerminationDelay()
        failed = False
        try:
            with watcher:
                try:
                    return function(*arguments)
                except BaseException as error:
                    failed = Ending.of(error) is not None
                    raise
                finally:
                    termination.hold()
        finally:
            self._conclude(watcher, failed)
            termination.release()

    def _watcher(self, module: ModuleType) -> Watcher:
        options = self._options
        asked = recording.Options.among(options)
        settings = options.program.settings()
        watcher = Watcher(
            asked, self._show_first_alarm, vars(module), settings=settings, own=options.own
        )
        watcher.follow_with(self._workers)
        return watcher

    def _note_first_pass(self) -> None:
        if self._ticket:
            child = replace(self._ticket.child, has_run_backward=True)
            self._ticket.deliver([Result(child, None, is_final=False)])

    def _show_first_alarm(self, report: Report) -> None:
        data = report.to_dict()
        if self._ticket:  # it counts even if this process is killed
            self._ticket.deliver([Result(None, data, is_final=False)])
        self._teller.early(data)

    def _conclude(self, watcher: Watcher, failed: bool) -> int:
        """Tell, save and pass on what was found. Returns the exit status that this calls for."""
        if os.getpid() != self._process:  # a child of a bare `os.fork` also ends up here
            return 0
        results = self._workers.collect(_SECONDS_AFTER_FAILURE if failed else _SECONDS_FOR_RANKS)
        is_wanted = watcher.alarmed or self._paths or self._ticket or not self._options.quiet
        if not (is_wanted or results):
            self._workers.close()
            return 0
        results.append(Result(None, watcher.report.to_dict(), failed))
        reports = job.summarised(results)
        has_told = self._ticket is None and self._tell(reports)
        saved = [self._save(Report(reports[0]), path) for path in self._paths]
        for path in compress(self._paths, saved) if has_told else ():
            self._console.say(say("command.saved", path=path))
        if self._ticket and not (self._ticket.deliver(results) and self._ticket.is_awaited):
            for report in reports:  # the parent may never come to tell them
                self._teller.news(report)
        self._workers.close()
        return 0 if self._ticket else self._status(results, all(saved), watcher)

    def _tell(self, reports: list[fmt.Report]) -> bool:
        shown = list(filter(job.is_alarming, reports)) if self._options.quiet else reports
        for report in shown:
            self._teller.verdict(report, is_one_of_many=self._rank is not None)
        return bool(shown)

    def _status(self, results: list[Result], is_saved: bool, own: Watcher) -> int:
        failures = (one.report for one in results if one.child and one.failed and one.report)
        if any(map(job.is_alarming, failures)):
            return WORKER_FAILURE_STATUS
        reports = (Report(result.report) for result in results if result.report)
        is_wrong = own.ran_past_an_alarm or any(map(_has_silent_finding, reports))
        if self._options.fail_on_silent and is_wrong:
            return SILENT_FAILURE_STATUS
        return 0 if is_saved else USAGE_STATUS

    def _save(self, report: Report, path: Path) -> bool:
        try:
            report.save(path)
        except ReportError as error:
            self._console.say(say("command.error", error=error))
            return False
        return True


def _announce_ending(ending: BaseException | None) -> int:
    """Print what Python would for a program that ended so, and return its exit status."""
    if ending is None:
        return 0
    if not isinstance(ending, SystemExit):
        try:
            sys.excepthook(type(ending), ending, without_launch_frames(ending).__traceback__)
        except SystemExit as raised:  # the program's own hook may exit, or fail
            return _announce_ending(raised)
        except BaseException as raised:
            traceback.print_exception(without_launch_frames(raised))
        return 1
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    print(ending.code, file=sys.stderr)
    return 1


def _has_silent_finding(report: Report) -> bool:
    return any(finding.went_unraised for finding in report.findings)
