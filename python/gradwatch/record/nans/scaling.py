"""Whether a GradScaler expects the gradients of a pass to overflow, and then skips the step."""

from functools import cached_property
from typing import Any

from torch import Tensor

from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.nans import overflows
from gradwatch.record.torch import after_node, tensors
from gradwatch.record.torch.nodes import Gradients, RealNode

LEAST_SCALE = 2.0**-10
"""A scaler that has come down to this is not up against an overflow."""
NODES_ON_TOP = 8
"""The scaled loss is among them."""


def _scales(real: RealNode) -> bool:
    entry = real.metadata.get(ENTRY)
    return entry is not None and overflows.is_by_scaler(entry.call)


class Scaling:
    """That of one pass."""

    _ratio: tuple[Tensor | None, Tensor | None] = (None, None)
    """The scale, as the gradients below and above the scaled loss."""
    _goes_on = False

    def __init__(
        self, reals: list[RealNode], handles: list[after_node.Handle], outer: "Scaling | None"
    ) -> None:
        self._reals, self._outer = reals, outer
        if top := next(filter(_scales, reals[:NODES_ON_TOP]), None):
            handles.append(after_node.register(top, self._note_scale))

    def _note_scale(self, made: Gradients, given: Gradients) -> None:
        self._ratio = made[0], given[0]

    def note_given(self, gradients: Any) -> None:
        """A pass may be handed the gradients of a scaled one."""
        self._goes_on = bool(overflows.round_of(tensors.among(gradients or ())))

    @cached_property
    def is_on(self) -> bool:
        return self._outer.is_on if self._outer else self._goes_on or any(map(_scales, self._reals))

    @property
    def may_overflow(self) -> bool:
        if self._outer:
            return self._outer.may_overflow
        below, above = self._ratio
        if below is None or above is None:
            return self.is_on
        return self.is_on and not below.abs().max() < LEAST_SCALE * above.abs().max()
