"""Saves made under the user's saved-tensor hooks, where PyTorch checks no version.

gradwatch never installs such hooks of its own, since they erase the error. It only wraps the
user's, for the length of one call, to learn what is packed and what backward gets back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.passes import running
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import entrances, nodes
from gradwatch.trace.model import Call, KeptAs

Hook = Callable[[Any], Any]


class Packer:
    """The user's hooks, wrapped for one call."""

    def __init__(self, hooks: tuple[Hook, Hook], call: Call, recomputes: bool) -> None:
        self.hooks = hooks
        self._call = call
        self._recomputes = recomputes
        self._is_checkpoints = entrances.is_checkpoint_pack(hooks[0])
        self._saves: list[tuple[int, ref[LiveSave]]] = []

    @classmethod
    def around(
        cls, hooks: tuple[Hook, Hook], call: Call, run: running.RunningPass | None
    ) -> Packer | None:
        if isinstance(enclosing := hooks[0], Packer):
            hooks = enclosing.hooks
        recomputes = run is not None and entrances.is_recomputation_pack(hooks[0])
        # A recomputation repeats the forward pass, so if no write reached that, none will now.
        return None if run and recomputes and not run.reads else cls(hooks, call, recomputes)

    def __getattr__(self, name: str) -> Any:
        """It stands in for the pack hook, on which checkpointing keeps marks of its own."""
        return getattr(self.hooks[0], name)

    def take_saves(self) -> list[tuple[int, ref[LiveSave]]]:
        """Each with the sequence number of the node that was being built."""
        taken, self._saves = self._saves, []
        return taken

    def __call__(self, tensor: Tensor) -> Packed:
        return Packed(watches.safely(self._note, tensor), self.hooks[0](tensor))

    def _note(self, tensor: Tensor) -> LiveSave | None:
        # What a checkpoint packs it drops, and only calls that are seen can write to it meanwhile.
        is_dropped = self._is_checkpoints
        one = live.begin("tensor", tensor, self._call, KeptAs.HOOKED, counter=not is_dropped)
        run = running.current() if self._call.in_backward else None
        if run and run.reads:
            run.reads.saved_again(one)
            if self._recomputes:
                run.reads.keep_recomputed(one)
                return None
        return self._list(one)

    def _list(self, one: LiveSave) -> LiveSave:
        self._saves.append((nodes.next_sequence_number() - 1, ref(one)))
        return one

    def unpack(self, packed: Packed) -> Any:
        reads = run.reads if live.touched and (run := running.current()) else None
        if reads and reads.is_on_trial:
            return reads.unpacked_before[packed]  # the user's hook must not run once more
        tensor = self.hooks[1](packed.payload)
        if reads and isinstance(tensor, Tensor):
            rescued = watches.safely(reads.unpacked, packed, tensor)
            return tensor if rescued is None else rescued
        return tensor
