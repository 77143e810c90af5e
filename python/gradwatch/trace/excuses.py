"""Which wrong gradients are only notes: by their size, a comment, or the project's settings."""

import io
import re
import tokenize
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse

from gradwatch.settings import Settings
from gradwatch.trace.frames import all_frames, instruction_key, span_of, user_frame
from gradwatch.trace.harm import Excuse, Unmeasured
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, KnownBy, Write
from gradwatch.trace.sources import Sites

_COMMENT = re.compile(r"#\s*gradwatch:\s*ignore(?![\w-])")


class Excuses:
    def __init__(
        self,
        settings: Settings,
        seen_writers: Callable[[], list[Call]],
        incidents: Callable[[], list[Incident]],
    ) -> None:
        self._settings, self._seen_writers, self._incidents = settings, seen_writers, incidents
        self._sites = Sites()

    def of(self, incident: Incident) -> Excuse | None:
        if incident.kind is not IncidentKind.SILENT:
            return None
        if harm := incident.harm:
            if harm.is_rounding:
                return Excuse.ROUNDING
            if harm.worst and not harm.unmeasured and harm.worst.error <= self._settings.tolerance:
                return Excuse.TOLERATED
            is_estimated = harm.unmeasured is Unmeasured.NOT_FINITE
            if is_estimated and harm.estimate <= self._settings.tolerance:
                return Excuse.TOLERATED
        return Excuse.IGNORED if self.ignores_all(incident) else None

    def ignores_all(self, incident: Incident) -> bool:
        is_silent = incident.kind is IncidentKind.SILENT
        others = filterfalse(self.ignores, incident.writes)
        repeats = (self._repeats_an_ignored_write(incident, write) for write in others)
        return is_silent and bool(incident.writes) and all(repeats)

    def to_blame(self, incident: Incident) -> list[Write]:
        """Without the ignored writes, if an alarm stands because of the others."""
        if incident.kind is not IncidentKind.SILENT or len(incident.writes) < 2:
            return incident.writes
        return [*filterfalse(self.ignores, incident.writes)] or incident.writes

    def ignores(self, write: Write) -> bool:
        if write.known_by is KnownBy.UNWATCHED:
            return False
        if write.known_by is KnownBy.WINDOW:
            return self._ignores_between(write.since, write.call)
        site = self._sites.of(write.call)
        if site and _marked_lines(site.source.compiled) & {*range(site.span[0], site.span[1] + 1)}:
            return True
        # A library's own files count too, on the way from the user's line to the write.
        outermost = user_frame(write.call)
        for code, offset in all_frames(write.call.frames, write.call.scope):
            first, last, _, _ = span_of(code, offset)
            if self._settings.ignores(code.co_filename, range(first, last + 1), code.co_qualname):
                return True
            if (code, offset) == outermost:
                break
        return False

    def _repeats_an_ignored_write(self, incident: Incident, write: Write) -> bool:
        """Once lines are no longer traced, the same save's spoiler shows only as a range."""
        if write.known_by is not KnownBy.WINDOW or not (incident.save and incident.save.call):
            return False
        saving = instruction_key(incident.save.call)
        return any(
            one.excuse is Excuse.IGNORED
            and one.writes[0].known_by is KnownBy.LINE
            and one.save
            and one.save.call
            and instruction_key(one.save.call) == saving
            for one in self._incidents()
        )

    def _ignores_between(self, since: Call | None, until: Call) -> bool:
        start, end = self._sites.of(since), self._sites.of(until)
        if not (start and end and start.source is end.source):
            return False
        lines = {*range(start.span[0], end.span[1] + 1)}
        # A line whose write was seen to reach a save is marked for that one.
        for site in filter(None, map(self._sites.of, self._seen_writers())):
            if site.source is end.source:
                lines.difference_update(range(site.span[0], site.span[1] + 1))
        if lines & _marked_lines(end.source.compiled):
            return True
        return bool(lines) and self._settings.ignores(end.source.filename, lines, "")


@lru_cache(maxsize=32)
def _marked_lines(text: str) -> set[int]:
    lines = set()
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text * ("gradwatch:" in text)).readline):
            if token.type == tokenize.COMMENT and _COMMENT.search(token.string):
                lines.add(token.start[0])
    return lines
