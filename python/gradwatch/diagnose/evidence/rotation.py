"""One backward that serves several optimizers, each in its turn."""

import ast

from gradwatch.diagnose.evidence import accesses, schedule
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.training import Training
from gradwatch.diagnose.evidence.values import weights_of
from gradwatch.diagnose.source.syntax import names_in


def varying_names(activation: Activation) -> set[str]:
    """The variables that may mean another object at each call, or in each turn of a loop."""
    changed = accesses.of(activation.bindings, *activation.loops).changes
    return activation.parameters | {path[0] for path in changed if len(path) == 1}


def choosing(training: Training) -> list[Activation]:
    """The running functions in which the step that follows may be another optimizer's next time."""
    subjects = [(step.tree, step.subject) for step in training.steps if step.subject]
    return [
        here
        for here in training.scene.activations
        for tree, subject in subjects
        if tree.function(subject) is here.home and names_in(subject) & varying_names(here)
    ]


def may_have_a_turn(training: Training, weights: Weights) -> bool:
    """An optimizer has these weights, and it can only be that same step which uses it."""
    statements = (one for here in training.scene.activations for one in here.statements)
    steps = schedule.of_kind((event for one in statements for event in one.events), Act.STEP)
    others = training.optimizer_objects - {step.optimizer for step in steps}
    waiting = frozenset().union(*map(weights_of, others)) - training.stepped_unseen
    return bool(choosing(training)) and not waiting.isdisjoint(weights)


def may_have_a_phase(training: Training, weights: Weights) -> bool:
    """And a test chooses the optimizer. Unlike another agent, it will need the same tensors."""
    names = {name for step in training.steps if step.subject for name in names_in(step.subject)}
    nodes = ((here.tree, node) for here in choosing(training) for node in ast.walk(here.home))
    return may_have_a_turn(training, weights) and any(
        isinstance(node.value, ast.IfExp) or isinstance(tree.parents[node], ast.If)
        for tree, node in nodes
        if isinstance(node, ast.Assign) and names & tree.stored_by(node)
    )
