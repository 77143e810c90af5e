"""`detach()` or `.data` lies between the weights and the loss."""

import ast

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.trace.cuts import GapKind


class CutByDetach(Cut):
    name = "cut_by_detach"
    kinds = (GapKind.DETACH, GapKind.DATA)

    def mend(self) -> Patch:
        tree, node = self.expression()
        require(self.call.op != "detach_" and (self.call.is_method or self.call.op == ".data"))
        # A new leaf is made for its own `.grad`, or to be written to.
        require(not any(above.leaf for above in known(self.incident.crossing).above))
        access = as_kind(node.func if isinstance(node, ast.Call) else node, ast.Attribute)
        target, statement = tree.assigned(node), tree.statement(node)
        is_whole = tree.parents[node] is statement
        if target and is_whole and tree.text(target) == tree.text(access.value):
            require(len(tree.block(statement)) > 1)
            return Patch().remove(tree, [statement])
        return Patch().replace(tree, node, edits.operand(tree, access.value))
