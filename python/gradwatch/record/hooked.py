"""Saves made under the user's saved-tensor hooks, where PyTorch checks no version.

gradwatch never installs such hooks of its own, since they erase the error. It only wraps the
user's, for the length of one call, to learn what is packed and what backward gets back.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwatch.record import internals, memories, stacks
from gradwatch.record.state import Checkpoint, State
from gradwatch.trace.model import CHECKPOINT_OP, Call, Keeping, Save, Verdict

Hook = Callable[[Any], Any]
_CHECKPOINT_KEY = "gradwatch_checkpoint"


class Packed:
    """Lives exactly as long as PyTorch keeps the saved tensor."""

    __slots__ = ("payload", "save", "state")

    def __init__(self, state: State, save: Save | None) -> None:
        self.state = state
        self.save = save
        self.payload: Any = None

    def __del__(self) -> None:
        if self.save:
            self.state.ledger.release([self.save], Verdict.BACKWARD_DONE)


class Packer:
    """The user's hooks, wrapped for one call."""

    def __init__(self, state: State, call: Call, hooks: tuple[Hook, Hook]) -> None:
        if isinstance(enclosing := hooks[0], Packer):
            hooks = enclosing.hooks
        self.hooks: tuple[Hook, Hook] = hooks
        self.state = state
        self.call = call
        self.saves: list[tuple[int, Save]] = []
        """Each with the sequence number of the node that was being built."""

    def checkpoint(self) -> Checkpoint | None:
        pack = self.hooks[0]
        if not internals.is_checkpoint_pack(pack):
            return None
        if _CHECKPOINT_KEY not in vars(pack):
            vars(pack)[_CHECKPOINT_KEY] = self._open_checkpoint()
        found: Checkpoint = vars(pack)[_CHECKPOINT_KEY]
        return found

    def _open_checkpoint(self) -> Checkpoint:
        """A non-reentrant checkpoint has no node, yet checks the versions of its arguments."""
        checkpoint = Checkpoint(self.state.ledger, self.call.time)
        if found := internals.enclosing_checkpoint(sys._getframe(1)):
            call = stacks.capture(CHECKPOINT_OP, found[0])
            call.time, call.arguments = self.call.time - 1, internals.addresses(found[1])
            for tensor in (value for value in found[1] if isinstance(value, Tensor)):
                save = self.state.ledger.save("input", tensor, call, Keeping.GUESSED)
                save.unread = True
                checkpoint.unattached.append(save)
        return checkpoint

    def __getattr__(self, name: str) -> Any:
        """It stands in for the pack hook, on which checkpointing keeps marks of its own."""
        return getattr(self.hooks[0], name)

    def __call__(self, tensor: Tensor) -> Packed:
        state, save = self.state, None
        run = state.current_run()
        recomputing = run is not None and internals.is_recomputation_pack(self.hooks[0])
        with state.guarded():
            save = state.ledger.save("tensor", tensor, self.call, Keeping.HOOKED)
            if run:
                run.silent.saved_again(save)
            if run and recomputing:  # its node dies first, so the pass keeps it
                run.silent.recomputed.append(save)
            else:
                self.saves.append((internals.next_sequence_number() - 1, save))
        packed = Packed(state, None if recomputing else save)
        packed.payload = self.hooks[0](tensor)
        return packed

    def unpack(self, packed: Packed) -> Any:
        tensor = self.hooks[1](packed.payload)
        run = self.state.current_run()
        if run and packed.save and isinstance(tensor, Tensor) and self.state.ledger.touched:
            with self.state.guarded():
                run.silent.unpacked(packed.save, memories.known.get(internals.address(tensor)))
        return tensor
