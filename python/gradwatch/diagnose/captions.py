"""The words on the fault's part of the graph."""

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.format import types as fmt
from gradwatch.trace.model import IncidentKind, KeptAs, KnownBy
from gradwatch.wording import say


def captions(story: Story, picture: Picture) -> fmt.Captions:
    save, write, incident = story.save, story.write, story.incident
    found = fmt.Captions(node="", writer="", writer_detail="", tensor="", saves="", writes="")
    if story.kind is IncidentKind.FREED:
        found["node"], found["writes"] = say("caption.freed"), say("caption.frees")
        found["writer"] = story.namer.expression(story.turning_call) or ""
        found["writer_detail"] = say("caption.earlier_backward")
    if save is None or write is None:
        return found
    counted = any(hit.bumped for hit in save.hits)
    label = story.namer.write_label(write)
    seen = write.known_by in (KnownBy.CALL, KnownBy.INSIDE)
    in_graph = picture.writer(write, incident.backward) is not None
    inner = write.op if seen and "(" in label and write.op.endswith("_") else None
    outside = say("caption.outside") if seen else ""
    versions = {"version": save.version, "found": incident.found_version}
    change = {"before": write.before, "after": story.last_version}
    found = fmt.Captions(
        node=say(
            "caption.saved_result" if save.is_result else "caption.saved_slot", slot=_slot(story)
        ),
        writer=label,
        writer_detail=_in_place(label) if in_graph else inner or outside,
        tensor=say("caption.versions" if counted else "caption.values", **versions),
        saves=say("caption.rereads" if save.kept_as is KeptAs.REREAD else "caption.saves"),
        writes=say("caption.writes" if counted else "caption.writes_uncounted", **change),
    )
    if story.kind is IncidentKind.DETACHED:
        found["tensor"], found["writes"] = "", say("caption.detaches")
    elif story.is_related and incident.refused:
        found["node"], found["saves"] = say("caption.made_view"), say("caption.makes")
        found["tensor"] = ""
        if story.kind is not IncidentKind.STALE_VIEW:
            found["writer_detail"] = say("caption.refused")
            found["writes"] = say("caption.would_write")
    return found


def _in_place(label: str) -> str:
    return say("caption.in_place", op=label) if label.endswith("_") else label


def _slot(story: Story) -> str:
    """PyTorch's `mat2` and `self` mean nothing to most users."""
    save = story.save
    if save and save.memory.owners:
        return story.tensor.plain.rpartition(".")[2]
    slot = save.slot if save else ""
    return slot if slot in ("weight", "mask", "indices", "index", "target") else say("words.input")
