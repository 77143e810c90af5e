"""An update, such as `w = w - rate * w.grad`, put a tensor with no graph in a leaf's place."""

import ast
from collections.abc import Iterable, Iterator

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.cuts.incidents import CutIncident
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import unrecorded
from gradwatch.diagnose.fixes.fix import Fix, Rewrite
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.arguments import possible_arguments_on
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.diagnose.source.syntax import Tree
from gradwatch.trace.model import Call
from gradwatch.trace.variables import TensorValue, values_in
from gradwatch.wording import code

_COLLECTIONS = (ast.List, ast.ListComp, ast.Tuple, ast.Dict, ast.DictComp)


class WeightReplaced(Cut):
    name = "weight_replaced"
    caption = "cut.caption_replaced"

    def applies(self) -> bool:
        incident = self.story.incident
        return isinstance(incident, CutIncident) and any(map(self._rebinding, incident.stepped[:1]))

    def _rebinding(self, step: Crossing) -> tuple[Tree, ast.Assign] | None:
        """The statement that assigns to the variable which held the leaf."""
        cut, story = known(step.members[0].call), self.story
        if self._is_in_an_optimizer(step):
            given = possible_arguments_on(story.syntax, cut, known(step.leaves[0].leaf).address)
            held = [part for one in given for part in _receivers(one)]
            variables = {
                tree.text(one) for tree, _ in self.expressions_around(cut)[:1] for one in held
            }
        else:
            differentiated = set().union(*map(self._mentioned, self.incident.gradients))
            variables = self._mentioned(cut) & differentiated
        for tree, node in self.expressions_around(cut):
            for statement in map(tree.statement, (node, *tree.renamings(tree.statement(node)))):
                if isinstance(statement, ast.Assign) and tree.stored_by(statement) & variables:
                    return tree, statement
        return None

    def _is_in_an_optimizer(self, step: Crossing) -> bool:
        weight = step.leaves[0].leaf
        return bool(self.incident.starved) or self.story.training.is_in_an_optimizer(weight)

    def _mentioned(self, call: Call | None) -> set[str]:
        parts = (
            (tree, part) for tree, node in self.expressions_around(call) for part in ast.walk(node)
        )
        return {tree.text(part) for tree, part in parts if isinstance(part, ast.expr)}

    def cutter(self) -> str:
        tree, statement = known(self._rebinding(self.incident.stepped[0]))
        return code(self.story.namer.brief(tree, statement))

    def headline_key(self) -> str:
        return "cut.replaced_unreached" if self.incident.starved else "cut.replaced"

    def remarks(self) -> list[str]:
        return []

    def rewrites(self) -> Iterable[Rewrite]:
        if any(map(self._is_in_an_optimizer, self.incident.stepped)):  # which keeps the old tensor
            fits = {self._fits(step) for step in self.incident.stepped}
            if False in fits:
                return [self.advice("new_optimizer")]
            by_hand = self.advice("write_in_place_by_hand")
            return [by_hand] if None in fits else [self._in_place, by_hand]
        return [self._as_new_leaf, self.advice("weight_replaced_by_hand")]

    def _fits(self, step: Crossing) -> bool | None:
        """Whether the old tensor can take the new values. None if no variable shows those."""
        cut, old = known(step.members[0].call), step.leaves[0]
        tree, rebinding = known(self._rebinding(step))

        def running(call: Call) -> set[ast.stmt]:
            own = (node for home, node in self.expressions_around(call) if home is tree)
            return {tree.statement(n) for n in own if tree.function(n) is tree.function(rebinding)}

        cutting = running(cut)
        variables = (one for one in values_in(self.incident.frames) if isinstance(one, TensorValue))
        later = (one for one in variables if one.maker and one.maker.time >= cut.time)
        made = (one for one in later if cutting & running(known(one.maker)))
        new = min(made, key=lambda one: known(one.maker).time, default=None)
        return (new.shape, new.dtype) == (old.shape, old.dtype) if new else None

    def _assignments(self) -> Iterator[tuple[Tree, ast.Assign]]:
        found = (known(self._rebinding(step)) for step in self.incident.stepped)
        for tree, statement in dict.fromkeys(found):
            target = only(statement.targets)
            require(not isinstance(target, _COLLECTIONS))
            require(not isinstance(statement.value, _COLLECTIONS))
            later = tree.below(statement)
            require(not any(tree.text(target) in tree.stored_by(one) for one in later))
            yield tree, statement

    def _in_place(self, story: Story) -> Fix:
        patch = Patch()
        for tree, statement in self._assignments():
            unrecorded.copy_into(story, patch, tree, statement)
        return self.offer("write_in_place", patch)

    def _as_new_leaf(self, story: Story) -> Fix:
        """It has no `.grad`, so unlike `-=` this needs no zeroing."""
        patch = Patch()
        for tree, statement in self._assignments():
            edits.call_method(patch, tree, [statement.value], "requires_grad_")
        return self.offer(self.name, patch)


def _receivers(node: ast.expr) -> Iterator[ast.expr]:
    """`w[1:].t()`, `w[1:]` and `w`, since a view has the address of what it was taken from."""
    yield node
    match node:
        case ast.Call(ast.Attribute(value)) | ast.Attribute(value) | ast.Subscript(value):
            yield from _receivers(value)
