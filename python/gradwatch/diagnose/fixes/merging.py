"""One backward or one step, where there were several on the same graph."""

import ast

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.moving import stretch_to_backward
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import names_in, start_of
from gradwatch.trace.model import IncidentKind


@in_some_function
def one_backward_for_total(story: Story, activation: Activation) -> Fix:
    """The same loss is run once for each optimizer, though one pass fills every `.grad`."""
    stretch, training = stretch_to_backward(story, activation), story.training
    run = only(story.passes_since_save)
    (tree, first), (_, second) = (
        retention.engine_call(story, c) for c in (run.call, story.backward_call)
    )
    earlier = known(activation.statement_of(run.call))
    require(ast.dump(first.func) == ast.dump(second.func) and first is not second)
    require(all(given.arg == retention.RETAIN for given in (*first.keywords, *second.keywords)))
    require(all(map(story.is_old, story.graph)) and not (first.args or second.args))
    require(
        getattr(earlier.node, "value", None) is first
        and stretch.last.node is activation.running.node
    )
    block = tree.block(stretch.first.node)
    require(earlier.node in block and training.wanted and not stretch.stepped & training.wanted)
    # What stands between the first backward and its step, such as clipping, goes with the step.
    gap = block[block.index(earlier.node) + 1 : block.index(stretch.first.node)]
    moving = [
        Statement(tree, node, 0, activation.bindings, False) for node in gap
    ] + stretch.moving()
    clears = (e for s in moving for e in schedule.of_kind(s.events, Act.CLEAR))
    require(not any(event.may_touch(known(training.wanted)) for event in clears))
    patch = stretch.move(Patch(), moving).remove(tree, [earlier.node])
    return offer(story, "one_backward_for_total", patch)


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
    block = activation.tree.block(stretch.last.node)  # the step that stays must always run
    require(all(step.tree.parents[step.node] in block for step in again))
    require(
        not any(
            s.may_leave
            for s in activation.statements[activation.running.index :]
            if start_of(s.node) < start_of(again[0].node)
        )
    )
    dropped = [s for s in (stretch.first, *stretch.between) if s.events]
    require(all(isinstance(s.node, ast.Expr) and len(s.events) == 1 for s in dropped))
    require(
        all(s.events[0].weights == stretch.stepped for s in dropped) and dropped == stretch.moving()
    )
    require(not any(map(training.is_stale, training.running - training.outdated)))
    patch = Patch().remove(stretch.first.tree, [statement.node for statement in dropped])
    return offer(story, "step_once", retention.retain_freed(story, patch, training.running))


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
