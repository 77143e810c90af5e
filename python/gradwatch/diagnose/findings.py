"""An incident as a finding of the report format."""

from gradwatch.diagnose import explain
from gradwatch.diagnose.advice import Fix
from gradwatch.diagnose.causes import RELATED, classify
from gradwatch.diagnose.fixes import fixes
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.picture.tables import Tables, plain_shape, present
from gradwatch.diagnose.places import Places
from gradwatch.diagnose.rerun import with_reruns
from gradwatch.diagnose.source import names
from gradwatch.diagnose.story import Story
from gradwatch.format.types import Json
from gradwatch.trace.model import Incident, Keeping, Sight, Trouble, Write
from gradwatch.trace.recording import Recording
from gradwatch.wording import code, listing, say

_KINDS = {
    Trouble.VERSION: ("error", "error"),
    Trouble.SILENT: ("silent", "silent"),
    Trouble.NEXT_VERSION: ("latent", "next"),
    Trouble.STOPPED: ("latent", "stopped"),
    Trouble.LATENT: ("latent", "latent"),
}
"""The format's kind, and the key of the word for it."""


def finding(incident: Incident, picture: Picture, recording: Recording) -> Json:
    tables = picture.tables
    story = Story(incident, tables.namer)
    cause, places = classify(story), Places(story, picture)
    kind, label = _KINDS.get(incident.trouble, ("related", "related"))
    node, save = incident.node, incident.save
    quiet = incident.trouble is Trouble.LATENT
    return {
        "kind": kind,
        "kind_label": say(f"kind.{label}"),
        "cause": str(cause),
        "count": incident.count,
        "headline": explain.headline(story, cause),
        "summary": _summary(story),
        **present(
            quiet=quiet, stopped=incident.trouble is Trouble.STOPPED, message=incident.message
        ),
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
            {
                "node": picture.ids[other.node],
                "tensor": tables.tensor(other.save.memory, other.save),
            }
            for other in incident.also
            if other.save and other.node and other.node in picture.ids
        ],
        "captions": _captions(story, picture),
        "explanation": explain.explanation(story, cause),
        "alias_chain": [
            {"text": text, "site": tables.site(story.sites.of(call))}
            for text, call in explain.alias_chain(story)
        ],
        "innocent": [] if quiet else explain.innocent(story, cause, recording),
        "warnings": [] if quiet else explain.warnings(story, cause),
        "fixes": []
        if quiet
        else with_reruns([_fix(fix, tables) for fix in fixes(story, cause)], incident, tables),
    }


def offer_all_at_once(findings: list[Json], incidents: list[Incident], tables: Tables) -> None:
    """Put the sure edits for a whole failing graph first, so that one run mends it."""
    if not incidents or incidents[0].trouble is not Trouble.VERSION:
        return
    pairs = zip(findings, incidents, strict=True)
    firsts = [
        f["fixes"][0] for f, one in pairs if one.backward is incidents[0].backward and f["fixes"]
    ]
    if not firsts[0]["keeps_result"]:
        return
    edits: list[Json] = []
    taken: set[int] = set()
    for edit in (edit for fix in firsts if fix["keeps_result"] for edit in fix["edits"]):
        lines = set(range(edit["line"], edit["line"] + edit["old"].count("\n") + 1))
        if edit["source"] == firsts[0]["edits"][0]["source"] and not lines & taken:
            edits.append(edit)
            taken |= lines
    if len(edits) > 1:
        words = {"title": say("fix.all.title", count=len(edits)), "effect": say("fix.all.effect")}
        edits.sort(key=lambda edit: edit["line"])
        merged = {**words, "keeps_result": True, "edits": edits}
        findings[0]["fixes"][:0] = with_reruns([merged], incidents[0], tables)


def _saved(story: Story, tables: Tables) -> Json:
    save = story.save
    fields = (
        present(slot=save.slot, values=save.values, found_values=save.found_values) if save else {}
    )
    site = tables.site(story.sites.of(story.saving_call))
    return {"site": site, "version": save.version if save else None, **fields}


def _writes(story: Story, places: Places) -> list[Json]:
    if story.incident.writes:
        return [_write(story, write, places) for write in story.incident.writes]
    # For a freed graph the cause is no write, but the line that made the shared part.
    shared = (
        story.handovers[0][0].call if story.trouble is Trouble.FREED and story.handovers else None
    )
    cause = shared or (story.incident.refused if story.trouble is not Trouble.STALE_VIEW else None)
    earlier = story.incident.previous_pass if story.trouble is Trouble.FREED else None
    label = story.namer.expression(earlier.call) if earlier else None
    return [
        {
            "op": shared.op if shared else "unknown",
            "label": label or say("words.unobserved"),
            "site": places.tables.site(story.sites.of(cause)),
            **dict.fromkeys(("between", "before", "after", "node")),
        }
    ]


def _write(story: Story, write: Write, places: Places) -> Json:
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


def _captions(story: Story, picture: Picture) -> Json:
    save, write, incident = story.save, story.write, story.incident
    captions = dict.fromkeys(("node", "writer", "writer_detail", "tensor", "saves", "writes"), "")
    if story.trouble is Trouble.FREED:
        earlier = incident.previous_pass
        freeing = story.namer.expression(earlier.call) if earlier else None
        captions.update(
            node=say("caption.freed"), writer=freeing or "", writes=say("caption.frees")
        )
        captions.update(writer_detail=say("caption.earlier_backward"))
    if save is None or write is None:
        return captions
    counted = any(hit.bumped for hit in save.hits)
    label = story.namer.write_label(write)
    seen = write.sight in (Sight.CALL, Sight.INSIDE)
    in_graph = picture.writer(write, incident.backward) is not None
    inner = write.op if seen and "(" in label and write.op.endswith("_") else None
    outside = say("caption.outside") if seen else ""
    versions = {"version": save.version, "found": incident.found_version}
    captions.update(
        node=say(
            "caption.saved_result" if save.is_result else "caption.saved_slot", slot=_slot(story)
        ),
        writer=label,
        writer_detail=_in_place(label) if in_graph else inner or outside,
        tensor=say("caption.versions" if counted else "caption.values", **versions),
        saves=say("caption.rereads" if save.keeping is Keeping.REREAD else "caption.saves"),
        writes=say(
            "caption.writes" if counted else "caption.writes_uncounted",
            before=write.before,
            after=story.last_version,
        ),
    )
    if story.trouble is Trouble.DETACHED:
        captions.update(tensor="", writes=say("caption.detaches"))
    elif story.trouble in RELATED and incident.refused:
        captions.update(node=say("caption.made_view"), saves=say("caption.makes"), tensor="")
        if story.trouble is not Trouble.STALE_VIEW:
            captions.update(writer_detail=say("caption.refused"), writes=say("caption.would_write"))
    return captions


def _in_place(label: str) -> str:
    return say("caption.in_place", op=label) if label.endswith("_") else label


def _slot(story: Story) -> str:
    """PyTorch's `mat2` and `self` mean nothing to most users."""
    save = story.save
    if save and save.memory.owners:
        return story.tensor.plain.rpartition(".")[2]
    slot = save.slot if save else ""
    return slot if slot in ("weight", "mask", "indices", "index", "target") else say("words.input")


def _fix(fix: Fix, tables: Tables) -> Json:
    edits = [fix.edit] if fix.edit else []
    return {
        "title": fix.title,
        "effect": fix.effect,
        "keeps_result": fix.keeps_result,
        "edits": [{**edit._asdict(), "source": tables.source(edit.source)} for edit in edits],
        **present(sketch=fix.sketch),
    }
