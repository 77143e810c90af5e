"""`--fix` and `--diff`, from the warning before the first run to the exit status."""

import shlex
from pathlib import Path

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.options import Options
from gradwatch.hosts.cli.repair import patch, summary, writing
from gradwatch.hosts.cli.repair.candidates import candidates
from gradwatch.hosts.cli.repair.processes import Lost, Runner
from gradwatch.hosts.cli.repair.progress import Progress
from gradwatch.hosts.cli.repair.runs import Plan
from gradwatch.hosts.cli.repair.search import Search, Stage
from gradwatch.hosts.console import Console
from gradwatch.wording import code, listing, say

NOT_REPAIRED_STATUS = 1
INTERRUPTED_STATUS = 130


def repair(options: Options) -> int:
    console = Console(options.colour)
    patch_path = options.diff and options.diff.expanduser().resolve()
    if patch_path:
        writing.check_writable(patch_path)
    if not options.quiet:
        console.announce(say("repair.warning", program=options.program.target))
        console.gap()
    progress = Progress(console, quiet=options.quiet)
    try:
        runner = Runner(progress.tick, options.timeout)
        search = Search(Plan(options.program, options.deep, options.eager), runner, progress)
        first = search.start()
        if isinstance(first, Lost) or not first.run.report.alarms:
            return _nothing_to_fix(console, first, runner.last_output)
        end = search.repair(first)
    except KeyboardInterrupt:
        console.gap()
        console.announce(say("repair.end.interrupted"))
        return INTERRUPTED_STATUS
    if end.run.report.alarms:
        return _give_up(console, end, search.imported)
    summary.show_edits(console, end, search.imported)
    summary.show_checks(console, end)
    if patch_path:
        console.announce(_write_patch(patch_path, end.draft.contents, search.imported))
    else:
        console.announce(_write_sources(end.draft.contents, search.imported))
    return 0


def _nothing_to_fix(console: Console, first: Stage | Lost, output: list[str]) -> int:
    if isinstance(first, Stage) and not first.run.failure:
        console.show(first.run.report.to_dict())
        if first.run.alarm_at and not first.run.report.findings:  # the report could not be built
            return NOT_REPAIRED_STATUS
        console.announce(say("repair.end.no_alarm"))
        return 0
    console.gap()
    if output:
        console.quote(output)
        console.gap()
    if isinstance(first, Lost):
        console.announce(say("repair.end.lost", reason=first.reason))
    else:
        console.announce(say("repair.end.other_failure", failure=first.run.failure))
    return NOT_REPAIRED_STATUS


def _give_up(console: Console, end: Stage, originals: dict[Path, bytes]) -> int:
    if end.fixes:
        summary.show_edits(console, end, originals)
        console.tell(say("repair.end.what_is_left"))
    console.show(end.run.report.to_dict())
    console.gap()
    had_edits = candidates(end.run.report)
    reason = "partly" if end.fixes else "none_holds" if had_edits else "only_advice"
    console.announce(say(f"repair.end.{reason}"))
    return NOT_REPAIRED_STATUS


def _write_sources(contents: dict[Path, bytes], originals: dict[Path, bytes]) -> str:
    try:
        writing.write_sources(contents, originals)
    except GradwatchError as error:
        raise GradwatchError(say("repair.error.use_diff", error=error)) from None
    return say("repair.end.wrote", files=listing(list(map(writing.shown, contents)), len(contents)))


def _write_patch(path: Path, contents: dict[Path, bytes], originals: dict[Path, bytes]) -> str:
    writing.write_patch(path, patch.as_patch(contents, originals))
    root, name = patch.root_of(contents), writing.shown(path)
    command = f"git apply {shlex.quote(name)}"
    if root != Path.cwd():
        command = f"git -C {shlex.quote(str(root))} apply {shlex.quote(str(path))}"
    return say("repair.end.wrote_patch", file=name, command=code(command))
