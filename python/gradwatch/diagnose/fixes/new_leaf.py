"""Putting a leaf where a computed tensor stands in for one. To detach it would end its learning."""

import ast
from math import prod

from gradwatch.diagnose.evidence import stand_ins
from gradwatch.diagnose.evidence.stand_ins import StandIn
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import unrecorded
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.source import edits, names
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import is_zeroed_after
from gradwatch.trace import graphs
from gradwatch.trace.model import IncidentKind, Node, Region

_MOVING = {"ToCopy", "Clone", "View", "Unsqueeze", "Squeeze", "T", "Transpose", "Permute"}
_SCALING = {"Mul", "Div", "Add", "Sub", "Rsub", "Neg"}


def rewrites(story: Story, found: list[StandIn]) -> list[Rewrite]:
    """One edit for all those that need the same remedy as the first."""
    key = _remedy(story, found[0])

    def mended(story: Story) -> Fix:
        patch, mend = Patch(), known(_EDITS.get(key))
        for one in found:
            if _remedy(story, one) == key:
                require(len(known(one.node.call).results) == 1)
                mend(story, patch, one)
        return offer(story, key, patch)

    return [mended, advice(key)]


def _remedy(story: Story, one: StandIn) -> str:
    if stand_ins.is_optimized(story, one):
        return "write_in_place" if stand_ins.is_update(story, one) else "keep_leaf"
    if one.is_reassigned and is_zeroed_after(one.tree, one.value, one.tree.text(one.given)):
        return "update_in_place"
    if stand_ins.parameter_call(one):
        return "parameter_last"
    is_only_read = story.kind is IncidentKind.NOT_LEAF and not story.incident.message
    return "constrain_in_loop" if _may_be_a_constraint(one) and not is_only_read else "leaf_last"


def _write_in_place(story: Story, patch: Patch, one: StandIn) -> None:
    tree = one.tree
    statement = as_kind(tree.parents[one.value], ast.Assign)
    name = tree.text(only(statement.targets))
    require(one.is_reassigned and name == tree.text(one.given))
    require(one.node.shape == one.leaf.shape)
    unrecorded.copy_into(story, patch, tree, statement)


def _may_be_a_constraint(one: StandIn) -> bool:
    """As `softmax`, `exp`, `repeat` or a mask may be. A new leaf would be free of it."""
    made = [node for node in graphs.reachable([one.node]) if not node.leaf]
    factors = (save for node in made if names.stem(node) == "Mul" for save in node.saves)
    is_masked = any(_may_be_a_mask(save.region, one.node) for save in factors)
    return is_masked or not {*map(names.stem, made)} <= _MOVING | _SCALING


def _may_be_a_mask(factor: Region, result: Node) -> bool:
    """A scale is a number, or one for each row or column."""
    is_whole = factor.shape == result.shape or sum(size > 1 for size in factor.shape) > 1
    return prod(factor.shape) > 1 and (is_whole or not factor.dtype.is_floating_point)


def _wrap_last(story: Story, patch: Patch, one: StandIn) -> None:
    tree, call = one.tree, known(stand_ins.parameter_call(one))
    require(tree.assigned(one.value))  # in a plain list, a module would still not find it
    require(not _may_be_a_constraint(one))
    patch.replace(tree, call, edits.operand(tree, only(call.args)))
    patch.surround(tree, one.value, f"{tree.text(call.func)}(", ")")


def _require_grad_last(story: Story, patch: Patch, one: StandIn) -> None:
    tree, call = one.tree, one.given
    flag = edits.keyword(call, "requires_grad") if isinstance(call, ast.Call) else None
    if one.is_in_one_statement and edits.is_true(flag):
        edits.drop_keyword(patch, tree, as_kind(call, ast.Call), "requires_grad")
        edits.call_method(patch, tree, [one.value], "requires_grad_")
    else:
        edits.call_method(patch, tree, [one.value], "detach().requires_grad_")


_EDITS = {
    "write_in_place": _write_in_place,
    "update_in_place": _write_in_place,
    "parameter_last": _wrap_last,
    "leaf_last": _require_grad_last,
}
