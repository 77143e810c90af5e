"""The graph that is drawn for a cut: the pass's own, and what lies behind that one cut."""

from collections.abc import Hashable

from gradwatch.diagnose.cuts.crossings import Crossing
from gradwatch.diagnose.source import names
from gradwatch.trace.cuts import FollowedPass, Gap, GapKind, attached, key_of
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import MOST_EARLIER_PASSES, Node
from gradwatch.trace.recording import Recording
from gradwatch.wording import say


class Redrawn:
    """Its nodes are copies, since the sketches are shared with other findings."""

    def __init__(self, followed: FollowedPass, shown: list[Crossing], more: list[Node]) -> None:
        self._gaps = {node for one in shown for node in (*one.above, *_stretch(one.head))}
        self._copies: dict[Hashable, list[Node]] = {}
        roots = [copy for root in (*followed.roots, *more) for copy in self._copy(root)]
        self.backward = FollowedPass(followed.run, roots, [], followed.earlier)
        self.backward.was_followed = followed.was_followed
        if not (followed.error or followed.run.has_inputs):
            self.backward.executing = [*dict.fromkeys(self[one] for one in _run_by(followed))]

    def __getitem__(self, node: Node) -> Node:
        return self._copies[key_of(node)][0]

    def _inputs(self, node: Node) -> list[Node]:
        return [one for one in node.inputs if one in self._gaps or not isinstance(one, Gap)]

    def _copy(self, root: Node) -> list[Node]:
        pending = [root]
        while pending:
            node = pending[-1]
            if key_of(node) not in self._copies:
                sources = self._inputs(node)
                if waiting := [one for one in sources if key_of(one) not in self._copies]:
                    pending += waiting[::-1]
                    continue
                inputs = [copy for one in sources for copy in self._copies[key_of(one)]]
                is_boxed = not (inputs and _adds_nothing(node, inputs))
                self._copies[key_of(node)] = [self._box(node, inputs)] if is_boxed else inputs
            pending.pop()
        return self._copies[key_of(root)]

    def _box(self, node: Node, inputs: list[Node]) -> Node:
        name = node.name
        if isinstance(node, Gap):
            name = say("cut.box", op=names.op_name(node.call.op) if node.call else "?")
        copy = Node(name, len(self._copies), node.priority, node.call, inputs, (), node.shape)
        copy.dtype, copy.is_result, copy.identity = node.dtype, node.is_result, node.identity
        copy.leaf, copy.leaf_offset = node.leaf, node.leaf_offset
        copy.saves_unseen = node.saves_unseen
        return copy


def number_among_its_line(drawn: FollowedPass, recording: Recording) -> None:
    """It stands for all the passes from there. It is replayed only if its number is known."""
    site = instruction_key(drawn.run.call)
    if not (recorded := recording.backwards.get(site)):
        return
    drawn.count = recorded.count
    watched = [run for run in drawn.earlier if run.call.time > recording.started]
    if len(watched) >= MOST_EARLIER_PASSES:
        drawn.executing = []
    elif drawn.executing:
        before = sum(instruction_key(run.call) == site for run in watched if run is not drawn.run)
        drawn.skipped_since = max(drawn.count - before - 1, 0)


def _run_by(followed: FollowedPass) -> list[Node]:
    """A leaf that a cut made is drawn as that cut, which backward never reaches."""
    return [node for node in attached(followed.roots) if not (node.leaf and node.inputs)]


def _stretch(head: Gap) -> list[Node]:
    found: dict[Node, None] = {head: None}
    queue: list[Node] = [head] if head.kind is GapKind.GRADIENTS_OFF else []
    for node in queue:
        for source in node.inputs:
            if isinstance(source, Gap) and source.kind is head.kind and source not in found:
                found[source] = None
                queue.append(source)
    return list(found)


def _adds_nothing(node: Node, inputs: list[Node]) -> bool:
    """A leaf that a cut made, or a second box for one call."""
    if not isinstance(node, Gap):
        return node.leaf is not None
    if node.kind is GapKind.END:
        return node.call is None or any(one.call is node.call for one in inputs)
    return node.kind is GapKind.RETURN
