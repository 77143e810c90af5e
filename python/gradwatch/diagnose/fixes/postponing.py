"""Moving a step, or another write, to after the backward that needs the old values."""

import ast
from dataclasses import dataclass

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import has_role, weights_of
from gradwatch.diagnose.evidence.schedule import Act, Event, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.fixes import retention, weights
from gradwatch.diagnose.fixes.fix import Fix, label, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.untrained_branch import limit_inputs
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.trace.model import Call, Sight, Trouble
from gradwatch.trace.variables import Role, Value

_LEAVING = (ast.Return, ast.Break, ast.Continue, ast.Yield)


@dataclass
class _Span:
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
        feeding = self.activation.feeding(self.activation.running)
        for statement in (self.first, *self.between):
            require(not any(isinstance(node, _LEAVING) for node in statement.walk()))
            values = list(filter(None, map(statement.bindings.nearest, statement.access.reads)))
            changed = {path for mover in found for path in mover.access.changes}
            follows = (
                any(weights_of(value) & written for value in values)
                or any(event.weights and event.weights & written for event in statement.events)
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

    def move(self, patch: Patch, statements: list[Statement]) -> Patch:
        tree = self.last.tree
        lines = edits.copied_lines(patch, ((tree, s.node) for s in statements), self.last.node)
        patch.remove(tree, [statement.node for statement in statements])
        return patch.insert_after(tree, self.last.node, lines)


def _is_bookkeeping(statement: Statement, value: Value) -> bool:
    is_own_line = isinstance(statement.node, ast.Expr) and not statement.events
    return is_own_line and has_role(value, Role.SCHEDULER, Role.SCALER)


def _span(story: Story, activation: Activation) -> _Span:
    running, tree = activation.running, activation.tree
    writes = story.training.spoiling_writes if story.write else []
    turning = known(activation.statement_of(writes[0].call if writes else story.turning_call))
    require(turning.tree is tree and turning.index < running.index and not story.is_repeated)
    if story.write is None:  # it was the backward before that freed the graph
        later = activation.statements[turning.index : running.index]
        turning = known(next((s for s in later if any(e.is_step for e in s.events)), None))
    else:
        require(story.write.sight in (Sight.CALL, Sight.LINE) and not story.write.call.in_backward)
    block = _common_block(turning, running)
    whole = [Statement(tree, node, 0, activation.bindings, False) for node in block]
    start, end = (
        next(i for i, node in enumerate(block) if s.is_inside(node)) for s in (turning, running)
    )
    saving = activation.statement_of(story.saving_call)
    require(start < end and not (saving and saving.is_inside(block[start])))
    return _Span(story, activation, whole[start], whole[start + 1 : end], whole[end])


def _common_block(first: Statement, last: Statement) -> list[ast.stmt]:
    tree = first.tree
    around = (
        node for node in (first.node, *tree.ancestors(first.node)) if isinstance(node, ast.stmt)
    )
    return known(next((b for b in map(tree.block, around) if any(map(last.is_inside, b))), None))


def _check_result_is_kept(span: _Span, moving: list[Statement]) -> None:
    """Every write must move, and nothing that stays may have read what they wrote."""
    story, activation = span.story, span.activation

    def is_moving(call: Call) -> bool:
        statement = activation.statement_of(call)
        return bool(statement and any(statement.is_inside(mover.node) for mover in moving))

    saves = [save for node in story.training.running for save in node.saves if save.hits]
    require(all(is_moving(write.call) for write in story.training.spoiling_writes))
    readers = (call for save in saves for call, _ in save.memory.readers or ())
    require(all(is_moving(call) for call in readers if call.time > story.turning_point))
    written = span.stepped | {save.memory for save in saves}
    new = (node for node in story.graph if not story.is_old(node))
    require(not any(source.leaf in written for node in new for source in node.inputs))


def _steps_before_backward(span: _Span) -> bool:
    """The step is this very loss's, and merely stands too early."""
    training, activation = span.story.training, span.activation
    scope = activation.inside(activation.loops[0]) if activation.loops else activation.statements
    earlier = (s for s in scope if s.index < activation.running.index)
    has_own_loss = any(schedule.of_kind(statement.events, Act.BACKWARD) for statement in earlier)
    comes_again = any(not step.is_next_turn for step in training.steps)
    if not has_own_loss:
        return bool(span.stepped & training.reached) and not comes_again
    # One gradient may come in two parts, of which the second is cleared before any step uses it.
    is_cleared = schedule.of_kind(training.ahead, Act.CLEAR)
    is_wasted = is_cleared and not schedule.steps_that_use(training.ahead, training.reached)
    stays = not any(schedule.of_kind(s.events, Act.CLEAR) for s in (span.first, *span.between))
    return bool(is_wasted) and stays and training.reached <= span.stepped and not comes_again


@in_some_function
def step_after_backward(story: Story, activation: Activation) -> Fix:
    span = _span(story, activation)
    require(_steps_before_backward(span))
    moving = span.moving()
    _check_result_is_kept(span, moving)
    return offer(
        story, "step_after_backward", span.move(Patch(), moving), update=label(story, span.first)
    )


@in_some_function
def backward_first(story: Story, activation: Activation) -> Fix:
    """The failing backward then gets the old weights, and the step the gradient that it had."""
    span, training = _span(story, activation), story.training
    require(span.steps and not _steps_before_backward(span))
    moving = span.moving()
    _check_result_is_kept(span, moving)
    events = [event for statement in moving for event in statement.events]
    own = training.wanted if training.steps else training.reached - span.stepped
    require(own and not any(e.may_touch(own) for e in events if e.is_step or e.act is Act.CLEAR))
    overtaking = [event for event in span.last.events if event.is_step or event.act is Act.CLEAR]
    patch, passes = Patch(), schedule.of_kind(events, Act.BACKWARD)
    for backward in passes:  # a helper that holds both the backward and the step moves whole
        graph = training.graph_of(backward)
        require(graph and not any(event.may_touch(weights_under(graph)) for event in overtaking))
        require(not any(node.saves for node in training.running.intersection(graph)))
    require(passes or not any(event.may_touch(span.stepped) for event in overtaking))
    if schedule.steps_that_use(events, training.reached):
        _fill_own_grads_only(story, patch, known(own))
    retention.retain_freed(story, patch, training.running)
    return offer(story, "backward_first", span.move(patch, moving), update=label(story, span.first))


def _fill_own_grads_only(story: Story, patch: Patch, own: Weights) -> None:
    if story.training.steps:
        limit_inputs(story, patch)
    else:
        inputs = weights.list_of(story.activations[0], own)
        edits.set_keyword(
            patch, *retention.engine_call(story, story.backward_call), "inputs", inputs
        )


@in_some_function
def write_after_backward(story: Story, activation: Activation) -> Fix:
    span, write = _span(story, activation), known(story.write)
    # Clipping after a backward would also reach the gradients that it adds.
    fills_grads = known(story.backward_call).op == "backward"
    require(not (span.steps or (fills_grads and syntax.passes_through(write.call, "clip_grad.py"))))
    moving = span.moving()
    _check_result_is_kept(span, moving)
    written = {write.memory for write in story.incident.writes}
    events = [event for statement in moving for event in statement.events]
    require(not schedule.of_kind(events, Act.BACKWARD, Act.GRAD, Act.STEP, Act.CLEAR))
    require(not any(event.is_step and event.may_touch(written) for event in span.last.events))
    return offer(
        story,
        "write_after_backward",
        span.move(Patch(), moving),
        keeps_result=True,
        update=label(story, span.first),
    )


@in_some_function
def one_backward_for_total(story: Story, activation: Activation) -> Fix:
    """The same loss is run once for each optimizer, though one pass fills every `.grad`."""
    span, training = _span(story, activation), story.training
    run = only(story.passes_since_save)
    (tree, first), (_, second) = (
        retention.engine_call(story, c) for c in (run.call, story.backward_call)
    )
    earlier = known(activation.statement_of(run.call))
    require(ast.dump(first.func) == ast.dump(second.func) and first is not second)
    require(all(given.arg == retention.RETAIN for given in (*first.keywords, *second.keywords)))
    require(all(map(story.is_old, story.graph)) and not (first.args or second.args))
    require(
        getattr(earlier.node, "value", None) is first and span.last.node is activation.running.node
    )
    block = tree.block(span.first.node)
    require(earlier.node in block and training.wanted and not span.stepped & training.wanted)
    # What stands between the first backward and its step, such as clipping, goes with the step.
    gap = block[block.index(earlier.node) + 1 : block.index(span.first.node)]
    moving = [Statement(tree, node, 0, activation.bindings, False) for node in gap] + span.moving()
    clears = (e for s in moving for e in schedule.of_kind(s.events, Act.CLEAR))
    require(not any(event.may_touch(known(training.wanted)) for event in clears))
    patch = span.move(Patch(), moving).remove(tree, [earlier.node])
    return offer(story, "one_backward_for_total", patch)


@in_some_function
def step_once(story: Story, activation: Activation) -> Fix:
    """One optimizer steps after each of two losses that share a forward pass."""
    span, training = _span(story, activation), story.training
    again = [step for step in training.steps if not step.is_next_turn]
    require(
        again and schedule.weights_in(again) == span.stepped and story.trouble is not Trouble.SILENT
    )
    dropped = [s for s in (span.first, *span.between) if s.events]
    require(all(isinstance(s.node, ast.Expr) and len(s.events) == 1 for s in dropped))
    require(all(s.events[0].weights == span.stepped for s in dropped) and dropped == span.moving())
    require(not any(map(training.is_stale, training.running - training.outdated)))
    patch = Patch().remove(span.first.tree, [statement.node for statement in dropped])
    return offer(story, "step_once", retention.retain_freed(story, patch, training.running))
