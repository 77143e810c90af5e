"""What a call took from a tensor that its checkpointed function fills only in part.

No write tells whether the recomputation will find the same there, since it fills its part again.
"""

from torch import Tensor

from gradwatch.record.calls.storages import Storage
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import tensors


class Takings:
    def __init__(
        self, storage: Storage, is_lookup: bool, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        self.storage, self._is_lookup = storage, is_lookup
        self._fingerprints = [
            fingerprints.take(tensors.storage(one), tensors.region(one))
            for one in self._among(operands, results)
        ]

    def _among(self, operands: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        if self._is_lookup:
            return results
        return [one for one in operands if tensors.address(one) == self.storage.address]

    def differ(self, operands: list[Tensor], results: list[Tensor]) -> bool:
        """From those of the call's repeat, which has no results if it was stopped early."""
        pairs = zip(self._fingerprints, self._among(operands, results), strict=False)
        return any(
            fingerprints.differs(then, tensors.storage(now), tensors.region(now))
            for then, now in pairs
        )
