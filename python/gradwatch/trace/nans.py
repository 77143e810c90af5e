"""The evidence for a gradient that is not finite."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, Memory, Node


class Family(StrEnum):
    """Ops that go wrong at the same values, and have the same remedy."""

    ROOT = auto()
    LOG = auto()
    LOG1P = auto()
    DIVISION = auto()
    ARC = auto()
    EXP = auto()
    SPREAD = auto()
    SOFTMAX = auto()
    SPECTRUM = auto()
    DIVERGENCE = auto()
    CTC = auto()
    OVERFLOW = auto()
    """A power or a quotient of large values."""
    ZERO_TIMES_INFINITY = auto()
    TOO_FEW = auto()
    """A mean of no value, or a spread of one."""
    MASKED = auto()
    """It took the infinities of a mask into the loss."""
    SUM = auto()
    """Of finite gradients, in float16."""
    STEP = auto()
    """An optimizer's own arithmetic."""
    UNSKIPPED = auto()
    """A step with a gradient that was not finite, though no pass raised the alarm."""
    SCALED = auto()
    """It read a gradient that had overflowed under a GradScaler."""
    OTHER = auto()


class Hazard(Enum):
    NAN = auto()
    INFINITE = auto()
    ZERO = auto()
    NEGATIVE = auto()
    EDGE = auto()
    """At or beyond -1 or 1."""
    EMPTY = auto()
    NONE = auto()
    """Nothing stands out, so only its range is told."""


@dataclass(slots=True, eq=False)
class Operand:
    """The tensor whose values are to blame, or else a plain number."""

    hazard: Hazard
    address: int = 0
    memory: Memory | None = None
    is_result: bool = False
    count: int = 1
    size: int = 1
    low: float = 0
    high: float = 0
    is_number: bool = False


@dataclass(slots=True, eq=False)
class Source:
    """Where finite values first gave others."""

    call: Call | None
    in_forward: bool
    """A call made them, as opposed to a node."""
    family: Family
    operand: Operand | None
    is_nan: bool
    """As opposed to infinite."""
    arrived: bool = False
    """The node was handed such a gradient, though no node above it had made one."""
    in_update: bool = False
    """They came into the forward pass by a write to a weight."""
    after_backward: bool = False
    """The call computed them from a gradient, between two passes."""
    beside_pole: bool = False
    """The node had a pole whose values reached no leaf. These are from a separate overflow."""
    at_pole: bool = False
    """The node's slope is not finite, so that no smaller gradient would have helped."""
    overflow_round: int = 0
    """That of the expected overflow which they came from: see record/nans/overflows.py."""

    @property
    def was_given(self) -> bool:
        """As opposed to made here."""
        has_nan = self.operand is not None and self.operand.hazard is Hazard.NAN
        is_passed_on = self.family in (Family.UNSKIPPED, Family.SCALED, Family.MASKED)
        return self.arrived or (self.in_forward and has_nan) or is_passed_on


@dataclass(slots=True, eq=False, kw_only=True)
class NanIncident(Incident):
    source: Source
    leaves: list[Node]
    """Those that got such a gradient. With none, only the loss is not finite."""
    ends_as_nan: bool
    pass_number: int
