"""A step by hand, such as `w = w - rate * w.grad`, put a tensor with no graph in a leaf's place."""

import ast

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.cuts.incidents import CutIncident
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.trace.model import Call
from gradwatch.wording import code

_COLLECTIONS = (ast.List, ast.ListComp, ast.Tuple, ast.Dict, ast.DictComp)


def _stored(tree: Tree, node: ast.AST) -> set[str]:
    parts = (part for part in ast.walk(node) if isinstance(part, ast.expr))
    return {tree.text(part) for part in parts if syntax.is_store(part)}


class WeightReplaced(Cut):
    name = "weight_replaced"
    caption = "cut.caption_replaced"

    def applies(self) -> bool:
        incident = self.story.incident
        return isinstance(incident, CutIncident) and any(map(self._rebinding, incident.stepped[:1]))

    def _rebinding(self, step: Crossing) -> tuple[Tree, ast.Assign] | None:
        """The statement that assigns to the variable which was both cut and differentiated for."""
        cut = step.members[0].call
        differentiated = set().union(*map(self._mentioned, self.incident.gradients))
        variables = self._mentioned(cut) & differentiated
        for tree, node in self._places(cut):
            statement = tree.statement(node)
            if isinstance(statement, ast.Assign) and _stored(tree, statement) & variables:
                return tree, statement
        return None

    def _places(self, call: Call | None) -> list[tuple[Tree, Located]]:
        story = self.story
        return [*filter(None, map(story.syntax.at, story.sites.user_stack(known(call))))]

    def _mentioned(self, call: Call | None) -> set[str]:
        parts = ((tree, part) for tree, node in self._places(call) for part in ast.walk(node))
        return {tree.text(part) for tree, part in parts if isinstance(part, ast.expr)}

    def cutter(self) -> str:
        tree, statement = known(self._rebinding(self.incident.stepped[0]))
        return code(self.story.namer.brief(tree, statement))

    def headline_key(self) -> str:
        return "cut.replaced"

    def remarks(self) -> list[str]:
        return []

    def require_sole_cut(self) -> None:
        """Each step is mended, and the gradients that they use are meant to have no graph."""

    def mend(self) -> Patch:
        """A new leaf has no `.grad`, so unlike `-=` this needs no zeroing."""
        patch, found = Patch(), [known(self._rebinding(step)) for step in self.incident.stepped]
        for tree, statement in dict.fromkeys(found):
            target = only(statement.targets)
            require(not isinstance(target, ast.Tuple | ast.List))
            require(not isinstance(statement.value, _COLLECTIONS))
            later = (one for one in tree.block(statement) if one.lineno > statement.lineno)
            require(not any(tree.text(target) in _stored(tree, one) for one in later))
            edits.call_method(patch, tree, [statement.value], "requires_grad_")
        return patch
