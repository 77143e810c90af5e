"""Catching a backward pass in the act of reading values that changed since they were saved."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwatch.record import contents, internals, memories, reads, stacks
from gradwatch.record.graph import record_of
from gradwatch.trace.frames import instruction_key, line_key
from gradwatch.trace.model import Keeping, Memory, Node, Save, Trouble, Verdict

if TYPE_CHECKING:
    from gradwatch.record.backward import Run


def _is_changed(save: Save) -> bool:
    if save.unread or not save.hits:
        return False
    changed = contents.has_changed(save)
    return any(hit.changed is not False for hit in save.hits) if changed is None else changed


def _is_refused(save: Save) -> bool:
    """PyTorch will raise for this one, so it is no silent bug."""
    if save.counter is None:
        return any(hit.bumped for hit in save.hits)
    return internals.version(save.counter) != save.version


def _running() -> Node | None:
    return record_of(internals.running_node())


class SilentReads:
    """Only nodes that a write has reached get a hook, so a healthy pass runs with none."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.ledger = run.state.ledger
        self.reached: dict[Node, int] = {}
        """When the engine came to each hooked node."""
        self.tainted: dict[Memory, Save] = {}
        """Changed memory that Python code may read again in this pass, and all made from it."""
        self.call_taint: Save | None = None
        self.recomputed: list[Save] = []
        self._changed: set[Save] = set()
        self._hooks: dict[Node | Save, RemovableHandle] = {}
        self._reported: set[object] = set()

    def suspect(self, saves: list[Save]) -> None:
        for save in saves:
            node = self.ledger.live.get(save)
            if node is None or node not in self.run.executing:
                continue
            if save.keeping in (Keeping.REREAD, Keeping.STASHED):
                # A custom backward that updates what it keeps, such as a memory bank, means to.
                is_own = save.keeping is Keeping.STASHED and node is _running()
                if not is_own and _is_changed(save):
                    self._taint(save)
            elif node not in self._hooks:
                hook = partial(self._reach, node)
                self._hooks[node] = self.run.real[node].register_prehook(hook)

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        self.ledger.release(self.recomputed, Verdict.BACKWARD_DONE)

    def _reach(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        with self.run.state.guarded():
            self.reached[node] = next(stacks.clock)
            checked = [save for save in node.saves if save.keeping is Keeping.CHECKED]
            if all(grad is None for grad in grads) or self._will_raise(node, checked):
                return
            guessed = [save for save in node.saves if save.keeping is Keeping.GUESSED]
            for save in checked + [save for save in guessed if not _is_refused(save)]:
                if not _is_changed(save):
                    continue
                if not reads.asks_for_saved_tensors(self.run.real[node]):
                    self._taint(save)  # code that it calls may yet use it
                elif reads.depends_on(self.run.real[node], grads, save):
                    self._report(save, node)

    def _will_raise(self, node: Node, checked: list[Save]) -> bool:
        """A bump is only inferred where there is no counter, and `torch.func` does not check it."""
        refused = list(filter(_is_refused, checked))
        if not refused or any(save.counter is not None for save in refused):
            return bool(refused)
        return any(internals.refusals(self.run.real[node]))

    def unpacked(self, save: Save, memory: Memory | None) -> None:
        """The user's unpack hook gave backward a tensor on `memory`."""
        if memory is save.memory:
            if _is_changed(save):
                self._report(save, self.ledger.live.get(save))
            return
        for twin in self.recomputed if memory and memory.saves else ():
            if twin.memory is memory and _is_twin(twin, save) and _is_changed(twin):
                twin.slot = save.slot
                self._report(twin, self.ledger.live.get(save))

    def before_call(self, tensors: list[Tensor], targets: list[Tensor]) -> None:
        held = map(memories.known.get, internals.addresses(tensors))
        found = (self.tainted.get(memory) for memory in held if memory)
        self.call_taint = taint = next(filter(None, found), None)
        if taint is None or taint.keeping is Keeping.REREAD:
            return
        self.call_taint = None
        node = _running()
        for save in node.saves if node else ():
            if save.memory is not taint.memory or save not in self._changed:
                continue
            if save.memory.address not in internals.addresses(targets):
                self._report(save, node)
            elif save not in self._hooks:  # an update, as of a count, matters only if returned
                self._hooks[save] = internals.running_node().register_hook(
                    partial(self._returned, save, node)
                )

    def _returned(self, save: Save, node: Node | None, grads: tuple[Any, ...], _: Any) -> None:
        with self.run.state.guarded():
            if save.memory.address in internals.addresses(grads):
                self._report(save, node)

    def _taint(self, save: Save) -> None:
        self.tainted[save.memory] = save
        self._changed.add(save)

    def saved_again(self, save: Save) -> None:
        """A recomputation saved a tensor. It is wrong if it was made from changed values."""
        cause = self.tainted.get(save.memory)
        if cause is None and save.call and save.memory.address not in save.call.arguments:
            cause = self.call_taint
        if cause and cause.keeping is Keeping.REREAD:
            self._report(cause, self.ledger.live.get(cause))

    def _report(self, save: Save, node: Node | None) -> None:
        incident = self.ledger.incident(Trouble.SILENT, save, node)
        if node is None or not incident.writes:
            return
        # A checkpoint both rereads and saves a tensor: that is one bug.
        key = (line_key(save.call), save.memory, None if self.tainted else node)
        if key not in self._reported:
            self._reported.add(key)
            incident.backward = self.run.backward
            self.run.state.report(incident)
            self.run.alarmed = True


def _is_twin(recomputed: Save, original: Save) -> bool:
    one, other = recomputed.call, original.call
    if one is None or other is None or one.op != other.op:
        return False
    return instruction_key(one) == instruction_key(other)
