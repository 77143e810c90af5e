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
from gradwatch.trace.variables import TensorValue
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
            variables = {
                tree.text(one) for tree, _ in self.expressions_around(cut)[:1] for one in given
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
        return self.story.training.is_in_an_optimizer(step.leaves[0].leaf)

    def _mentioned(self, call: Call | None) -> set[str]:
        parts = (
            (tree, part) for tree, node in self.expressions_around(call) for part in ast.walk(node)
        )
        return {tree.text(part) for tree, part in parts if isinstance(part, ast.expr)}

    def cutter(self) -> str:
        tree, statement = known(self._rebinding(self.incident.stepped[0]))
        return code(self.story.namer.brief(tree, statement))

    def headline_key(self) -> str:
        return "cut.replaced"

    def remarks(self) -> list[str]:
        return []

    def rewrites(self) -> Iterable[Rewrite]:
        if any(map(self._is_in_an_optimizer, self.incident.stepped)):  # which keeps the old tensor
            if self._has_another_shape():
                return [self.advice("new_optimizer")]
            return [self._in_place, self.advice("write_in_place")]
        return [self._as_new_leaf, self.advice("weight_replaced_by_hand")]

    def _has_another_shape(self) -> bool:
        step = self.incident.stepped[0]
        tree, statement = known(self._rebinding(step))
        around = (one for one in self.story.activations if one.home is tree.function(statement))
        seen = (one.bindings.evaluate(statement.targets[0]) for one in around)
        new = next((one for one in seen if isinstance(one, TensorValue)), None)
        return bool(new and new.shape != step.leaves[0].shape)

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
