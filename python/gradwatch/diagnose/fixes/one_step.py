"""One step of an optimizer, where there were several on the same graph."""

import ast

from gradwatch.diagnose.evidence import accesses, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.moving import LoopBody, Stretch, belonging_to, stretch_to_backward
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import start_of
from gradwatch.trace.model import IncidentKind


@in_some_function
def step_once(story: Story, activation: Activation) -> Fix:
    """One optimizer steps after each of two losses that share a forward pass."""
    stretch, training = stretch_to_backward(story, activation), story.training
    again = [step for step in training.steps if not step.is_next_turn]
    require(
        again
        and schedule.weights_in(again) == stretch.stepped
        and story.kind is not IncidentKind.SILENT
    )
    first = schedule.of_kind(stretch.first.events, Act.STEP)
    require({step.optimizer for step in first} <= {step.optimizer for step in again})
    block = activation.tree.block(stretch.last.node)  # the step that stays must always run
    require(all(step.tree.parents[step.node] in block for step in again))
    require(
        not any(
            s.may_leave
            for s in activation.statements[activation.running.index :]
            if start_of(s.node) < start_of(again[0].node)
        )
    )
    dropped = _superseded(stretch, activation.whole(block[block.index(stretch.last.node) + 1 :]))
    require(not any(map(training.is_stale, training.running - training.outdated)))
    patch = Patch().remove(stretch.first.tree, [statement.node for statement in dropped])
    return offer(story, "step_once", retention.retain_freed(story, patch, training.running))


def _superseded(stretch: Stretch, later: list[Statement]) -> list[Statement]:
    """The first of two updates with one optimizer. The second must do all that it does."""
    stretch.take_in_preparations()
    require(not any(statement.may_leave for statement in stretch.statements))
    others = [s for s in stretch.statements if s.events or not stretch.feeds_the_loss(s)]
    dropped = belonging_to(stretch.story, stretch.first, others, stretch.stepped)
    require(all(statement in dropped for statement in others if statement.events))
    repeated = {ast.dump(statement.node) for statement in later}
    for statement in dropped:
        require(not statement.access.changes and _only_updates(statement, stretch.stepped))
        acts = {event.act for event in statement.events}
        # A write by hand beside a clearing, such as SAM's ascent, is nothing that a step repeats.
        is_of_optimizer = Act.STEP in acts or acts == {Act.CLEAR}
        require(is_of_optimizer or ast.dump(statement.node) in repeated)
    return dropped


def _only_updates(statement: Statement, stepped: Weights) -> bool:
    """It runs no backward, and uses no other optimizer."""
    others = (e for e in statement.events if e.act not in (Act.USE_GRADS, Act.RESCALE))
    return all(event.weights == stepped for event in others)


@in_some_function
def step_after_loop(story: Story, activation: Activation) -> Fix:
    """The loop goes through results of one forward pass, and steps after each."""
    training, tree = story.training, activation.tree
    loop = as_kind(next(iter(activation.loops), None), ast.For)
    header = activation.statement_at(tree, loop)
    made = {known(activation.statement_of(old.call)) for old in training.carriers}
    require(all(statement.index < header.index for statement in made))
    require(made & set(activation.feeding(header)))
    # Each turn of a loop around it needs a forward pass of its own.
    require(all(s.is_inside(outer) for s in made for outer in activation.loops[1:]))
    require(not training.needed.isdisjoint(training.carriers))
    clearing, update = _update_in(story, activation, loop)

    dropped = []
    if not known(activation.statement_of(story.turning_call)).is_inside(loop):
        stretch = stretch_to_backward(story, activation)
        require(stretch.stepped == schedule.weights_in(training.steps))
        dropped = _superseded(stretch, update)

    def moved(statements: list[Statement]) -> list[str]:
        return edits.copied_lines(Patch(), ((tree, s.node) for s in statements), loop)

    patch = Patch().remove(tree, [s.node for s in (*dropped, *clearing, *update)])
    if clearing and not dropped:
        patch.insert_before(tree, loop, moved(clearing))
    patch.insert_after(tree, loop, moved(update))
    shared = [node for node in training.running if node.saves and story.is_old(node)]
    if dropped and shared:  # each turn of the loop runs through it
        retention.retain(story, patch, story.backward_call)
    return offer(story, "step_after_loop", retention.retain_freed(story, patch, shared))


def _update_in(
    story: Story, activation: Activation, loop: ast.For
) -> tuple[list[Statement], list[Statement]]:
    """What clears the gradients above the backward, and the step below it with all its parts."""
    body = LoopBody(activation, loop)
    below, step = body.below, body.step
    stepped = known(only(schedule.of_kind(step.events, Act.STEP)).weights)
    require(len(body.running.events) == 1)
    require(not any(s.may_leave for s in below if s not in body.from_step))
    clearing = [statement for statement in body.above if statement.events]
    require(all(event.act is Act.CLEAR for s in clearing for event in s.events))

    update = belonging_to(story, step, below, stepped)
    staying = [statement for statement in body.statements if statement not in update]
    varying = accesses.of(activation.bindings, loop.target, *(s.node for s in staying)).changes
    # A line that logs this turn's loss beside the rate can stay where it is.
    logging = [s for s in update if flow.overlap(s.access.reads, varying)]
    update = [statement for statement in update if statement not in logging]
    results = {path for statement in update for path in statement.access.changes}
    for statement in logging:
        require(below.index(statement) > below.index(step))
        require(not flow.overlap(statement.access.reads, results))
    require(all(statement in update for statement in below if statement.events))
    require(not any(flow.overlap(statement.access.reads, varying) for statement in clearing))
    require(all(_only_updates(s, stepped) and not s.may_leave for s in (*clearing, *update)))
    return clearing, update
