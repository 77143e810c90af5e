"""The cuts that lie between the roots of a pass and the leaves that their values came from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import dropwhile, takewhile

from gradwatch.diagnose.source import python_flow
from gradwatch.diagnose.source.syntax import Syntax
from gradwatch.trace.cuts import Gap, GapKind, attached, key_of
from gradwatch.trace.graphs import is_log_probability, leading_to, leaves_used_by
from gradwatch.trace.model import Call, Module, Node, Scope

_COMPARISONS = ("_loss", "cross_entropy", "_with_logits", "kl_div", "cosine_similarity")
_DISTANCES = ("dist", "pairwise_distance")
_MAGNITUDES = ("pow", "square", "abs")
_COMPARISONS_BY_HAND = {
    ("mul", "log_softmax"),
    ("gather", "log_softmax"),
    ("getitem", "log_softmax"),
    ("mul", "log"),
    ("mul", "normalize"),
}
"""A cross entropy or a cosine: the op, with the one that made the prediction."""
_TOTALLING = {"sum", "mean", "neg", "squeeze", "getitem"}
_TOTALLING |= {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv"}


def _op_of(node: Node) -> str:
    return node.call.op.strip("_") if node.call else ""


def _can_predict(node: Node) -> bool:
    """Unlike a bare tensor that was told to require grad, so that backward would run."""
    return node.leaf.parameter if node.leaf else not isinstance(node, Gap)


def _is_comparison(node: Node, later: list[Node]) -> bool:
    op = _op_of(node)
    if op in _DISTANCES:  # one that is compared in turn is itself the prediction
        return {*map(_op_of, later)} <= {*_TOTALLING, *_MAGNITUDES} - {"sub", "rsub"}
    if op not in ("sub", "rsub"):
        return op.endswith(_COMPARISONS)
    # Two terms of a loss have a difference too, and so has a residual, which layers follow.
    is_an_error = node.shape != () or any(_op_of(one) in _MAGNITUDES for one in later[:1])
    return is_an_error and not any(map(_is_layer, later))


def _is_layer(node: Node) -> bool:
    """A learned weight of a loss's term makes none."""
    sizes = {math.prod(leaf.shape) for leaf in leaves_used_by(node)}
    return bool(sizes - {1} if _op_of(node) in _TOTALLING else sizes)


def _layer_call(node: Node) -> Scope | None:
    scope = node.call and node.call.scope
    return scope if scope and scope.module.weights else None


def _is_computed_elsewhere(source: Node, user: Node) -> bool:
    return not source.leaf and _layer_call(source) is not _layer_call(user)


def _is_weight_of(layers: set[Module], node: Node) -> bool:
    owners = (node.leaf.owners or {}).values() if node.leaf else ()
    return any(layers & {module, module.parent} for module, _ in owners)


def _making_op(node: Node) -> str:
    is_by_norm = _op_of(node) == "div" and any("norm" in _op_of(one) for one in node.inputs[1:])
    return "normalize" if is_by_norm else _op_of(node)


@dataclass(eq=False)
class Crossing:
    head: Gap
    """The cut, or the last of a stretch of calls with gradients off."""
    above: list[Node]
    """The way from there to a root."""
    members: list[Gap] = field(default_factory=list)
    """The calls at which a graph ends."""
    is_also_a_factor: bool = False
    """On one of its several ways to the loss it weighs a prediction, as an advantage does."""
    is_an_advantage: bool = False
    """It only weighs a log-probability."""

    @property
    def sources(self) -> list[Node]:
        return [source for gap in self.members for source in gap.inputs]

    @cached_property
    def behind(self) -> list[Node]:
        return attached(self.sources)

    @property
    def leaves(self) -> list[Node]:
        return [node for node in self.behind if node.leaf]

    @property
    def onward(self) -> list[Gap]:
        """The gaps that its values went through next, before they met a graph again."""
        gaps = takewhile(lambda node: isinstance(node, Gap), self.above)
        return [gap for gap in gaps if isinstance(gap, Gap) and gap.kind is not GapKind.END]

    @property
    def rejoined(self) -> list[Node]:
        """The way to a root from where its values come onto a graph again."""
        return [*dropwhile(lambda node: isinstance(node, Gap), self.above)]

    @property
    def into_weight(self) -> Gap | None:
        return next((gap for gap in (self.head, *self.onward) if gap.kind is GapKind.WEIGHT), None)

    @property
    def is_target(self) -> bool:
        """Its values are only what a prediction is compared with, as a teacher's are."""
        gaps, graph = (self.head, *self.onward), self.rejoined
        if not graph or graph[0].leaf or any(gap.kind is GapKind.NUMBER for gap in gaps):
            return False
        predictions = [*filter(_can_predict, graph[0].inputs)]
        if not predictions or any(map(self._writes_into, predictions)):
            return False
        return _is_comparison(graph[0], graph[1:]) or self._is_compared_by_hand(graph[0], graph[1:])

    def _writes_into(self, node: Node) -> bool:
        """As `out.data += branch` does."""
        write = self.head.call
        if self.head.kind is not GapKind.DATA or write is None or write.op == ".data":
            return False
        return node.call is not None and write.arguments[0] in node.call.results

    def _is_compared_by_hand(self, meeting: Node, later: list[Node]) -> bool:
        """A gate or an advantage enters such a product too, but is narrower than the prediction."""
        shapes = {one.shape for one in self.sources if self.head.kind is GapKind.DETACH}
        alike = (one for one in meeting.inputs if _can_predict(one) and shapes <= {one.shape})
        is_known = any((_op_of(meeting), _making_op(one)) in _COMPARISONS_BY_HAND for one in alike)
        # A policy's term looks the same, but its critic's output has another use too.
        is_known &= not (self.is_also_a_factor and "log" in map(_op_of, meeting.inputs))
        return is_known and _TOTALLING.issuperset(map(_op_of, later))

    @property
    def is_choice(self) -> bool:
        return any(gap.kind is GapKind.CHOICE for gap in (self.head, *self.onward))

    @property
    def width(self) -> int:
        """How many values went into it."""
        return max((math.prod(one.shape or ()) for one in self.sources), default=0)

    @property
    def is_at_a_leaf(self) -> bool:
        is_cut = self.head.kind not in (GapKind.FROZEN, GapKind.GRADIENT)
        return is_cut and bool(self.leaves) and len({*map(key_of, self.behind)}) == 1

    @cached_property
    def is_last(self) -> bool:
        return not any(isinstance(node, Gap) and node.severs for node in self.above)


class Crossings:
    def __init__(self, roots: list[Node], syntax: Syntax) -> None:
        self._carries = cache(lambda source, user: python_flow.carries(syntax, source, user))
        self._users: dict[Node, Node | None] = {}
        found: dict[Gap, Crossing] = {}
        heads: dict[Node | None, Gap] = {}
        # Depth first, so that a prediction comes before its target, as in a loss's arguments.
        pending: list[tuple[Node, Node | None]] = [(root, None) for root in reversed(roots)]
        while pending:
            node, user = pending.pop()
            if node in self._users:
                continue
            self._users[node] = user
            pending += [(source, node) for source in reversed(self._inputs(node))]
            if isinstance(node, Gap):
                head = node
                if node.kind is GapKind.GRADIENTS_OFF:
                    head = heads[node] = heads.get(user, node)
                if node.severs:
                    if head not in found:
                        found[head] = Crossing(head, list(self._way_up(head)))
                    found[head].members.append(node)
        self.all = list(found.values())
        self._mark_factors()

    def compares(self, cuts: list[Crossing]) -> bool:
        """Whether a loss has one of these behind its prediction, and behind its bare target."""
        heads: set[Node] = {one.head for one in cuts}
        behind = heads | leading_to([*self._users], heads)
        sides = {
            node: {type(one) is Gap for one in node.inputs if one in behind} for node in behind
        }
        meetings = (node for node in behind if sides[node] == {True, False})
        return any(_is_comparison(node, [*self._way_up(node)]) for node in meetings)

    def has_peers(self, cut: Crossing) -> bool:
        """The layer that takes its values is given other samples too, as a discriminator is."""
        first = next(filter(_layer_call, cut.rejoined), None)
        if not (first and first.shape and (layer := _layer_call(first))):
            return False
        # Real samples come from no cut, and from no other layer.
        made = (n for n in self._users for one in n.inputs if _is_computed_elsewhere(one, n))
        on_data = {*map(_layer_call, self._users)} - {*map(_layer_call, made)}
        is_doubled = any(one.shape and 2 * one.shape[0] == first.shape[0] for one in cut.sources)
        is_alone = sum(isinstance(one, Gap) for one in first.inputs) == 1
        return (is_doubled and is_alone) or any(s and s.module is layer.module for s in on_data)

    def is_set_aside(self, cut: Crossing) -> bool:
        """Its layers ran in evaluation mode with gradients off, beside others in training mode."""
        scopes = {scope for gap in cut.members if (scope := _layer_call(gap))}
        if cut.head.kind is not GapKind.GRADIENTS_OFF or any(one.is_training for one in scopes):
            return False
        # An adapter or a prompt in front of them is meant to learn through them.
        layers = {scope.module for scope in scopes}
        if not all(_is_weight_of(layers, node) for node in cut.behind):
            return False
        learning = (_layer_call(node) for node in self._users if not isinstance(node, Gap))
        return any(scope and scope.is_training for scope in learning)

    def _mark_factors(self) -> None:
        users: dict[Node, list[Node]] = {}
        for node in self._users:
            for gap in (one for one in self._inputs(node) if isinstance(one, Gap)):
                users.setdefault(gap, []).append(node)
        for crossing in self.all:
            pending, seen = [crossing.head], set[Node]()
            while pending:
                new = [one for one in users.get(pending.pop(), ()) if one not in seen]
                seen.update(new)
                pending += (one for one in new if isinstance(one, Gap))
            meetings = [one for one in seen if not isinstance(one, Gap)]
            crossing.is_also_a_factor = len(meetings) > 1 and any(map(self._weighs, meetings))
            crossing.is_an_advantage = bool(meetings) and all(
                self._weighs(one) and any(map(is_log_probability, filter(_can_predict, one.inputs)))
                for one in meetings
            )

    def _weighs(self, node: Node) -> bool:
        """A gate or an attention is a product too, but layers follow it."""
        is_product = _op_of(node) in ("mul", "rmul") and any(map(_can_predict, node.inputs))
        return is_product and not any(map(leaves_used_by, self._way_up(node)))

    def _inputs(self, node: Node) -> list[Node]:
        if not (isinstance(node, Gap) and node.kind is GapKind.RETURN):
            return node.inputs
        return [gap for gap in node.inputs if self._is_carried(gap.call, node.call)]

    def _is_carried(self, source: Call | None, user: Call | None) -> bool:
        return source is not None and user is not None and self._carries(source, user)

    def _way_up(self, node: Node) -> Iterator[Node]:
        while user := self._users[node]:
            yield (node := user)
