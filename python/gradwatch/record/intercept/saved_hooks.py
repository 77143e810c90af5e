"""Saves made under the user's saved-tensor hooks, where PyTorch checks no version.

gradwatch never installs such hooks of its own, since they erase the error. It only wraps the
user's, for the length of one call, to learn what is packed and what backward gets back.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.passes import running
from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import checkpointing, nodes
from gradwatch.trace.model import Call, KeptAs

Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]


class Packer:
    """The user's hooks, wrapped for one call."""

    packed: list[Tensor] | None = None
    """Made a list by whoever wants the tensors, and takes them when the call ends."""

    def __init__(self, hooks: Hooks, call: Call, checkpoint: FirstRun | None = None) -> None:
        """`checkpoint` is the one whose hooks these are, in its forward pass."""
        self.hooks, self._call, self._checkpoint = hooks, call, checkpoint
        self.saves: list[tuple[int, ref[LiveSave]]] = []
        """Each with the sequence number of the node that was being built."""

    def __getattr__(self, name: str) -> Any:
        """It stands in for the pack hook, on which checkpointing keeps marks of its own."""
        return getattr(self.hooks[0], name)

    def __call__(self, tensor: Tensor) -> Packed:
        if self.packed is not None:
            self.packed.append(tensor)
        return Packed(watches.safely(self._note, tensor), self.hooks[0](tensor))

    def _note(self, tensor: Tensor) -> LiveSave | None:
        if checkpoint := self._checkpoint:
            checkpoint.has_live_packs = True
            checkpoint.packed_by.append(self._call)
        # What a checkpoint packs it drops, and only calls that are seen can write to it meanwhile.
        one = live.begin("tensor", tensor, self._call, KeptAs.HOOKED, counter=not checkpoint)
        run = running.current() if self._call.in_backward else None
        recomputes = run is not None and checkpointing.is_recomputation_pack(self.hooks[0])
        if run and run.reads:
            (run.reads.keep_recomputed if recomputes else run.reads.saved_again)(one)
        return None if recomputes else self._list(one)

    def _list(self, one: LiveSave) -> LiveSave:
        self.saves.append((nodes.next_sequence_number() - 1, ref(one)))
        return one

    def unpack(self, packed: Packed) -> Any:
        if live.touched and (reads := running.current_reads()) and reads.is_on_trial:
            return reads.unpacked_before[packed]  # the user's hook must not run once more
        tensor = self.hooks[1](packed.payload)  # a recomputation may make the first write
        if live.touched and (reads := running.current_reads()) and isinstance(tensor, Tensor):
            rescued = watches.safely(reads.unpacked, packed, tensor)
            return tensor if rescued is None else rescued
        return tensor


class Dropper(Packer):
    """A checkpoint keeps nothing of what it packs, so a note will do until something writes."""

    _checkpoint: FirstRun

    def __call__(self, tensor: Tensor) -> Packed:
        if (found := checkpointing.address_and_state(tensor)) is None:
            return super().__call__(tensor)
        packed = Packed(None, self.hooks[0](tensor))
        note = ref(packed), self._call, self.saves, nodes.next_sequence_number() - 1, found[1]
        self._checkpoint.packed_by.append(self._call)
        self._checkpoint.dropped.setdefault(found[0], []).append(note)
        return packed
