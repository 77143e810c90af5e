"""The statements from a write to the backward, and which of them must move with that write."""

import ast
from dataclasses import dataclass

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import descendants, has_role, weights_of
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, known, require
from gradwatch.trace.model import Call, KnownBy
from gradwatch.trace.variables import Role, Value


@dataclass
class Stretch:
    """The statements of one block, from the write to the backward."""

    story: Story
    activation: Activation
    first: Statement
    between: list[Statement]
    last: Statement

    @property
    def steps(self) -> list[Event]:
        return [event for event in self.first.events if event.is_step]

    @property
    def stepped(self) -> Weights:
        return known(schedule.weights_in(self.steps))

    def moving(self) -> list[Statement]:
        """The write, with whatever follows from it: a clearing, a schedule, a moving average."""
        story, found = self.story, [self.first]
        written = self.stepped | {write.memory for write in story.training.spoiling_writes}
        feeding = self.activation.feeding_running
        for statement in (self.first, *self.between):
            require(not (statement.may_leave or self.last.may_leave))
            values = _within_reach(statement)
            changed = {path for mover in found for path in mover.access.changes}
            follows = (
                any(weights_of(value) & written for value in values)
                or any(event.weights and event.weights & written for event in statement.events)
                or any(self._share_gradients(mover, statement) for mover in found)
                or flow.overlap(statement.access.reads, changed)
                or any(_is_bookkeeping(statement, value) for value in values)
            )
            if statement is self.first or follows:
                require(not any(part.is_inside(statement.node) for part in feeding))
                found += [] if statement is self.first else [statement]
            else:
                read = {path for mover in found for path in mover.access.reads}
                require(not flow.overlap(statement.access.changes, read))
        return found

    def _share_gradients(self, one: Statement, other: Statement) -> bool:
        """They fill, clear or step with the same `.grad`, so their order counts."""
        these, those = ([*map(self.story.training.grads_of, s.events)] for s in (one, other))
        return any(a is None or b is None or a & b for a in these for b in those)

    def take_in_gradient_work(self) -> None:
        """Extend it over what prepares the gradients for a step, such as clipping."""
        tree, block = self.last.tree, self.last.tree.block(self.last.node)
        for node in block[block.index(self.last.node) + 1 :]:
            statement = Statement(tree, node, 0, self.activation.bindings, False)
            called = (statement.bindings.evaluate(call.func) for _, call in statement.calls())
            if any(has_role(value, Role.MODULE) for value in called) or statement.may_leave:
                return
            if any(event.act is not Act.USE_GRADS for event in statement.events):
                return
            values = map(statement.bindings.nearest, statement.access.reads)
            if statement.events or any(weights_of(value) & self.stepped for value in values):
                self.last = statement

    def move(self, patch: Patch, statements: list[Statement]) -> Patch:
        tree = self.last.tree
        lines = edits.copied_lines(patch, ((tree, s.node) for s in statements), self.last.node)
        patch.remove(tree, [statement.node for statement in statements])
        return patch.insert_after(tree, self.last.node, lines)


def _within_reach(statement: Statement) -> list[Value]:
    """What it reads or writes into, with all that those hold, as a callback holds a schedule."""
    holders = {path[:-1] for path in statement.access.changes if path[1:] and path[-1][0] == "["}
    roots = [(path, statement.bindings.nearest(path)) for path in statement.access.reads | holders]
    return [value for _, value in descendants(roots)]


def _is_bookkeeping(statement: Statement, value: Value) -> bool:
    """A scaler also serves the forward pass, so of its uses only a bare call counts."""
    is_scaling = isinstance(statement.node, ast.Expr) and has_role(value, Role.SCALER)
    return not statement.events and (is_scaling or has_role(value, Role.SCHEDULER))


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
    whole = [Statement(tree, node, 0, activation.bindings, False) for node in block]
    start, end = (
        next(i for i, node in enumerate(block) if s.is_inside(node)) for s in (turning, running)
    )
    saving = activation.statement_of(story.saving_call)
    require(start < end and not (saving and saving.is_inside(block[start])))
    return Stretch(story, activation, whole[start], whole[start + 1 : end], whole[end])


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
