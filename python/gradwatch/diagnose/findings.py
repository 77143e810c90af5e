"""Incidents as the findings of the report format."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from gradwatch.diagnose.alias_chain import alias_chain
from gradwatch.diagnose.captions import captions
from gradwatch.diagnose.causes.catalogue import classify
from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.outside import from_outside
from gradwatch.diagnose.fixes.ranking import best_fixes
from gradwatch.diagnose.harm import Effect
from gradwatch.diagnose.one_fix import Told, told_once
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.picture.tables import Tables, plain_shape
from gradwatch.diagnose.places import Places, number_from_one
from gradwatch.diagnose.rerun.plan import with_reruns
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.patch import UnsureError
from gradwatch.format import types as fmt
from gradwatch.format.types import present
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, Write
from gradwatch.trace.recording import STRICT_VARIABLE, Recording, describe_fault
from gradwatch.wording import code, listing, paragraph, say, sentence

_KINDS: dict[IncidentKind, tuple[fmt.FindingKind, str]] = {
    IncidentKind.VERSION: ("error", "error"),
    IncidentKind.SILENT: ("silent", "silent"),
    IncidentKind.NEXT_VERSION: ("latent", "next"),
    IncidentKind.STOPPED: ("latent", "stopped"),
    IncidentKind.LATENT: ("latent", "latent"),
    IncidentKind.UNREACHED: ("unreached", "cut.unreached"),
    IncidentKind.NAN: ("nan", "nan.nan"),
}
"""The format's kind, and the key of the word for it."""


class Findings:
    def __init__(self, recording: Recording, picture: Picture) -> None:
        self._recording = recording
        self._picture = picture
        self._tables = picture.tables
        self.notices: list[str] = []

    def of(self, incidents: list[Incident]) -> list[fmt.Finding]:
        causes = [classify(Story(incident, self._tables.namer)) for incident in incidents]
        told = told_once(causes, [self._fixes(cause) for cause in causes])
        with self._guarded():
            _offer_all_at_once([one.cause for one in told], [one.fixes for one in told])
        return list(map(self._finding, told))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault in one fix or one remark costs only that."""
        try:
            yield
        except Exception as error:
            if os.environ.get(STRICT_VARIABLE):
                raise
            notice = say("notice.advice_fault", fault=code(describe_fault(error)))
            self.notices = self.notices or [notice]

    def _fixes(self, cause: Cause) -> list[Fix]:
        with self._guarded():
            if not cause.story.incident.is_note:
                usual = best_fixes(cause.story, cause.rewrites(), self._guarded)
                return from_outside(cause.story, usual)
        return []

    def _finding(self, told: Told) -> fmt.Finding:
        cause, fixes, others = told.cause, told.fixes, [story.incident for story in told.others]
        story, picture, tables = cause.story, self._picture, self._tables
        incident, node, save, places = (
            story.incident,
            story.node,
            story.save,
            cause.places(story, picture),
        )
        quiet, effect = incident.is_note, Effect(story, others, self._recording)
        shown_as = IncidentKind.LATENT if incident.excuse else incident.kind
        kind, label = _KINDS.get(shown_as, ("related", "related"))
        is_rescued = incident.rescued and not quiet
        headline = sentence(f"headline.{cause.headline_key()}", **cause.words)
        mended = [say("one_fix.summary", count=len(others))] if others and not quiet else []
        found: fmt.Finding = {
            "kind": kind,
            "kind_label": say(f"rescue.{label}" if is_rescued else f"kind.{label}"),
            "cause": cause.name,
            "count": sum(one.count for one in (incident, *others)),
            "headline": effect.headline(headline),
            "summary": " · ".join(filter(None, (*effect.summary(), _summary(story), *mended))),
            "places": places.to_json(),
            "node": {
                "name": names.node_name(node) if node else say("words.unknown_node"),
                "id": picture.ids.get(node) if node else None,
            },
            "saved": _saved(story, tables),
            "writes": _writes(story, places),
            "backward": {
                "site": tables.site(story.backward_site),
                "id": picture.backward_id(incident.backward),
            },
            "tensor": tables.tensor(save.memory, save) if save else None,
            "also": [
                {"node": picture.ids[one.node], "tensor": tables.tensor(one.save.memory, one.save)}
                for one in (*incident.also, *(a for other in others for a in (other, *other.also)))
                if one.save and one.node and one.node in picture.ids
            ],
            "captions": captions(story, picture),
            "explanation": [line[:1].upper() + line[1:] for line in cause.explanation()],
            "alias_chain": [
                {"text": text, "site": tables.site(story.sites.of(call))}
                for text, call in alias_chain(story)
            ],
            "innocent": [],
            "warnings": [],
            "fixes": with_reruns([_fix(fix, tables) for fix in fixes], incident, tables),
            **present(
                quiet=quiet, stopped=incident.kind is IncidentKind.STOPPED, message=incident.message
            ),
            **effect.fields(),
        }
        found.update(cause.own_fields(picture))  # type: ignore[typeddict-item]
        number_from_one(found["places"])
        if others:
            found["mended_too"] = told.places(tables)
            found["effect"] = found.get("effect", []) + told.sentences(tables)
        if not quiet:
            with self._guarded():
                found["explanation"] += cause.remarks()
            with self._guarded():
                found["innocent"] = cause.innocent(self._recording)
            with self._guarded():
                found["warnings"] = [{"remedy": what, "why": why} for what, why in cause.warnings()]
        return found


def _offer_all_at_once(causes: list[Cause], fixes: list[list[Fix]]) -> None:
    """Put the sure or like edits for a whole failing graph first, so that one run mends it."""
    if not (causes and causes[0].story.kind is IncidentKind.VERSION and fixes[0]):
        return
    story, merged, count = causes[0].story, fixes[0][0], 1
    best = merged
    for cause, (first, *_) in (pair for pair in zip(causes, fixes, strict=True) if pair[1]):
        is_alike = (first.title, first.effect) == (best.title, best.effect)
        is_alike &= all("\n" not in edit.old + edit.new for edit in (*first.edits, *best.edits))
        is_sure = first.keeps_result and best.keeps_result
        if (is_sure or is_alike) and cause.story.incident.backward is story.incident.backward:
            with suppress(UnsureError):  # the two overlap
                patch = merged.patch.merged(first.patch)
                if patch.edits() != merged.edits:
                    count += 1
                    caveats = (*dict.fromkeys(merged.caveats + first.caveats),)
                    merged = offer(story, "all", patch, keeps_result=True, count=count)
                    merged = replace(merged, caveats=caveats)
    if count > 1:
        doubtful = replace(merged, keeps_result=False, effect=best.effect)
        fixes[0].insert(0, merged if best.keeps_result else doubtful)


def _saved(story: Story, tables: Tables) -> fmt.FindingSave:
    save = story.save
    fields = (
        present(slot=save.slot, values=save.values, found_values=save.found_values) if save else {}
    )
    site = tables.site(story.sites.of(story.saving_call))
    return {"site": site, "version": save.version if save else None, **fields}


def _writes(story: Story, places: Places) -> list[fmt.FindingWrite]:
    if story.incident.writes:
        return [_write(story, write, places) for write in story.incident.writes]
    if found := story.incident.difference:
        return [_no_write(places, found.again or found.first, say("recomputed.caption.writer"))]
    # For a freed graph the cause is no write, but the line that made the shared part.
    shared = story.shared[0][0].call if story.kind is IncidentKind.FREED and story.shared else None
    cause = shared or (
        story.incident.refused if story.kind is not IncidentKind.STALE_VIEW else None
    )
    earlier = story.incident.previous_pass if story.kind is IncidentKind.FREED else None
    label = story.namer.expression(earlier.call) if earlier else None
    told = _no_write(places, cause, label or say("words.unobserved"))
    return [{**told, "op": shared.op if shared else "unknown"}]


def _no_write(places: Places, cause: Call | None, label: str) -> fmt.FindingWrite:
    """The line that is the cause stands where the format has the first write."""
    return {
        "op": cause.op if cause else "unknown",
        "label": label,
        "site": places.tables.site(places.story.sites.of(cause)),
        "between": None,
        "before": None,
        "after": None,
        "node": None,
    }


def _write(story: Story, write: Write, places: Places) -> fmt.FindingWrite:
    node = places.picture.writer(write, story.incident.backward)
    return {
        "op": write.op,
        "label": story.namer.write_label(write),
        "site": places.tables.site(story.syntax.widened(story.site_of_write(write))),
        "between": places.between(write),
        "before": write.before,
        "after": write.after,
        "node": places.picture.ids[node] if node else None,
    }


def _summary(story: Story) -> str:
    incident, parts = story.incident, []
    alike = [incident, *incident.also]
    modules = [story.namer.within(one.save.call) if one.save else None for one in alike]
    if len(set(modules)) > 1 and None not in modules:
        named = [code(module) for module in dict.fromkeys(reversed(modules)) if module]
        parts.append(say("summary.modules", modules=listing(named)))
    elif incident.also:
        parts.append(say("summary.tensors", count=len(alike)))
    if len(set(modules)) == 1 and modules[0] and modules[0] not in story.tensor.prose:
        parts.insert(0, say("summary.module", module=code(modules[0])))
    if incident.passes > 1:
        parts.append(say("summary.passes", count=incident.passes))
    elif incident.count > len(alike):
        parts.append(say("summary.times", count=incident.count))
    if story.save:
        memory, saved = story.save.memory, story.save.region
        is_whole_weight = memory.owners and sorted(memory.shape) == sorted(saved.shape)
        region = memory if is_whole_weight else saved
        parts.append(f"{names.dtype_name(region.dtype)} {plain_shape(region.shape)}".strip())
    return " · ".join(parts)


def _fix(fix: Fix, tables: Tables) -> fmt.Fix:
    edits: list[fmt.Edit] = [
        {"source": tables.source(edit.source), "line": edit.line, "old": edit.old, "new": edit.new}
        for edit in fix.edits
    ]
    return {
        "title": fix.title,
        "effect": paragraph([fix.effect, *fix.caveats]),
        "keeps_result": fix.keeps_result,
        "edits": edits,
    }
