"""The statements from a write to the backward, and which of them must move with that write."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from gradwatch.diagnose.evidence import losses, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import descendants, has_role, weights_of
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.diagnose.source.syntax import called_name
from gradwatch.trace.model import Call, KnownBy
from gradwatch.trace.variables import Role, TensorValue, Value


@dataclass
class Stretch:
    """The statements of one block, from the write to the backward."""

    story: Story
    activation: Activation
    first: Statement
    between: list[Statement]
    last: Statement
    preparations: list[Statement] = field(default_factory=list)

    @property
    def steps(self) -> list[Event]:
        return [event for event in self.first.events if event.is_step]

    @property
    def stepped(self) -> Weights:
        return known(schedule.weights_in(self.steps))

    @property
    def statements(self) -> list[Statement]:
        """All that come before the backward."""
        return [*self.preparations, self.first, *self.between]

    def moving(self) -> list[Statement]:
        require(not any(statement.may_leave for statement in (*self.statements, self.last)))
        written = self.stepped | {write.memory for write in self.story.training.spoiling_writes}
        found = belonging_to(self.story, self.first, self.statements, written)
        require(not any(map(self.feeds_the_loss, found)))
        bound = {path for mover in found for path in mover.access.binds if not path[1:]}
        require(not flow.overlap(self.last.access.reads, bound))
        return found

    def would_pass_a_step(self, movers: list[Statement]) -> bool:
        """One on what they read or write. A helper may hold both the backward and its step."""
        written = frozenset(write.memory for write in self.story.incident.writes)
        values = (value for mover in movers for value in _within_reach(mover))
        used = written.union(*map(weights_of, values))
        tensors = (
            v for _, v in self.activation.bindings.everything() if isinstance(v, TensorValue)
        )
        training = self.story.training
        hooked = used.intersection(one.leaf for one in tensors if one.may_step_in_backward)
        in_sight = (event.weights or () for event in training.ahead if event.is_step)
        by_hook = any(map(training.is_in_an_optimizer, hooked.difference(*in_sight)))
        return by_hook or any(event.is_step and event.may_touch(used) for event in self.last.events)

    def feeds_the_loss(self, statement: Statement) -> bool:
        return any(part.is_inside(statement.node) for part in self.activation.feeding_running)

    def take_in_preparations(self) -> None:
        """Extend it upwards, over what prepares the gradients for the step, such as clipping."""
        block = self.activation.whole(self.first.tree.block(self.first.node))
        above = [*takewhile(lambda statement: statement.node is not self.first.node, block)][::-1]
        nearest = takewhile(lambda statement: not self.feeds_the_loss(statement), above)
        self.preparations = self._gradient_work(nearest)[::-1]
        # If it stayed, the next backward would add scaled gradients to unscaled ones.
        left = takewhile(lambda s: not losses.passes_in(s), above[len(self.preparations) :])
        require(all(called_name(call) != "unscale_" for s in left for _, call in s.calls()))

    def take_in_gradient_work(self) -> None:
        """Extend it over the same kind of work below the backward."""
        block = self.last.tree.block(self.last.node)
        below = self.activation.whole(block[block.index(self.last.node) + 1 :])
        self.last = [self.last, *self._gradient_work(below)][-1]

    def _gradient_work(self, statements: Iterable[Statement]) -> list[Statement]:
        """From the first of them to the last that works on the gradients, and nothing else."""
        passed, end = [], 0
        for statement in statements:
            called = (statement.bindings.evaluate(call.func) for _, call in statement.calls())
            if any(has_role(value, Role.MODULE) for value in called) or statement.may_leave:
                break
            if any(event.act is not Act.USE_GRADS for event in statement.events):
                break
            passed.append(statement)
            values = map(statement.bindings.nearest, statement.access.reads)
            if statement.events or any(weights_of(value) & self.stepped for value in values):
                end = len(passed)
        return passed[:end]

    def move(self, patch: Patch, statements: list[Statement]) -> Patch:
        tree = self.last.tree
        kept = ((tree, s.node) for s in statements if not self._is_left_to_a_later_one(s))
        lines = edits.copied_lines(patch, kept, self.last.node)
        patch.remove(tree, [statement.node for statement in statements])
        return patch.insert_after(tree, self.last.node, lines)

    def _is_left_to_a_later_one(self, statement: Statement) -> bool:
        """A scaler's update, where a step below has yet to unscale what the backward gives."""
        if not schedule.of_kind(statement.events, Act.RESCALE):
            return False
        ahead, moved = self.story.training.after(self.activation, self.last), self.steps
        before_update = takewhile(lambda event: event.act is not Act.RESCALE, ahead)
        waiting = (event for event in before_update if event.act is Act.STEP)
        others = [step for step in waiting if all(step.node is not own.node for own in moved)]
        is_stepped_with = self.story.training.reached <= self.stepped or any(
            event.is_step for event in self.last.events
        )
        if is_stepped_with and not others:
            return False
        require(any(not update.is_next_turn for update in schedule.of_kind(ahead, Act.RESCALE)))
        require(len(statement.events) == 1 and not any(s.may_touch(self.stepped) for s in others))
        return True


class LoopBody:
    """The statements of a loop that runs the failing backward, and one step below it."""

    def __init__(self, activation: Activation, loop: ast.For) -> None:
        self.statements = body = activation.whole(loop.body)
        _check_order_is_known(body)
        self.running = only([s for s in body if activation.running.is_inside(s.node)])
        at = body.index(self.running)
        self.above, self.below = body[:at], body[at + 1 :]
        self.step = only([s for s in self.below if schedule.of_kind(s.events, Act.STEP)])
        self.from_step = self.below[self.below.index(self.step) :]


def belonging_to(
    story: Story, write: Statement, statements: Iterable[Statement], written: Weights
) -> list[Statement]:
    """The write, with what goes with it: clipping, a clearing, a schedule, a moving average."""
    found: list[Statement] = []
    for statement in statements:
        values = _within_reach(statement)
        changed = {path for mover in found for path in mover.access.changes}
        if (
            statement is write
            or any(weights_of(value) & written for value in values)
            or any(event.weights and event.weights & written for event in statement.events)
            or any(_share_gradients(story, mover, statement) for mover in found)
            or flow.overlap(statement.access.reads, changed)
            or _is_bookkeeping(statement, values)
        ):
            found.append(statement)
        else:
            read = {path for mover in found for path in mover.access.reads}
            require(not flow.overlap(statement.access.changes, read))
    return found


def _share_gradients(story: Story, one: Statement, other: Statement) -> bool:
    """They fill, clear or step with the same `.grad`, so their order counts."""
    these, those = ([*map(story.training.grads_of, s.events)] for s in (one, other))
    return any(a is None or b is None or a & b for a in these for b in those)


def _within_reach(statement: Statement) -> list[Value]:
    """What it reads or writes into, with all that those hold, as a callback holds a schedule."""
    holders = {path[:-1] for path in statement.access.changes if path[1:] and path[-1][0] == "["}
    roots = [(path, statement.bindings.nearest(path)) for path in statement.access.reads | holders]
    found = [value for _, value in descendants(roots)]
    if statement.events:
        return found
    # What it calls may be a lambda, or be looked up by name.
    on_the_way = {statement.bindings.at(p[:end]) for p, _ in roots for end in range(1, len(p))}
    return [*found, *statement.reach.values - on_the_way]


def _is_bookkeeping(statement: Statement, values: list[Value]) -> bool:
    is_schedule = any(has_role(value, Role.SCHEDULER) for value in values)
    return all(e.act is Act.RESCALE for e in statement.events) if statement.events else is_schedule


def stretch_to_backward(story: Story, activation: Activation) -> Stretch:
    running, tree = activation.running, activation.tree
    writes = story.training.spoiling_writes if story.write else []
    turning = known(activation.statement_of(writes[0].call if writes else story.turning_call))
    require(turning.tree is tree and turning.index < running.index and not story.is_repeated)
    if story.write is None:  # it was the backward before that freed the graph
        later = activation.statements[turning.index : running.index]
        turning = known(next((s for s in later if any(e.is_step for e in s.events)), None))
    else:
        require(
            story.write.known_by in (KnownBy.CALL, KnownBy.LINE)
            and not story.write.call.in_backward
        )
    block = _common_block(turning, running)
    whole = activation.whole(block)
    start, end = (
        next(i for i, node in enumerate(block) if s.is_inside(node)) for s in (turning, running)
    )
    saving = activation.statement_of(story.saving_call)
    require(start < end and not (saving and saving.is_inside(block[start])))
    _check_order_is_known(whole[start:end])
    return Stretch(story, activation, whole[start], whole[start + 1 : end], whole[end])


def _check_order_is_known(statements: list[Statement]) -> None:
    require(not any(s.may_hide(act) for s in statements for act in (Act.BACKWARD, Act.CLEAR)))


def _common_block(first: Statement, last: Statement) -> list[ast.stmt]:
    tree = first.tree
    around = (
        node for node in (first.node, *tree.ancestors(first.node)) if isinstance(node, ast.stmt)
    )
    return known(next((b for b in map(tree.block, around) if any(map(last.is_inside, b))), None))


def check_nothing_reads_the_write(stretch: Stretch, moving: list[Statement]) -> None:
    """Every write must move, and nothing that stays may have read what they wrote."""
    story, activation = stretch.story, stretch.activation

    def is_moving(call: Call) -> bool:
        statement = activation.statement_of(call)
        return bool(statement and any(statement.is_inside(mover.node) for mover in moving))

    saves = [save for node in story.training.running for save in node.saves if save.hits]
    require(all(is_moving(write.call) for write in story.training.spoiling_writes))
    readers = (call for save in saves for call, _ in save.memory.readers or ())
    require(all(is_moving(call) for call in readers if call.time > story.turning_point))
    written = stretch.stepped | {save.memory for save in saves}
    new = (node for node in story.graph if not story.is_old(node))
    require(not any(source.leaf in written for node in new for source in node.inputs))
