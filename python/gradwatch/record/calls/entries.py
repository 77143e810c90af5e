"""An entry of the log. It is kept on the node of its call's result, and lives as long as that."""

from dataclasses import dataclass
from typing import Any
from weakref import ref

from gradwatch.trace.model import Call

ENTRY = "gradwatch.entry"
BELOW = "gradwatch.below"
"""The entry of the call that made this node, where the call's result has another."""
ADDRESS = "gradwatch.address"
"""Which of its call's results the node stands for, if there were several."""
EDGES = "gradwatch.edges"
"""Once Python has seen a chain of nodes, PyTorch frees it recursively, and a long one overflows
the C stack. With its edges held from the metadata too, Python frees it, and unwinds."""


@dataclass(eq=False)
class Entry:
    """A call, with the range of sequence numbers that its nodes got."""

    call: Call
    first: int
    end: int
    hooked: bool = False
    """It ran under saved-tensor hooks."""
    used: tuple[int, ...] = ()
    """The addresses of the operands that its nodes may hold."""
    saves: list[tuple[int, ref[Any]]] | tuple[()] = ()
    """Live saves that no slot of its nodes shows, each with its node's sequence number."""
    rereads: ref[Any] | None = None
    """Those of the checkpoint that it ran in, or of the custom Function that it is."""


def maker(metadata: dict[str, Entry]) -> Entry | None:
    """That of the call which made a node, given the node's metadata."""
    return metadata.get(ENTRY) or metadata.get(BELOW)
