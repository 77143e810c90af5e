"""A write to a tensor in which several elements lie at one place in memory."""

import ast
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from gradwatch.diagnose.causes.one_line import Spot
from gradwatch.diagnose.causes.unfit_tensor import UnfitTensor
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, offer
from gradwatch.diagnose.picture.picture import Picture
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.trace.model import Call, IncidentKind

_EXPANDING = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid"}


class ExpandedTensorWritten(UnfitTensor):
    name = "expanded_tensor_written"
    caption = "unwritable.caption_expanded"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.EXPANDED

    @cached_property
    def _expansion(self) -> Call | None:
        save = known(self.story.save)
        if found := [call for call in save.chain if call.op in _EXPANDING]:
            return found[-1]
        # `Parameter(x)` breaks the chain, but the memory's only view must be the one.
        match save.memory.aliases:
            case [alias] if save.memory.origin and alias.call.op in _EXPANDING:
                return alias.call
        return None

    def headline_key(self) -> str:
        return "unwritable.expanded"

    def spots(self) -> list[Spot]:
        return [
            Spot(1, "unwritable.place.expanded", self._expansion),
            Spot(2, "unwritable.place.shared", self.story.incident.refused),
        ]

    def own_fields(self, picture: Picture) -> dict[Any, Any]:
        """The trouble lies within this one tensor, whatever else shares its memory."""
        return {**super().own_fields(picture), "alias_chain": []}

    def rewrites(self) -> Iterable[Rewrite]:
        return [self._copy_expansion, self.advice("expanded_by_hand")]

    def _copy_expansion(self, story: Story) -> Fix:
        call = known(self._expansion)
        tree, expression = known(story.syntax.value_of(call))
        require(len(call.results) == 1 and call.op not in ("meshgrid", "broadcast_tensors"))
        # An earlier write through the view changed its base, which a copy would leave as it was.
        require(not any(one.call.time > call.time for one in known(story.save).memory.writes or ()))
        require(not _is_dropped(tree, expression))
        patch = edits.call_method(Patch(), tree, [as_kind(expression, ast.expr)], "clone")
        return offer(story, "copy_expansion", patch)


def _is_dropped(tree: Tree, expansion: Located) -> bool:
    """Nothing reads it after the write, which then was meant for the tensor behind it."""
    match tree.statement(expansion):
        case ast.Assign([ast.Name(name)]) if tree.function(expansion) is not tree.root:
            return not syntax.is_read_after(tree, expansion, name)
    for outer in tree.ancestors(expansion):
        match outer:
            case ast.Expr(ast.Call(ast.Attribute(written))) | ast.AugAssign(written):
                return expansion in ast.walk(written)
    return any(map(syntax.is_store, tree.ancestors(expansion)))
