"""Which statements also serve another loss than the failing one, so that a cut would harm it."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from gradwatch.diagnose.evidence import accesses, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import nodes_in, weights_of
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.syntax import paired
from gradwatch.trace import graphs
from gradwatch.trace.model import Node


def passes_in(statement: Statement) -> int:
    return len(schedule.of_kind(statement.events, Act.BACKWARD, Act.GRAD))


def feeding_others(
    scene: Scene, activation: Activation, apart_from: Statement | None = None
) -> set[Statement]:
    """The statements whose results reach another backward, here or in a caller."""
    return _feeding_here(activation, apart_from) | feeding_callers(scene, activation)


def _feeding_here(activation: Activation, apart_from: Statement | None = None) -> set[Statement]:
    seen = (s for s in activation.statements if passes_in(s) > (s is activation.running))
    others = {*seen, *hiding_a_pass(activation)} - {apart_from}
    return {statement for other in others for statement in activation.feeding(other)}


def hiding_a_pass(activation: Activation) -> Iterator[Statement]:
    """Those that may run backward, by a way that cannot be followed."""
    others = (s for s in activation.statements if s is not activation.running)
    yield from (statement for statement in others if statement.may_hide(Act.BACKWARD))
    yield from _above_a_lone_step(activation)


def _above_a_lone_step(activation: Activation) -> Iterator[Statement]:
    """A step with no backward in sight since the gradients were cleared has one among these."""
    for step in activation.statements:
        stepped = schedule.weights_in(schedule.of_kind(step.events, Act.STEP))
        since: list[Statement] = []
        for statement in reversed(activation.statements[: step.index + 1]) if stepped else ():
            if passes_in(statement) or statement is activation.running:
                break
            since.append(statement)
            clears = schedule.of_kind(statement.events, Act.CLEAR)
            if statement is not step and any(one.may_touch(stepped or ()) for one in clears):
                yield from since
                break


def feeding_callers(scene: Scene, activation: Activation) -> set[Statement]:
    """Those whose results reach a caller's loss: in an attribute or an item, or by `return`."""
    found, used = set[Statement](), set[Node]()
    for caller, inner in pairwise([*reversed(scene.callers_of(activation)), activation]):
        feeding = _feeding_here(caller) | found
        reads = {path for s in feeding - {caller.running} for path in s.access.reads}
        held = (node for path in reads for node in nodes_in(caller.bindings.nearest(path)))
        used.update(graphs.reachable(held))
        found = set(filter(None, (inner.statement_of(node.call) for node in used)))
        for statement, part in _returned(inner, caller, reads) if caller.running in feeding else ():
            found.update(inner.feeding(statement, accesses.of(inner.bindings, part).reads))
    return found


def may_train_more_in_another_branch(story: Story) -> bool:
    """There this backward has a graph that was not seen, and a second optimizer may use it."""
    training = story.training
    for caller, statement, backward in _in_other_branches(story):
        later = training.events_after(caller, statement, backward)
        later = [event for event in later if not event.is_next_turn]
        own = schedule.weights_in(schedule.next_steps(later)) or frozenset()
        read = (value for one in caller.feeding(statement) for value in one.reach.values)
        if schedule.steps_that_use(later, frozenset().union(*map(weights_of, read)) - own):
            return True
    return False


def _in_other_branches(scene: Scene) -> Iterator[tuple[Activation, Statement, Event]]:
    """The callers' other ways to the failing backward, of those that need not run with this one."""
    inner = scene.activations[0]
    for caller in scene.callers_of(inner):
        for one in caller.statements:
            if not (one.is_sure_before(caller.running) or caller.running.is_sure_before(one)):
                yield from ((caller, one, e) for e in one.events if e.node is inner.current)


def _returned(
    activation: Activation, caller: Activation, reads: set[Path]
) -> Iterator[tuple[Statement, ast.expr]]:
    """The parts of the function's result that its caller reads, or returns in its turn."""
    target = caller.tree.assigned(caller.current) or caller.running.node
    for statement in activation.statements:
        for node in statement.walk():
            if isinstance(node, ast.Return) and node.value:
                for receiver, part in paired(target, node.value):
                    is_read = flow.overlap(flow.access([receiver]).changes, reads)
                    if is_read or isinstance(receiver, ast.Return):
                        yield statement, part
