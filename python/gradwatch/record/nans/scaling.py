"""Whether a GradScaler expects the gradients of a pass to overflow, and then skips the step."""

from functools import cached_property
from itertools import chain

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls.entries import ENTRY
from gradwatch.record.nans import gradients, overflows, values
from gradwatch.record.torch import after_node, tensors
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
    """That of one pass. It may go on with scaled gradients, as under a cached contrastive loss."""

    def __init__(
        self,
        reals: list[RealNode],
        given: list[Tensor],
        handles: list[after_node.Handle],
        outer: "Scaling | None",
    ) -> None:
        self._reals, self._outer = reals, outer
        entries = filter(None, (real.metadata.get(ENTRY) for real in reals[:NODES_ON_TOP]))
        read = chain(tensors.tensor_addresses(given), *(one.call.arguments for one in entries))
        self._goes_on = overflows.may_overflow is not None and gradients.are_among(read)
        if top := next(filter(_scales, reals[:NODES_ON_TOP]), None):
            handles.append(after_node.register(top, _note_scale))

    @cached_property
    def is_on(self) -> bool:
        return self._outer.is_on if self._outer else self._goes_on or any(map(_scales, self._reals))

    @property
    def may_overflow(self) -> bool:
        return self.is_on and overflows.may_overflow is not False
