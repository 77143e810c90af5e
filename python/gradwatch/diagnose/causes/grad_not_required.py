"""The `.grad` of a tensor that does not require grad is used."""

import ast
from collections.abc import Iterable
from typing import Any

from gradwatch.diagnose.causes.one_line import OneLine, Spot
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.trace.model import IncidentKind


class GradNotRequired(OneLine):
    name = "grad_not_required"
    caption = "cut.caption_no_graph"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.NOT_REQUIRED

    def headline_key(self) -> str:
        return "not_leaf.not_required"

    def own_words(self) -> dict[str, str]:
        return {"use": self.gradient_read}

    def spots(self) -> list[Spot]:
        story = self.story
        maker = None if self._is_frozen else story.saving_call
        return [
            Spot(2, "cut.place.made_without_graph", maker),
            Spot(3, "not_leaf.place.no_grad", story.incident.refused),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        return {**super().own_fields(picture), "alias_chain": []}  # shared memory plays no part

    @property
    def _is_frozen(self) -> bool:
        return known(self.story.save).memory.parameter

    def rewrites(self) -> Iterable[Rewrite]:
        if self._is_frozen:
            return [advice("skip_frozen")]
        return [_require_grad, advice("require_grad_by_hand")]


def _require_grad(story: Story) -> Fix:
    """Where it was assigned to the very name whose `.grad` is read."""
    tree, value = known(story.syntax.value_of(story.saving_call))
    there, read = known(story.syntax.of(story.incident.refused))
    name = tree.text(known(tree.assigned(value)))
    require(name == there.text(as_kind(read, ast.Attribute).value))
    require(known(story.save).region.dtype.is_floating_point)
    require(story.passes_since_save)  # or else it would have no gradient yet anyway
    patch = edits.call_method(Patch(), tree, [as_kind(value, ast.expr)], "requires_grad_")
    return offer(story, "require_grad", patch)
