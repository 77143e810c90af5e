"""Where `retain_graph=True` is the right fix: nothing that the graph saved changes."""

import ast

from gradwatch.diagnose.evidence import recounts
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.piles import is_collection
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.fixes import retention, untrained_branch
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, known, require
from gradwatch.diagnose.source.syntax import is_store
from gradwatch.trace.variables import Instance


def in_inner_pass(story: Story) -> Fix:
    return offer(story, "retain_first", retention.retain(story, Patch(), story.turning_call))


def in_loop(story: Story) -> Fix:
    """A new forward pass for each row of a Jacobian would be slower, and draw other dropout."""
    require(only_takes_gradients(story))
    return offer(story, "retain_in_loop", retention.retain(story, Patch(), story.backward_call))


@in_some_function
def until_step(story: Story, here: Activation) -> Fix:
    """Each part of a sequence runs backward, and one step follows them all."""
    turn, training = Turn(story, here), story.training
    require(turn.loop and training.steps and not training.outdated)
    require(not any(event.is_step for one in turn.statements for event in one.events))
    states = [holder for holder in turn.lasting(training.carriers) if holder.carriers]
    require(states and not any(is_collection(turn, state) for state in states))
    # A graph that outlived the step would be stale.
    starts = [known(next(turn.before(state.path), None)) for state in states]
    made = [known(here.statement_of(node.call)) for node in story.graph if not node.leaf]
    outer = [loop for loop in here.loops if loop is not turn.loop]
    require(all(one.is_inside(loop) for one in (*starts, *made) for loop in outer))
    opening = flow.Access()
    for one in sorted({s for start in starts for s in here.feeding(start)}, key=lambda s: s.index):
        if all(map(one.is_inside, outer)):
            opening.then(one.access)
    require(not flow.overlap(turn.access.changes, opening.reads))
    return offer(story, "retain_until_step", retention.retain(story, Patch(), story.backward_call))


def only_takes_gradients(story: Story) -> bool:
    """Loops run backward through one forward pass, and none of them updates a weight."""
    training = story.training
    if training.outdated or training.needed.isdisjoint(training.broken) or not story.is_repeated:
        return False
    events: list[Event] = []
    for here in story.activations:
        made = [here.statement_of(old.call) for old in training.carriers]
        for loop in here.loops:
            if not any(statement and statement.is_inside(loop) for statement in made):
                events += here.events_inside(loop)
                if _replaces_a_weight(here, loop):
                    return False
    return bool(events) and not any(map(_may_update, events))


def _replaces_a_weight(here: Activation, loop: ast.stmt) -> bool:
    """As `w = w - rate * w.grad` does, or an update through NumPy, which no call shows."""
    before = (one for one in here.feeding_running if not one.is_inside(loop))
    used = {path for one in before for path in one.access.reads}
    updates = (one for one in here.inside(loop) if any(event.is_step for event in one.events))
    targets = (part for one in updates for part in one.walk() if is_store(part))
    for target in targets:
        paths = {*filter(None, map(flow.path_of, ast.walk(target)))}
        tensors = [path for path in paths if not isinstance(here.bindings.at(path), Instance)]
        is_gradient = any(".grad" in path for path in paths)
        if not is_gradient and any(flow.is_within(path, tensors) for path in used):
            return True
    return False


def _may_update(event: Event) -> bool:
    """An update by hand that came in every turn would have been recorded."""
    is_optional = any(isinstance(up, ast.If) for up in event.tree.ancestors(event.node))
    return event.act is Act.STEP or (event.is_step and is_optional)


def in_earlier_pass(story: Story) -> Fix:
    """Nothing that the shared graph needs has changed, and it is not a loop that reuses it."""
    training = story.training
    require(not (training.outdated or story.is_repeated))
    patch = retention.retain_freed(story, Patch(), training.running)
    own = (leak for leak in training.leaks if leak.backward.node is story.activations[0].current)
    if any(leak.step.is_next_turn for leak in own):  # a step of this turn may be meant to use it
        untrained_branch.limit_inputs(story, patch)
    effect = "retain_a_term" if recounts.with_a_term(story) else None
    return offer(story, "retain_first", patch, effect=effect)
