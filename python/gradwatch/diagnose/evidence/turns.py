"""How one turn of a loop hands a graph to the next, and where that could end."""

import ast
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import UnionType

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.rounds import Holder, Round
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import has_role, nodes_in, weights_of
from gradwatch.diagnose.source import flow, names
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import require
from gradwatch.diagnose.source.syntax import called_name, last_name, start_of
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Memory, Node
from gradwatch.trace.variables import Role, TensorValue

_SUMMING = {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat"}
_SUMMING |= {"Unsqueeze", "Squeeze", "View", "Clone", "ToCopy"}
_REPEATING = ast.For | ast.While | ast.ListComp | ast.GeneratorExp


def are_only_summed(nodes: Iterable[Node]) -> bool:
    return all(names.stem(node) in _SUMMING for node in nodes)


class Turn(Round):
    """One turn of the training loop, with what a fix needs to know of it."""

    def __init__(self, story: Story, activation: Activation) -> None:
        super().__init__(story, activation)
        self.story = story
        self.statements = activation.inside(self.loop)[1:] if self.loop else activation.statements

    @cached_property
    def holders(self) -> list[Holder]:
        """Between them they hold every old result that the failing loss uses."""
        carriers = self.story.training.carriers
        found = self.lasting(carriers)
        # An old result may also have gone into a holder by way of other ops, as into an average.
        others = [old for old in carriers if not any(old in holder.carriers for holder in found)]
        for holder in found if others else ():
            behind = set(graphs.reachable(nodes_in(holder.value)))
            holder.carriers += [old for old in others if old in behind]
        require({old for holder in found for old in holder.carriers} == set(carriers))
        return [holder for holder in found if holder.carriers]

    def shares_a_backward(self, holder: Holder) -> bool:
        """The function that it calls runs backward only now and then, for several turns at once."""
        story = self.story
        if not self._is_within(story.backward_call, ast.If):
            return False
        new = [node for node in story.graph if not story.is_old(node)]
        once_a_turn = (old for old in holder.carriers if not self._is_within(old.call, _REPEATING))
        calls = ({node.call for node in new if story.is_alike(old, node)} for old in once_a_turn)
        return any(len(alike) > 1 for alike in calls)

    def _is_within(self, call: Call | None, kind: type | UnionType) -> bool:
        """Whether such a block stands around it, in the functions that this one calls."""
        places = filter(None, map(self.story.syntax.at, self.activation.sites_below(call)))
        return any(isinstance(up, kind) for tree, node in places for up in tree.ancestors(node))

    def changing(self, path: Path) -> list[Statement]:
        return [s for s in self.statements if flow.overlap([path], s.access.changes)]

    def end(self, holders: list[Holder]) -> ast.stmt:
        """The statement after which this turn has no more use for the holders' graphs."""
        running = self.activation.running
        updates = [s for s in self.statements if self._is_part_of_update(s)]
        if self.story.write is None:  # with no step to wait for, it must come before any `continue`
            leaving = (s.index for s in self.statements if s.index > running.index and s.may_leave)
            limit = min(leaving, default=math.inf)
            updates = [statement for statement in updates if statement.index < limit]
        renewals = (self.changing(holder.path) for holder in holders)
        late = (found[-1] for found in renewals if found[0].index > running.index)
        last = max((self.turning, *updates, *late), key=lambda statement: statement.index)
        node = last.node
        while isinstance(block := last.tree.parents[node], ast.For | ast.With | ast.While):
            if block is self.loop or (running.is_inside(block) and isinstance(block, ast.With)):
                break
            node = block
        return node

    def may_be_none(self, holder: Holder) -> bool:
        """Something sets it to None between its renewal and the end of the turn."""
        end = self.end([holder])
        inner = (s for s in self.changing(holder.path)[1:] if start_of(s.node) <= start_of(end))
        constants = (n for s in inner for n in s.walk() if isinstance(n, ast.Constant))
        return any(constant.value is None for constant in constants)

    def _is_part_of_update(self, statement: Statement) -> bool:
        is_beside = statement.node in statement.tree.block(self.turning.node)
        steps = is_beside and schedule.of_kind(statement.events, Act.STEP)
        return bool(steps or schedule.of_kind(statement.events, Act.BACKWARD))

    def is_collection(self, holder: Holder) -> bool:
        """Terms of the loss pile up in it: no new result is computed from the old ones."""
        story = self.story
        above = story.leading_to(holder.carriers) - set(graphs.reachable(holder.carriers))
        new = [node for node in nodes_in(holder.value) if not story.is_old(node)]
        is_list = self.is_grown(holder.path) and not is_picked_from(story, self.activation, holder)
        is_rollout = is_list and self._is_a_rollout(new, above)
        mixing = [node for node in above if not (is_rollout and self._only_scores(node))]
        if not are_only_summed(mixing) or self._is_a_yardstick(holder, above):
            return False
        return bool(new) and (is_list or self._is_added_to(holder))

    def _is_a_rollout(self, new: list[Node], above: set[Node]) -> bool:
        """No new item comes from an old one, and a lone one is used only as the old ones are."""
        story = self.story
        routes = {tuple(story.route(node.call)) for node in above}
        uses = (tuple(story.route(node.call)) for node in story.leading_to(new) - {*new})
        return above.isdisjoint(new) and (len(new) > 1 or routes.issuperset(uses))

    def _only_scores(self, node: Node) -> bool:
        """It brings in no weight and no query, as a layer or a search in a memory would."""
        kind = names.stem(node)
        is_search = kind in ("Mm", "Bmm") and len(node.inputs) > 1
        is_closed = self.story.training.doomed.issuperset(node.inputs) and not is_search
        return is_closed or kind.endswith("Loss")

    def _is_a_yardstick(self, holder: Holder, above: set[Node]) -> bool:
        """The loss sets it against its own newest term, as in `loss / running_mean`.

        Started afresh it would equal that term, and the gradient would be nothing.
        """
        story, within = self.story, set(graphs.reachable(nodes_in(holder.value)))
        terms = {node for node in within - above if not (node.leaf or story.is_old(node))}
        return any(
            names.stem(node) in ("Sub", "Mul", "Div")
            and not terms.isdisjoint(node.inputs)
            # A loop that takes each term in turn runs one expression many times.
            and not any(story.is_same_route(node.call, other.call) for other in above - {node})
            for node in above - within
        )

    def _is_added_to(self, holder: Holder) -> bool:
        nodes = nodes_in(holder.value)
        sums = (node for node in graphs.reachable(nodes) if names.stem(node) in ("Add", "Sub"))
        is_direct = any(old in node.inputs for node in sums for old in holder.carriers)
        return is_direct and all(node.shape in ((), (1,)) for node in nodes)

    def is_recurrent(self, holder: Holder) -> bool:
        """Its new value was computed from its old one, or no forward pass gave it its first."""
        new = [node for node in nodes_in(holder.value) if not self.story.is_old(node)]
        if not set(graphs.reachable(new)).isdisjoint(self.story.training.carriers):
            return True
        starts = map(self.activation.feeding, self.before(holder.path))
        return not any(_runs_a_model(statement) for start in starts for statement in start)

    def first_weights(self, states: list[Holder]) -> Weights:
        """Those that only start a sequence off, as a learned first state or an encoder does."""
        users: dict[Memory, list[Call]] = {}
        for node in self.story.graph:
            for source in node.inputs:
                if source.leaf and node.call:
                    users.setdefault(source.leaf, []).append(node.call)
        used = {weight for weight, calls in users.items() if all(map(self._is_a_start, calls))}
        # The first state may be the weight itself, which the first turn then uses.
        starts = (statement for state in states for statement in self.before(state.path))
        given = self._named_weights(path for start in starts for path in start.access.reads)
        return frozenset(used | (given - self._named_weights(self.access.reads)))

    def _named_weights(self, paths: Iterable[Path]) -> set[Memory]:
        values = map(self.activation.bindings.nearest, paths)
        return {value.leaf for value in values if isinstance(value, TensorValue) and value.leaf}

    def _is_a_start(self, call: Call) -> bool:
        """It came before the turns. A layer that ran only once in the whole training is none."""
        places = filter(None, map(self.story.syntax.at, self.story.sites.user_stack(call)))
        may_stay = call.scope is None or any(tree.loops(node) for tree, node in places)
        return may_stay and self.activation.statement_of(call) not in self.statements

    def before(self, path: Path) -> Iterator[Statement]:
        """The statement that gives a variable its first value, if it stands before the loop."""
        earlier = reversed(self.activation.statements[: self.statements[0].index])
        if found := next((s for s in earlier if flow.is_within(path, s.access.binds)), None):
            yield found


def is_picked_from(story: Story, activation: Activation, holder: Holder) -> bool:
    """The loss takes only some of its items, or may, as from a replay buffer."""
    held = nodes_in(holder.value)
    terms = {one for one in held if any(story.is_alike(one, old) for old in holder.carriers)}
    calls = (call for one in activation.feeding_running for _, call in one.calls())
    draws = (call for call in calls if called_name(call).startswith(("rand", "sample", "choice")))
    drawn_from = {last_name(part) for call in draws for part in ast.walk(call)}
    return not terms <= story.training.running or flow.name_of(holder.path) in drawn_from


def _runs_a_model(statement: Statement) -> bool:
    called = (n.func for n in statement.walk() if isinstance(n, ast.Call))
    values = map(statement.bindings.evaluate, called)
    return any(has_role(value, Role.MODULE) and weights_of(value) for value in values)
