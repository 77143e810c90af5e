"""The edits that a search ended with, and what the runs have shown about them."""

from collections.abc import Iterator
from pathlib import Path

from gradwatch.hosts.cli.repair import checks
from gradwatch.hosts.cli.repair.patch import as_text
from gradwatch.hosts.cli.repair.search import Stage
from gradwatch.hosts.console import Console
from gradwatch.render.terminal import BOLD, GREEN
from gradwatch.wording import say


def show_edits(console: Console, end: Stage, originals: dict[Path, bytes]) -> None:
    console.gap()
    for number, fix in enumerate(end.fixes, 1):
        console.tell(fix.title, label=say("repair.label.fix", number=number), colour=GREEN)
        console.tell(fix.effect, indent=2)
    console.gap()
    console.quote(as_text(end.draft.contents, originals), as_diff=True)
    console.gap()


def show_checks(console: Console, end: Stage) -> None:
    for label, items in (("checked", _checked(end)), ("unchecked", _unchecked(end))):
        if lines := list(items):
            console.tell("", label=say(f"repair.label.{label}"), colour=BOLD)
            for line in lines:
                console.tell(line, bullet=True, indent=2)
    console.gap()


def _checked(end: Stage) -> Iterator[str]:
    steps, passes = end.run.position
    extent = say("words.passes", count=passes)
    if steps:
        extent = say("words.and", first=say("repair.steps", count=steps), last=extent)
    is_whole = end.run.finished and not end.run.failure
    yield say("repair.checked.whole" if is_whole else "repair.checked.part", extent=extent)
    if worked := (end.history[0].run.alarm_at or end.run.position).steps:
        tracks = end.history[0].run.tracks.values()
        is_thinned = any(len(track.kept) < track.worked for track in tracks)
        yield say(f"repair.checked.{'some_steps' if is_thinned else 'steps'}", count=worked)
    if count := checks.learners(end.run):
        yield say("repair.checked.weights", count=count)
    if _is_promised(end) and _was_compared(end):
        yield say("repair.checked.copies")


def _unchecked(end: Stage) -> Iterator[str]:
    if end.run.failure:
        yield say("repair.unchecked.failure", failure=end.run.failure)
    elif not end.run.finished:
        yield say("repair.unchecked.rest")
    if end.run.position.steps and not checks.learners(end.run):
        yield say("repair.unchecked.nothing_learns")
    if not _is_promised(end):
        yield say("repair.unchecked.meaning")
    elif not _was_compared(end):
        yield say("repair.unchecked.copies")
    if end.run.report.status == "incomplete":
        yield from end.run.report.notices


def _is_promised(end: Stage) -> bool:
    return all(fix.keeps_result for fix in end.fixes)


def _was_compared(end: Stage) -> bool:
    return all(one.copies and checks.is_reference(one.copies, one.run) for one in end.history)
