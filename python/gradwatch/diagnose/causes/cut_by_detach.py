"""`detach()` or `.data` lies between the weights and the loss."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.fixes.fix import Rewrite
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.trace.cuts import GapKind


class CutByDetach(Cut):
    name = "cut_by_detach"
    kinds = (GapKind.DETACH, GapKind.DATA)

    def rewrites(self) -> Iterable[Rewrite]:
        is_write = self.call.op not in ("detach", "detach_", ".data")
        return [self.advice("write_without_data")] if is_write else super().rewrites()

    def mend(self) -> Patch:
        tree, node = self.expression()
        require(self.call.op != "detach_" and (self.call.is_method or self.call.op == ".data"))
        crossing = known(self.incident.crossing)
        # A new leaf is made for its own `.grad`, or to be written to.
        require(not any(above.leaf for above in crossing.above))
        access = as_kind(node.func if isinstance(node, ast.Call) else node, ast.Attribute)
        return edits.unwrap(Patch(), tree, node, access.value)
