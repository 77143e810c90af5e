"""Saying that weights or gradients are not finite, where `--nan` has not said why."""

from gradwatch.diagnose.source.names import Namer
from gradwatch.format.types import Report
from gradwatch.trace.recording import Recording
from gradwatch.wording import code, listing, say, sentence


def mention_spoiled_weights(report: Report, recording: Recording, namer: Namer) -> None:
    leaves = recording.spoiled_weights or recording.spoiled_gradients
    is_told = any(finding["kind"] == "nan" for finding in report["findings"])
    if is_told or not (leaves or recording.has_collapsed_scale):
        return
    names = listing([code(name) for name in map(namer.label, leaves) if name])
    key = "nan.weights" if recording.spoiled_weights else "nan.gradients"
    fact = sentence(key if leaves else "nan.collapsed", names=names or say("cut.unnamed"))
    advised = fact if recording.options.nan else say("nan.suggestion", fact=fact)
    if report["status"] == "clean" and all(one.get("quiet") for one in report["findings"]):
        report["headline"], report["caution"] = say("nan.headline", fact=advised), True
    else:
        report["notices"].append(advised)
