"""How wrong the gradients behind one silent finding were."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gradwatch.trace.model import Node


class Unmeasured(StrEnum):
    """Why the size of an error is unknown."""

    UNANNOUNCED = "unannounced"
    """No call showed that the write was coming, so nothing was copied."""
    BUDGET = "budget"
    UNREPEATABLE = "unrepeatable"
    """The node cannot be run once more without the program noticing."""
    UNCOPYABLE = "uncopyable"
    NOT_FINITE = "not_finite"
    """The gradient was lost before it came to the node, as in a step that GradScaler skips."""
    SECOND_ORDER = "second_order"
    """Zeros came to the node, so only a pass through the graph that this one builds is wrong."""


class Excuse(StrEnum):
    """Why a wrong gradient is only a note."""

    ROUNDING = "rounding"
    TOLERATED = "tolerated"
    IGNORED = "ignored"


class Size(NamedTuple):
    """‖got - right‖ / ‖right‖ in the pass that began at `time`. It may be infinite."""

    time: int
    error: float


@dataclass(frozen=True, slots=True, eq=False)
class Harm:
    first: Size | None = None
    worst: Size | None = None
    latest: Size | None = None
    unmeasured: Unmeasured | None = None
    """Set if any of the errors has no size."""
    is_rounding: bool = False
    spoiled: tuple[Node, ...] = ()
    """The nodes that were handed a wrong gradient, in one of the passes."""
    estimate: float = 0.0
    """The worst error, those on stand-ins for gradients that were not finite included."""

    def and_then(self, later: Harm) -> Harm:
        """Of several errors in one pass, the largest stands for it."""
        sizes = [
            size
            for harm in (self, later)
            for size in (harm.first, harm.worst, harm.latest)
            if size is not None
        ]
        reasons = [why for why in (self.unmeasured, later.unmeasured) if why]
        lasting = [why for why in reasons if why is not Unmeasured.NOT_FINITE]
        estimate = max(self.estimate, later.estimate)
        is_covered = any(size.error >= estimate for size in sizes)
        return Harm(
            min(sizes, key=lambda size: (size.time, -size.error), default=None),
            max(sizes, key=lambda size: size.error, default=None),
            max(sizes, default=None),
            next(iter(lasting if lasting or is_covered else reasons), None),
            self.is_rounding and later.is_rounding,
            self.spoiled,
            estimate,
        )
