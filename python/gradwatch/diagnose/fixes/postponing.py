"""Moving a step, or another write, to after the backward that needs the old values."""

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.fixes import retention, weights
from gradwatch.diagnose.fixes.fix import Fix, label, offer
from gradwatch.diagnose.fixes.moving import (
    Stretch,
    check_nothing_reads_the_write,
    stretch_to_backward,
)
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.untrained_branch import limit_inputs
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.patch import Patch, known, require

_WORKING_ON_GRADS = ("clip_grad.py", "grad_scaler.py")


def _steps_before_backward(stretch: Stretch) -> bool:
    """The step is this very loss's, and merely stands too early."""
    training, activation = stretch.story.training, stretch.activation
    scope = activation.inside(activation.loops[0]) if activation.loops else activation.statements
    earlier = (s for s in scope if s.index < activation.running.index)
    has_own_loss = any(schedule.of_kind(statement.events, Act.BACKWARD) for statement in earlier)
    comes_again = any(not step.is_next_turn for step in training.steps)
    if not has_own_loss:
        return bool(stretch.stepped & training.reached) and not comes_again
    # One gradient may come in two parts, of which the second is cleared before any step uses it.
    is_cleared = schedule.of_kind(training.ahead, Act.CLEAR)
    is_wasted = is_cleared and not training.uses_grads(training.ahead, training.reached)
    stays = not any(
        schedule.of_kind(s.events, Act.CLEAR) for s in (stretch.first, *stretch.between)
    )
    return bool(is_wasted) and stays and training.reached <= stretch.stepped and not comes_again


@in_some_function
def step_after_backward(story: Story, activation: Activation) -> Fix:
    stretch = stretch_to_backward(story, activation)
    require(_steps_before_backward(stretch))
    stretch.take_in_preparations()
    moving = stretch.moving()
    check_nothing_reads_the_write(stretch, moving)
    stretch.take_in_gradient_work()
    return offer(
        story,
        "step_after_backward",
        stretch.move(Patch(), moving),
        update=label(story, stretch.first),
    )


@in_some_function
def backward_first(story: Story, activation: Activation) -> Fix:
    """The failing backward then gets the old weights, and the step the gradient that it had."""
    stretch, training = stretch_to_backward(story, activation), story.training
    require(stretch.steps and not _steps_before_backward(stretch))
    require(training.outdated or story.is_repeated)  # or else the step is not in the way
    moving = stretch.moving()
    check_nothing_reads_the_write(stretch, moving)
    events = [event for statement in moving for event in statement.events]
    own = training.wanted if training.steps else training.reached - stretch.stepped
    require(own and not any(e.may_touch(own) for e in events if e.is_step or e.act is Act.CLEAR))
    require(len(schedule.of_kind(stretch.last.events, Act.BACKWARD)) == 1)
    overtaking = [event for event in stretch.last.events if event.is_step or event.act is Act.CLEAR]
    patch, passes = Patch(), schedule.of_kind(events, Act.BACKWARD)
    for backward in passes:  # a helper that holds both the backward and the step moves whole
        graph = training.graph_of(backward)
        require(graph and not any(event.may_touch(weights_under(graph)) for event in overtaking))
        require(not any(node.saves for node in training.running.intersection(graph)))
    require(passes or not any(event.may_touch(stretch.stepped) for event in overtaking))
    if schedule.steps_that_use(events, training.reached):
        _fill_own_grads_only(story, patch, known(own))
    retention.retain_freed(story, patch, training.running)
    return offer(
        story, "backward_first", stretch.move(patch, moving), update=label(story, stretch.first)
    )


def _fill_own_grads_only(story: Story, patch: Patch, own: Weights) -> None:
    if story.training.steps:
        limit_inputs(story, patch)
    else:
        require(story.training.can_be_limited)
        inputs = weights.list_of(story.activations[0], own)
        edits.set_keyword(
            patch, *retention.engine_call(story, story.backward_call), "inputs", inputs
        )


@in_some_function
def write_after_backward(story: Story, activation: Activation) -> Fix:
    stretch, write = stretch_to_backward(story, activation), known(story.write)
    require(not any(one.call.step for one in story.training.spoiling_writes))
    # A graph that the loop's next turn uses again would still meet the write.
    made = activation.statement_of(story.saving_call)
    around = filter(stretch.first.is_inside, activation.loops)
    require(all(made and made.is_inside(loop) for loop in around))
    # Clipping or unscaling after a backward would also reach the gradients that it adds.
    fills_grads = known(story.backward_call).op == "backward"
    is_on_grads = any(syntax.passes_through(write.call, one) for one in _WORKING_ON_GRADS)
    require(not (stretch.steps or (fills_grads and is_on_grads)))
    moving = stretch.moving()
    check_nothing_reads_the_write(stretch, moving)
    events = [event for statement in moving for event in statement.events]
    require(all(event.act is Act.FREEZE for event in events))
    require(not stretch.would_pass_a_step(moving))
    return offer(
        story,
        "write_after_backward",
        stretch.move(Patch(), moving),
        keeps_result=True,
        update=label(story, stretch.first),
    )
