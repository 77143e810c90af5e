"""The forward pass of a function that backward may run again.

What it reads from outside is as good as saved, since it will be read again. Those reads become
live saves only when something could write to them, which in a healthy step nothing does.
"""

from typing import NamedTuple
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.calls.entries import Entry
from gradwatch.record.recomputed import outside
from gradwatch.record.recomputed.outside import Outside
from gradwatch.record.recomputed.trail import Invocation, Trail
from gradwatch.record.saves import attention, live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.torch import checkpointing, tensors
from gradwatch.record.torch.ops import Kind
from gradwatch.trace.model import Call, KeptAs, Node, Save

MOST_KEPT_OF_A_FUNCTION = 2000
"""A solver's forward pass is long, and is written so as to need no memory."""

missed_values = -1
"""When a large tensor was last replaced with its values unknown. Later ones are fingerprinted."""


class _Reread(NamedTuple):
    tensor: Outside
    call: Call
    identity: int
    version: int
    kept_as: KeptAs


class _Carrier(NamedTuple):
    """A call whose node stands for the reads up to `end`."""

    end: int
    entry: Entry
    node: Node | None


class Dropped(NamedTuple):
    """A tensor that the checkpoint packed. It becomes a live save if the function writes to it."""

    packed: ref[Packed]
    call: Call
    saves_of_call: list[tuple[int, ref[LiveSave]]]
    node_number: int
    state: tensors.State


class FirstRun(Trail):
    def __init__(self, started: int, is_checkpoint: bool) -> None:
        super().__init__(started)
        self.is_checkpoint = is_checkpoint
        """If not, it is a custom Function, whose backward need not follow the same path."""
        self.start: Call | None = None
        self.ended = started
        self.arguments: set[int] = set()
        self.read: dict[Outside, Invocation] = {}
        """The first call to read each tensor."""
        self.dropped: dict[int, list[Dropped]] = {}
        self.has_unseen_reads = False
        self._addresses: set[int] = set()
        self._rereads: list[_Reread] = []
        self._saves: list[LiveSave] = []
        self._carriers: list[_Carrier] = []
        self._linked = 0

    def add(self, invocation: Invocation, operands: list[Tensor], targets: list[Tensor]) -> None:
        is_new = False
        for read, tensor in zip(invocation.reads, operands, strict=True):
            if read is not None and read not in self.read:
                self.read[read], is_new = invocation, True
                is_target = bool(targets) and any(tensor is target for target in targets)
                self._note_read(read, tensor, invocation.call, is_target)
        self.ended = invocation.call.time
        self.has_unseen_reads |= invocation.op.kind is Kind.ENCLOSING
        if self.is_checkpoint or (
            (is_new or (watches.options.deep and checkpointing.may_be_random(invocation.op.name)))
            and len(self.invocations) < MOST_KEPT_OF_A_FUNCTION
        ):
            self.invocations.append(invocation)

    def _note_read(self, read: Outside, tensor: Tensor, call: Call, is_target: bool) -> None:
        address = read.storage.address
        is_argument = address in self.arguments
        if not (read.is_weight or is_argument or is_target):
            is_wanted = attention.is_eager or missed_values > watches.unbroken_since
            if is_wanted or read.is_small:
                read.remember_values(tensors.version(tensor))
        if address not in self._addresses:
            self._addresses.add(address)
            # A custom Function saves those of its arguments that it needs.
            if not is_target and (self.is_checkpoint or not is_argument):
                self._defer(read, tensor, call, KeptAs.REREAD)

    def note_checked(self, arguments: list[Tensor], call: Call) -> None:
        """A non-reentrant checkpoint has no node, yet checks the versions of its arguments."""
        for tensor in arguments:
            if read := outside.of(tensor, tensors.address(tensor), self.started):
                self._defer(read, tensor, call, KeptAs.GUESSED)

    def _defer(self, read: Outside, tensor: Tensor, call: Call, kept_as: KeptAs) -> None:
        storage, version = read.storage, tensors.version(tensor)
        if len(self._saves) == len(self._rereads):
            log.deferred.add(self)
        self._rereads.append(_Reread(read, call, tensors.identity(tensor), version, kept_as))
        storage.is_reread = True
        if storage.looked_at <= watches.unbroken_since:
            storage.look_for_outside_access()
        if (
            storage.exported
            or storage.is_gradient
            or live.all_are_exposed
            or watches.options.values
        ):
            self.make_live()

    def make_live(self) -> None:
        log.deferred.discard(self)
        for read, call, identity, version, kept_as in self._rereads[len(self._saves) :]:
            save = Save(
                "input", call, read.memory, read.region, identity, version, version, kept_as
            )
            save.requires_grad, save.unread = read.requires_grad, kept_as is KeptAs.GUESSED
            self._saves.append(live.start(save, read.storage, read.counter, is_counted=True))
        self._link()

    def carry(self, entry: Entry, node: Node | None) -> None:
        """This call's node stands for the reads so far. `node` is its record, if it has one yet."""
        if len(self._rereads) > (self._carriers[-1].end if self._carriers else self._linked):
            self._carriers.append(_Carrier(len(self._rereads), entry, node))
            if self._saves:
                self._link()

    def _link(self) -> None:
        while self._carriers and self._carriers[0].end <= len(self._saves):
            end, entry, node = self._carriers.pop(0)
            saves, self._linked = self._saves[self._linked : end], end
            entry.saves = entry.saves if isinstance(entry.saves, list) else []
            entry.saves += [(entry.end - 1, ref(one)) for one in saves]
            if node:
                live.give_to(node, saves)

    def before_write(self, tensor: Tensor) -> None:
        """Make live saves of what was packed on this memory, if the function made it."""
        address = tensors.address(tensor)
        if address not in self.dropped:
            return
        storage = storages.of(tensor)
        born = self.made.get(address) or (storage.origin.time if storage.origin else 0)
        for one in self.dropped.pop(address):
            # An earlier one was on memory that has since been freed.
            if self.started <= born <= one.call.time and (packed := one.packed()):
                region, identity, version, requires_grad = one.state
                memory = storage.evidence(tensor)
                save = Save("tensor", one.call, memory, region, identity, version, version)
                save.kept_as, save.requires_grad = KeptAs.HOOKED, requires_grad
                packed.live = live.start(save, storage, None, is_counted=False)
                one.saves_of_call.append((one.node_number, ref(packed.live)))
