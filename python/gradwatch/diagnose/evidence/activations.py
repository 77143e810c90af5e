"""A function that was running when the alarm was raised, as a list of its statements.

A fix works in the activation where the statements really meet. With a shared helper such as
`descend(opt, loss)`, that is the helper's caller.
"""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from gradwatch.diagnose.evidence import accesses, reach, schedule
from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.reach import Reach
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Access, Path
from gradwatch.diagnose.source.syntax import Located, Loop, Tree, last_name, names_in
from gradwatch.trace.model import Call
from gradwatch.trace.sources import Site
from gradwatch.trace.variables import Value

_LEAVING = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)
_METHODS = {Act.BACKWARD: ".backward", Act.CLEAR: ".zero_grad"}
_OPENED = (ast.For, ast.While, ast.If, ast.With, ast.Try)


@dataclass(eq=False)
class Statement:
    """A simple statement, a whole block, or the first line of a block that is listed in parts."""

    tree: Tree
    node: ast.stmt
    index: int
    bindings: Bindings
    is_header: bool

    @property
    def parts(self) -> list[ast.AST]:
        if not self.is_header:
            return [self.node]
        fields = (getattr(self.node, name, None) for name in ("iter", "target", "test"))
        return [*filter(None, fields), *getattr(self.node, "items", ())]

    @cached_property
    def access(self) -> Access:
        return accesses.of(self.bindings, *self.parts, around=self.tree.loops(self.node))

    @cached_property
    def events(self) -> list[Event]:
        return list(schedule.events_in(self.tree, self.parts, self.bindings.copy()))

    @cached_property
    def reach(self) -> Reach:
        return reach.of(self.parts, self.bindings)

    def may_hide(self, act: Act) -> bool:
        """Code that it gets at makes that call, by a way which its events do not show."""
        is_run = not isinstance(self.node, ast.FunctionDef | ast.ClassDef)
        is_unseen = is_run and not schedule.of_kind(self.events, act)
        return is_unseen and _METHODS[act] in self.reach.by_name

    def walk(self) -> Iterator[ast.AST]:
        return (node for part in self.parts for node in ast.walk(part))

    def calls(self) -> Iterator[tuple[Tree, ast.Call]]:
        """Those that it makes, and those within the user's functions that it calls."""
        return ((tree, call) for tree, call, _ in self.bound_calls())

    def bound_calls(self) -> Iterator[tuple[Tree, ast.Call, Bindings]]:
        pending = [(self.tree, self.parts, self.bindings)]
        for tree, parts, bindings in pending:
            for call in (n for part in parts for n in ast.walk(part) if isinstance(n, ast.Call)):
                yield tree, call, bindings
                if callee := bindings.callee(call):
                    pending.append((callee.tree, [callee.definition], callee.bindings))

    @property
    def calls_users_code(self) -> bool:
        return any(bindings.callee(call) for _, call, bindings in self.bound_calls())

    @property
    def may_leave(self) -> bool:
        """It may end the function, or this turn of the loop."""
        return any(isinstance(node, _LEAVING) for node in self.walk())

    def references(self) -> Iterator[tuple[ast.expr, Value]]:
        """Each variable, attribute or item that it reads, with its value at the alarm."""
        for node in self.walk():
            is_read = isinstance(getattr(node, "ctx", None), ast.Load) and flow.holder_of(node)
            if isinstance(node, ast.expr) and is_read and (value := self.bindings.evaluate(node)):
                yield node, value

    def is_inside(self, block: ast.AST) -> bool:
        return block is self.node or block in self.tree.ancestors(self.node)

    def is_sure_before(self, later: "Statement") -> bool:
        """Whether `later` never runs unless this has."""
        node: ast.AST = self.node
        while isinstance(parent := self.tree.parents[node], ast.With):
            node = parent
        block = self.tree.block(node)
        return parent is self.tree.root or any(map(later.is_inside, block))


class Activation:
    def __init__(
        self,
        tree: Tree,
        current: Located,
        bindings: Bindings,
        callers: list[Site],
        earlier_cells: list[Tree],
        write: Call | None,
        reused: Call | None,
    ) -> None:
        self.tree = tree
        self.current = current
        """The call that was under way."""
        self.bindings = bindings
        self.callers = callers
        """Outermost first."""
        self.home = tree.function(current)
        self._trees = [*earlier_cells, tree]
        self._write, self._reused = write, reused
        """The second made a result that a loop uses again and again."""
        self.statement_of = cache(self._statement_of)

    def place_of(self, call: Call | None) -> tuple[Tree, Located] | None:
        """The expression here during which a call was made, if it came by the same callers."""
        syntax, depth = self.bindings.syntax, len(self.callers)
        stack = syntax.sites.user_stack(call)[::-1] if call else []
        if len(stack) <= depth or not all(map(is_same_place, stack, self.callers)):
            return None
        found = syntax.at(stack[depth])
        if found is None or found[0] not in self._trees:
            return None
        homes = [up for up in found[0].ancestors(found[1]) if isinstance(up, ast.FunctionDef)]
        return found if homes[:1] == ([] if self.home is self.tree.root else [self.home]) else None

    def sites_below(self, call: Call | None) -> list[Site]:
        """The call's way through the user's functions that this one calls, innermost first."""
        stack = self.bindings.syntax.sites.user_stack(call) if call else []
        return stack[: -len(self.callers) - 1]

    @cached_property
    def statements(self) -> list[Statement]:
        """In the order of the source. Blocks around the write or the backward come in parts."""
        written = self.place_of(self._write)
        around = {*self.tree.ancestors(self.current), *self._training_loops_around_reused()}
        around.update(written[0].ancestors(written[1]) if written else ())
        found: list[Statement] = []

        def add(tree: Tree, block: Iterable[ast.AST]) -> None:
            for node in block:
                if not isinstance(node, ast.stmt):
                    add(
                        tree,
                        getattr(node, "body", ()) if isinstance(node, ast.ExceptHandler) else (),
                    )
                    continue
                is_header = isinstance(node, _OPENED if node in around else ast.With)
                found.append(Statement(tree, node, len(found), self.bindings, is_header))
                add(tree, ast.iter_child_nodes(node) if is_header else ())

        for tree in self._trees:
            add(tree, getattr(self.home if tree is self.tree else tree.root, "body", ()))
        return found

    def _training_loops_around_reused(self) -> list[ast.stmt]:
        """Such a loop cannot run again as a whole, but a forward pass within it can."""
        if (place := self.place_of(self._reused)) is None:
            return []
        tree, made = place
        loops = (Statement(tree, loop, 0, self.bindings, False) for loop in tree.loops(made))
        return [loop.node for loop in loops if schedule.of_kind(loop.events, Act.BACKWARD)]

    @cached_property
    def _by_node(self) -> dict[ast.AST, Statement]:
        return {statement.node: statement for statement in self.statements}

    def statement_at(self, tree: Tree, node: ast.AST) -> Statement:
        return next(
            self._by_node[up] for up in (node, *tree.ancestors(node)) if up in self._by_node
        )

    def _statement_of(self, call: Call | None) -> Statement | None:
        place = self.place_of(call)
        return self.statement_at(*place) if place else None

    @cached_property
    def running(self) -> Statement:
        return self.statement_at(self.tree, self.current)

    @cached_property
    def feeding_running(self) -> list[Statement]:
        return self.feeding(self.running)

    @cached_property
    def loops(self) -> list[Loop]:
        return self.tree.loops(self.current)

    @property
    def parameters(self) -> set[str]:
        """Without a method's own object."""
        listed = getattr(getattr(self.home, "args", None), "args", [])
        is_method = isinstance(self.tree.parents.get(self.home), ast.ClassDef)
        return {parameter.arg for parameter in listed[is_method:]}

    def unused_name(self, name: str) -> str:
        taken = names_in(self.home) | self.bindings.outer.keys()
        return name if name not in taken else self.unused_name(f"old_{name}")

    def is_called_for_result(self, caller: "Activation") -> bool:
        """So is a function that is handed to another, as to `jacobian`."""
        given = {*map(last_name, getattr(caller.current, "args", ()))}
        is_dropped = isinstance(caller.tree.parents[caller.current], ast.Expr)
        return not is_dropped or getattr(self.home, "name", None) in given

    def whole(self, nodes: Iterable[ast.stmt]) -> list[Statement]:
        """Each as one statement, with the blocks in it. They have no place in `statements`."""
        return [Statement(self.tree, node, 0, self.bindings, False) for node in nodes]

    def between(self, first: Statement, last: Statement) -> list[Statement]:
        return self.statements[first.index + 1 : last.index]

    def inside(self, block: ast.AST) -> list[Statement]:
        return [statement for statement in self.statements if statement.is_inside(block)]

    def events_inside(self, block: ast.AST) -> list[Event]:
        return [event for statement in self.inside(block) for event in statement.events]

    def feeding(self, last: Statement, wanted: set[Path] | None = None) -> list[Statement]:
        """The statements whose results reach `last`, in order and with it."""
        needed, found = set(last.access.reads if wanted is None else wanted), [last]
        for statement in reversed(self.statements[: last.index]):
            if flow.overlap(needed, statement.access.changes):
                found.append(statement)
                if statement.is_sure_before(last):
                    needed = {p for p in needed if not flow.is_within(p, statement.access.binds)}
                needed |= statement.access.reads
        return found[::-1]

    def events_after(self, node: ast.AST) -> list[Event]:
        return schedule.events_after(self.tree, node, self.bindings)

    def times_through(self, call: ast.AST) -> int:
        """How often its statements come to that backward or step."""
        return sum(event.node is call for one in self.statements for event in one.events)

    @cached_property
    def step_under_way(self) -> list[Event]:
        """The call that was under way, if it is a step: one that runs its closure first."""
        steps = schedule.of_kind(self.running.events, Act.STEP)
        return [step for step in steps if step.node is self.current and step.weights]

    @cached_property
    def unfinished(self) -> list[ast.stmt]:
        """The statements of the function's body that are running, or are still to run."""
        body = (s.node for s in self.statements if self.tree.parents.get(s.node) is self.home)
        top = next(node for node in body if self.running.is_inside(node))
        return [top, *self.tree.below(top)]


def is_same_place(one: Site, other: Site) -> bool:
    return (one.source, one.span) == (other.source, other.span)
