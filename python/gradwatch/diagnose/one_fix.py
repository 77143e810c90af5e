"""Findings that one fix mends are told once."""

from dataclasses import dataclass, field

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix
from gradwatch.diagnose.picture.tables import Tables
from gradwatch.format import types as fmt
from gradwatch.trace.model import IncidentKind
from gradwatch.trace.recording import writing_line
from gradwatch.trace.sources import Site
from gradwatch.wording import listing, say

_KINDS_OF_ONE_STORY = ({IncidentKind.VERSION, IncidentKind.NEXT_VERSION}, {IncidentKind.SILENT})


@dataclass
class Told:
    """A finding to tell in full, with the others that need the same fix."""

    cause: Cause
    fixes: list[Fix]
    others: list[Story] = field(default_factory=list)

    def takes_in(self, cause: Cause, fixes: list[Fix]) -> bool:
        own, other = self.cause.story.incident, cause.story.incident
        if not any({own.kind, other.kind} <= kinds for kinds in _KINDS_OF_ONE_STORY):
            return False
        if (own.excuse, own.rescued) != (other.excuse, other.rescued):
            return False
        edits = [offered[0].edits if offered else [] for offered in (self.fixes, fixes)]
        if any(edits):
            return edits[0] == edits[1]
        # Advice in words is the same where one line does the same harm.
        is_located = self.cause.story.site_of_write(self.cause.story.write) is not None
        is_alike = cause.name == self.cause.name and writing_line(own) == writing_line(other)
        return is_located and is_alike

    def places(self, tables: Tables) -> list[fmt.MendedToo]:
        return [
            {
                "saved": tables.site(story.sites.of(story.saving_call)),
                "write": tables.site(story.site_of_write(story.write)),
            }
            for story in self.others
        ]

    def sentences(self, tables: Tables) -> list[str]:
        def line(site: Site | None) -> str:
            own = self.cause.story.site_of_write(self.cause.story.write)
            if site is None or (own and own.source is site.source):
                return say("words.line", line=site.line) if site else say("words.unknown_line")
            label = tables.sources[tables.source(site.source)]["label"]
            return say("words.line_in", line=site.line, source=label)

        def place(story: Story) -> str:
            is_same = writing_line(story.incident) == writing_line(self.cause.story.incident)
            return say(
                "one_fix.saved" if is_same else "one_fix.saved_and_changed",
                tensor=story.tensor.prose,
                saved=line(story.sites.of(story.saving_call)),
                written=line(story.site_of_write(story.write)),
            )

        places = list(map(place, self.others))
        return [say("one_fix.places", places=listing(places, most=6))] if places else []


def told_once(causes: list[Cause], fixes: list[list[Fix]]) -> list[Told]:
    told: list[Told] = []
    for cause, offered in zip(causes, fixes, strict=True):
        if first := next((one for one in told if one.takes_in(cause, offered)), None):
            first.others.append(cause.story)
        else:
            told.append(Told(cause, offered))
    return told
