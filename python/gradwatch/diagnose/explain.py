"""The prose of a finding: why it happened, what is innocent, and which remedies do harm."""

import ast
import re

from gradwatch.diagnose.arrays import exporting_call
from gradwatch.diagnose.causes import (
    RELATED,
    Cause,
    follows_backward,
    is_freed_by_grad,
)
from gradwatch.diagnose.source import names
from gradwatch.diagnose.source.syntax import is_direct
from gradwatch.diagnose.story import Story
from gradwatch.diagnose.untrained import find_cut
from gradwatch.trace.model import CHECKPOINT_OP, Call, Keeping, Node, Save, Trouble, Verdict
from gradwatch.trace.recording import Recording
from gradwatch.wording import code, entry, listing, say, sentence

_WEIGHT_CAUSES = (Cause.WEIGHTS_UPDATED, Cause.GRAPH_CARRIED_OVER, Cause.FUSED_OPTIMIZER)
_RELATED_HEADLINES = {
    Trouble.FREED: "freed",
    Trouble.DETACHED: "detached",
    Trouble.LEAF: "leaf",
    Trouble.LEAF_VIEW: "leaf_view",
    Trouble.STALE_VIEW: "stale_view",
}
_FREEZING = re.compile(r"requires_grad(_\(\s*False|\s*=\s*False)")


def headline(story: Story, cause: Cause) -> str:
    if story.trouble in RELATED:
        known = story.write or story.trouble is Trouble.FREED
        key = _RELATED_HEADLINES.get(story.trouble, "view") if known else "bare"
    elif story.trouble is Trouble.SILENT:
        key = "checkpoint" if cause is Cause.CHECKPOINT_RECOMPUTED else "silent"
    elif story.trouble is Trouble.LATENT:
        key = "latent"
    elif cause is Cause.UNKNOWN:
        key = "unknown"
    elif cause is Cause.GRAPH_CARRIED_OVER:
        key = "carried"
    elif story.values_unchanged:
        key = "unchanged"
    else:
        key = "weights" if cause is Cause.WEIGHTS_UPDATED else "version"
    return sentence(f"headline.{key}", **story.words)


def explanation(story: Story, cause: Cause) -> list[str]:
    templates: list[str] = entry(f"cause.{cause}.text")
    text = [template.format_map(story.words) for template in templates]
    if story.values_unchanged and cause in (Cause.ACTIVATION_OVERWRITTEN, Cause.WEIGHTS_UPDATED):
        text = []
    if story.trouble not in RELATED and story.node and story.save:
        need = say(f"needs.{_need(story.node, story.save)}", **story.words)
        text.insert(len(text) if cause is Cause.GRAPH_CARRIED_OVER else 0, need)
    if cause is not Cause.UNKNOWN and len(text) < 3:
        text += _detail(story, cause)
    return [line[:1].upper() + line[1:] for line in text]


def _detail(story: Story, cause: Cause) -> list[str]:
    writes = story.incident.writes
    if story.values_unchanged:
        return [say("explain.unchanged")]
    if story.write and story.write.op.startswith("embedding"):
        return [say("explain.max_norm")]
    if story.is_write_repeated and story.trouble not in RELATED:
        return [say("explain.repeated")]
    if cause is Cause.WEIGHTS_UPDATED and story.carrier_names:
        return [say("explain.fresh_forward", **story.words)]
    if len(writes) > 1 and writes[-1].after == story.incident.found_version != writes[0].after:
        before, after = writes[0].before, writes[-1].after
        key = "explain.both" if len(writes) == 2 else "explain.several"
        return [say(key, count=len(writes), before=before, after=after)]
    return []


def _need(node: Node, save: Save) -> str:
    """The key of the sentence on why this node keeps this tensor."""
    stem, slot = names.stem(node).lower(), save.slot
    dtype = names.dtype_name(save.region.dtype)
    if save.keeping is Keeping.REREAD or (save.call and save.call.op == CHECKPOINT_OP):
        return "reread"
    if stem == "compiledfunction":
        return "compiled"
    if save.call and save.call.op.endswith(".apply"):
        return "custom"
    if slot.startswith("running_"):
        return "statistics"
    if dtype == "bool" or "int" in dtype:
        return "factor" if stem == "mul" else "index"
    if stem in ("relu", "leakyrelu", "sigmoid", "tanh", "exp", "softmax") or (stem, slot) == (
        "pow",
        "self",
    ):
        return stem
    is_layer = stem in ("convolution", "addmm") or (save.call and save.call.op == "linear")
    if (slot == "weight" and "loss" not in stem) or (is_layer and save.memory.parameter):
        return "weight"
    if is_layer:
        return "layer_input"
    if stem in ("mul", "mm", "bmm", "mv", "dot"):
        return "factor"
    return "result" if save.is_result else "input"


def alias_chain(story: Story) -> list[tuple[str, Call | None]]:
    target = story.write.target if story.write else None
    calls = dict.fromkeys(
        [*(story.save.chain if story.save else ()), *(target.chain if target else ())]
    )
    exported = exporting_call(story)
    if not ((calls or exported) and story.save):
        return []
    links: dict[str, Call | None] = {
        sentence("alias.base", **story.words): story.save.memory.origin
    }
    for call in calls:
        kind = {"detach": "detach", ".data": "data"}.get(call.op, "view")
        links[sentence(f"alias.{kind}", alias=story.namer.alias(call).prose)] = call
    if exported:
        links[say("alias.array", alias=code(story.namer.expression(exported) or "?"))] = exported
    return list(links.items())


def innocent(story: Story, cause: Cause, recording: Recording) -> list[str]:
    cleared = []
    if cause in _WEIGHT_CAUSES and story.save and story.save.memory.parameter:
        scope = story.saving_call.scope if story.saving_call else None
        if scope and scope.module.builtin and story.trouble is Trouble.VERSION:
            layer = f"{code(story.namer.module(scope.module))} ({scope.module.class_name})"
            cleared.append(say("innocent.layer", layer=layer))
        between = _lines_of_story(story)
        if "zero_grad" in between:
            cleared.append(say("innocent.zero_grad"))
        if _FREEZING.search(between):
            cleared.append(say("innocent.freezing"))
    return cleared + ([] if cause in _WEIGHT_CAUSES else _harmless_lookalikes(story, recording))


def _lines_of_story(story: Story) -> str:
    """The source text from the story's first line to its last, in the backward's file."""
    end = story.backward_site
    if end is None:
        return ""
    places = (story.sites.of(story.saving_call), story.site_of_write(story.write), end)
    lines = [site.line if site.source is end.source else 1 for site in places if site]
    return "\n".join(end.source.lines[min(lines) - 1 : max(lines)])


def _harmless_lookalikes(story: Story, recording: Recording) -> list[str]:
    """The same op in the same function, on a tensor that nothing had saved."""
    site, write = story.site_of_write(story.write), story.write
    if not (site and write) or story.trouble in RELATED:
        return []
    harmless: dict[object, str] = {}
    doubtful = {write.memory}
    for operation in recording.operations.values():
        last, there = operation.writes[-1], story.sites.of(operation.call)
        if operation.verdict is not Verdict.UNSAVED:
            doubtful.add(last.memory)
        elif (
            there
            and there.is_beside(site)
            and there.line != site.line
            and last.op == write.op
            and is_direct(last.call)
        ):
            harmless[last.memory] = story.namer.tensor(last.memory, write=last).prose
    if not harmless:
        return []
    # `.data =` gives one name several memories.
    stale = (one.save for one in recording.incidents.values() if one.save)
    blamed = {story.tensor.prose, *(story.namer.tensor(save.memory, save).prose for save in stale)}
    found = [name for memory, name in harmless.items() if memory not in doubtful]
    found = [name for name in dict.fromkeys(found) if name not in blamed]
    return [say("innocent.other_writes", tensors=listing(found))] if found else []


def warnings(story: Story, cause: Cause) -> list[dict[str, str]]:
    keys = [key for key in entry(f"cause.{cause}.warnings") or () if _applies(story, key)]
    found = [dict(entry(f"warning.{key}")) for key in keys]
    if dropped := _dropped_detach(story, cause):
        found.insert(0, {"remedy": code(dropped), "why": say("warning.dropped_detach.why")})
    return found


def _applies(story: Story, warning: str) -> bool:
    by_step = bool(story.write and story.write.call.step)
    backward = story.incident.backward
    match warning:
        case "downgrade":
            return by_step
        case "reorder_steps":
            return by_step and story.has_several_optimizers
        case "data":
            return not story.values_unchanged
        case "detach_loss":
            return bool(story.carrier_names or follows_backward(story)) and not find_cut(story)
        case "retain_graph_carried":
            return bool(story.incident.previous_pass or (backward and backward.run.retain_graph))
        case "retain_graph_hint":
            return not is_freed_by_grad(story)
    return True


def _dropped_detach(story: Story, cause: Cause) -> str | None:
    """A statement that detaches the carrier, and does nothing with the result."""
    end = story.backward_site
    if end is None or cause not in (Cause.GRAPH_CARRIED_OVER, Cause.BACKWARD_TWICE):
        return None
    tree = story.syntax.tree(end.source)
    statements = {tree.text(node) for node in tree.parents if isinstance(node, ast.Expr)}
    return next(
        (t for name in story.carrier_names if (t := f"{name}.detach()") in statements), None
    )
