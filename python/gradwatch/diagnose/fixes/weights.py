"""An expression for some weights, in the names that a function can see."""

import ast

from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.bindings import has_role, weights_of
from gradwatch.diagnose.evidence.schedule import Event, Weights
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import require
from gradwatch.trace.variables import Instance, Role, TensorValue


def list_of(activation: Activation, weights: Weights, roots: set[str] | None = None) -> str:
    """From the modules and tensors that make up just these weights, under the names in `roots`."""
    parts: list[tuple[Path, Instance | TensorValue]] = []
    left = set(weights)
    for path, value in activation.bindings.everything():
        is_part = isinstance(value, TensorValue) or has_role(value, Role.MODULE)
        owned = weights_of(value)
        if is_part and owned and owned <= left and (roots is None or path[0] in roots):
            if isinstance(value, Instance | TensorValue):
                parts.append((path, value))
            left -= owned
    require(not left and 0 < len(parts) <= 3)
    items = [
        "".join(path) if isinstance(value, TensorValue) else f"*{''.join(path)}.parameters()"
        for path, value in parts
    ]
    is_one_module = len(items) == 1 and items[0].startswith("*")
    text = items[0][1:] if is_one_module else f"[{', '.join(items)}]"
    if any(isinstance(value, Instance) and value.has_frozen_weights for _, value in parts):
        return f"[p for p in {text} if p.requires_grad]"
    return f"list({text})" if is_one_module else text


def varying_names(activation: Activation) -> set[str]:
    """The variables that may mean another object at each call, or in each turn of a loop."""
    targets = (loop.target for loop in activation.loops if not isinstance(loop, ast.While))
    found = {path[0] for path in activation.bindings.access(*targets).changes}
    for loop in activation.loops:
        found |= {p[0] for p in activation.bindings.access(*loop.body).changes if len(p) == 1}
    parameters = getattr(getattr(activation.home, "args", None), "args", [])
    is_method = isinstance(activation.tree.parents.get(activation.home), ast.ClassDef)
    return found | {parameter.arg for parameter in parameters[is_method:]}


def owned_by(activation: Activation, steps: list[Event], weights: Weights) -> str:
    """The weights of these steps, by an expression that changes when their optimizer does."""
    varying = varying_names(activation)
    local = [s.subject for s in steps if s.subject and activation.tree is s.tree]
    local = [subject for subject in local if activation.tree.function(subject) is activation.home]
    mentioned = {n.id for subject in local for n in ast.walk(subject) if isinstance(n, ast.Name)}
    if not mentioned & varying:
        # A step in another function could be that of another optimizer at the next call.
        require(len(local) == len(steps) or not activation.loops)
        everything = {path[0] for path, _ in activation.bindings.everything()}
        return list_of(activation, weights, everything - varying)
    require(len(local) == len(steps) == 1)
    (optimizer,) = local
    owner = optimizer.value if isinstance(optimizer, ast.Attribute) else None
    if (
        owner
        and flow.holder_of(owner)
        and weights_of(activation.bindings.evaluate(owner)) == weights
    ):
        source = f"{activation.tree.text(owner)}.parameters()"
        value = activation.bindings.evaluate(owner)
        if not (isinstance(value, Instance) and value.has_frozen_weights):
            return f"list({source})"
    value = activation.bindings.evaluate(optimizer)
    require(has_role(value, Role.OPTIMIZER))
    check = (
        " if p.requires_grad" if isinstance(value, Instance) and value.has_frozen_weights else ""
    )
    groups = f"{activation.tree.text(optimizer)}.param_groups"
    return f'[p for group in {groups} for p in group["params"]{check}]'
