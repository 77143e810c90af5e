"""Catching a backward pass in the act of reading values that changed since they were saved."""

from functools import partial
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import stacks, storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.passes import judging
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.passes.taint import Taint
from gradwatch.record.recomputed.trail import TRAIL
from gradwatch.record.saves import alarms, attention, graph, live, polling, rescue, waiting
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.silent import trial
from gradwatch.record.torch import after_node, nodes, tensors
from gradwatch.record.torch.nodes import Gradients, RealNode
from gradwatch.trace.frames import all_frames, line_key
from gradwatch.trace.harm import Harm, Unmeasured
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import (
    ACCUMULATE_OP,
    UNKNOWN_OP,
    Call,
    IncidentKind,
    KeptAs,
    KnownBy,
    Node,
    Save,
)


def _safe_hook(work: Any, *args: Any) -> Any:
    return partial(watches.safely, work, *args)


def _running() -> Node | None:
    return graph.record_of(nodes.running_node())


def is_own_update(one: LiveSave) -> bool:
    """A custom backward that updates what it keeps, such as a bank, means to. A hook may not."""
    if one.save.kept_as is not KeptAs.STASHED or not one.save.hits:
        return False
    own, call = nodes.custom_backward_code(nodes.running_node()), one.save.hits[-1].write.call
    return any(code is own for code, _ in all_frames(call.frames, call.scope))


def _own_updates(node: Node, storage: Storage) -> list[LiveSave]:
    """What it keeps on `ctx` may also be a module's buffer, which is a second save."""
    return [one for one in live.of(node) if one.storage is storage and is_own_update(one)]


def _is_told_as_error(one: LiveSave, checked: list[LiveSave]) -> bool:
    """cuDNN saves an RNN's weights twice: one by one, and as a whole with a counter of its own."""
    refused = (other for other in checked if other.storage is one.storage and other.is_stale)
    parts = (other for other in refused if other is not one and one.overlaps(other.save.region))
    told = {hit.write.call for part in parts for hit in part.save.hits}
    return bool(told) and told.issuperset(hit.write.call for hit in one.save.hits)


def _may_be_refilled(one: LiveSave) -> bool:
    """Through the storage itself, which no call shows."""
    return one.save.kept_as is KeptAs.CHECKED and one.save.was_emptied and not one.save.hits


class StaleReads:
    """Only nodes that a write has reached get a hook, so a healthy pass runs with none."""

    def __init__(self, examined: ExaminedPass) -> None:
        self.examined = examined
        self.alarmed = False
        self.reached: dict[Node, int] = {}
        """When the engine came to each hooked node."""
        self.taint = Taint()
        self._recomputed: list[LiveSave] = []
        self._wrongly_recomputed: dict[Storage | None, LiveSave] = {}
        """With the changed input behind each. It does harm only if a node asks for it."""
        self._rescued: list[LiveSave] = []
        self._read_changed: dict[Node, list[LiveSave]] = {}
        """For each node with a hook after it, the changed saves that it has read."""
        self.unpacked_before: dict[Packed, Tensor] = {}
        """What the user's hooks gave the running node, for its trial to read again."""
        self.is_on_trial = False
        self._hooks: dict[object, after_node.Handle] = {}
        self._reported: set[tuple[Storage, object]] = set()

    def begin(self) -> None:
        self.examined.unfollowed.make_live()
        saves, call = self.examined.live_saves(), self.examined.backward.run.call
        polling.counters(call, saves)
        if polling.values(call, saves):
            attention.trace_for_longer()
        touched = list(filter(live.touched.has, saves))
        for one in touched:
            if one.waiting_since:
                waiting.account_for(one, call)
        for one in saves if watches.options.values else ():
            one.note_read()
        self.suspect([one for one in touched if one.save.hits or _may_be_refilled(one)])
        if live.on_gradients and rescue.is_wanted():
            self._copy_saved_gradients()

    def _copy_saved_gradients(self) -> None:
        """The engine adds to a `.grad` with no call, whichever graph has saved it."""
        for one in live.on_gradients.members():
            one.keep_copy()
            if one.node and one.node in self.examined.executing:
                self._hook_before(one.node)

    def suspect(self, saves: list[LiveSave]) -> None:
        for one in saves:
            node, kept_as = one.node, one.save.kept_as
            if node is None or node not in self.examined.executing:
                continue
            if kept_as in (KeptAs.REREAD, KeptAs.STASHED):
                is_own = node is _running() and _own_updates(node, one.storage)
                if not is_own and one.is_spoiled():
                    self.taint.add(one, judging.is_excused(one))
                    self._check_results(one, node)
            else:
                self._hook_before(node)
            if kept_as in (KeptAs.HOOKED, KeptAs.STASHED):
                self._hook_after(node)

    def guard(self, saves: list[LiveSave]) -> None:
        """Code that the pass runs may change these from now on, and they would not meet it."""
        for one in saves:
            if one.node in self.examined.executing and one.node:
                self._hook_before(one.node)

    def _hook_before(self, node: Node) -> None:
        if (key := (node, "before")) not in self._hooks:
            hook = _safe_hook(self._reach, node)
            self._hooks[key] = self.examined.real[node].register_prehook(hook)

    def _hook_after(self, node: Node) -> None:
        """What it reads shows only as it runs, and it can be tried only when it is done."""
        if node not in self._read_changed and node is not _running():
            self._read_changed[node] = []
            hook = _safe_hook(self._leave, node)
            self._hooks[node, "after"] = after_node.register(self.examined.real[node], hook)

    def _check_results(self, one: LiveSave, node: Node) -> None:
        """A custom backward may use what its forward read from outside, and save nothing again."""
        real = self.examined.real[node]
        if not (forward := real.metadata.get(TRAIL)):
            return
        # If the forward pass updated it, the new values may be the ones that it went on with.
        is_by_forward = one.save.hits[0].write.call.time <= forward.ended
        kept = {other.save.kept_as for other in live.of(node) if other.storage is one.storage}
        if kept == {KeptAs.REREAD} and not is_by_forward:
            self._report_if_returned(one, node, real)

    def close(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
        for node, saves in self._read_changed.items():  # it raised
            for one in saves:
                self._report(one, node)
        for one in self._rescued:
            one.is_rescued = False
        for one in self._recomputed:
            one.release()
        self.unpacked_before.clear()

    def _reach(self, node: Node, grads: Gradients) -> None:
        self.reached[node] = next(watches.clock)
        saves, real = live.of(node), self.examined.real[node]
        keeps_going = rescue.is_wanted()
        if keeps_going and live.on_gradients:
            summed = filter(live.on_gradients.has, saves)
            polling.counters(self.examined.backward.run.call, summed, KnownBy.CALL, ACCUMULATE_OP)
        if live.exposed:
            self.suspect(polling.values(self._now(), saves))
        for one in saves:
            if one.waiting_since > self.examined.backward.run.call.time:
                waiting.account_for(one, self._now())
            if _may_be_refilled(one) and one.has_changed():
                polling.add_change(one, self._now(), KnownBy.WINDOW)
            one.note_read()
        checked = [one for one in saves if one.save.kept_as is KeptAs.CHECKED]
        if self._will_raise(node, checked) and not (keeps_going and self._rescue(node, checked)):
            return
        if all(grad is None for grad in grads):
            return
        guessed = [one for one in saves if one.save.kept_as is KeptAs.GUESSED and not one.is_stale]
        changed = [one for one in checked + guessed if not one.is_rescued and one.is_spoiled()]
        harms = {}
        if trial.asks_for_saved_tensors(real):
            suspects = [one for one in changed if not one.has_same_signs()]
            harms = self._judge(node, grads, suspects, has_run=False)
        else:
            for one in changed:
                self.taint.add(one)  # code that it calls may yet use it
        for one in changed if keeps_going else ():
            if rescue.give_copy(one, real):
                self._rescued.append(one)
        for one, harm in harms.items():
            if not (one.is_rescued and _is_told_as_error(one, checked)):
                self._report(one, node, harm)

    @staticmethod
    def _now() -> Call:
        call = stacks.capture(UNKNOWN_OP)
        call.in_backward = True
        return call

    def _will_raise(self, node: Node, checked: list[LiveSave]) -> bool:
        """A bump is only inferred where there is no counter, and `torch.func` does not check it."""
        refused = [one for one in checked if one.is_stale]
        if not refused or any(one.counter is not None for one in refused):
            return bool(refused)
        return any(nodes.unpacking_errors(self.examined.real[node]))

    def _rescue(self, node: Node, checked: list[LiveSave]) -> bool:
        """All of a node's stale saves or none, so that PyTorch's error tells of each."""
        refused, real = [one for one in checked if one.is_stale], self.examined.real[node]
        polling.counters(self.examined.backward.run.call, refused)
        self._rescued += refused
        if not all(rescue.give_copy(one, real) for one in refused):
            for one in refused:
                one.is_rescued = False
            return False
        # PyTorch's error would not tell a layer's bias from its weight, and the weight matters.
        for one in sorted(refused, key=lambda one: one.save.slot == "bias"):
            self._tell(one.incident(IncidentKind.VERSION, node), one)
        return True

    def _judge(
        self,
        node: Node,
        grads: Gradients,
        saves: list[LiveSave],
        has_run: bool,
    ) -> dict[LiveSave, Harm]:
        real, time = self.examined.real[node], self.examined.backward.run.call.time
        try:
            self.is_on_trial = True
            may_vary = self.examined.varies_its_gradient
            return judging.judge(node, real, grads, saves, time, may_vary, has_run)
        finally:
            self.is_on_trial = False

    def _leave(self, node: Node, _: Gradients, grads: Gradients) -> None:
        saves, self._read_changed[node] = self._read_changed[node], []
        for one, harm in self._judge(node, grads, saves, has_run=True).items():
            self._report(one, node, harm)
        self.unpacked_before.clear()

    def unpacked(self, packed: Packed, tensor: Tensor) -> Tensor | None:
        """The user's unpack hook gave backward this tensor. Returns one to use in its place."""
        storage = storages.known.get(tensors.address(tensor))
        if cause := self._wrongly_recomputed.get(storage):
            self._report(cause, cause.node)
        if (one := packed.live) is None:
            return None
        if _running() in self._read_changed:
            self.unpacked_before[packed] = tensor
        if storage is one.storage:
            found = [one]
        else:
            candidates = live.on(storage) + live.waiting_on(storage)
            found = [twin for twin in candidates if _is_twin(twin.save, one.save)]
        rescued = None
        for stale in filter(LiveSave.is_spoiled, found):
            stale.save.slot = one.save.slot
            stale.note_read()
            if stale.copy and stale.save.region == tensors.region(tensor) and rescue.is_wanted():
                stale.is_rescued, rescued = True, rescue.old_values(stale, tensor)
                self._rescued.append(stale)
            self._found(stale, one.node)
        return rescued

    def _found(self, one: LiveSave, node: Node | None) -> None:
        if node is None or node not in self._read_changed or node is not _running():
            self._report(one, node)
        elif one not in self._read_changed[node]:
            self._read_changed[node].append(one)

    def before_call(
        self, read: list[Tensor], targets: list[Tensor], rereads: list[LiveSave]
    ) -> None:
        changed = self.taint.before_call(read, rereads)
        if changed is None or (node := _running()) is None:
            return
        updated = _own_updates(node, changed)
        for one in updated or live.of(node):
            # A recomputation may have refilled it.
            if one.storage is changed and one in self.taint.saves and one.is_spoiled():
                # The read may serve only an update, as of a count or a bank.
                if updated or changed.address in tensors.addresses(targets):
                    self._report_if_returned(one, node, nodes.running_node())
                else:
                    self._found(one, node)

    def after_call(self, made: list[Tensor], new_nodes: list[Node]) -> None:
        self.taint.after_call(made)
        for one in (one for node in new_nodes for one in live.of(node)):
            if one.save.kept_as in (KeptAs.CHECKED, KeptAs.GUESSED) and not one.save.unread:
                self.saved_again(one)

    def _report_if_returned(self, one: LiveSave, node: Node, real: RealNode) -> None:
        def check(made: Gradients, _: Gradients) -> None:
            if self.taint.has_reached(made, one.storage):
                self._report(one, node)

        if one not in self._hooks:
            self._hooks[one] = after_node.register(real, _safe_hook(check))

    def keep_recomputed(self, one: LiveSave) -> None:
        """Its own node dies before the node of the forward pass comes to read it."""
        self._recomputed.append(one)
        if cause := self.taint.reread_behind(one):
            self._wrongly_recomputed[one.storage] = cause

    def saved_again(self, one: LiveSave) -> None:
        """A recomputation saved a tensor. It is wrong if it was made from changed values."""
        if cause := self.taint.reread_behind(one):
            self._report(cause, cause.node)

    def used_as_written(self, saves: list[LiveSave]) -> None:
        """A recomputed call wrote to these, and made what it saves from their new values."""
        for one in saves:
            if one.save.kept_as is KeptAs.REREAD and one.is_spoiled():
                self._report(one, one.node)

    def _report(self, one: LiveSave, node: Node | None, harm: Harm | None = None) -> None:
        incident = one.incident(IncidentKind.SILENT, node)
        line = line_key(one.save.call)
        # A checkpoint both rereads and saves a tensor: that is one bug.
        place = None if self._is_reread_too(one, node) else line
        reader = None if self.taint.causes and not (harm and place) else node
        writers = frozenset(line_key(write.call) for write in incident.writes)
        key = one.storage, (place, reader, writers, one.is_rescued)
        if node and incident.writes and key not in self._reported:
            self._reported.add(key)
            is_reread = one.save.kept_as is KeptAs.REREAD
            why = Unmeasured.UNREPEATABLE if is_reread else None
            incident.harm = harm or judging.unmeasured(one, node, why)
            if incident.harm.unmeasured is Unmeasured.UNANNOUNCED and not one.copy:
                live.copy_from_now_on(line)
            self._tell(incident, one)

    def _is_reread_too(self, one: LiveSave, node: Node | None) -> bool:
        rereads = [other for other in self.taint.saves if other.save.kept_as is KeptAs.REREAD]
        is_hooked = one.save.kept_as is KeptAs.HOOKED
        return any(
            other.storage is one.storage and (is_hooked or other.node is node) for other in rereads
        )

    def has_reported(self, address: int) -> bool:
        return any(storage.address == address for storage, _ in self._reported)

    def _tell(self, incident: Incident, one: LiveSave) -> None:
        incident.backward, incident.rescued = self.examined.backward, one.is_rescued
        self.alarmed |= alarms.report(incident)


def _is_twin(recomputed: Save, original: Save) -> bool:
    one, other = recomputed.call, original.call
    if one is None or other is None or one.op != other.op or not one.in_backward:
        return False
    # Not the user's line: for a checkpoint of PyTorch's own modules, that is another each time.
    return recomputed.kept_as is KeptAs.HOOKED and one.frames[:1] == other.frames[:1]
