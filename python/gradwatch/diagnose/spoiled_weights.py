"""Saying that weights or gradients are not finite, where `--nan` has not said why."""

from gradwatch.diagnose.source.names import Namer
from gradwatch.format.types import Report
from gradwatch.trace import graphs
from gradwatch.trace.model import STEP_OP, Call
from gradwatch.trace.recording import Recording
from gradwatch.wording import code, listing, say, sentence

SKIPPED_STEPS = 10
"""So many in a row are more than a GradScaler mostly needs to find its scale."""


def mention_spoiled_weights(report: Report, recording: Recording, namer: Namer) -> None:
    fact = _fact(recording, namer)
    if not fact or any(finding["kind"] == "nan" for finding in report["findings"]):
        return
    advised = fact if recording.options.nan else say("nan.suggestion", fact=fact)
    if report["status"] == "clean" and all(one.get("quiet") for one in report["findings"]):
        report["headline"], report["caution"] = say("nan.headline", fact=advised), True
    else:
        report["notices"].append(advised)


def _fact(recording: Recording, namer: Namer) -> str | None:
    if spoiled := recording.spoiled_weights or recording.spoiled_gradients:
        names = listing([code(name) for name in map(namer.label, spoiled) if name])
        key = "nan.weights" if recording.spoiled_weights else "nan.gradients"
        return sentence(key, names=names or say("cut.unnamed"))
    return say("nan.skipped", count=SKIPPED_STEPS) if _ends_in_skipped_steps(recording) else None


def _ends_in_skipped_steps(recording: Recording) -> bool:
    """The scaler went on updating its scale, and no optimizer stepped."""
    operations = recording.operations.values()
    stepped_at = max((one.call.time for one in operations if _is_step(one.call)), default=0)
    updates = (one for one in operations if one.call.op == "_amp_update_scale_")
    times = {write.call.time for one in updates for write in one.writes}
    return sum(time > stepped_at for time in times) >= SKIPPED_STEPS and _lists_steps(recording)


def _is_step(call: Call) -> bool:
    """A scaler also steps an object that only acts like an optimizer."""
    return call.op == STEP_OP or any(one.co_name == "_maybe_opt_step" for one, _ in call.frames)


def _lists_steps(recording: Recording) -> bool:
    """A compiled step leaves no operation, nor need one that moves no module's parameter."""
    if recording.unseen_regions or recording.unlisted_writes:
        return False
    graph = graphs.reachable(root for one in recording.backwards.values() for root in one.roots)
    return any(node.leaf and node.leaf.parameter for node in graph)
