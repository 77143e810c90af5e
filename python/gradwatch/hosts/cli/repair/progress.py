"""Telling the user what is being tried, and what came of it."""

import contextlib
import time
from collections.abc import Iterator

from gradwatch.hosts.cli.repair.runs import Position, Run
from gradwatch.hosts.console import Console
from gradwatch.render.terminal import BOLD, DIM, GREEN, RED, YELLOW
from gradwatch.wording import say

_SECONDS_BETWEEN_LOG_LINES = 30


class Progress:
    def __init__(self, console: Console, *, quiet: bool) -> None:
        self._console, self._quiet = console, quiet
        self._started = self._logged = 0.0

    @contextlib.contextmanager
    def running(self, number: int, title: str) -> Iterator[None]:
        self._tell(title, say("repair.label.run", number=number), BOLD)
        self._started = self._logged = time.monotonic()
        try:
            yield
        finally:
            self._console.flash("")

    def tick(self, position: Position) -> None:
        now = time.monotonic()
        text = say("repair.tick", **position._asdict(), seconds=int(now - self._started))
        if self._quiet or self._console.flash(f"  {text}"):
            return
        if now - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            self._logged = now
            self.note(text)

    def alarm(self, run: Run, *, first: bool) -> None:
        alarm = run.report.alarms[0]
        label = alarm.kind_label if first else say("repair.label.next")
        self._tell(alarm.headline, label, RED, indent=2)

    def rejected(self, reason: str) -> None:
        self._tell(reason, say("repair.label.rejected"), YELLOW, indent=2)

    def held(self, *, alarm_left: bool) -> None:
        key = "so_far" if alarm_left else "holds"
        self._tell(say(f"repair.verdict.{key}"), say(f"repair.label.{key}"), GREEN, indent=2)

    def note(self, text: str) -> None:
        self._tell(text, "", DIM, indent=2)

    def _tell(self, text: str, label: str, colour: str, indent: int = 0) -> None:
        if not self._quiet:
            self._console.tell(text, label=label, colour=colour, indent=indent)
