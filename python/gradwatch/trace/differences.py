"""The evidence that code which backward ran again did not repeat its forward pass."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gradwatch.trace.model import Call, Memory, Region


class Differs(StrEnum):
    TENSOR = "tensor"
    """The call read another tensor."""
    ARGUMENT = "argument"
    """It was given another number, flag or string."""
    VALUES = "values"
    """It gave other values for the same inputs."""
    COUNT = "count"
    """It went over a list that had grown or shrunk."""
    EXTRA = "extra"
    MISSING = "missing"
    FORM = "form"
    """Its results have another shape or dtype."""
    NEEDS_GRAD = "needs_grad"
    """A tensor that it read was frozen or unfrozen."""
    ROUTE = "route"
    """PyTorch computed it by other ops, from the same arguments."""


class Operand(NamedTuple):
    memory: Memory
    region: Region


@dataclass(slots=True, eq=False)
class Difference:
    kind: Differs
    first: Call | None
    """The call in the forward pass, unless there was none."""
    again: Call | None
    first_operand: Operand | None = None
    operand_again: Operand | None = None
    first_text: str = ""
    """The argument or the results' form, as Python would print it."""
    text_again: str = ""
    start: Call | None = None
    """The call of the checkpoint, or of the custom Function."""
    is_checkpoint: bool = True
    is_cut_short: bool = False
    """The checkpoint stopped its recomputation within this call."""

    @property
    def call(self) -> Call | None:
        return self.first or self.again
