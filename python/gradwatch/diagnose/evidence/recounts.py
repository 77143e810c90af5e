"""Whether the failing backward would add to `.grad` what the one before it has added already.

Then `retain_graph=True` ends the error, and counts that gradient twice.
"""

import ast
from typing import NamedTuple

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Statement
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import flow
from gradwatch.trace import graphs
from gradwatch.trace.variables import TensorValue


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


def handed_back(story: Story) -> list[TensorValue]:
    """The results whose `.grad` it starts from, though that gradient went on below them."""
    two = adding_up(story)
    if not (two and _is_given_a_gradient(two.second)):
        return []
    feeding = {event for statement in two.feeding for event in statement.events}
    read = filter(None, map(tensor_of, filter(feeding.__contains__, two.gradient_reads)))
    return [one for one in read if one.node and {*story.roots} <= {*graphs.reachable([one.node])}]


def with_a_term(story: Story) -> TwoPasses | None:
    """If the earlier loss is a part of this one, and no step has used its gradient."""
    two = adding_up(story)
    if not (two and two.first.subject and flow.path_of(two.first.subject)):
        return None
    loss, steps = tensor_of(two.first), schedule.of_kind(two.between, Act.STEP)
    is_term = loss and loss.node in story.training.running and not _is_given_a_gradient(two.first)
    return two if is_term and not steps else None


def _is_given_a_gradient(backward: Event) -> bool:
    call = backward.node
    if not isinstance(call, ast.Call):
        return False
    is_named = any(one.arg in ("gradient", "grad_tensors") for one in call.keywords)
    return is_named or any(one is not backward.subject for one in call.args)
