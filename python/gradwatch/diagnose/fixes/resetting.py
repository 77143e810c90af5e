"""Putting a layer's state back to its first value."""

import ast
from itertools import chain

from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import has_role, nodes_in, weights_of
from gradwatch.diagnose.fixes.each_member import for_all_members
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import indentation_step, known
from gradwatch.diagnose.source.syntax import code_of, paired
from gradwatch.trace import graphs
from gradwatch.trace.variables import Function, Instance, Role


def resetting(turn: Turn, state: Holder) -> tuple[Instance, str]:
    """The state's owner, and what follows its name in the statement that starts it afresh."""
    bindings, attribute = turn.activation.bindings, state.path[-1]
    owner = bindings.at(state.path[:-1]) if len(state.path) > 1 else None
    if not isinstance(owner, Instance):
        return known(None)
    first_value = None
    for name, method in owner.attributes.items():
        found = turn.story.syntax.definition(method.code) if isinstance(method, Function) else None
        if found is None or not found[1].args.args:
            continue
        tree, definition = found
        own = (definition.args.args[0].arg, attribute)
        access = flow.access(definition.body)
        is_bare = len(definition.args.args) - len(definition.args.defaults) == 1
        resets = own in access.binds and not flow.overlap([own], access.reads)
        if name != "__init__" and is_bare and resets and _only_sets_state(owner, definition):
            return owner, f".{name}()"
        if name == "__init__":
            for node in (one for one in ast.walk(definition) if isinstance(one, ast.Assign)):
                for target, value in chain(*(paired(one, node.value) for one in node.targets)):
                    if flow.path_of(target) == own and isinstance(value, ast.Constant):
                        first_value = f"{attribute} = {tree.text(value)}"
    return owner, known(first_value)


def _only_sets_state(owner: Instance, method: ast.FunctionDef) -> bool:
    """It gives attributes plain values, and touches no layer or weight."""
    body = code_of(method)
    access = flow.access(body)
    own = (
        p[1][1:] for p in access.reads | access.changes if p[0] == method.args.args[0].arg and p[1:]
    )
    values = [owner.attributes.get(name) for name in own]
    is_plain = not any(weights_of(value) or isinstance(value, Function) for value in values)
    return is_plain and all(isinstance(statement, ast.Assign) for statement in body)


def resetting_lines(turn: Turn, states: list[Holder]) -> list[str]:
    bindings = turn.activation.bindings
    resets = {"".join(state.path[:-1]) + resetting(turn, state)[1]: state for state in states}
    kinds = {resetting(turn, state)[0].name for state in states}
    roots = {_outermost_module(turn, state) for state in states}
    is_many = len({state.path[:-1] for state in states}) > 1
    if is_many and len(kinds) == len(roots) == 1 and None not in roots:
        (kind,), (root,) = kinds, roots
        if has_role(bindings.evaluate(ast.Name(kind)), Role.MODULE_CLASS):
            step = indentation_step(turn.activation.tree)
            layer = "layer" if bindings.evaluate(ast.Name("layer")) is None else "stateful"
            actions = dict.fromkeys(resetting(turn, state)[1] for state in states)
            head = [f"for {layer} in {root}.modules():", f"{step}if isinstance({layer}, {kind}):"]
            return head + [f"{step * 2}{layer}{action}" for action in actions]
    return for_all_members(turn, ((state.path, [line]) for line, state in resets.items()))


def _outermost_module(turn: Turn, state: Holder) -> str | None:
    parts = (state.path[:length] for length in range(1, len(state.path)))
    modules = (part for part in parts if has_role(turn.activation.bindings.at(part), Role.MODULE))
    return next(map("".join, modules), None)


def has_reset(turn: Turn, state: Holder) -> bool:
    return resetting(turn, state)[1].endswith("()")


def is_unrolled(turn: Turn, state: Holder) -> bool:
    """One layer renewed it several times for this loss, as over the steps of a sequence."""
    story = turn.story
    newest = next(iter(nodes_in(state.value)))
    calls = {
        node.call
        for node in graphs.reachable([newest])
        if node.call and not story.is_old(node) and story.is_alike(node, newest)
    }
    layers = [call.scope.module if call.scope else None for call in calls]
    return len(layers) > len(set(layers))
