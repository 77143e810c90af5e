"""What a recomputed function puts into a tensor from outside before it reads it.

It will put that there again, so only a change to the rest of the tensor can do harm.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

from torch import Tensor

from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import ops, tensors
from gradwatch.trace.model import Call, Region


class Refills(NamedTuple):
    regions: frozenset[Region] = frozenset()
    scattering: frozenset[Hashable] = frozenset()
    """The expressions that write wherever an index or a mask says."""

    def after(self, call: Call, args: tuple[Any, ...], target: Tensor) -> Self:
        region = None if ops.writes_selected_parts(call.op) else tensors.region(target)
        if call.op == "__setitem__":
            region = tensors.indexed_region(target, args[1])
        if region is None:
            return self._replace(scattering=self.scattering | {_expression(call)})
        return self._replace(regions=self.regions | {region})

    def cover(self, region: Region) -> bool:
        return fingerprints.lies_within(region, self.regions)

    def undo(self, call: Call, region: Region | None) -> bool:
        """Whether a later write is one that the function repeats, or overwrites."""
        return _expression(call) in self.scattering or bool(region and self.cover(region))


def _expression(call: Call) -> Hashable:
    return call.op, call.frames[:1]
