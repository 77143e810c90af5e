"""Printing a process's findings, so that a job tells each of them once."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path

import xxhash

from gradwatch.format import types as fmt
from gradwatch.hosts.cli.job import stories_of, story_of
from gradwatch.hosts.console import Console
from gradwatch.report import Report
from gradwatch.wording import say


class Teller:
    def __init__(self, console: Console, name: str, claims: Callable[[], Path | None]) -> None:
        """Processes that share the folder `claims` leave a finding to the first that has it.

        An earlier process of the same `name` does not count, since that was another run.
        """
        self._console, self._name, self._claims = console, os.fsencode(name), claims
        self._told: set[Hashable] = set()
        self._told_early: tuple[Hashable, ...] = ()

    def early(self, report: fmt.Report) -> None:
        if stories_of(news := self._untold(report)):
            self._told_early = stories_of(report)
            self._console.show(news, then=say("command.goes_on"))

    def news(self, report: fmt.Report) -> None:
        if stories_of(news := self._untold(report)):
            self._console.show(news)

    def verdict(self, report: fmt.Report, is_one_of_many: bool) -> None:
        stories = stories_of(report)
        if stories and stories == self._told_early:  # only the counts and the sizes are news
            notes = [one for one in report["findings"] if one.get("quiet")]
            self._console.show(report | {"findings": notes})
            for finding in Report(report).alarms[1:]:
                self._console.announce(finding.headline)
            return
        self._told -= set(self._told_early)  # they come again, beside the new ones
        news = self._untold(report)
        if is_one_of_many and stories and not stories_of(news):
            self._console.say(say("process.told_elsewhere"))
        else:
            self._console.show(news)

    def _untold(self, report: fmt.Report) -> fmt.Report:
        new = set(filter(self._claim, set(stories_of(report)) - self._told))
        self._told |= new
        kept = [one for one in report["findings"] if one.get("quiet") or story_of(one) in new]
        return report | {"findings": kept}

    def _claim(self, story: Hashable) -> bool:
        """In doubt, a finding is better told twice."""
        if folder := self._claims():
            path = folder / xxhash.xxh3_128_hexdigest(ascii(story).encode())
            with suppress(OSError):
                folder.mkdir(mode=0o700, exist_ok=True)
                with suppress(FileExistsError), path.open("xb") as file:
                    file.write(self._name)
                return path.read_bytes() == self._name
        return True
