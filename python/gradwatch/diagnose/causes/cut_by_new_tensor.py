"""The values were copied into a new tensor, as by `torch.tensor` or `Variable`."""

import ast

from gradwatch.diagnose.causes.cut import Cut
from gradwatch.diagnose.source import edits, refusals, syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.trace.cuts import GapKind


class CutByNewTensor(Cut):
    name = "cut_by_new_tensor"
    kinds = (GapKind.COPY, GapKind.NUMBER)
    """It gets the numbers that `CutByNumber` leaves: those which a constructor takes."""

    def mend(self) -> Patch:
        tree, node = self.expression()
        call = as_kind(node, ast.Call)
        require({given.arg for given in call.keywords} <= {"requires_grad", "dtype", "device"})
        moves = [tree.text(given) for given in call.keywords if given.arg != "requires_grad"]
        values = only(call.args)
        require(not refusals.has_gradient_read(tree, tree.statement(call)))
        if self.call.op == "Variable":
            # A new leaf may be made for its own `.grad`, unless it is the loss.
            require(not moves)
            require(not any(above.leaf for above in known(self.incident.crossing).above[:-1]))
            return edits.unwrap(Patch(), tree, call, values)
        require(tree.text(call.func) == "torch.tensor")
        # At other times it may be given an array or numbers, above all if it converts them.
        is_given = tree.text(values) in syntax.own_parameters(tree.function(call))
        if self.call.arguments[0]:
            if is_given or moves:
                given = ", ".join((tree.text(values), *moves))
                return Patch().replace(tree, call, f"torch.as_tensor({given}).clone()")
            return Patch().replace(tree, call, f"{edits.operand(tree, values)}.clone()")
        # Only tensors of no dimensions are stacked to the shape that they are copied to.
        parts = known(self.incident.cut).inputs
        require(all(part.shape == () for part in parts))
        require(all(self.call.listed) and len(self.call.listed) == len(parts) and not is_given)
        moved = f".to({', '.join(moves)})" if moves else ""
        return Patch().replace(tree, call, f"torch.stack({tree.text(values)}){moved}")
