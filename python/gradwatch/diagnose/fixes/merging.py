"""One backward, where there were several on the same graph."""

import ast

from gradwatch.diagnose.evidence import recounts, schedule
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.turns import Turn
from gradwatch.diagnose.evidence.values import weights_of
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.moving import stretch_to_backward
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require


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
    passed = activation.between(earlier, activation.running)
    require(not any(flow.overlap(earlier.access.reads, s.access.changes) for s in passed))
    block = tree.block(stretch.first.node)
    require(earlier.node in block and training.wanted and not stretch.stepped & training.wanted)
    # What stands between the first backward and its step, such as clipping, goes with the step.
    gap = block[block.index(earlier.node) + 1 : block.index(stretch.first.node)]
    moving = activation.whole(gap) + stretch.moving()
    clears = (e for s in moving for e in schedule.of_kind(s.events, Act.CLEAR))
    require(not any(event.may_touch(known(training.wanted)) for event in clears))
    patch = stretch.move(Patch(), moving).remove(tree, [earlier.node])
    return offer(story, "one_backward_for_total", patch)


def backward_after_loop(story: Story) -> Fix:
    """A loop over a sequence adds to a total, and runs backward on that total in every turn."""
    here, training = known(next(iter(story.activations), None)), story.training
    tree, call = retention.engine_call(story, story.backward_call)
    turn, statement = Turn(story, here), here.running.node
    loop = known(turn.loop)
    require(story.is_repeated and training.steps and not training.outdated)
    require(statement in loop.body and getattr(statement, "value", None) is call)
    require([event.node for event in here.events_inside(loop)] == [call] and not loop.orelse)
    require(not any(one.may_leave for one in turn.statements))
    total = known(flow.path_of(as_kind(call.func, ast.Attribute).value))
    require(_only_adds(only(turn.changing(total)).node))
    below = (one for one in turn.statements if one.index > here.running.index)
    require(not any(weights_of(value) for one in below for value in one.reach.values))
    totals = [
        old for old in recounts.terms(story).intersection(training.carriers) if old.shape == ()
    ]
    # With no state beside it, to start the total afresh gives the same for less memory.
    require(totals and len(training.carriers) > len(totals))
    require(not any(step.is_next_turn for step in training.steps))
    made = [known(here.statement_of(node.call)) for node in story.graph if not node.leaf]
    require(all(one.is_inside(outer) for one in made for outer in here.loops[1:]))
    lines = Patch().take_lines(tree, statement)
    patch = Patch().remove(tree, [statement]).insert_after(tree, loop, lines)
    return offer(story, "backward_after_loop", patch)


def _only_adds(statement: ast.AST) -> bool:
    match statement:
        case ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(first), ast.Add())):
            return total == first
    return isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add)
