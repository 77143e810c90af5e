"""The variable through which an old graph reaches a new one."""

import ast
from typing import TypeGuard

from gradwatch.diagnose.evidence.keepers import keeper_of
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.syntax import (
    Tree,
    is_direct,
    is_reference,
    is_store,
    is_within_torch,
)
from gradwatch.trace.model import Node


def _is_stored_reference(node: ast.AST) -> TypeGuard[ast.expr]:
    return is_reference(node) and is_store(node)


def carrier_name(scene: Scene, old: Node, new: Node | None) -> str | None:
    kept_as = keeper.name if (keeper := keeper_of(scene, old)) else None
    if new and scene.is_same_route(old.call, new.call) and is_kept_inside(scene, old, new):
        return kept_as  # the variables on that line have no part in it
    collection = _collected_in(scene, old) if new else None
    states = _loop_states(scene, old, new)
    carried, label = states[-1] if states else [], scene.namer.label(old)
    state = label if label in carried else ", ".join(carried)
    if named := collection or old.variable or state:
        return named
    passed = _passed_as(scene, old, new)
    kept = _kept_in(scene, old, new) if new and passed in (None, label) else None
    return kept or passed or label or _target_of(scene, old) or kept_as


def is_kept_inside(scene: Scene, old: Node, new: Node | None) -> bool:
    """Installed code has it from an earlier call, as a neuron's state or in a cache."""
    if not (old.call and new and new.call) or is_direct(old.call) or is_direct(new.call):
        return False
    if keeper := keeper_of(scene, old):
        return keeper.is_installed
    is_handed_on = is_within_torch(old.call) or _loop_states(scene, old, new)
    return not is_handed_on and bool(scene.activations) and scene.is_same_route(old.call, new.call)


def _kept_in(scene: Scene, old: Node, new: Node) -> str | None:
    """The variable that took the old result in, before its own name went to a newer one."""
    site = scene.sites.of(old.call)
    later = (node.call for node in scene.graph if node.call and not scene.is_old(node))
    if not any(
        scene.sites.of(call) is site and call.time > new.call.time for call in later if new.call
    ):
        return None
    return scene.namer.nearest_label(new, lambda node: scene.users.get(node, ()))


def _passed_as(scene: Scene, old: Node, new: Node | None) -> str | None:
    """The name that it had when it was used. Its first name may belong to a newer tensor."""
    if not (old.call and len(old.call.results) == 1 and new and new.call):
        return None
    found = scene.syntax.of(new.call)
    passed = arguments_on(scene.syntax, new.call, old.call.results[0])
    return found[0].text(passed[0]) if found and passed and is_reference(passed[0]) else None


def _statement_of(scene: Scene, node: Node) -> tuple[Tree, ast.stmt] | None:
    """The statement that took the node's result, past any functions that just returned it."""
    sites = scene.sites.user_stack(node.call) if node.call else []
    for tree, expression in filter(None, map(scene.syntax.at, sites)):
        if not isinstance(statement := tree.statement(expression), ast.Return):
            return tree, statement
    return None


def _target_of(scene: Scene, node: Node) -> str | None:
    match _statement_of(scene, node):
        case tree, ast.Assign([ast.Subscript(value=holder)]) if is_reference(holder):
            return tree.text(holder)
        case tree, ast.Assign([target]):
            return tree.text(target)
    return None


def _collected_in(scene: Scene, node: Node) -> str | None:
    """The list that the node's result was appended to, or the sum that it was added to."""
    match _statement_of(scene, node):
        case tree, ast.Expr(ast.Call(ast.Attribute(holder, "append" | "extend"))):
            return tree.text(holder)
        case tree, ast.AugAssign(target=total, op=ast.Add() | ast.Sub()):
            return tree.text(total)
        case tree, ast.Assign([total], ast.BinOp(left, ast.Add() | ast.Sub())):
            return tree.text(total) if tree.text(total) == tree.text(left) else None
    return None


def _loop_states(scene: Scene, old: Node, new: Node | None) -> list[list[str]]:
    """The names in statements like `h = step(x, h)` that made and used `old`, innermost first."""
    if not (old.call and new and new.call):
        return []
    found = []
    # In `x, h = rnn(x, h)`, only one of the two is this result.
    siblings = set(old.call.results) - {old.result_address} if old.result_address else set()
    others = {scene.namer.assigned(old.call, address) for address in siblings}
    again = {(site.source, site.span) for site in scene.sites.user_stack(new.call)}
    for site in scene.sites.user_stack(old.call):
        located = scene.syntax.at(site) if (site.source, site.span) in again else None
        statement = located[0].statement(located[1]) if located else None
        if located and isinstance(statement, ast.Assign):
            tree = located[0]
            used = {tree.text(n) for n in ast.walk(statement.value) if is_reference(n)} - others
            stored = (n for n in ast.walk(statement.targets[0]) if _is_stored_reference(n))
            if carried := [tree.text(n) for n in stored if tree.text(n) in used]:
                found.append(carried)
    return found
