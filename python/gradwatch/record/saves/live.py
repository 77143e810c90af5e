"""The saves that PyTorch still holds.

Each belongs to what holds its tensor: a node, a packed tensor or a checkpoint. Every list of them
is weak, so they end with their holder and no code has to run for that.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import Any
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.silent import copies, fingerprints, printing
from gradwatch.record.silent.copies import Copy
from gradwatch.record.torch import ops, tensors
from gradwatch.record.weak import WeakBag, forgetting
from gradwatch.trace.frames import instruction_key, line_key
from gradwatch.trace.harm import Unmeasured
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import (
    MOST_HITS,
    Call,
    Frames,
    Hit,
    IncidentKind,
    KeptAs,
    KnownBy,
    Node,
    Region,
    Save,
    Verdict,
    Write,
    blank,
)

_BACKWARD_DONE = Verdict.BACKWARD_DONE  # Python 3.11 is slow to find an enum's member
_counted_version = operator.attrgetter("counter._version")

SharedCopies = dict[tuple[Storage, Region], Copy | Unmeasured]
"""Saves of one region that are copied at one moment, as a recurrent weight's are, need one copy."""


class LiveSave:
    node: Node | None = None
    """None until its node is recorded."""
    counter: Tensor | None = None
    """An empty tensor that shares the version counter."""
    fingerprint: fingerprints.Fingerprint | None = None
    copy: Copy | None = None
    """Its values as they were saved."""
    why_uncopied = Unmeasured.UNANNOUNCED
    has_hooks = False
    """gradwatch's own, through which its node can be given the copy."""
    is_rescued = False
    """The running pass reads the copy."""
    writes_met = 0
    met_at = waiting_since = 0
    """The times of the last write that it met, and of the one after which it began to wait."""
    restored_at = 0
    """The time of the last write that left it with the values that were saved."""
    idle_places: frozenset[Hashable] = frozenset()
    """The expressions whose write was seen to change nothing."""
    before_write: fingerprints.Fingerprint | None = None
    """Once it has changed: of the values that the write under way found."""
    was_read = False
    """A backward has come to it, so later writes are not what that one found."""
    was_blamed = False
    refills: set[Frames] | None = None
    """The expressions by which the checkpoint that read it fills parts of it."""
    _answers: dict[Write, bool | Tensor | None] | None = None
    """On a GPU: whether it had changed after each write. They are read only when they matter."""
    _values: Any = None
    _digits = printing.FEWEST_DIGITS

    def __init__(self, save: Save, storage: Storage) -> None:
        self.save = save
        self.storage = storage
        self.counted_at = self.compared_at = save.call
        """The last calls at which its version, and its values, were known to be as expected."""
        by_save[save] = ref(self, forgetting(by_save, save))
        self.join(storage)

    def join(self, storage: Storage) -> None:
        if storage.saves is None:
            storage.saves = WeakBag()
        storage.saves.add(self)

    def release(self) -> None:
        """A backward has freed it."""
        if by_save.pop(self.save, None):
            self.storage.fate = Verdict.BACKWARD_DONE
            storage = self.storage
            bags = counted, touched, exposed, on_gradients, reread, storage.saves, storage.waiting
            for bag in filter(None, bags):
                bag.pop(ref(self), None)
            self.counter = self.copy = None

    @property
    def is_live(self) -> bool:
        return self.save in by_save

    @property
    def version(self) -> int:
        return self.save.seen_version if self.counter is None else tensors.version(self.counter)

    @property
    def is_stale(self) -> bool:
        return self.version != self.save.version

    def keep_copy(self, shared: SharedCopies | None = None, share_of_budget: float = 1) -> None:
        """Unless its values may have changed already."""
        save, shared = self.save, {} if shared is None else shared
        is_accounted_for = self.version == save.seen_version and (save.hits or not self.is_stale)
        if self.copy or not is_accounted_for or save.may_have_changed:
            return
        if save.was_emptied or self.is_known_to_differ():
            return
        if (key := (self.storage, save.region)) not in shared:
            shared[key] = copies.take(self.storage(), save.region, share_of_budget)
        if isinstance(taken := shared[key], Copy):
            self.copy = taken
        else:
            self.why_uncopied = taken

    def _copy_in_advance(self) -> None:
        """No call will announce its next write, so it is copied now if that was asked for."""
        options = watches.options
        if self.save.unread or not (options.deep or options.keep_going or _lines_to_copy):
            return
        is_likely = self.storage.exported or self.waiting_since
        if line_key(self.save.call) in _lines_to_copy or (options.keep_going and is_likely):
            self.keep_copy()
        elif options.deep or options.keep_going:
            self.keep_copy(share_of_budget=1 if is_likely else 0.5)

    def take_fingerprint(self) -> None:
        save = self.save
        if not (self.fingerprint or save.unread or save.was_emptied):
            self.fingerprint = fingerprints.take(self.storage(), save.region, save.signs_only)

    def before_emptying(self) -> None:
        """Offloading means to put the same values back, and a fingerprint will tell."""
        save = self.save
        if not save.may_have_changed:
            self._copy_in_advance()
            self.take_fingerprint()
        save.was_emptied = True
        save.unread |= not (self.fingerprint or save.hits)  # nothing could tell of a change
        exposed.discard(self)
        touched.add(self)

    def expose(self) -> None:
        """Its values could change with no sign."""
        if not self.save.may_have_changed:
            self._copy_in_advance()
            if self.can_compare_at_once:
                self.take_fingerprint()
                if self.fingerprint:
                    exposed.add(self)

    @property
    def can_compare_at_once(self) -> bool:
        """A GPU is waited for only where no call shows a write, or an option needs the answer."""
        device, options = self.save.memory.device, watches.options
        is_here = device is None or device.type == "cpu"
        is_asked = options.deep or options.values or options.break_on_write
        return is_here or is_asked or self.storage.exported

    def is_known_to_differ(self) -> bool | None:
        return self.has_changed() if self.can_compare_at_once else None

    def settle(self) -> None:
        """Wait for the GPU's answers, and drop the writes that turn out to have done nothing."""
        if answers := self._answers:
            self._answers = None
            hits = [
                hit._replace(changed=fingerprints.awaited(answers.get(hit.write, hit.changed)))
                for hit in self.save.hits
            ]
            undoing = (hit.write for hit in hits if hit.changed is False and hit.write in answers)
            self.restored_at = max([self.restored_at, *(write.call.time for write in undoing)])
            self.save.hits = tuple(hit for hit in hits if hit.bumped or hit.changed is not False)

    def has_changed(self) -> bool | None:
        return fingerprints.differs(self.fingerprint, self.storage(), self.save.region)

    def is_spoiled(self) -> bool:
        """Whether backward would read other values than were saved. It may wait for a GPU."""
        self.settle()
        if self.save.unread or not self.save.hits:
            return False
        changed = self.has_changed()
        if changed is None and self.copy:
            changed = self.copy.differs(self.storage(), self.save.region)
        return self.save.may_have_changed if changed is None else changed

    def has_same_signs(self) -> bool:
        return fingerprints.has_same_signs(self.fingerprint, self.storage(), self.save.region)

    def overlaps(self, region: Region | None) -> bool:
        return region is None or fingerprints.overlap(self.save.region, region)

    def wait_for_backward(self) -> None:
        """Or n writes to a tensor that n nodes have saved would take time in n²."""
        storage = self.storage
        self.waiting_since = self.waiting_since or self.met_at
        if not self.save.hits:
            self._copy_in_advance()
            self.take_fingerprint()
        if storage.saves:
            storage.saves.discard(self)
        if self.save.is_full:
            storage.fate = Verdict.SAVED
        else:
            if not storage.waiting:
                storage.waiting, storage.written_at = WeakBag(), {}
            storage.waiting.add(self)
        touched.add(self)

    def add_hit(self, hit: Hit) -> None:
        save = self.save
        if not save.hits:
            if save.call:
                save.chain = self.storage.alias_chain(save.identity, save.call.time)
            if save.memory.readers is None:
                save.memory.readers = []
        if hit.write.known_by is KnownBy.INSIDE or (hit.bumped and hit.write.call is save.call):
            self.forget_values()
        is_first_bump = hit.bumped and not any(earlier.bumped for earlier in save.hits)
        if len(save.hits) < MOST_HITS or is_first_bump or self._is_from_a_new_place(hit):
            save.hits += (hit,)
            if hit.changed is None and self.fingerprint and hit.write.known_by is KnownBy.CALL:
                answer = fingerprints.compare(self.fingerprint, self.storage(), save.region)
                self._answers = {**(self._answers or {}), hit.write: answer}
        if hit.changed is not False:
            exposed.discard(self)
        if self.is_live:
            touched.add(self)

    def _is_from_a_new_place(self, hit: Hit) -> bool:
        """The earlier writes may all be harmless, or ignored."""
        changes = (one.write.call for one in self.save.hits if one.changed is not False)
        is_change = hit.changed is not False and not hit.bumped
        return is_change and instruction_key(hit.write.call) not in map(instruction_key, changes)

    def keep_values(self) -> None:
        self._values = fingerprints.values(self.storage(), self.save.region)
        if self._values is not None:
            self.save.values = printing.printed(self._values)

    def forget_values(self) -> None:
        """It was overwritten before it was first seen."""
        self._values = self.save.values = self.save.found_values = None

    def values_now(self) -> str | None:
        """Until a backward comes, the latest values are also those that it would find."""
        if self._values is None or self.was_blamed:
            return None
        now = fingerprints.values(self.storage(), self.save.region)
        if now is None:
            return None
        self._digits = max(self._digits, printing.digits_to_tell_apart(self._values, now))
        text = printing.printed(now, self._digits)
        if not self.was_read:
            self.save.values = printing.printed(self._values, self._digits)
            self.save.found_values = text
        return text

    def note_read(self) -> None:
        self.was_read = False
        if self.save.hits:
            self.values_now()
        self.was_read = True

    def incident(self, incident_kind: IncidentKind, node: Node | None = None) -> Incident:
        """The evidence on it: the writes that bumped it, or else those that changed it."""
        self.settle()
        all_hits, node = self.save.hits, node or self.node
        bumps = (
            [] if incident_kind is IncidentKind.SILENT else [hit for hit in all_hits if hit.bumped]
        )
        changes = [hit for hit in all_hits if hit.changed is not False]
        lasting = [hit for hit in changes if hit.write.call.time > self.restored_at]
        hits = bumps or lasting or changes
        self.was_blamed |= self.was_read and incident_kind is not IncidentKind.LATENT
        return Incident(
            incident_kind,
            node,
            self.save,
            [hit.write for hit in hits],
            found_version=self.version,
            previous_pass=node.last_pass if node else None,
        )


class Packed:
    """What PyTorch keeps of a tensor under saved-tensor hooks, with the user's own inside."""

    __slots__ = ("__weakref__", "live", "payload")

    def __init__(self, live: LiveSave | None, payload: Any) -> None:
        self.live = live
        self.payload = payload


by_save: dict[Save, ref[LiveSave]] = {}
counted: WeakBag[LiveSave] = WeakBag()
"""Those with a counter."""
touched: WeakBag[LiveSave] = WeakBag()
"""Those that a write has reached, or may have."""
exposed: WeakBag[LiveSave] = WeakBag()
"""Those whose values could change with no sign, and have not yet."""
on_gradients: WeakBag[LiveSave] = WeakBag()
reread: WeakBag[LiveSave] = WeakBag()
"""Those of recomputed functions."""
_lines_to_copy: set[Hashable] = set()
"""Those whose saves were spoiled with no warning, so that the next time has a size."""
all_are_exposed = False
"""Under `--deep`, or while an unwatched thread could write to any of them."""


def reset() -> None:
    _lines_to_copy.clear()


def copy_from_now_on(line: Hashable) -> None:
    _lines_to_copy.add(line)


def expose_all(wanted: bool) -> None:
    global all_are_exposed
    all_are_exposed = wanted


def describe(slot: str, tensor: Tensor, call: Call | None) -> Save:
    """Its record alone, which is all that a picture needs of a save that backward then frees."""
    storage, save = storages.of(tensor), blank(Save)
    if call:
        address = storage.address
        if address in call.results and address not in call.arguments:
            storage.claim(call)  # a node keeps its own result without that node
            storage.used = storage.used or storage.tracked_at
        if call.op in ops.SAVES_INPUT_FOR_ITS_SHAPE:
            save.unread = address in call.arguments[:1] and address not in call.arguments[1:]
        elif call.op in ops.SAVES_OWN_BUFFERS:
            save.unread = ops.is_kernels_own(call, tensor, address)
        elif address in call.statistics:
            save.unread = True
    save.slot, save.call, save.memory = slot, call, storage.evidence(tensor)
    save.region, save.identity = tensors.region(tensor), tensors.identity(tensor)
    save.version = save.seen_version = tensors.version(tensor)
    save.requires_grad, storage.fate = tensor.requires_grad, _BACKWARD_DONE
    return save


def follow(save: Save, tensor: Tensor, counter: bool = True) -> LiveSave:
    storage = storages.of(tensor)
    if save.kept_as is KeptAs.CHECKED:
        storage.fate = Verdict.GRAPH_DROPPED
    return start(save, storage, tensors.counter_of(tensor) if counter else None, counter)


def begin(
    slot: str, tensor: Tensor, call: Call | None, kept_as: KeptAs, counter: bool = True
) -> LiveSave:
    save = describe(slot, tensor, call)
    save.kept_as = kept_as
    return follow(save, tensor, counter)


def start(save: Save, storage: Storage, counter: Tensor | None, is_counted: bool) -> LiveSave:
    live = LiveSave(save, storage)
    if is_counted:
        live.counter = counter
        counted.add(live)
    storage.look_for_outside_access()
    if all_are_exposed or storage.exported:
        live.expose()
    if storage.is_gradient:
        on_gradients.add(live)
    if watches.options.values:
        live.keep_values()
    return live


def start_reread(save: Save, storage: Storage, counter: Tensor | None) -> LiveSave:
    reread.add(live := start(save, storage, counter, is_counted=True))
    return live


def versions(saves: list[LiveSave]) -> list[int]:
    """Each one's `version`, in one sweep, since a long notebook has hundreds to poll."""
    try:
        return [*map(_counted_version, saves)]
    except (AttributeError, RuntimeError):  # one has no counter
        return [one.version for one in saves]


def give_to(node: Node, saves: list[LiveSave]) -> None:
    node.saves = [*node.saves, *(one.save for one in saves)]
    for one in saves:
        one.node = node


def of(node: Node) -> list[LiveSave]:
    return among(node.saves)


def among(saves: Iterable[Save]) -> list[LiveSave]:
    return [*filter(None, map(operator.call, filter(None, map(by_save.get, saves))))]


def on(storage: Storage | None) -> list[LiveSave]:
    if storage is None or not storage.saves:
        return []
    return [live for live in storage.saves.members() if live.is_live]


def waiting_on(storage: Storage | None) -> list[LiveSave]:
    return storage.waiting.members() if storage and storage.waiting else []
