"""Results that were made before a loop, which then steps while it goes on using them."""

import ast

from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import edits, flow, names
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import names_in
from gradwatch.trace import graphs
from gradwatch.trace.model import Node

_COMPARING = {"Sub", "Div", "Mul", "MseLoss", "SmoothL1Loss", "HuberLoss"}


def is_reference(story: Story) -> bool:
    """The loss sets the old results against new ones of the same layers, as with an old policy.

    To compute them again would make the two equal, and the gradient nothing.
    """
    training = story.training
    live = [old for old in training.carriers if old in training.needed]
    behind = graphs.reachable(live)
    layers = {node.call.scope.module for node in behind if node.call and node.call.scope}
    new = (node.call for node in training.fresh_nodes)
    again = {call.scope.module for call in new if call and call.scope}
    if not (story.is_repeated and layers & again and _are_made_once(story, live)):
        return False
    is_derivative = any(node.call and node.call.op == "grad" for node in behind)
    wanted = weights_under(live) & (training.wanted or training.reached)
    keeps_training = wanted <= training.fresh_weights
    return keeps_training and not is_derivative and all(_is_compared(story, old) for old in live)


def _are_made_once(story: Story, nodes: list[Node]) -> bool:
    """They were made before the loop that runs this backward."""
    activation = next((one for one in story.activations if one.loops), None)
    made = (activation.statement_of(node.call) for node in nodes) if activation else ()
    return not any(s and activation and s.is_inside(activation.loops[0]) for s in made)


def _is_compared(story: Story, old: Node) -> bool:
    """Wherever it first meets new results of the weights, past any indexing or scaling."""
    training = story.training
    leaves = {node for node in training.fresh_nodes if node.leaf}
    fresh = graphs.leading_to(list(training.fresh_nodes), leaves)
    alone = story.leading_to([old]) - fresh
    meetings = [node for node in fresh if not alone.isdisjoint(node.inputs)]
    return bool(meetings) and all(names.stem(node) in _COMPARING for node in meetings)


@in_some_function
def step_after_loop(story: Story, activation: Activation) -> Fix:
    """The loop goes through results of one forward pass, and steps after each."""
    training, tree, running = story.training, activation.tree, activation.running
    loop = as_kind(next(iter(activation.loops), None), ast.For)
    header, *body = activation.inside(loop)
    made = {known(activation.statement_of(old.call)) for old in training.carriers}
    require(all(statement.index < header.index for statement in made))
    require(made & set(activation.feeding(header)) and running is not body[-1])
    # Clipping or a schedule between backward and the step would have to move too.
    step = activation.statements[running.index + 1]
    require(only(step.events).act is Act.STEP and step.node in loop.body)
    turning = known(activation.statement_of(story.turning_call))
    before = [s for s in activation.statements[turning.index : header.index] if s.events]
    inside = [statement for statement in body if statement.events and statement is not running]
    changed = activation.bindings.access(loop).changes
    for statement in (*before, *inside):
        require(isinstance(statement.node, ast.Expr) and statement.tree is tree)
        require(only(statement.events).weights == known(step.events[0].weights))
        require(not any(flow.is_within((name,), changed) for name in names_in(statement.node)))

    def moved(statements: list[Statement]) -> list[str]:
        return edits.copied_lines(Patch(), ((tree, s.node) for s in statements), loop)

    patch = Patch().remove(tree, [statement.node for statement in (*before, *inside)])
    clearing = [statement for statement in inside if statement.index < running.index]
    if clearing and not before:
        patch.insert_before(tree, loop, moved(clearing))
    patch.insert_after(tree, loop, moved([s for s in inside if s not in clearing]))
    shared = [node for node in training.running if node.saves and story.is_old(node)]
    if before and shared:  # each turn of the loop runs through it
        retention.retain(story, patch, story.backward_call)
    return offer(story, "step_after_loop", retention.retain_freed(story, patch, shared))
