"""What a recomputed function reads from outside. That belongs to all of its nodes, and not to one.

Any node may be on a branch that a pass leaves out, so each pass gives them to nodes that it runs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import Node, Save


class Rereads(list[LiveSave]):
    """The function's trail owns them, and the log entries of its calls refer to them weakly."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def _of(real: RealNode) -> Rereads | None:
    entry = real.metadata.get(ENTRY)
    return entry.rereads() if entry and entry.rereads else None


def behind(reals: Iterable[RealNode]) -> list[LiveSave]:
    return [one for found in filter(None, set(map(_of, reals))) for one in found if one.is_live]


def share_out(executing: dict[Node, RealNode]) -> None:
    """Each goes to the first node that its function made from then on, or else to the last."""
    candidates: dict[Rereads, list[Node]] = defaultdict(list)
    for node, real in executing.items():
        if found := _of(real):
            candidates[found].append(node)
    for found, made in candidates.items():
        made.sort(key=_time)
        for one in found:
            if one.node not in executing:
                at = bisect_left(made, _time(one.save), hi=len(made) - 1, key=_time)
                live.give_to(made[at], [one])


def _time(record: Node | Save) -> int:
    return record.call.time if record.call else 0
