"""A loop over losses from one forward pass, each with an optimizer of its own."""

import ast
from collections.abc import Iterator
from itertools import combinations

from gradwatch.diagnose.evidence import accesses, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import MOST_UNROLLED, Bindings
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.moving import LoopBody, belonging_to
from gradwatch.diagnose.fixes.untrained_branch import limit_inputs
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, as_kind, indentation_step, known, require
from gradwatch.trace.variables import Constant, Value


def steps_in_second_loop(story: Story) -> Fix:
    """Every backward then meets the weights that its loss was computed from."""
    training, activation = story.training, known(next(iter(story.activations), None))
    tree, loop = activation.tree, as_kind(next(iter(activation.loops), None), ast.For)
    made = (known(activation.statement_of(old.call)) for old in training.carriers)
    require(story.is_repeated and not any(statement.is_inside(loop) for statement in made))
    require(known(activation.statement_of(story.turning_call)).is_inside(loop) and not loop.orelse)
    require(not any(training.is_updated(w, story.turning_point) for w in training.fresh_weights))
    stepped = [*_stepped_in_each_turn(activation, loop)]
    require(len(stepped) > 1 and all(a.isdisjoint(b) for a, b in combinations(stepped, 2)))

    body = LoopBody(activation, loop)
    require(not any(statement.may_leave for statement in body.statements))
    update = belonging_to(story, body.step, body.from_step, known(training.wanted))
    naming = _naming(body.above, update)
    staying = (s.node for s in body.statements if s not in (*naming, *update))
    read = accesses.of(activation.bindings, loop.iter, *(s.node for s in (*naming, *update))).reads
    require(not flow.overlap(read, accesses.of(activation.bindings, *staying).changes))

    copied = ((tree, statement.node) for statement in (*naming, *update))
    lines = [indentation_step(tree) + line for line in edits.copied_lines(Patch(), copied, loop)]
    head = f"for {tree.text(loop.target)} in {tree.text(loop.iter)}:"
    patch = retention.retain(story, limit_inputs(story, Patch()), story.backward_call)
    patch.remove(tree, [statement.node for statement in update])
    return offer(story, "steps_in_second_loop", patch.insert_after(tree, loop, [head, *lines]))


def _stepped_in_each_turn(activation: Activation, loop: ast.For) -> Iterator[Weights]:
    """Each turn clears its own gradients first, so no loss was meant for another optimizer."""
    for value in _turns(activation.bindings, loop.iter):
        bindings = activation.bindings.copy()
        bindings.bind(loop.target, value)
        events = schedule.events_in(activation.tree, loop.body, bindings)
        found = [event for event in events if event.act is not Act.USE_GRADS]
        require([event.act for event in found] == [Act.CLEAR, Act.BACKWARD, Act.STEP])
        require(found[0].weights == found[-1].weights)
        yield known(found[-1].weights)


def _turns(bindings: Bindings, items: ast.expr) -> list[Value | None]:
    """They come from collections or a count, which a second loop can go through again."""
    match items:
        case ast.Call(ast.Name("range"), [ast.Call(ast.Name("len"), [counted])]):
            count: object = len(known(bindings.elements(counted)))
        case ast.Call(ast.Name("range"), [number]):
            count = getattr(bindings.evaluate(number), "value", None)
        case ast.Call(ast.Name("zip"), columns):
            require(all(_turns(bindings, column) for column in columns))
            return known(bindings.elements(items))
        case ast.Call(ast.Name("enumerate"), [counted]):
            return _turns(bindings, counted) and known(bindings.elements(items))
        case _:
            return known(bindings.elements(items))
    require(as_kind(count, int) <= MOST_UNROLLED)
    return [*map(Constant, range(as_kind(count, int)))]


def _naming(above: list[Statement], update: list[Statement]) -> list[Statement]:
    """The lines such as `agent = agents[i]` that the second loop needs as well."""
    found: list[Statement] = []
    for statement in reversed(above):
        read = {path for later in (*found, *update) for path in later.access.reads}
        is_plain = isinstance(statement.node, ast.Assign) and not any(statement.calls())
        if is_plain and flow.overlap(read, statement.access.binds):
            require(not flow.overlap(statement.access.reads, statement.access.binds))
            found.insert(0, statement)
    return found
