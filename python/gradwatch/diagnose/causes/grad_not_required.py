"""The `.grad` of a tensor that does not require grad is used."""

import ast
from collections.abc import Iterable
from typing import Any

from gradwatch.diagnose.causes.one_line import OneLine, Spot
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import unrecorded
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import Tree, is_zeroed_after
from gradwatch.trace.model import IncidentKind


class GradNotRequired(OneLine):
    name = "grad_not_required"
    caption = "cut.caption_no_graph"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.NOT_REQUIRED

    def headline_key(self) -> str:
        return "not_leaf.alias" if self.is_alias else "not_leaf.not_required"

    def own_words(self) -> dict[str, str]:
        return {"use": self.gradient_read}

    def spots(self) -> list[Spot]:
        story = self.story
        maker = None if self.is_frozen else story.saving_call
        return [
            Spot(2, "cut.place.made_without_graph", maker),
            Spot(3, "not_leaf.place.no_grad", story.incident.refused),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        return {**super().own_fields(picture), "alias_chain": []}  # shared memory plays no part

    @property
    def is_frozen(self) -> bool:
        return known(self.story.save).memory.parameter and not self.is_detached

    @property
    def is_detached(self) -> bool:
        return any(call.op in ("detach", ".data") for call in known(self.story.save).chain)

    @property
    def is_alias(self) -> bool:
        """It was detached from a weight, or from another tensor only after that had served."""
        last, memory = self.story.incident.previous_pass, known(self.story.save).memory
        has_served = last and (memory.origin is None or memory.origin.time < last.call.time)
        is_late = bool(has_served) and not self.story.passes_since_save
        return self.is_detached and (memory.parameter or is_late)

    def rewrites(self) -> Iterable[Rewrite]:
        if self.is_alias:
            return [advice("use_the_original")]
        if self.is_frozen:
            return [advice("skip_frozen")]
        return [_update_in_place, _require_grad, advice("require_grad_by_hand")]


def _assignment(story: Story) -> tuple[Tree, ast.expr, str]:
    """Where it was assigned to the very name whose `.grad` is read."""
    tree, value = known(story.syntax.value_of(story.saving_call))
    there, read = known(story.syntax.of(story.incident.refused))
    name = tree.text(known(tree.assigned(value)))
    require(name == there.text(as_kind(read, ast.Attribute).value))
    return tree, as_kind(value, ast.expr), name


def _update_in_place(story: Story) -> Fix:
    """A step along the old tensor's gradient, which the code then means to zero."""
    tree, value, _ = _assignment(story)
    statement, patch = as_kind(tree.parents[value], ast.Assign), Patch()
    require(_steps_before_zeroing(tree, statement))
    for one in (one for one in tree.block(statement) if _steps_before_zeroing(tree, one)):
        unrecorded.copy_into(story, patch, tree, as_kind(one, ast.Assign))
    return offer(story, "update_in_place", patch)


def _steps_before_zeroing(tree: Tree, statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([target], value):
            name = tree.text(target)
            read = {tree.text(part) for part in ast.walk(value) if isinstance(part, ast.Attribute)}
            return f"{name}.grad" in read and is_zeroed_after(tree, value, name)
    return False


def _require_grad(story: Story) -> Fix:
    tree, value, _ = _assignment(story)
    require(known(story.save).region.dtype.is_floating_point)
    require(story.passes_since_save)  # or else it would have no gradient yet anyway
    patch = edits.call_method(Patch(), tree, [value], "requires_grad_")
    return offer(story, "require_grad", patch)
