"""The variables that live from one turn of a loop to the next."""

import ast
from contextlib import suppress
from dataclasses import dataclass

from gradwatch.diagnose.evidence import accesses
from gradwatch.diagnose.evidence.activations import Activation
from gradwatch.diagnose.evidence.scene import Scene
from gradwatch.diagnose.evidence.values import members, nodes_in
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import UnsureError, known, require
from gradwatch.diagnose.source.syntax import Loop, names_in
from gradwatch.trace import graphs
from gradwatch.trace.model import Node
from gradwatch.trace.variables import Container, Instance, TensorValue, Value


@dataclass
class Holder:
    """A variable or an attribute that lives from one turn to the next, with a graph in it."""

    path: Path
    value: Value
    carriers: list[Node]

    @property
    def text(self) -> str:
        return "".join(self.path)


class Round:
    """What a training loop repeats: its body, or a function that is called for each step."""

    def __init__(self, scene: Scene, activation: Activation) -> None:
        require(scene.is_repeated)
        self.scene, self.activation = scene, activation
        self.turning = known(activation.statement_of(scene.turning_call))
        require(self.turning.tree is activation.tree)
        self.loop = self._choose_loop()
        require(self.loop or activation.home is not activation.tree.root)
        self._body = self.loop.body if self.loop else getattr(activation.home, "body", [])
        self.access = accesses.of(activation.bindings, *self._body)
        drawn = flow.access([self.loop.target] if isinstance(self.loop, ast.For) else []).binds
        self.access.reads -= drawn

    def _choose_loop(self) -> Loop | None:
        """The innermost that makes the old results anew. One within it may only share out steps."""
        scene = self.scene
        loops = [loop for loop in self.activation.loops if self.turning.is_inside(loop)]
        kinds = {(old.name, *scene.route(old.call)) for old, _ in scene.handovers}
        new = (node for node in scene.graph if not scene.is_old(node))
        calls = {node.call for node in new if (node.name, *scene.route(node.call)) in kinds}
        making = [*filter(None, map(self.activation.statement_of, calls))]
        renewing = (loop for loop in loops if all(s.is_inside(loop) for s in making))
        return next(renewing, loops[0] if loops else None)

    def lasting(self, carriers: list[Node]) -> list[Holder]:
        """Each with those of the old results that it holds, or holds the successors of."""
        is_alike, bindings = self.scene.is_alike, self.activation.bindings
        # A model may have several names, and it is the one that the loop uses which counts.
        changed = {name for path in self.access.changes for name in path[:1]}
        changed -= {name for name in changed if self.is_one_of_several(name)}
        return [
            Holder(path, value, [old for old in carriers if any(is_alike(old, n) for n in held)])
            for path, value in bindings.everything(changed)
            if (self.loop or len(path) > 1 or path[0] not in bindings.own)
            and self._is_renewed_as_one(path, value)
            and (held := nodes_in(value))
            and self._is_handed_on(path)
        ]

    def is_one_of_several(self, name: str) -> bool:
        """A loop within the turn gives this name to each object of a collection."""
        loops = (n for s in self._body for n in ast.walk(s) if isinstance(n, ast.For))
        is_object = isinstance(self.activation.bindings.at((name,)), Instance)
        return is_object and any(name in names_in(loop.target) for loop in loops)

    def member_in(self, path: Path) -> Path | None:
        """`agents[0]` for `agents[0].state`, if the turn changes the like in each of `agents`."""
        at = next((at for at, part in enumerate(path[:-1]) if part.startswith("[")), 0)
        bindings = self.activation.bindings
        items = dict(members(bindings.at(path[:at]))) if at else {}
        objects = [item for item in items.values() if isinstance(item, Instance)]
        if (
            len(objects) != len(items)
            or len({item.name for item in objects}) != 1
            or len(items) < 2
        ):
            return None
        others = {(*path[:at], key, *path[at + 1 :]) for key in items}
        kinds = {type(bindings.at(other)) for other in others}
        return path[: at + 1] if others <= self.access.changes and len(kinds) == 1 else None

    def _is_renewed_as_one(self, path: Path, value: Value) -> bool:
        """A collection that is only assigned to by literal keys is so many separate variables."""
        changes = self.access.changes
        around = (path[:end] for end in range(1, len(path)))
        collections = (
            one for one in around if isinstance(self.activation.bindings.at(one), Container)
        )
        if any(flow.is_within(collection, changes) for collection in collections):
            return False
        return not isinstance(value, Container) or flow.is_within(path, changes)

    def _is_handed_on(self, path: Path) -> bool:
        whole = path[:-1] if path[-1].startswith("[") else path
        is_read = any(flow.is_within(read, [path]) or read == whole for read in self.access.reads)
        return is_read and bool(flow.overlap([path], self.access.changes))

    def is_grown(self, path: Path) -> bool:
        """It is a list that is only ever added to, or a dict of such lists."""
        value = self.activation.bindings.at(path)
        is_dict = getattr(value, "kind", None) is dict and not is_numbered(value)
        lists = getattr(value, "items", {}).values() if is_dict else [value]
        are_lists = bool(lists) and all(map(_is_list, lists))
        return are_lists and path in self.access.changes - self.access.binds


def _is_list(value: Value | None) -> bool:
    is_sequence = isinstance(value, Container) and value.kind is not dict and not value.is_bounded
    return is_sequence or is_numbered(value)


def is_numbered(value: Value | None) -> bool:
    """A dict that stands in for a list: each new result went under the next number."""
    if not (isinstance(value, Container) and value.kind is dict and value.items):
        return False
    made = (item.node if isinstance(item, TensorValue) else None for item in value.items.values())
    times = [node.call.time for node in made if node and node.call]
    return [*value.items] == [*range(len(times))] and times == sorted(times)


def lasting_names(scene: Scene, carriers: list[Node]) -> dict[Node, list[Path]]:
    """What hands each of them on. A list comes last, since it may only be a log."""
    holders: list[Holder] = []
    for activation in scene.activations:
        with suppress(UnsureError):
            one = Round(scene, activation)
            holders += sorted(one.lasting(carriers), key=lambda each: one.is_grown(each.path))
    # One may also hold only what was made from a result after the step, as a moving average does.
    behind = [(one.path, {*graphs.reachable(nodes_in(one.value) & scene.above)}) for one in holders]
    return {
        old: [holder.path for holder in holders if old in holder.carriers]
        or [path for path, nodes in behind if old in nodes]
        for old in carriers
    }
