"""The `%%gradwatch` and `%gradwatch` magics."""

import argparse
import sys
import textwrap
from dataclasses import dataclass
from functools import partial
from typing import Any

from IPython.core.error import UsageError

from gradwatch import watcher as watching
from gradwatch.diagnose.report import diagnose_safely
from gradwatch.errors import GradwatchError, ReportError, UnsupportedTorchError
from gradwatch.hosts.ipython import options as ipython_options
from gradwatch.hosts.ipython.cells import START_MAGIC, CellRegister, unwrap_cell_magic
from gradwatch.hosts.ipython.display import EarlyAlarm, has_rich_output, show
from gradwatch.hosts.ipython.quiz import as_quiz
from gradwatch.hosts.ipython.withheld import WithheldOutputs
from gradwatch.report import Report
from gradwatch.trace.recording import Options
from gradwatch.wording import say

_loaded: dict[Any, "Extension"] = {}
_unloaded_while_on: dict[Any, int] = {}
"""The number of the cell that did so. `%reload_ext` unloads and loads within one cell."""


@dataclass
class _Watch:
    watcher: watching.Watcher
    options: argparse.Namespace
    early: EarlyAlarm
    depth: int
    """How many cells were running when it began. It ends with the innermost of them."""
    automatic: bool
    withheld: WithheldOutputs | None
    """The outputs of a quiz."""


class Extension:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self._cells = CellRegister(shell)
        self._watches: list[_Watch] = []
        self._always = False
        self._watched_failure: tuple[int, watching.Watcher] | None = None
        self._own_showtraceback: Any = None
        self._transformer = partial(unwrap_cell_magic, shell)
        self._magics: dict[tuple[str, str], Any] = {
            ("cell", "gradwatch"): self.watch_cell,
            ("line", "gradwatch"): self.control,
            ("line", START_MAGIC): self.start_watching,
        }
        self._events = {
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
            "post_execute": self._after_execution,
        }

    def install(self) -> None:
        for (kind, name), magic in self._magics.items():
            self.shell.register_magic_function(magic, kind, name)
        self.shell.input_transformers_post.append(self._transformer)
        for event, callback in self._events.items():
            self.shell.events.register(event, callback)
        self._cells.install()
        if _unloaded_while_on.pop(self.shell, None) == self.shell.execution_count:
            self.control("on")

    def uninstall(self) -> None:
        self._finish(depth=0)
        if self._always:
            _unloaded_while_on[self.shell] = self.shell.execution_count
        self._cells.uninstall()
        self.shell.input_transformers_post.remove(self._transformer)
        for event, callback in self._events.items():
            self.shell.events.unregister(event, callback)
        for kind, name in self._magics:
            self.shell.magics_manager.magics[kind].pop(name, None)

    def watch_cell(self, line: str, cell: str) -> None:
        """Run this cell as usual, and show which in-place operation broke backward, if any did."""
        # Only a direct call comes here: a cell's own magic line is replaced before it runs.
        ipython_options.parse(line)
        result = self.shell.run_cell(f"%%gradwatch {line}\n{cell}")
        if error := result.error_before_exec or result.error_in_exec:
            error._render_traceback_ = list  # it has been shown once already
            raise error

    watch_cell.__doc__ = f"{watch_cell.__doc__}\n\n{ipython_options.PARSER.format_help()}"

    def control(self, line: str) -> None:
        """Explain the last failure, or watch every cell.

        %gradwatch      explain the last autograd error from its traceback, with no re-run
        %gradwatch on   watch every cell, and show a report only on an alarm
        %gradwatch off  stop that
        """
        match line.partition("#")[0].split():
            case []:
                self._explain_last_failure()
            case ["on"]:
                self._watch_quietly()
                self._always = True
            case ["off"]:
                self._always = False
            case _:
                raise UsageError(say("magic.usage"))

    def start_watching(self, line: str) -> None:
        """What the line `%%gradwatch` becomes."""
        self._cells.hide_start()
        options = ipython_options.parse(line)
        for watch in [watch for watch in self._watches if watch.automatic]:
            if watch.depth == len(self._cells.running):
                self._stop(watch)
        self._start(options, automatic=False)

    def _watch_quietly(self) -> None:
        if not self._watches:
            self._start(ipython_options.parse("--quiet"), automatic=True)

    def _start(self, options: argparse.Namespace, automatic: bool) -> None:
        early = EarlyAlarm(self.shell)
        settings = Options.among(options)
        withheld = WithheldOutputs(self.shell) if options.quiz else None
        on_alarm = None if withheld else early.show
        try:
            watcher = watching.Watcher(
                settings, on_alarm, self.shell.user_ns, lang=options.lang, own=options.own
            )
            watcher.start()
        except GradwatchError as error:
            raise UsageError(str(error)) from None
        if not self._watches:
            self._own_showtraceback = vars(self.shell).get("showtraceback")
            self.shell.showtraceback = partial(self._show_traceback, self.shell.showtraceback)
        depth = len(self._cells.running)
        self._watches.append(_Watch(watcher, options, early, depth, automatic, withheld))
        if withheld:
            withheld.start()

    def _stop(self, watch: _Watch, error: BaseException | None = None) -> None:
        self._watches.remove(watch)
        if watch.withheld:
            watch.withheld.stop()
        if not self._watches:
            vars(self.shell).pop("showtraceback", None)
            if self._own_showtraceback:
                self.shell.showtraceback = self._own_showtraceback
        # A cell that only looks at `gradwatch.last()` must not replace it.
        watch.watcher.stop(remember_empty=not watch.automatic, error=error)

    def _finish(self, depth: int, error: BaseException | None = None) -> bool:
        """Returns whether a quiz was shown."""
        was_quiz = False
        for watch in [watch for watch in reversed(self._watches) if watch.depth >= depth]:
            self._stop(watch, error)
            quiz = as_quiz(watch.watcher.report, watch.withheld, error) if watch.withheld else None
            if quiz:
                watching.remember(quiz)
                was_quiz = True
            self._deliver(watch, quiz)
        return was_quiz

    def _deliver(self, watch: _Watch, quiz: Report | None) -> None:
        watcher, options = watch.watcher, watch.options
        if options.output:
            self.shell.user_ns[options.output] = quiz or watcher.report
        watch.early.withdraw()
        if watcher.alarmed or watcher.faulted or not options.quiet:
            show(self.shell, quiz or watcher.report, options.view)
        if options.save:
            try:
                (quiz or watcher.report).save(options.save)
            except ReportError as refusal:
                print(say("magic.not_saved", refusal=refusal), file=sys.stderr)

    def _show_traceback(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        from gradwatch.record.intercept.tracebacks import prune_traceback

        if error := sys.exception():
            prune_traceback(error)
            if self._watches:
                self._watched_failure = id(error), self._watches[-1].watcher
        # In a notebook the diagnosis goes above PyTorch's long traceback, where it is seen first.
        # A quiz goes on instead, to withhold the traceback too.
        is_quiz = any(watch.withheld for watch in self._watches)
        if kwargs.get("running_compiled_code") and has_rich_output(self.shell) and not is_quiz:
            try:
                self._finish(len(self._cells.running), error)
            finally:
                original(*args, **kwargs)
            return None
        return original(*args, **kwargs)

    def _before_cell(self, info: Any) -> None:
        self._cells.begin(info.raw_cell, getattr(info, "cell_id", None))
        if self._always:
            self._watch_quietly()

    def _after_cell(self, result: Any) -> None:
        if result is not None and not result.info.raw_cell.strip():
            return  # an empty cell is never announced
        failed = result is None or not result.success
        try:
            was_quiz = self._finish(len(self._cells.running), result and result.error_in_exec)
        finally:
            self._cells.end(failed)
        if was_quiz and result:
            result.error_in_exec = None  # the front end would mark the cell, and stop Run All

    def _after_execution(self) -> None:
        if not self._cells.running:  # a silent execution, which has no other event
            self._finish(depth=0)

    def _explain_last_failure(self) -> None:
        error = _last_error(self.shell)
        watched = self._watched_failure
        if watched and watched[0] == id(error) and watched[1].alarmed:
            show(self.shell, watched[1].report)
            return
        try:
            from gradwatch.record.inspection import after_the_fact
        except UnsupportedTorchError as unsupported:
            raise UsageError(str(unsupported)) from None
        recording = after_the_fact(error, self.shell.user_ns) if error else None
        if recording:
            report = Report(diagnose_safely(recording))
            watching.remember(report)
            show(self.shell, report)
        elif error:
            kind = textwrap.shorten(f"{type(error).__name__}: {error}", 100)
            print(say("magic.other_error", error=kind))
        else:
            print(say("magic.no_error"))


def _last_error(shell: Any) -> BaseException | None:
    """The last error other than a misused magic, even from before gradwatch was loaded."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if not isinstance(error, UsageError):
        return error
    # A UsageError prints no traceback, so IPython still has the one before. That starts in
    # IPython's own frame, which holds the cell's result.
    shown = getattr(shell.InteractiveTB, "tb", None)
    result = shown.tb_frame.f_locals.get("result") if shown else None
    return getattr(result, "error_in_exec", None)


def load_ipython_extension(shell: Any) -> None:
    unload_ipython_extension(shell)
    _loaded[shell] = Extension(shell)
    _loaded[shell].install()


def unload_ipython_extension(shell: Any) -> None:
    if shell in _loaded:
        _loaded.pop(shell).uninstall()
