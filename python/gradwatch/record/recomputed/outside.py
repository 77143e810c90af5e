"""The tensors that a function reads from outside, with one record each from step to step."""

from collections.abc import Hashable

from torch import Tensor, nn

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.saves import live
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import tensors
from gradwatch.trace.differences import Operand

SMALL_BYTES = 1 << 16
_FEW = 1024

_known: dict[Hashable, "Outside"] = {}
_limit = _FEW


class Outside:
    """Two reads are of the same tensor if they have the same record. It keeps no data alive."""

    _fingerprint: fingerprints.Fingerprint | None = None
    _fingerprinted_in: object = None

    def __init__(self, tensor: Tensor, storage: Storage) -> None:
        self.storage, self.region = storage, tensors.region(tensor)
        self.extent = (storage.address, *fingerprints.footprint(self.region))
        """The same for a tensor, its `.data` and its transpose."""
        self.memory = storage.evidence(tensor)
        self.counter = tensors.counter_of(tensor)
        self.identity, self.requires_grad = tensors.identity(tensor), tensor.requires_grad
        whole = tensors.base(tensor)
        self.is_weight = isinstance(whole, nn.Parameter)
        self.is_trained = whole.is_leaf and whole.requires_grad
        self.is_small = fingerprints.byte_count(self.region) <= SMALL_BYTES
        self.born = storage.origin.time if storage.origin else 0

    @property
    def operand(self) -> Operand:
        return Operand(self.memory, self.region)

    def remember_values(self, version: int, may_hash: bool) -> None:
        """It may be gone by the time that another tensor is read in its place."""
        storage = self.storage
        state = version, storage.last_write, watches.all_seen_since
        if state != self._fingerprinted_in or storage.exported or live.all_are_exposed:
            self._fingerprinted_in = state if may_hash else None
            self._fingerprint = fingerprints.take(storage(), self.region) if may_hash else None

    def is_same_memory(self, other: "Outside") -> bool:
        return self.storage is other.storage and self.region == other.region

    def was_moved_to(self, other: "Outside") -> bool:
        """One weight on other memory, as after `.data =`. That is a write, and judged as one."""
        is_itself = self.is_weight and self.identity == other.identity
        return is_itself and self.storage is not other.storage

    def is_same_weight(self, other: "Outside") -> bool:
        return self.storage is other.storage or self.was_moved_to(other)

    def may_be_remade_as(self, other: "Outside") -> bool:
        """It is gone, as a sharded weight is between uses, and the other is no other layer's."""
        own, others = (one.owner for one in (self, other))
        return self.storage() is None and (own == others or None in (own, others))

    @property
    def owner(self) -> object:
        return (self.memory.owners or {}).get(self.region.offset)

    def differs_from(self, other: "Outside") -> bool | None:
        """Whether the other has other values than this had, or None if that cannot be told."""
        if (self.region.shape, self.region.dtype) != (other.region.shape, other.region.dtype):
            return True
        then = self._fingerprint or fingerprints.take(self.storage(), self.region)
        return fingerprints.differs(then, other.storage(), other.region)


def of(tensor: Tensor, address: int, since: int) -> Outside | None:
    """None for a tensor that was made since that time, or that has no memory to go by."""
    key: Hashable
    try:
        key = address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.requires_grad
        found = _known.get(key)
    except (RuntimeError, TypeError):  # not strided, or of a size that is no number
        key = address, tensor.requires_grad
        found = _known.get(key)
    if found is not None and found.storage() is not None:
        return found if found.born < since else None
    storage = storages.known.get(address) or storages.track(tensor, address)
    if not address or (storage.origin and storage.origin.time >= since):
        return None
    if len(_known) > _limit:
        _forget_the_dead()
    found = _known[key] = Outside(tensor, storage)
    return found


def _forget_the_dead() -> None:
    global _limit
    for key in [key for key, one in _known.items() if one.storage() is None]:
        del _known[key]
    _limit = 2 * len(_known) + _FEW
