"""Running statements again, at the place where the failing loss first needs their results."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from gradwatch.diagnose.evidence import arrays, losses, model_settings, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.evidence.values import has_array_on, has_role, tensors_in
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import Patch, UnsureError, known, require
from gradwatch.diagnose.source.syntax import called_name
from gradwatch.trace.model import Memory, Node
from gradwatch.trace.variables import Role

_DRAWING = {"next", "pop", "popleft", "choice", "choices", "randperm", "permutation", "shuffle"}
_PLAIN_BUILDERS = {"zeros", "zeros_like", "new_zeros", "tensor", "list", "dict", "size", "len"}
_REPEATABLE = _PLAIN_BUILDERS | flow.HOOKING


@dataclass
class Repetition:
    activation: Activation
    statements: list[Statement]
    destination: Statement
    """They go just before it."""
    update: Statement
    """They come after it."""
    loop: ast.stmt | None
    """The loop that they go into."""

    @property
    def moved(self) -> list[Statement]:
        """Those whose results nothing uses where they stand now."""
        found: list[Statement] = []
        for statement in reversed(self.statements):
            later = self.activation.statements[statement.index + 1 :]
            others = (s for s in later if not (s in found or self.is_before(s)))
            is_served = not any(_may_read(other, statement.access.changes) for other in others)
            is_beside = statement.tree is self.destination.tree
            if is_served and is_beside and statement.is_sure_before(self.destination):
                found.append(statement)
        return found

    def is_inside(self, loop: ast.stmt) -> bool:
        return self.destination.is_inside(loop) and self.destination.node is not loop

    def is_before(self, statement: Statement) -> bool:
        """Whether the copies have always run by then."""
        destination = self.destination
        is_later = statement.index > destination.index and destination.is_sure_before(statement)
        return is_later or statement is destination

    def readers_for(self, loss: Statement) -> list[Statement]:
        """The statements through which a loss takes the results, of originals or of copies."""
        feeding = self.activation.feeding(loss)
        results = {path for s in self.statements if s in feeding for path in s.access.changes}
        others = (s for s in feeding if s not in self.statements)
        return [s for s in others if flow.overlap(s.access.reads, results)]

    def reaches_a_later_loss(self, story: Story) -> bool:
        """The copies bind the old names, so that loss would lose whatever they are cut off from."""
        activation = self.activation
        later = filter(losses.passes_in, activation.statements[activation.running.index + 1 :])
        readers = (reader for loss in later for reader in self.readers_for(loss))
        is_handed_on = not losses.feeding_callers(story, activation).isdisjoint(self.statements)
        return is_handed_on or any(reader.index >= self.destination.index for reader in readers)

    def draws_anew(self, story: Story) -> bool:
        """The copies would draw other noise, as for dropout, or move statistics once more."""
        calls = {node.call for node in story.graph if node.call}
        copied = (one for one in calls if self.activation.statement_of(one) in self.statements)
        written = (call for statement in self.statements for _, call in statement.calls())
        has_noise = any(makes_something_new(c) or called_name(c) == "rsample" for c in written)
        return has_noise or any(one.statistics or "dropout" in one.op for one in copied)

    def apply(self, patch: Patch, changes: Patch | None = None) -> Patch:
        """`changes` are made in the copies alone."""
        tree, destination = self.destination.tree, self.destination.node
        copied = ((statement.tree, statement.node) for statement in self.statements)
        lines = edits.copied_lines(changes or Patch(), copied, destination)
        patch.insert_before(tree, destination, lines)
        return patch.remove(tree, [statement.node for statement in (*self.moved, *self._wasted())])

    def _wasted(self) -> Iterable[Statement]:
        """A forward pass whose result was dropped, and which the copy now makes."""
        last = self.statements[-1]
        value = ast.dump(last.node.value) if isinstance(last.node, ast.Assign) else None
        for statement in self.activation.between(last, self.destination):
            if isinstance(statement.node, ast.Expr) and ast.dump(statement.node.value) == value:
                yield statement


def _may_read(statement: Statement, paths: set[Path]) -> bool:
    """Also by a way that only the names show, as a hook or a format string does."""
    is_named = any(map(statement.reach.may_read, paths - statement.access.binds))
    return is_named or bool(flow.overlap(statement.access.reads, paths))


def statements_of(activation: Activation, nodes: Iterable[Node]) -> set[Statement]:
    return {known(activation.statement_of(call)) for call in {n.call for n in nodes if not n.leaf}}


def repetition(story: Story, activation: Activation, seeds: set[Statement]) -> Repetition:
    """The seeds, with each statement that must run again for their results to reach the loss."""
    running, turning = activation.running, known(activation.statement_of(story.turning_call))
    loop = next((loop for loop in activation.loops if turning.is_inside(loop)), None)
    if turning.index < running.index:
        boundary = _last_update(story, activation, turning)
    else:
        boundary = activation.statement_at(activation.tree, known(loop))
    feeding = activation.feeding_running
    earlier = [statement for statement in feeding if statement.index <= boundary.index]
    require(seeds and seeds <= set(earlier))
    loop = None if loop and all(seed.is_inside(loop) for seed in seeds) else loop

    chosen = set(seeds)
    while True:
        changed: set[Path] = set()
        for statement in earlier:
            if statement in chosen or flow.overlap(statement.access.reads, changed):
                chosen.add(statement)
                changed |= statement.access.changes
        users = (s for s in feeding[len(earlier) :] if flow.overlap(s.access.reads, changed))
        destination = _outside_with(activation, next(users, running), boundary)
        end = activation.inside(loop)[-1].index + 1 if loop else destination.index
        missing = _missing(story, activation, chosen, earlier, end)
        if not missing:
            break
        chosen |= missing
    if loop and story.is_repeated:
        destination = _first_reader(story, activation, loop, changed, destination)
    require(destination is running or destination.is_sure_before(running))
    statements = [statement for statement in activation.statements if statement in chosen]
    again = Repetition(activation, statements, destination, boundary, loop)
    _check_repeatable(story, again)
    _check_last_turn(again)
    _check_passed_over(story, again)
    _check_same_model(story, again)
    if not loop:
        _check_same_inputs(story, again)
    return again


def _first_reader(
    story: Story, activation: Activation, loop: ast.stmt, results: set[Path], latest: Statement
) -> Statement:
    """One that comes before the copies would get the values of the turn before."""
    weights, header = weights_under(story.training.carriers), activation.inside(loop)[0]
    for statement in reversed(activation.between(header, latest)):
        if any(e.act is Act.STEP and e.may_touch(weights) for e in statement.events):
            break
        outer = _outside_with(activation, statement, header)
        if flow.overlap(statement.access.reads, results) and outer.is_sure_before(latest):
            latest = outer
    return latest


def _last_update(story: Story, activation: Activation, turning: Statement) -> Statement:
    """The last statement before the backward that changes something which its old graph used."""
    training = story.training
    used = weights_under(training.outdated)
    writes = [*training.spoiling_writes, *(one for weight in used for one in weight.writes or ())]
    writing = {*map(activation.statement_of, {write.call for write in writes})}
    updates = [
        statement
        for statement in activation.between(turning, activation.running)
        if statement in writing
        or any(e.is_step and e.weights and e.weights & used for e in statement.events)
    ]
    return updates[-1] if updates else turning


def _outside_with(activation: Activation, statement: Statement, boundary: Statement) -> Statement:
    """The copies bring their own `with` blocks, and must not run under another."""
    while isinstance(block := statement.tree.parents[statement.node], ast.With):
        if boundary.is_inside(block):
            break
        statement = activation.statement_at(statement.tree, block)
    return statement


def _missing(
    story: Story, activation: Activation, chosen: set[Statement], feeding: list[Statement], end: int
) -> set[Statement]:
    """What else must run again, because a variable no longer holds what it held."""
    found: set[Statement] = set()
    weights = weights_under(story.training.carriers)
    for statement in chosen:
        since = activation.statements[statement.index : end]
        for path in statement.access.reads:
            # A step by hand, as in `w -= rate * w.grad`, is what the new forward pass is to see.
            leaf: Any = getattr(activation.bindings.nearest(path), "leaf", None)
            others = (s for s in since if not (leaf in weights and _updates(activation, s, leaf)))
            if flow.is_within(path, {one for later in others for one in later.access.changes}):
                found.update(_sources(activation, statement, path))
        found.update(
            later
            for later in feeding
            if later.index > statement.index
            and flow.overlap(later.access.changes, statement.access.changes)
        )
    return found - chosen


def _updates(activation: Activation, statement: Statement, weight: Memory) -> bool:
    writing = (activation.statement_of(write.call) for write in weight.writes or ())
    return any(event.is_step for event in statement.events) or statement in writing


def _sources(activation: Activation, reader: Statement, path: Path) -> list[Statement]:
    """The statements that gave a variable the value that `reader` saw."""
    found = []
    for statement in reversed(activation.statements[: reader.index]):
        if flow.overlap([path], statement.access.changes):
            # One from before the loop gave it only its first value.
            require(all(map(statement.is_inside, reader.tree.loops(reader.node))))
            found.append(statement)
            if flow.is_within(path, statement.access.binds):
                return found
    raise UnsureError


def _check_repeatable(story: Story, again: Repetition) -> None:
    moved = again.moved
    check_harmless(story, again.activation, again.statements)
    for statement in again.statements:
        if again.loop or statement not in moved:
            require(not draws_data(statement))
        if again.loop:
            require(not any(map(makes_something_new, statement.walk())))


def check_harmless(story: Story, activation: Activation, statements: list[Statement]) -> None:
    """None may train, build a model, or leave the function."""
    made_by = {activation.statement_of(call) for call in {node.call for node in story.graph}}
    leaves = (node.leaf for node in story.graph if node.leaf)
    weights = (one for one in leaves if one.parameter or story.training.is_in_an_optimizer(one))
    builders = {activation.statement_of(weight.maker) for weight in weights}
    for statement in statements:
        require(not (statement.is_header or statement.may_leave or statement in builders))
        require(all(event.is_inner_gradient for event in statement.events))
        for call in (node for node in statement.walk() if isinstance(node, ast.Call)):
            called = statement.bindings.evaluate(call.func)
            require(not has_role(called, Role.MODULE_CLASS, Role.OPTIMIZER_CLASS))
            is_mere_value = called_name(call) in _REPEATABLE or flow.grown_by(call)
            target = statement.bindings.evaluate(statement.tree.assigned(call))
            require(statement in made_by or is_mere_value or has_role(target, Role.DISTRIBUTION))


def _check_last_turn(again: Repetition) -> None:
    """A copy from a loop that has ended finds the variables as its last turn left them."""
    for statement in again.statements:
        for loop in filterfalse(again.is_inside, statement.tree.loops(statement.node)):
            turn = again.activation.inside(loop)
            above = (node for one in turn if one.index < statement.index for node in one.walk())
            exits = (node for node in above if isinstance(node, ast.Break | ast.Continue))
            require(not any(statement.tree.loops(node)[0] is loop for node in exits))
            branches = (one.node for one in turn if isinstance(one.node, ast.If))
            require(not any(map(statement.is_inside, branches)))


def _check_passed_over(story: Story, again: Repetition) -> None:
    """What stands between the originals and the copies may freeze a weight, or reuse a name."""
    activation, copied = again.activation, set[Path]()
    rest = flow.Access()
    for statement in activation.statements[again.destination.index :]:
        rest.then(statement.access, is_certain=statement.is_sure_before(activation.running))
    for statement in activation.statements[again.statements[0].index : again.destination.index]:
        if statement in again.statements:
            copied |= statement.access.changes
            continue
        if schedule.of_kind(statement.events, Act.FREEZE):
            require(not again.reaches_a_later_loss(story))
        require(not flow.overlap(flow.overlap(statement.access.changes, copied), rest.reads))


def _check_same_model(story: Story, again: Repetition) -> None:
    """Since the originals, a layer may have been put into another mode."""
    activation, first = again.activation, again.statements[0]
    copied = (n for n in story.graph if activation.statement_of(n.call) in again.statements)
    used = frozenset(source.leaf for node in copied for source in node.inputs if source.leaf)
    between = (s for s in activation.between(first, again.destination) if s not in again.statements)
    require(not model_settings.are_changed(activation.statements[: first.index], between, used))


def _check_same_inputs(story: Story, again: Repetition) -> None:
    """One may have been refilled under another name, or through NumPy, which leaves no record."""
    activation = again.activation
    updates = {write.call for weight in story.training.reached for write in weight.writes or ()}
    for statement in again.statements:
        between = set(activation.between(statement, again.destination)) - set(again.statements)
        handled = [value for one in between for value in arrays.filled_by(one)]
        for path in statement.access.reads:
            inputs = [one for one in tensors_in(activation.bindings.nearest(path)) if not one.leaf]
            writers = {call for one in inputs for call in one.writers} - updates
            writing = between.intersection(map(activation.statement_of, writers))
            require(all(flow.overlap([path], one.access.changes) for one in writing))
            require(not any(has_array_on(value, one) for value in handled for one in inputs))


def draws_data(statement: Statement) -> bool:
    return any(_is_a_draw(call) for _, call in statement.calls())


def _is_a_draw(call: ast.Call) -> bool:
    is_sample = called_name(call) == "sample" and len(call.args) > 1
    is_from_queue = called_name(call) in ("get", "get_nowait", "recv") and not call.args
    return is_sample or is_from_queue or called_name(call) in _DRAWING


def makes_something_new(node: ast.AST) -> bool:
    """Noise or a leaf, which code that runs once makes in order to keep."""
    name, is_leaf = called_name(node), getattr(node, "arg", None) == "requires_grad"
    return is_leaf or name.startswith("rand") or name in ("requires_grad_", "bernoulli", "normal")
