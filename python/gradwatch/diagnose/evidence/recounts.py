"""Whether the failing backward would add to `.grad` what the one before it has added already.

Then `retain_graph=True` ends the error, and counts that gradient twice.
"""

import ast
from typing import NamedTuple

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import runs_a_model
from gradwatch.diagnose.evidence.values import has_role
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.syntax import called_name
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Role, TensorValue

_ADDING = ("AddBackward", "SumBackward", "MeanBackward", "StackBackward")
_SCALING = ("MulBackward", "DivBackward")


class TwoPasses(NamedTuple):
    first: Event
    second: Event
    between: list[Event]
    feeding: list[Statement]
    """The statements whose results reach the second."""

    @property
    def gradient_reads(self) -> list[Event]:
        return schedule.of_kind(self.between, Act.USE_GRADS)


def adding_up(story: Story) -> TwoPasses | None:
    """The two calls of backward, if the second finds the first one's gradients still there."""
    places = [story.syntax.of(call) for call in (story.turning_call, story.backward_call)]
    for here in () if story.is_repeated else story.activations:
        freeing = here.statement_of(story.turning_call)
        statements = here.statements[freeing.index : here.running.index + 1] if freeing else []
        events = [event for statement in statements for event in statement.events]
        passes = schedule.of_kind(events, Act.BACKWARD)
        if [(one.tree, one.node) for one in passes] == places and not passes[0].has_inputs:
            between = events[events.index(passes[0]) + 1 : events.index(passes[1])]
            clears = schedule.of_kind(between, Act.CLEAR)
            weights = frozenset(filter(story.training.is_in_an_optimizer, story.training.reached))
            is_cleared = any(one.may_touch(weights or story.training.reached) for one in clears)
            if not (is_cleared or any(one.may_hide(Act.CLEAR) for one in statements)):
                return TwoPasses(passes[0], passes[1], between, here.feeding_running)
    return None


def tensor_of(event: Event) -> TensorValue | None:
    value = event.bindings.evaluate(event.subject)
    return value if isinstance(value, TensorValue) else None


def handed_back(story: Story) -> set[Node | None]:
    """The results whose `.grad` it starts from, though that gradient went on below them.

    None stands for one that the variables do not show.
    """
    two = adding_up(story)
    if not (two and _is_given_a_gradient(two.second)):
        return set()
    read = {event: tensor_of(event) for event in two.gradient_reads}
    if any(one and one.leaf in story.training.reached for one in read.values()):
        return set()  # the earlier pass is meant to get down to that leaf, as for a saliency map
    given = [
        read[event] for statement in two.feeding for event in statement.events if event in read
    ]
    nodes = {one.node if one else None for one in given if one is None or one.node}
    return {one for one in nodes if one is None or {*story.roots} <= {*graphs.reachable([one])}}


def with_a_term(story: Story) -> TwoPasses | None:
    """If the earlier loss is a term of this one, and no step has used its gradient."""
    two = adding_up(story)
    if not two or _is_given_a_gradient(two.first) or schedule.of_kind(two.between, Act.STEP):
        return None
    bindings, loss = two.first.bindings, two.first.subject
    match loss:
        case ast.Call(ast.Attribute(owner, "scale"), [scaled]):
            loss = scaled if has_role(bindings.evaluate(owner), Role.SCALER) else loss
    value = bindings.evaluate(loss) if loss and flow.path_of(loss) else None
    return two if isinstance(value, TensorValue) and value.node in _terms(story) else None


def _terms(story: Story) -> set[Node]:
    """What the loss adds up, each perhaps times a constant."""
    pending, found = list(story.roots), set[Node]()
    while pending:
        found.add(node := pending.pop())
        is_scaled = node.name.startswith(_SCALING) and len(node.inputs) == 1
        if is_scaled or node.name.startswith(_ADDING):
            pending += (one for one in node.inputs if one not in found)
    return found


def is_a_term(taking: Statement, feeding: list[Statement]) -> bool:
    """Its result gets to the loss undetached, and not by way of a model, as a perturbation does."""
    results = set(taking.access.changes)
    for one in feeding[feeding.index(taking) + 1 :] if taking in feeding else ():
        is_cut = runs_a_model(one) or any(called_name(node) == "detach" for node in one.walk())
        if flow.overlap(one.access.reads, results) and not is_cut:
            results |= one.access.changes
    return taking in feeding and bool(flow.overlap(feeding[-1].access.reads, results))


def _is_given_a_gradient(backward: Event) -> bool:
    call = backward.node
    if not isinstance(call, ast.Call):
        return False
    is_named = any(one.arg in ("gradient", "grad_tensors") for one in call.keywords)
    return is_named or any(one is not backward.subject for one in call.args)
