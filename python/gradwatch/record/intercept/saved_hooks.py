"""Saves made under the user's saved-tensor hooks, where PyTorch checks no version.

gradwatch never installs such hooks of its own, since they erase the error. It only wraps the
user's, for the length of one call, to learn what is packed and what backward gets back.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor, nn

from gradwatch.record import watches
from gradwatch.record.passes import running
from gradwatch.record.recomputed.first_run import Dropped
from gradwatch.record.saves import live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import checkpointing, nodes, tensors
from gradwatch.trace.model import Call, KeptAs

Hook = Callable[[Any], Any]
_PLAIN_TYPES = (Tensor, nn.Parameter)


class Packer:
    """The user's hooks, wrapped for one call."""

    def __init__(
        self,
        hooks: tuple[Hook, Hook],
        call: Call,
        recomputes: bool,
        dropped: dict[int, list[Dropped]] | None = None,
    ) -> None:
        """With `dropped`, a checkpoint's saves are only noted there, which is much cheaper."""
        self.hooks = hooks
        self._call = call
        self._recomputes = recomputes
        self._dropped = dropped
        self.saves: list[tuple[int, ref[LiveSave]]] = []
        """Each with the sequence number of the node that was being built."""
        self.packed: list[Tensor] | None = None
        """Made a list by whoever wants the tensors, and takes them when the call ends."""

    def __getattr__(self, name: str) -> Any:
        """It stands in for the pack hook, on which checkpointing keeps marks of its own."""
        return getattr(self.hooks[0], name)

    def __call__(self, tensor: Tensor) -> Packed:
        if self.packed is not None:
            self.packed.append(tensor)
        if self._dropped is None or type(tensor) not in _PLAIN_TYPES:
            return Packed(watches.safely(self._note, tensor), self.hooks[0](tensor))
        packed = Packed(None, self.hooks[0](tensor))
        number, state = nodes.next_sequence_number() - 1, tensors.state(tensor)
        note = Dropped(ref(packed), self._call, self.saves, number, state)
        self._dropped.setdefault(tensors.address(tensor), []).append(note)
        return packed

    def _note(self, tensor: Tensor) -> LiveSave | None:
        # What a checkpoint packs it drops, and only calls that are seen can write to it meanwhile.
        is_dropped = checkpointing.is_forward_pack(self.hooks[0])
        one = live.begin("tensor", tensor, self._call, KeptAs.HOOKED, counter=not is_dropped)
        run = running.current() if self._call.in_backward else None
        if run and run.reads:
            run.reads.saved_again(one)
            if self._recomputes:
                run.reads.keep_recomputed(one)
        return None if self._recomputes else self._list(one)

    def _list(self, one: LiveSave) -> LiveSave:
        self.saves.append((nodes.next_sequence_number() - 1, ref(one)))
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


def users_own(hooks: tuple[Hook, Hook]) -> tuple[Hook, Hook]:
    """They may be wrapped already, for an enclosing call."""
    return hooks[0].hooks if isinstance(hooks[0], Packer) else hooks
