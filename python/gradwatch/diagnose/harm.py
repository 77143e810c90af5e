"""What a finding did to the gradients: its size, its reach, and whether it was rescued."""

import math
from decimal import Decimal
from functools import reduce

from gradwatch.diagnose.evidence.story import Story
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace import graphs
from gradwatch.trace.harm import Excuse, Harm, Size
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import IncidentKind, Node
from gradwatch.trace.recording import MEGABYTE, Recording
from gradwatch.wording import code, listing, say, sentence

MOST_WEIGHTS = 50
MOST_NAMED = 5


def percent(error: float) -> str:
    if not math.isfinite(error):
        return say("harm.infinite")
    if error and not 1e-10 <= error < 1e6:
        return f"{100 * error:.1e}%"
    return f"{Decimal(f'{100 * error:.{2 if error < 0.995 else 3}g}'):,f}%"


def memory(size: int) -> str:
    for unit, name in ((MEGABYTE << 10, "GB"), (MEGABYTE, "MB"), (1 << 10, "kB")):
        if size >= unit:
            return f"{size / unit:,.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"


class Effect:
    """That of a finding, together with those that the same fix mends."""

    def __init__(self, story: Story, others: list[Incident], recording: Recording) -> None:
        self._story, self._recording = story, recording
        self._incident = incident = story.incident
        self._alike = [one for first in (incident, *others) for one in (first, *first.also)]
        harms = [one.harm for one in (incident, *others) if one.harm]
        self._harm = reduce(Harm.and_then, harms) if harms else None
        self._worst = self._harm.worst if self._harm else None
        self._is_one = incident.count == 1 and not others
        self._words = {**story.words, "error": percent(self._worst.error) if self._worst else ""}

    def headline(self, plain: str) -> str:
        incident, worst, words = self._incident, self._worst, self._words
        if incident.excuse:
            tolerance = percent(self._recording.settings.tolerance)
            key = incident.excuse.value + ("" if worst else "_unmeasured")
            return sentence(f"excuse.{key}", tolerance=tolerance, **words)
        if incident.rescued and incident.kind is IncidentKind.SILENT:
            plain = sentence("harm.caught", **words)
        if worst is None:
            return plain
        if not math.isfinite(worst.error):
            return plain if incident.rescued else say("harm.headline_unbounded", headline=plain)
        if self._harm and self._harm.unmeasured and not incident.rescued:
            return say("harm.headline_partly", headline=plain, **words)
        key = ("caught_by" if incident.rescued else "headline") + ("" if self._is_one else "_most")
        return say(f"harm.{key}", headline=plain, **words)

    def summary(self) -> list[str]:
        harm = self._harm
        if harm is None or self._incident.excuse is Excuse.ROUNDING:
            return []
        if not (harm.first and harm.worst and harm.latest):
            return [say("harm.summary_unknown")]
        if harm.first.time == harm.latest.time or not math.isfinite(harm.latest.error):
            return []
        return [say("harm.summary_run", **_in_words(worst=harm.worst, latest=harm.latest))]

    def fields(self) -> fmt.Effects:
        incident, harm = self._incident, self._harm
        weights = self._weights()
        names = [name for name in map(self._story.namer.label, weights) if name]
        told = self._size(harm) + self._reach(names, len(weights)) if harm else []
        if incident.rescued and incident.kind is IncidentKind.VERSION:
            told.append(say("rescue.effect", **self._words))
        sizes = {"gradient_error": self._worst, "latest_gradient_error": harm and harm.latest}
        return {
            **{key: s.error for key, s in sizes.items() if s and math.isfinite(s.error)},  # type: ignore[typeddict-item]
            **present(
                weights=names[:MOST_WEIGHTS],
                rescued=incident.rescued,
                excuse=incident.excuse and incident.excuse.value,
                effect=told,
            ),
        }

    def _size(self, harm: Harm) -> list[str]:
        told = []
        if harm.worst and not math.isfinite(harm.worst.error):
            told.append(say("harm.unbounded", **self._words))
        elif harm.worst:
            key = (
                "size_caught" if self._incident.rescued else "size" if self._is_one else "size_most"
            )
            told.append(say(f"harm.{key}", **self._words))
        if harm.first and harm.worst and harm.latest and harm.first.time != harm.latest.time:
            sizes = _in_words(first=harm.first, worst=harm.worst, latest=harm.latest)
            told.append(say("harm.run", **sizes))
        if harm.unmeasured and not harm.is_rounding:
            told.append(say("harm.partly" if harm.worst else "harm.unknown"))
            budget = memory(self._recording.copy_budget)
            told.append(say(f"harm.unmeasured.{harm.unmeasured.value}", budget=budget))
        return told

    def _weights(self) -> list[Node]:
        """The leaves under the wrong gradients, as far as their pass went."""
        found: dict[object, Node] = {}
        for backward in dict.fromkeys(one.backward for one in self._alike):
            own = (one.harm for one in self._alike if one.backward is backward)
            under = graphs.reachable(node for harm in own if harm for node in harm.spoiled)
            served = {*backward.executing, *backward.inputs} if backward else set()
            for node in under:
                if node.leaf and node in served:
                    found.setdefault(node.identity, node)
        return list(found.values())

    def _reach(self, names: list[str], count: int) -> list[str]:
        listed = [code(name) for name in names[:MOST_NAMED]]
        if others := count - len(listed):
            listed.append(say("words.more" if names[MOST_NAMED:] else "harm.unnamed", count=others))
        is_measured = self._harm and self._worst and not self._harm.unmeasured
        is_sure = is_measured and not self._incident.rescued and not _changes_a_part(self._incident)
        key = "harm.reaches" if is_sure else "harm.may_reach"
        return [say(key, weights=listing(listed, len(listed)))] if listed else []


def _changes_a_part(incident: Incident) -> bool:
    """Some of the weights behind the tensor may then lie behind the rest alone."""
    whole = math.prod(incident.save.region.shape) if incident.save else 0
    return all(one.region and math.prod(one.region.shape) < whole for one in incident.writes)


def _in_words(**sizes: Size) -> dict[str, str]:
    return {name: percent(size.error) for name, size in sizes.items()}


def rescue_notices(recording: Recording) -> list[str]:
    if not recording.options.keep_going:
        return []
    incidents, notices = recording.incidents.values(), []
    if kinds := {one.kind for one in incidents if one.rescued}:
        key = "rescue.only_ran" if IncidentKind.VERSION in kinds else "rescue.only_right"
        notices.append(say(key, memory=memory(recording.most_bytes_copied)))
    stale = (IncidentKind.VERSION, IncidentKind.SILENT)
    if any(one.kind in stale and not (one.rescued or one.is_note) for one in incidents):
        notices.append(say("rescue.failed", budget=memory(recording.copy_budget)))
    if any(one.excuse is Excuse.IGNORED and not one.rescued for one in incidents):
        notices.append(say("rescue.ignored"))
    return notices
