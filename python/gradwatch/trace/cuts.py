"""The evidence for a lost gradient: a graph that also has the calls which made no node."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gradwatch.trace.model import Call, Node, Pass, RecordedPass


class GapKind(Enum):
    DETACH = auto()
    DATA = auto()
    NUMBER = auto()
    """The values became Python numbers."""
    ARRAY = auto()
    CHOICE = auto()
    """They became integers or booleans."""
    COPY = auto()
    """They went into a new tensor by an op that has no derivative."""
    WEIGHT = auto()
    """They became those of a parameter."""
    GRADIENTS_OFF = auto()
    GRADIENT = auto()
    """`autograd.grad` made a gradient with no graph of its own."""
    FROZEN = auto()
    """A call used a weight that does not require grad."""
    RETURN = auto()
    """A call took values from Python. Only its source can tell whether they are its inputs'."""
    END = auto()
    """The tensor that backward was asked to start from."""


@dataclass(slots=True, eq=False)
class Gap(Node):
    """A call that passed on the values of its inputs, but no way back to them."""

    kind: GapKind = GapKind.END
    severs: bool = False
    """The graph ended here, and not at an earlier gap."""
    depth: int = 1
    """The longest chain of gaps that ends with it."""
    switch: Call | None = None
    """The user's `set_grad_enabled(False)` that had gradients off for the call."""


class FlatNode(Node):
    """Its slope is zero everywhere, as that of `round` is."""

    __slots__ = ()


class Step(NamedTuple):
    call: Call
    optimizer: int
    """Its `id`."""
    nodes_so_far: int


@dataclass(slots=True, eq=False)
class FollowedPass(RecordedPass):
    """A pass whose graph reaches across its gaps. Its nodes are its own, and list no saves."""

    wanted: list[Node] = field(default_factory=list)
    """The inputs that it was to differentiate for."""
    turns: list[Pass] = field(default_factory=list)
    """The earlier passes from the same place in this watch."""
    steps: list[Step] = field(default_factory=list)
    """The first that came after it, up to the next backward. Earlier passes may share them."""
    previous: "FollowedPass | None" = None
    """For one that failed: the last from the same place that went well."""
    was_followed: bool = True
    """If not, it failed in a steady loop, and its cuts may be missing."""


@dataclass(slots=True, eq=False)
class Starved:
    """The weights of one optimizer that have had no gradient at any of its steps."""

    step: Call
    first_step_at: int
    optimizer: int
    """Its `id`."""
    steps: int = 0
    trainable: int = 0
    """How many of the optimizer's weights require grad."""
    weights: set[Hashable] = field(default_factory=set)
    shapes: dict[Hashable, tuple[int, ...] | None] = field(default_factory=dict)
    copies: set[Hashable] = field(default_factory=set)
    """Those that began with the values of a weight that learns."""
    cleared_by: dict[Hashable, Call] = field(default_factory=dict)
    """For those that had a gradient between steps, the call that took it away."""
    passes: list[FollowedPass] = field(default_factory=list)
    """Those most likely to have been meant for them come first."""


def key_of(node: Node) -> Hashable:
    """A leaf can have several records, and an identity can be that of a dead tensor too."""
    return (node.leaf, node.identity) if node.leaf else node


def attached(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Node]:
    """The nodes that a gradient would reach from these, nearest first. It skips those `seen`."""
    seen = set() if seen is None else seen
    found: list[Node] = []
    queue = list(roots)
    for node in queue:
        if node not in seen and not isinstance(node, Gap):
            seen.add(node)
            found.append(node)
            queue += node.inputs
    return found


def given_only_zeros(roots: list[Node]) -> list[Node]:
    """The attached nodes to which every way leads through a flat one, and those flat ones."""
    graph = attached(roots)
    flat: set[Node] = {node for node in graph if isinstance(node, FlatNode)}
    if not flat:
        return []
    sloped = set(map(key_of, attached(roots, flat)))
    return [node for node in graph if key_of(node) not in sloped]
