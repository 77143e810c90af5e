"""`autograd.grad` is asked for a tensor that does not require grad."""

import ast
from collections.abc import Iterable
from math import prod

from gradwatch.diagnose.causes.grad_not_required import GradNotRequired
from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.gradient_penalty import also_for_refused_call
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.refusals import is_graph_welcome
from gradwatch.trace.model import IncidentKind


class InputNotRequired(GradNotRequired):
    name = "input_not_required"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.INPUT_NOT_REQUIRED

    def headline_key(self) -> str:
        return "not_leaf.input_alias" if self.is_alias else "not_leaf.input_not_required"

    @property
    def is_alias(self) -> bool:
        """What it was detached from is on the output's graph, in its place."""
        return self.is_detached and known(self.story.save).detached_by is not None

    def spots(self) -> list[Spot]:
        return [super().spots()[0], Spot(3, "not_leaf.place.asked", self.story.incident.refused)]

    def rewrites(self) -> Iterable[Rewrite]:
        if self.is_alias:
            return [advice("use_the_original")]
        if self.is_frozen:
            return [advice("leave_out_frozen")]
        if not known(self.story.save).region.dtype.is_floating_point:
            return [advice("input_of_floats")]
        return [_mark_where_made, advice("mark_input_by_hand")]


def _mark_where_made(story: Story) -> Fix:
    save = known(story.save)
    tree, value = known(story.syntax.value_of(save.call))
    # A write to a leaf that requires grad would be refused.
    require(tree.assigned(value) and len(known(save.call).results) == 1 and not save.version)
    # A slice may have been taken only for this call, after the forward pass.
    require(prod(save.region.shape) == prod(save.memory.shape))
    require(is_graph_welcome(tree, tree.statement(value)))
    patch = edits.call_method(Patch(), tree, [as_kind(value, ast.expr)], "requires_grad_")
    return also_for_refused_call(story, offer(story, "mark_input", patch))
