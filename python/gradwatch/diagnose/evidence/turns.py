"""How one turn of a loop hands a graph to the next, and where that could end."""

import ast
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from types import UnionType

from gradwatch.diagnose.evidence import schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.rounds import Holder, Round
from gradwatch.diagnose.evidence.schedule import Act, Weights
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.values import is_model, nodes_in
from gradwatch.diagnose.source import flow, names
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import UnsureError, require
from gradwatch.diagnose.source.syntax import called_name, is_store, last_name, names_in, start_of
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Memory
from gradwatch.trace.variables import Constant, Container, TensorValue

_REPEATING = ast.For | ast.While | ast.ListComp | ast.GeneratorExp
_GATHERING = {"Add", "Mul", "Div", "Lerp", "CopySlices", "IndexPut", "Cat", "Slice"}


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
        for holder in filterfalse(self._is_emptied, found if others else ()):
            behind = set(graphs.reachable(nodes_in(holder.value)))
            holder.carriers += [old for old in others if old in behind]
        require({old for holder in found for old in holder.carriers} == set(carriers))
        found = [holder for holder in found if holder.carriers]
        # Other agents have losses of their own, and the edit for this one is made for them too.
        in_graph = [one for one in found if not nodes_in(one.value).isdisjoint(self.story.graph)]
        covered = {self.general_text(one.path) for one in in_graph}
        return [
            one for one in found if one in in_graph or self.general_text(one.path) not in covered
        ]

    def _is_emptied(self, holder: Holder) -> bool:
        """In every turn, after its backward. What it holds now has come since."""
        later = (s for s in self.changing(holder.path) if s.index > self.activation.running.index)
        return any(s.node in self._body and _empties(s.node) for s in later)

    def sources_of(self, states: list[Holder]) -> list[Holder]:
        """Other tensors that the states are made from, and whose graph grows with each turn."""
        held = {node for one in states for node in nodes_in(one.value)}
        behind = {*graphs.reachable(held)} - held - {*self.story.graph}
        return [
            one
            for one in self.lasting([])
            if isinstance(one.value, TensorValue)
            and (node := one.value.node) in behind
            and node
            and self._is_set_in_one_place(one, node.call)
            and any(self.story.is_alike(node, old) for old in graphs.reachable(node.inputs))
        ]

    def _is_set_in_one_place(self, holder: Holder, call: Call | None) -> bool:
        """Elsewhere, but for `__init__`, it might be given a number or None."""
        tree, _ = self.story.syntax.of(call) or (None, None)
        name = flow.name_of(holder.path)
        stores = [n for n in tree.parents if is_store(n) and last_name(n) == name] if tree else []
        homes = (getattr(tree and tree.function(store), "name", "") for store in stores)
        return sum(home != "__init__" for home in homes) <= 1

    def only_gathers(self, states: list[Holder]) -> bool:
        """The loss reads them once new results are blended or stored in, as with a running mean."""
        story, held = self.story, {node for one in states for node in nodes_in(one.value)}
        onward = story.leading_to(story.training.carriers).intersection(graphs.reachable(held))
        updates = {names.stem(node) for node in onward if not story.is_old(node)}
        return held <= {*story.graph} and bool(updates) and updates <= _GATHERING

    def general_text(self, path: Path) -> str:
        """`agents[…].state`, where it stands for that of each agent."""
        member = self.member_in(path)
        return "".join((*member[:-1], "[…]", *path[len(member) :]) if member else path)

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
        leaving = (s.index for s in self.statements if s.index > running.index and s.may_leave)
        limit = min(leaving, default=math.inf)
        if self.story.write is None:  # with no step to wait for, it must come before any `continue`
            updates = [statement for statement in updates if statement.index < limit]
        renewals = (self.changing(holder.path) for holder in holders)
        late = (
            one
            for found in renewals
            for one in found
            if found[0].index > running.index or (one.index < limit and _goes_on(one, holders))
        )
        last = max((self.turning, *updates, *late), key=lambda statement: statement.index)
        node = last.node
        while isinstance(block := last.tree.parents[node], ast.For | ast.With | ast.While):
            if block is self.loop or (running.is_inside(block) and isinstance(block, ast.With)):
                break
            node = block
        return node

    def start_after_other_use(self, paths: list[Path], end: ast.stmt) -> list[ast.stmt]:
        """The turn's first use of these, if code below its end, as for validation, sets them."""
        activation, last = self.activation, self.activation.inside(end)[-1]
        below = (one.access for one in activation.statements[last.index + 1 :])
        is_set = any(flow.overlap(paths, one.changes & one.reads) for one in below)
        if not (is_set and self.loop):
            return []
        uses = [one for one in self.statements if flow.overlap(paths, one.access.changes)]
        return [node for node in self.loop.body if uses and uses[0].is_inside(node)]

    def may_be_none(self, holder: Holder) -> bool:
        """Something sets it to None between its renewal and the end of the turn."""
        end = self.end([holder])
        inner = (s for s in self.changing(holder.path)[1:] if start_of(s.node) <= start_of(end))
        constants = (n for s in inner for n in s.walk() if isinstance(n, ast.Constant))
        return any(constant.value is None for constant in constants)

    def is_filled_in_turns(self, holder: Holder) -> bool:
        """A turn renews only some of its items, so others may be blank when the first turn ends."""
        value, passes = holder.value, self.story.passes_since_save
        if not isinstance(value, Container) or holder.path in self.access.binds:
            return False
        last_turn = max((run.call.time for run in passes), default=0)
        made = (node.call.time for node in nodes_in(value) if node.call)
        is_blank = any(isinstance(item, Constant) for item in value.items.values())
        is_left = any(time < last_turn for time in made)
        return is_blank or (is_left and not self.appended_to(holder.path))

    def has_lasting_part(self, holder: Holder) -> bool:
        """A part was filled in before the loop, and the turns only fill in others."""
        if holder.path in self.access.binds:
            return False
        filling = graphs.reachable(nodes_in(holder.value), lambda n: names.stem(n) == "CopySlices")
        return any(self.activation.statement_of(one.call) not in self.statements for one in filling)

    def appended_to(self, path: Path) -> list[ast.expr]:
        """The collection, or its items, wherever the turn calls `append` or the like on them."""
        calls = (call for statement in self.changing(path) for _, call in statement.calls())
        grown = filter(None, map(flow.grown_by, calls))
        return [
            one for one in grown if flow.name_of(flow.holder_of(one) or ("",)) == flow.name_of(path)
        ]

    def _is_part_of_update(self, statement: Statement) -> bool:
        is_beside = statement.node in statement.tree.block(self.turning.node)
        steps = is_beside and schedule.of_kind(statement.events, Act.STEP)
        return bool(steps or schedule.of_kind(statement.events, Act.BACKWARD))

    def is_recurrent(self, holder: Holder) -> bool:
        """Its new value was computed from its old one, or no forward pass gave it its first."""
        new = [node for node in nodes_in(holder.value) if not self.story.is_old(node)]
        if not set(graphs.reachable(new)).isdisjoint(self.story.training.carriers):
            return True
        starts = map(self.activation.feeding, self.before(holder.path))
        return not any(runs_a_model(statement) for start in starts for statement in start)

    def is_only_kept(self, holder: Holder) -> bool:
        """This turn skipped the line that makes it, and that line does not go on from it.

        Such a result is there to be used again, and a detach would end its weights' learning.
        """
        story, olds = self.story, holder.carriers
        if any(one.index > self.activation.running.index for one in self.changing(holder.path)):
            return False
        twins = (node for node in story.graph if any(story.is_alike(old, node) for old in olds))
        if not all(map(story.is_old, (*nodes_in(holder.value), *twins))):
            return False
        sites = (site for old in olds if old.call for site in story.sites.user_stack(old.call))
        making = (tree.statement(node) for tree, node in filter(None, map(story.syntax.at, sites)))
        read = {part.lstrip(".") for path in flow.access(making).reads for part in path}
        return flow.name_of(holder.path) not in read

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

    @property
    def passing_leaves(self) -> Weights:
        """Those that a turn made to require grad, and that no optimizer has."""
        training, statement_of = self.story.training, self.activation.statement_of
        made = (one for one in training.reached if statement_of(one.made_leaf) in self.statements)
        return frozenset(m for m in made if not (m.parameter or training.is_in_an_optimizer(m)))

    def _named_weights(self, paths: Iterable[Path]) -> set[Memory]:
        values = map(self.activation.bindings.nearest, paths)
        return {value.leaf for value in values if isinstance(value, TensorValue) and value.leaf}

    def _is_a_start(self, call: Call) -> bool:
        """It came before the turns. A layer that ran only once in the whole training is none."""
        places = filter(None, map(self.story.syntax.at, self.story.sites.user_stack(call)))
        may_stay = call.scope is None or any(tree.loops(node) for tree, node in places)
        return may_stay and self.activation.statement_of(call) not in self.statements

    @property
    def has_turns_within(self) -> bool:
        """A loop in a function that it calls hands the old results on, and fails before it ends."""
        activations, carriers = self.story.activations, self.story.training.carriers
        for inner in activations[: activations.index(self.activation)]:
            with suppress(UnsureError):
                one = Round(self.story, inner)
                if one.loop and any(holder.carriers for holder in one.lasting(carriers)):
                    return True
        return False

    def is_started_by_outer_loop(self, path: Path) -> bool:
        """As by each epoch, so that it is meant to last through the turns of this loop."""
        start = next((one for one in self.before(path) if path in one.access.binds), None)
        if start is None:
            return False
        outer = [(self.activation, loop) for loop in start.tree.loops(start.node)]
        outer += [(up, loop) for up in self.story.callers_of(self.activation) for loop in up.loops]
        return any(not _makes_a_model(here, loop) for here, loop in outer)

    def before(self, path: Path) -> Iterator[Statement]:
        """The statement that gives a variable its first value, if it stands before the loop."""
        earlier = reversed(self.activation.statements[: self.statements[0].index])
        if found := next((s for s in earlier if flow.is_within(path, s.access.binds)), None):
            yield found


def _makes_a_model(here: Activation, loop: ast.AST) -> bool:
    """As a sweep does."""
    bound = (path for one in here.inside(loop) for path in one.access.binds)
    return any(is_model(here.bindings.at(path)) for path in bound)


def _empties(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(_, value):
            return not names_in(value)
        case ast.Delete(targets):
            return all(ast.unparse(one).endswith("[:]") for one in targets)
    return isinstance(statement, ast.Expr) and called_name(statement.value) == "clear"


def _goes_on(renewal: Statement, holders: list[Holder]) -> bool:
    """It takes the turn's results or gradients, and no weight, such as a learned first state."""
    if not isinstance(renewal.node, ast.Assign) or renewal.calls_users_code:
        return False
    own = [holder.value for holder in holders]
    others = [value for _, value in renewal.references() if value not in own]
    takes_grad = any(getattr(node, "attr", None) == "grad" for node in renewal.walk())
    takes_weight = any(isinstance(value, TensorValue) and value.leaf for value in others)
    return (takes_grad or any(map(nodes_in, others))) and not takes_weight


def runs_a_model(statement: Statement) -> bool:
    called = (n.func for n in statement.walk() if isinstance(n, ast.Call))
    return any(map(is_model, map(statement.bindings.evaluate, called)))
