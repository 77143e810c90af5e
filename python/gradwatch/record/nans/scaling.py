"""Whether a GradScaler expects the gradients of a pass to overflow, and then skips the step."""

from functools import cached_property

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.nans import overflows, values
from gradwatch.record.torch import after_node
from gradwatch.record.torch.nodes import Gradients, RealNode

LEAST_SCALE = 2.0**-10
"""A scaler that has come down to this is not up against an overflow."""
NODES_ON_TOP = 8
"""The scaled loss is among them."""


def _scales(real: RealNode) -> bool:
    entry = real.metadata.get(ENTRY)
    return entry is not None and overflows.is_by_scaler(entry.call)


def _note_scale(made: Gradients, given: Gradients) -> None:
    """It is the ratio of the gradients below and above the scaled loss."""
    below, above = made[0], given[0]
    if below is not None and above is not None and values.can_be_read():
        overflows.note_scaled_pass(not watches.safely(_is_too_small, below, above))


def _is_too_small(below: Tensor, above: Tensor) -> bool:
    return bool(below.abs().max() < LEAST_SCALE * above.abs().max())


class Scaling:
    """That of one pass.

    It lasts until the scaler's update, since other passes may go on with the scaled gradients, as
    those of the encoders do under a cached contrastive loss.
    """

    def __init__(
        self, reals: list[RealNode], handles: list[after_node.Handle], outer: "Scaling | None"
    ) -> None:
        self._reals, self._outer = reals, outer
        if top := next(filter(_scales, reals[:NODES_ON_TOP]), None):
            handles.append(after_node.register(top, _note_scale))

    @cached_property
    def is_on(self) -> bool:
        if self._outer:
            return self._outer.is_on
        return overflows.may_overflow is not None or any(map(_scales, self._reals))

    @property
    def may_overflow(self) -> bool:
        return self.is_on and overflows.may_overflow is not False
