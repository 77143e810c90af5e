"""An expression for some weights, in the names that a function can see."""

import ast
from collections.abc import Iterable
from contextlib import suppress

from gradwatch.diagnose.evidence import rotation, schedule
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.training import Training
from gradwatch.diagnose.evidence.values import has_role, weights_of
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import UnsureError, known, only, require
from gradwatch.diagnose.source.syntax import names_in
from gradwatch.trace.variables import Instance, Role, TensorValue, Value


def list_of(activation: Activation, weights: Weights, roots: set[str] | None = None) -> str:
    """From the modules and tensors that make up just these weights, under the names in `roots`."""
    parts: list[tuple[Path, Instance | TensorValue]] = []
    left = set(weights)
    # The largest first, since a loop over a model's weights leaves a name on the last of them.
    found = sorted(
        activation.bindings.everything(roots), key=lambda pair: -len(weights_of(pair[1]))
    )
    for path, value in found:
        is_part = isinstance(value, TensorValue) or has_role(value, Role.MODULE)
        owned = weights_of(value)
        if is_part and owned and owned <= left:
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
    if _may_be_frozen(activation, (value for _, value in parts)):
        return f"[p for p in {text} if p.requires_grad]"
    return f"list({text})" if is_one_module else text


def _may_be_frozen(activation: Activation, owners: Iterable[Value | None]) -> bool:
    """Backward refuses a weight that needs no gradient."""
    events = (event for statement in activation.statements for event in statement.events)
    is_frozen = any(isinstance(owner, Instance) and owner.has_frozen_weights for owner in owners)
    return is_frozen or bool(schedule.of_kind(events, Act.FREEZE))


def owned_by(training: Training) -> str:
    """The wanted weights, by an expression that changes when their optimizer does."""
    activation, steps, weights = (
        training.scene.activations[0],
        training.steps,
        known(training.wanted),
    )
    tree, bindings = activation.tree, activation.bindings
    varying = rotation.varying_names(activation)
    if training.is_shared(activation):  # a method's own object may differ from call to call too
        varying |= bindings.own.keys()
    here = (step.subject for step in steps if step.tree is tree)
    local = [subject for subject in here if subject and tree.function(subject) is activation.home]
    if not any(names_in(subject) & varying for subject in local):
        # A step in another function could be that of another optimizer at the next call.
        require(len(local) == len(steps) or not activation.loops)
        require(not training.is_shared(activation))
        if any(caller.loops for caller in rotation.choosing(training)):
            given = ((name, bindings.at((name,))) for name in activation.parameters)
            # Only what the caller passes for it changes along with its optimizer.
            return list_of(
                activation, weights, {n for n, one in given if weights_of(one) == weights}
            )
        # Another name for the same model may be a wrapper's in another setting.
        with suppress(UnsureError):
            return list_of(activation, weights, set[str]().union(*map(names_in, local)))
        return list_of(activation, weights, {p[0] for p, _ in bindings.everything()} - varying)
    require(len(steps) == 1)
    optimizer = only(local)
    value = bindings.evaluate(optimizer)
    require(has_role(value, Role.OPTIMIZER))
    check = " if p.requires_grad" if _may_be_frozen(activation, [value]) else ""
    owner = optimizer.value if isinstance(optimizer, ast.Attribute) else None
    if owner and not check and weights_of(bindings.evaluate(owner)) == weights:
        return f"list({tree.text(owner)}.parameters())"
    return f'[p for group in {tree.text(optimizer)}.param_groups for p in group["params"]{check}]'
