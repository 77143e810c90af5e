"""An incident with its graph, and the functions that were running, worked out."""

import ast
from collections.abc import Iterable
from functools import cache, cached_property, partial

from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.source.names import Namer
from gradwatch.diagnose.source.syntax import Tree, is_store
from gradwatch.trace import graphs
from gradwatch.trace.frames import name_of
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, KnownBy, Node, Pass, Write
from gradwatch.trace.sources import Site, cells

Handover = tuple[Node, Node | None]
"""An old node with the newer one that used its result, or with None if it is the loss."""


class Scene:
    def __init__(self, incident: Incident, namer: Namer) -> None:
        self.incident = incident
        self.namer = namer
        self.syntax = namer.syntax
        self.sites = namer.sites
        self.kind = incident.kind
        self.node = incident.node
        self.save = incident.save
        self.write: Write | None = incident.writes[0] if incident.writes else None
        source = incident.save or incident.node
        self.saving_call: Call | None = source.call if source else None
        self.backward_call = incident.backward.run.call if incident.backward else None
        self.backward_site = self.sites.of(self.backward_call)
        self.roots = incident.backward.roots if incident.backward else []
        self.route = cache(self._route)

    @property
    def first_writes(self) -> list[Write]:
        """The first to each tensor that the same two lines spoil."""
        return [one.writes[0] for one in (self.incident, *self.incident.also) if one.writes]

    def site_of_write(self, write: Write | None) -> Site | None:
        seen = write is not None and write.known_by not in (KnownBy.WINDOW, KnownBy.UNWATCHED)
        return self.sites.of(write.call) if write and seen else None

    @cached_property
    def graph(self) -> list[Node]:
        return graphs.reachable(self.roots)

    @cached_property
    def turning_call(self) -> Call | None:
        """What parts the old graph from the new: the write, or a pass between the two."""
        turning = self.incident.previous_pass if self.kind is IncidentKind.FREED else self.write
        return self._pass_before_this_forward() or (turning.call if turning else None)

    def _pass_before_this_forward(self) -> Call | None:
        """If a layer made the write, in the middle of the next turn's forward pass."""
        if self.kind is not IncidentKind.VERSION or not (self.write and self.write.call.scope):
            return None
        calls = (run.call for run in self.passes_since_save if run.call.time < self.write.call.time)
        own = (call for call in calls if self._is_run_again(call, self.backward_call))
        return max(own, key=lambda call: call.time, default=None)

    @property
    def turning_point(self) -> int:
        return self.turning_call.time if self.turning_call else 1

    def is_old(self, node: Node) -> bool:
        return node.call is None or node.call.time < self.turning_point

    def leading_to(self, targets: Iterable[Node]) -> set[Node]:
        """The targets, and the nodes through which backward comes to them."""
        pending = list(found := set(targets))
        while pending:
            new = self._all_users.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    @cached_property
    def _all_users(self) -> dict[Node, set[Node]]:
        return _users_among(self.graph)

    @cached_property
    def above(self) -> set[Node]:
        return self.leading_to([self.node] if self.node else [])

    @cached_property
    def users(self) -> dict[Node, set[Node]]:
        """For each node, those on the way to the fault that used its result."""
        return _users_among(self.above)

    def handovers_to(self, nodes: set[Node]) -> list[Handover]:
        edges: list[Handover] = [(root, None) for root in self.roots]
        edges += [(old, new) for new in self.graph if not self.is_old(new) for old in new.inputs]
        return [(old, new) for old, new in edges if old in nodes and self.is_old(old)]

    @cached_property
    def handovers(self) -> list[Handover]:
        """Those on the way to the fault."""
        return self.handovers_to(self.above)

    @cached_property
    def passes_since_save(self) -> list[Pass]:
        backward, since = self.incident.backward, self.saving_call.time if self.saving_call else 0
        earlier = (*(backward.earlier if backward else ()), self.incident.previous_pass)
        return [run for run in dict.fromkeys(earlier) if run and run.call.time > since]

    @cached_property
    def is_repeated(self) -> bool:
        """This backward ran once already since the save: in a loop, or a cell run again."""
        if not (self.saving_call and self.backward_call):
            return False
        before = (run.call for run in self.passes_since_save if run.call.time <= self.turning_point)
        return any(self._is_run_again(call, self.backward_call) for call in before)

    def _is_run_again(self, earlier: Call | None, later: Call | None) -> bool:
        one, other = (self.sites.user_stack(call) if call else [] for call in (earlier, later))
        return len(one) == len(other) > 0 and all(map(_is_same_line, one, other))

    def has_successor(self, old: Node) -> bool:
        """The same lines have computed a new result from it, as with a recurrent state."""
        new = (node for node in self.leading_to([old]) if not self.is_old(node))
        return any(n.name == old.name and self._is_run_again(old.call, n.call) for n in new)

    @property
    def is_freed_by_inner_pass(self) -> bool:
        """A hook or a custom backward ran that pass, in the course of the very same backward."""
        freeing, failing = self.incident.previous_pass, self.incident.backward
        if not (self.kind is IncidentKind.FREED and freeing and freeing.outer and failing):
            return False
        return freeing.outermost is failing.run.outermost

    def _route(self, call: Call | None) -> list[object]:
        return [(site.source, site.span) for site in self.sites.user_stack(call)] if call else []

    def is_same_route(self, one: Call | None, other: Call | None) -> bool:
        """Whether two calls came through the very same expressions of the user's."""
        return self.route(one) == self.route(other) != []

    def is_alike(self, one: Node, other: Node) -> bool:
        """Whether one expression made both, as in two turns of a loop."""
        return one is other or (one.name == other.name and self.is_same_route(one.call, other.call))

    @cached_property
    def is_write_above_save(self) -> bool:
        """Then the write came in a later call of their function, or a later turn of a loop."""
        site = self.site_of_write(self.write)
        saved = self.syntax.beside(self.saving_call, site)
        if not (site and saved and site.span[1::2] <= saved.span[::2]):
            return False
        # In `h[i] = cell(h[i])`, what stands first runs last.
        write, save = self.syntax.at(site), self.syntax.at(saved)
        return not (write and save and write[0].statement(write[1]) is save[0].statement(save[1]))

    @cached_property
    def activations(self) -> list[Activation]:
        """The user's functions that were running at the alarm, innermost first."""
        call = self.backward_call or self.incident.refused
        stack = self.sites.user_stack(call) if call else []
        frames, found = list(self.incident.frames), []
        for depth, site in enumerate(stack):
            while frames and name_of(frames[0].code) != site.function:
                del frames[0]  # a hook or a custom backward, which ran within the call
            frame = frames.pop(0) if frames else None
            place = self.syntax.at(site)
            if place is None or (site.function.startswith("<") and site.function != "<module>"):
                continue
            own = dict.fromkeys(frame.code.co_varnames) | frame.local_variables if frame else {}
            bindings = Bindings(self.syntax, own, frame.module_variables if frame else {})
            is_top = isinstance(place[0].function(place[1]), ast.Module)
            earlier = self._earlier_cells(place[0]) if is_top else []
            callers, write = stack[:depth:-1], self.turning_call
            reused = self.saving_call if self.is_repeated else None
            found.append(Activation(*place, bindings, callers, earlier, write, reused))
        return found

    def callers_of(self, activation: Activation) -> list[Activation]:
        return self.activations[self.activations.index(activation) + 1 :]

    def name_for_torch(self, tree: Tree) -> str | None:
        """What the variables of that file or notebook call it, if its code was running."""
        files = cells if tree.source.cell else (tree.source.filename,)
        for frame in (one for one in self.incident.frames if one.code.co_filename in files):
            variables = frame.module_variables.items()
            names = [name for name, value in variables if getattr(value, "name", None) == "torch"]
            free = [name for name in names if not any(map(partial(_binds, name), tree.parents))]
            if free:
                return "torch" if "torch" in free else free[0]
        return None

    def _earlier_cells(self, current: Tree) -> list[Tree]:
        """The other cells that had a hand in the graph, in the order in which they ran."""
        calls = {node.call for node in self.graph} | {run.call for run in self.passes_since_save}
        in_order = sorted(filter(None, {*calls, self.turning_call}), key=lambda call: call.time)
        sources = dict.fromkeys(map(self.sites.cell_of, in_order))
        trees = map(self.syntax.tree, filter(None, sources))
        return [tree for tree in trees if tree is not current]


def _binds(name: str, node: ast.AST) -> bool:
    return getattr(node, "arg", None) == name or (
        getattr(node, "id", None) == name and is_store(node)
    )


def _users_among(nodes: Iterable[Node]) -> dict[Node, set[Node]]:
    found: dict[Node, set[Node]] = {}
    for user in nodes:
        for source in user.inputs:
            found.setdefault(source, set()).add(user)
    return found


def _is_same_line(one: Site, other: Site) -> bool:
    """A cell that is run again is another source, and its lines may have moved."""
    is_elsewhere = one.source is other.source and one.line != other.line
    is_same_text = bool(one.code) and (one.code, one.span[2]) == (other.code, other.span[2])
    return is_same_text and not is_elsewhere
