"""Calls that change what a model's forward pass does, though no variable shows it."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.schedule import Weights
from gradwatch.diagnose.evidence.values import weights_of
from gradwatch.diagnose.source.syntax import Tree, called_name
from gradwatch.trace.variables import Constant, Function, Instance, Value

Settings = dict[tuple[Value | None, str], str]
"""For each object and each of its settings, the last word on it. None stands for any object."""
_USUAL = "True"
_EITHER = "?"


def are_changed(before: Iterable[Statement], between: Iterable[Statement], used: Weights) -> bool:
    """Whether layers with these weights would run otherwise after `between` than before it."""
    old, new = _made_by(before, used), _made_by(between, used)
    earlier = {key: old.get(key) or old.get((None, key[1]), _USUAL) for key in new}
    return earlier != new or _EITHER in new.values()


def evaluating(statements: Iterable[Statement], used: Weights) -> Weights:
    """The weights of the models that these leave in evaluation mode."""
    settings = _made_by(statements, used).items()
    modes = ((owner, word) for (owner, name), word in settings if name == "train")
    owners = (owner for owner, word in modes if word in ("False", _EITHER))
    return frozenset().union(*map(weights_of, owners))


def _made_by(statements: Iterable[Statement], used: Weights) -> Settings:
    found: Settings = {}
    for statement in (
        s for s in statements if not isinstance(s.node, ast.FunctionDef | ast.ClassDef)
    ):
        for tree, call, bindings in statement.bound_calls():
            # What a `with` block sets, it also takes back.
            is_lasting = not isinstance(tree.parents[call], ast.withitem)
            if is_lasting and (setting := _setting(call, bindings, used)):
                is_in_a_helper = tree.function(call) is not statement.tree.function(statement.node)
                is_made = _is_chosen(tree, call, bindings) if is_in_a_helper else True
                if is_made is not False:
                    found[setting[0]] = setting[1] if is_made else _EITHER
    return found


def _is_chosen(tree: Tree, call: ast.Call, bindings: Bindings) -> bool | None:
    """None where it is one of two, and the choice is not known."""
    statement = tree.statement(call)
    if not (isinstance(choice := tree.parents[statement], ast.If) and choice.orelse):
        return True
    is_taken = bindings.decides(choice.test)
    return None if is_taken is None else is_taken == (statement in choice.body)


def _setting(
    call: ast.Call, bindings: Bindings, used: Weights
) -> tuple[tuple[Value | None, str], str] | None:
    name, given = called_name(call), call.args
    receiver = getattr(call.func, "value", None)
    if name == "setattr" and given:
        receiver, *given = given
    owner = bindings.evaluate(receiver)
    if isinstance(owner, Instance) and (owner.name, name) == ("RemovableHandle", "remove"):
        return (owner, name), name
    is_mode = name in ("train", "eval") and receiver is not None
    is_for_all = name == "set_grad_enabled" or (is_mode and owner is None)
    if bindings.callee(call) or (used.isdisjoint(weights_of(owner)) and not is_for_all):
        return None
    values = zip(given, map(bindings.evaluate, given), strict=True)
    text = " ".join(repr(v.value) if isinstance(v, Constant) else ast.dump(n) for n, v in values)
    applied = bindings.evaluate(given[0]) if name == "apply" and given else None
    if isinstance(applied, Function) and "eval" in applied.code.co_names:
        return (owner, "train"), "False"
    if is_mode:
        return (owner, "train"), "False" if name == "eval" else text or _USUAL
    is_setter = name.startswith(("set", "enable_", "disable_"))
    return ((owner, name), text) if is_setter else None
