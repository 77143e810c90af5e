"""Saves made under the user's saved-tensor hooks, where PyTorch checks no version.

gradwatch never installs such hooks of its own, since they erase the error. It only wraps the
user's, for the length of one call, to learn what is packed and what backward gets back.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwatch.record import internals, memories
from gradwatch.record.state import Checkpoint, State
from gradwatch.trace.model import Call, Keeping, Save, Verdict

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
        if isinstance(enclosing := getattr(hooks[0], "__self__", None), Packer):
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
            vars(pack)[_CHECKPOINT_KEY] = Checkpoint(self.state.ledger, self.call.time)
        found: Checkpoint = vars(pack)[_CHECKPOINT_KEY]
        return found

    def pack(self, tensor: Tensor) -> Packed:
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
