"""The variable through which an old graph reaches a new one."""

import ast
import re
from itertools import product

from gradwatch.diagnose.evidence.keepers import keeper_of
from gradwatch.diagnose.evidence.rounds import lasting_names
from gradwatch.diagnose.evidence.scene import Handover, Scene
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.syntax import (
    Tree,
    is_direct,
    is_reference,
    is_store,
    is_within_torch,
    names_in,
)
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Instance, TensorValue


def carrier_names(scene: Scene, handovers: list[Handover]) -> list[str]:
    lasting = lasting_names(scene, [*dict.fromkeys(old for old, _ in handovers)])
    found = ((old, _checked(_name_nearby(scene, old, new), lasting[old])) for old, new in handovers)
    return list(dict.fromkeys(_in_sight(scene, old, name) for old, name in found if name))


def _in_sight(scene: Scene, old: Node, name: str) -> str:
    """A variable of a function that has returned gives way to one that still holds the result."""
    root = re.split(r"[.\[,]", name)[0]
    if root == "self" or any(one.bindings.evaluate(ast.Name(root)) for one in scene.activations):
        return name
    for bindings in (one.bindings for one in scene.activations):
        for path, value in bindings.everything():
            node = value.node if isinstance(value, TensorValue) else None
            is_alike = node is not None and scene.is_alike(old, node)
            # An object's state has gone on to its next value by now.
            if node is old or (is_alike and isinstance(bindings.at(path[:1]), Instance)):
                return "".join(path)
    return name


def _checked(nearby: str | None, lasting: list[Path]) -> str | None:
    """Only what outlives a turn can carry a graph. `self.state` may be `model.cell.state`."""
    last_name = (nearby or "").partition("[")[0].rpartition(".")[2]
    if not lasting or last_name in map(flow.name_of, lasting):
        return nearby
    return "".join(lasting[0])


def _name_nearby(scene: Scene, old: Node, new: Node | None) -> str | None:
    """By the code that made the old result, or used it."""
    kept_as = keeper.name if (keeper := keeper_of(scene, old)) else None
    if new and scene.is_same_route(old.call, new.call) and is_kept_inside(scene, old, new):
        return kept_as  # the variables on that line have no part in it
    collection = _collected_in(scene, old) if new else None
    if named := collection or old.variable:
        return named
    label = scene.namer.label(old)
    passed = None if _still_holds(scene, label, old) else _passed_as(scene, old, new)
    kept = _kept_in(scene, old, new) if new and passed in (None, label) else None
    named = kept or passed or label or _loop_state(scene, old, new)
    if new and _is_made_anew(scene, old, new):
        return named or kept_as
    return named or _target_of(scene, old) or kept_as or _batch_of(scene, old)


def _is_made_anew(scene: Scene, old: Node, new: Node) -> bool:
    """One statement made both, without reading its own variable. So that carried nothing."""
    match made := _statement_of(scene, old):
        case _, ast.Assign([ast.Name(name)], value) if made == _statement_of(scene, new):
            return name not in names_in(value)
    return False


def _still_holds(scene: Scene, name: str | None, old: Node) -> bool:
    return any(name and old in nodes_in(one.bindings.at((name,))) for one in scene.activations)


def _batch_of(scene: Scene, old: Node) -> str | None:
    """The variable that a loader's pieces of the result have come to."""
    above = scene.leading_to([old])
    variables = (item for one in scene.activations for item in one.bindings.everything())
    held = ((node, path) for path, value in variables if not path[1:] for node in nodes_in(value))
    nearest = min(((node.serial, path) for node, path in held if node in above), default=None)
    by_torch = any(node.call and not is_direct(node.call) for node in scene.users.get(old, ()))
    return nearest[1][0] if nearest and by_torch else None


def is_kept_inside(scene: Scene, old: Node, new: Node | None) -> bool:
    """Installed code has it from an earlier call, as a neuron's state or in a cache."""
    if not (old.call and new and new.call) or is_direct(old.call) or is_direct(new.call):
        return False
    if keeper := keeper_of(scene, old):
        return keeper.is_installed
    is_handed_on = is_within_torch(old.call) or _loop_state(scene, old, new)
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
    match scene.syntax.of(node.call):
        case tree, ast.Subscript(holder, _, ast.Store()) if is_reference(holder):
            return tree.text(holder)
    match _statement_of(scene, node):
        case tree, ast.Assign([ast.Subscript(value=holder)]) if is_reference(holder):
            return tree.text(holder)
        case tree, ast.Assign([target]):
            here = (one.bindings for one in scene.activations if one.home is tree.function(target))
            parts = product(here, getattr(target, "elts", ()))
            holding = (part for one, part in parts if node in nodes_in(one.evaluate(part)))
            return tree.text(next(holding, target))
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


def _loop_state(scene: Scene, old: Node, new: Node | None) -> str | None:
    """`state`, if a statement like `out, state = step(x, state)` both made and used `old`."""
    is_same = new and scene.is_same_route(old.call, new.call)
    found = scene.syntax.of(old.call) if is_same else None
    if not (found and (target := found[0].assigned(found[1]))):
        return None
    tree, expression = found
    used = {tree.text(n) for n in ast.walk(expression) if is_reference(n)}
    stored = (tree.text(n) for n in ast.walk(target) if is_reference(n) and is_store(n))
    return ", ".join(name for name in stored if name in used) or None
