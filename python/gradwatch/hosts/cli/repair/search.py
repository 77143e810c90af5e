"""Trying candidates, best first, from one alarm to the next until none is left."""

from dataclasses import dataclass, replace
from pathlib import Path

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.repair import checks
from gradwatch.hosts.cli.repair.candidates import Candidate, candidates, identities
from gradwatch.hosts.cli.repair.draft import Draft, UnusableEdit
from gradwatch.hosts.cli.repair.processes import Lost, Runner
from gradwatch.hosts.cli.repair.progress import Progress
from gradwatch.hosts.cli.repair.runs import STEPS_PAST, Plan, Position, Run, later, past
from gradwatch.hosts.cli.repair.writing import check_unchanged
from gradwatch.wording import say

MOST_RUNS = 60
_STEPS_TO_SPARE = 2
"""A candidate runs further than the run it is compared with, as it may step in another order."""


@dataclass(eq=False)
class Stage:
    """The program after some fixes."""

    draft: Draft
    run: Run
    until: Position | None = None
    previous: "Stage | None" = None
    fix: Candidate | None = None
    copies: Run | None = None
    """The same text, run with every tensor copied as it is saved."""

    @property
    def history(self) -> "list[Stage]":
        """The stages before this one, from the first."""
        return [*self.previous.history, self.previous] if self.previous else []

    @property
    def fixes(self) -> list[Candidate]:
        return [stage.fix for stage in (*self.history, self) if stage.fix]

    def horizon(self, steps: int) -> Position:
        return past(self.run.alarm_at or self.run.position, self.run.optimizers, steps)


class Search:
    def __init__(self, plan: Plan, runner: Runner, progress: Progress) -> None:
        self._plan, self._runner, self._progress = plan, runner, progress
        self._tried: list[dict[Path, bytes]] = []
        self._runs = 0
        self._repeats = False
        self.imported: dict[Path, bytes] = {}
        """Each file of the user's, as the first run to import it found it."""

    def start(self) -> Stage | Lost:
        run = self._run(say("repair.run.original"))
        if isinstance(run, Lost):
            return run
        self._plan = replace(self._plan, seeds=run.seeds)
        return Stage(Draft(), run)

    def repair(self, stage: Stage) -> Stage:
        """A stage with no alarm, or else the one that got furthest."""
        self._progress.alarm(stage.run, first=stage.previous is None)
        furthest = stage
        for fix in candidates(stage.run.report):
            # The best fix held, and what it left needs a decision. Another must not make that one.
            if furthest is not stage and not (fix.keeps_result or candidates(furthest.run.report)):
                continue
            if self._runs >= MOST_RUNS:
                self._progress.note(say("repair.enough", count=self._runs))
                break
            if (tried := self._try(stage, fix)) is None:
                continue
            end = self.repair(tried) if tried.run.report.alarms else tried
            if not end.run.report.alarms:
                return end
            furthest = max(furthest, end, key=lambda one: len(one.fixes))
        return furthest

    def _try(self, stage: Stage, fix: Candidate) -> Stage | None:
        try:
            draft = stage.draft.edited(fix.edits, self.imported)
        except UnusableEdit as reason:
            self._progress.note(say("repair.unusable.fix", fix=fix.title, reason=reason))
            return None
        if draft.contents in self._tried:
            return None
        self._tried.append(draft.contents)
        self._copies(stage)
        until = later(stage.horizon(STEPS_PAST + _STEPS_TO_SPARE), stage.until)
        run = self._run(fix.title, patched=draft.contents, until=until)
        if isinstance(run, Lost):
            self._progress.rejected(run.reason)
            return None
        tried = Stage(draft, run, until, stage, fix)
        if objection := self._objection(stage, tried):
            self._progress.rejected(objection)
            return None
        self._progress.held(alarm_left=bool(run.report.alarms))
        return tried

    def _objection(self, stage: Stage, tried: Stage) -> str | None:
        run = tried.run
        if run.faulted:
            return say("repair.harm.unwatched")
        if identities(stage.run.report, stage.draft)[0] in identities(run.report, tried.draft):
            return say("repair.harm.same_alarm")
        if run.failure and not run.report.alarms and not self._fails_anyway(stage, run):
            return say("repair.harm.failure", failure=run.failure)
        harm = self._harm_on_the_way(stage, tried) if run.report.alarms else self._harm(tried)
        if harm:
            self._check_that_it_repeats(stage)
        return harm

    def _fails_anyway(self, stage: Stage, run: Run) -> bool:
        """The program may have another fault further on, which is none of the edit's doing."""
        copies = self._copies(stage)
        if run.failure == copies.failure and not checks.gets_past(copies, stage.run):
            raise GradwatchError(say("repair.error.fails_again", failure=run.failure))
        return run.failure == copies.failure

    def _harm_on_the_way(self, stage: Stage, tried: Stage) -> str | None:
        """What can be judged of a fix whose run stops at the next alarm."""
        harm = checks.changed_step(stage.run, tried.run, whole=False)
        if not harm and tried.fixes[-1].keeps_result and candidates(tried.run.report):
            return checks.different_result(self._copies(stage), self._copies(tried))
        return harm

    def _harm(self, end: Stage) -> str | None:
        """All the fixes together, against the program as it was before each."""
        for number, stage in enumerate(end.history):
            copies, promised = self._copies(stage), end.fixes[number:]
            harm = checks.changed_step(stage.run, end.run, whole=True)
            harm = harm or checks.lost_gradient(stage.run, copies, end.run)
            if not harm and all(fix.keeps_result for fix in promised):
                # Copies also undo a write that is ignored, so then both sides need them.
                has_excuses = any(one.get("excuse") for one in end.run.report.findings)
                harm = checks.different_result(
                    copies, self._copies(end) if has_excuses else end.run
                )
            if harm:
                return harm
        return None

    def _check_that_it_repeats(self, stage: Stage) -> None:
        if not self._repeats:
            again = self._run_with_copies(stage, say("repair.run.again"))
            if not checks.repeats(self._copies(stage), again):
                raise GradwatchError(say("repair.error.unrepeatable"))
            self._repeats = True

    def _copies(self, stage: Stage) -> Run:
        if stage.copies is None:
            stage.copies = self._run_with_copies(stage, say("repair.run.copies"))
        return stage.copies

    def _run_with_copies(self, stage: Stage, title: str) -> Run:
        run = self._run(
            title,
            patched=stage.draft.contents,
            until=stage.horizon(STEPS_PAST),
            copy_saves=True,
            keep_graphs=any(first.kind == "related" for first in stage.run.report.alarms[:1]),
        )
        if isinstance(run, Lost):  # the copies may not fit in memory, say
            raise GradwatchError(say("repair.error.no_copies", reason=run.reason))
        return run

    def _run(self, title: str, **changes: object) -> Run | Lost:
        self._runs += 1
        with self._progress.running(self._runs, title):
            run = self._runner.run(replace(self._plan, **changes))  # type: ignore[arg-type]
        if isinstance(run, Run):
            self.imported = run.sources | self.imported
        check_unchanged(self.imported)
        return run
