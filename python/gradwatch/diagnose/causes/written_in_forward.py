"""A custom Function's forward wrote to an argument that it had already kept for backward."""

import ast
from collections.abc import Iterable
from typing import Any

from gradwatch.diagnose.captions import captions
from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.evidence import functions
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.places import Places
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.patch import Patch, known, only
from gradwatch.format import types as fmt
from gradwatch.wording import code, say


class _Places(Places):
    """The write did change the version, but before PyTorch had noted one."""

    def to_json(self) -> list[fmt.Place]:
        saved, written, *rest = super().to_json()
        saved["text"] = say("place.on_ctx")
        written["text"] = say("place.by_same_forward", writer=self.story.words["writer"])
        return [saved, written, *rest]


class WrittenInForward(Uncounted):
    name = "written_in_forward"
    places = _Places

    def applies(self) -> bool:
        save, write = self.story.save, self.story.write
        if not (self.is_unchecked and save and write and save.call):
            return False
        is_in_version = write.before < write.after <= save.version and not write.own_counter
        return save.call.op.endswith(".apply") and is_in_version

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        story = self.story
        change = say("caption.writes", before=known(story.write).before, after=story.last_version)
        return {"captions": {**captions(story, picture), "writes": change}}

    def rewrites(self) -> Iterable[Rewrite]:
        return [_keep_a_copy, advice("copy_on_ctx")]


def _keep_a_copy(story: Story) -> Fix:
    tree, forward, backward = functions.methods(story)
    functions.require_values_alone(story, backward)
    context, name = forward.args.args[0].arg, functions.saved_parameter(story, forward)
    kept = []
    for use in tree.mentions(forward, name):
        match user := tree.parents[use]:
            case ast.Call() if syntax.called_name(user) == "save_for_backward":
                kept.append(use)
            case ast.Assign([target]) if flow.is_within(flow.path_of(target) or (), [(context,)]):
                kept.append(use)
    patch = edits.call_method(Patch(), tree, [only(kept)], "clone")
    return offer(story, "copy_when_saved", patch, effect="values_as_given", name=code(name))
