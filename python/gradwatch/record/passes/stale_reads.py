"""Catching a backward pass in the act of reading values that changed since they were saved."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.saves import alarms, attention, graph, live, polling
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.silent import trial
from gradwatch.record.torch import nodes, tensors
from gradwatch.trace.frames import instruction_key, line_key
from gradwatch.trace.model import IncidentKind, KeptAs, Node, Save


def _is_changed(one: LiveSave) -> bool:
    hits = one.save.hits
    if one.save.unread or not hits:
        return False
    changed = one.has_changed()
    return any(hit.changed is not False for hit in hits) if changed is None else changed


def _is_refused(one: LiveSave) -> bool:
    """PyTorch will raise for this one, so it is no silent bug."""
    return one.version != one.save.version


def _safe_hook(work: Any, *args: Any) -> Any:
    return partial(watches.safely, work, *args)


def _running() -> Node | None:
    return graph.record_of(nodes.running_node())


class StaleReads:
    """Only nodes that a write has reached get a hook, so a healthy pass runs with none."""

    def __init__(self, examined: ExaminedPass) -> None:
        self.examined = examined
        self.alarmed = False
        self.reached: dict[Node, int] = {}
        """When the engine came to each hooked node."""
        self.tainted: dict[Storage, LiveSave] = {}
        """Changed memory that Python code may read again in this pass, and all made from it."""
        self._call_taint: LiveSave | None = None
        self._recomputed: list[LiveSave] = []
        self._changed: set[LiveSave] = set()
        self._hooks: dict[Node | LiveSave, RemovableHandle] = {}
        self._reported: set[object] = set()

    def begin(self) -> None:
        saves, call = self.examined.live_saves(), self.examined.backward.run.call
        polling.counters(call, saves)
        if polling.values(call, saves):
            attention.trace_for_longer()
        touched = list(filter(live.touched.has, saves))
        for one in touched:
            if one.waiting_since:
                polling.account_for_waiting(one, call)
        for one in saves if watches.options.values else ():
            one.note_read()
        self.suspect([one for one in touched if one.save.hits])

    def suspect(self, saves: list[LiveSave]) -> None:
        for one in saves:
            node, kept_as = one.node, one.save.kept_as
            if node is None or node not in self.examined.executing:
                continue
            if kept_as in (KeptAs.REREAD, KeptAs.STASHED):
                # A custom backward that updates what it keeps, such as a memory bank, means to.
                is_own = kept_as is KeptAs.STASHED and node is _running()
                if not is_own and _is_changed(one):
                    self._taint(one)
            elif node not in self._hooks:
                hook = _safe_hook(self._reach, node)
                self._hooks[node] = self.examined.real[node].register_prehook(hook)

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        for one in self._recomputed:
            one.release()

    def _reach(self, node: Node, grads: tuple[Tensor | None, ...]) -> None:
        self.reached[node] = next(watches.clock)
        saves, real = live.of(node), self.examined.real[node]
        for one in saves:
            one.note_read()
        checked = [one for one in saves if one.save.kept_as is KeptAs.CHECKED]
        if all(grad is None for grad in grads) or self._will_raise(node, checked):
            return
        guessed = [one for one in saves if one.save.kept_as is KeptAs.GUESSED]
        for one in filter(_is_changed, checked + [one for one in guessed if not _is_refused(one)]):
            if not trial.asks_for_saved_tensors(real):
                self._taint(one)  # code that it calls may yet use it
            elif not one.has_same_signs() and trial.depends_on(real, grads, one.save):
                self._report(one, node)

    def _will_raise(self, node: Node, checked: list[LiveSave]) -> bool:
        """A bump is only inferred where there is no counter, and `torch.func` does not check it."""
        refused = list(filter(_is_refused, checked))
        if not refused or any(one.counter is not None for one in refused):
            return bool(refused)
        return any(nodes.unpacking_errors(self.examined.real[node]))

    def unpacked(self, one: LiveSave, storage: Storage | None) -> None:
        """The user's unpack hook gave backward a tensor on this storage."""
        if storage is one.storage:
            if _is_changed(one):
                one.note_read()
                self._report(one, one.node)
            return
        for twin in live.on(storage) + (
            storage.waiting.members() if storage and storage.waiting else []
        ):
            if _is_twin(twin.save, one.save) and _is_changed(twin):
                twin.save.slot = one.save.slot
                self._report(twin, one.node)

    def before_call(self, read: list[Tensor], targets: list[Tensor]) -> None:
        held = filter(None, map(storages.known.get, tensors.addresses(read)))
        self._call_taint = taint = next(filter(None, map(self.tainted.get, held)), None)
        if taint is None or taint.save.kept_as is KeptAs.REREAD:
            return
        self._call_taint = None
        node = _running()
        for one in live.of(node) if node else ():
            if one.storage is not taint.storage or one not in self._changed:
                continue
            if one.storage.address not in tensors.addresses(targets):
                self._report(one, node)
            elif one not in self._hooks:  # an update, as of a count, matters only if returned
                hook = _safe_hook(self._returned, one, node)
                self._hooks[one] = nodes.running_node().register_hook(hook)

    def after_call(self, made: list[Tensor], new_nodes: list[Node]) -> None:
        if taint := self._call_taint:
            for tensor in made:
                self.tainted.setdefault(storages.of(tensor), taint)
        for one in (one for node in new_nodes for one in live.of(node)):
            if one.save.kept_as is KeptAs.CHECKED and not one.save.unread:
                self.saved_again(one)

    def _returned(self, one: LiveSave, node: Node | None, grads: tuple[Any, ...], _: Any) -> None:
        if one.storage.address in tensors.addresses(grads):
            self._report(one, node)

    def _taint(self, one: LiveSave) -> None:
        self.tainted[one.storage] = one
        self._changed.add(one)

    def keep_recomputed(self, one: LiveSave) -> None:
        """Its own node dies before the node of the forward pass comes to read it."""
        self._recomputed.append(one)

    def saved_again(self, one: LiveSave) -> None:
        """A recomputation saved a tensor. It is wrong if it was made from changed values."""
        cause, call = self.tainted.get(one.storage), one.save.call
        if cause is None and call and one.storage.address not in call.arguments:
            cause = self._call_taint
        if cause and cause.save.kept_as is KeptAs.REREAD:
            self._report(cause, cause.node)

    def _report(self, one: LiveSave, node: Node | None) -> None:
        incident = one.incident(IncidentKind.SILENT, node)
        # A checkpoint both rereads and saves a tensor: that is one bug.
        key = (line_key(one.save.call), one.storage, None if self.tainted else node)
        if node and incident.writes and key not in self._reported:
            self._reported.add(key)
            incident.backward = self.examined.backward
            alarms.report(incident)
            self.alarmed = True


def _is_twin(recomputed: Save, original: Save) -> bool:
    one, other = recomputed.call, original.call
    if one is None or other is None or one.op != other.op or not one.in_backward:
        return False
    return recomputed.kept_as is KeptAs.HOOKED and instruction_key(one) == instruction_key(other)
