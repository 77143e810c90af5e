"""The forward pass of a function that backward may run again.

What it reads from outside is as good as saved, since it will be read again. Those reads become
live saves only when something could write to them, which in a healthy step nothing does.
"""

from collections.abc import Sequence
from itertools import compress
from weakref import ref

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, storages
from gradwatch.record.recomputed import outside
from gradwatch.record.recomputed.outside import Outside
from gradwatch.record.recomputed.takings import Takings
from gradwatch.record.recomputed.trail import Invocation, Sketched, Trail
from gradwatch.record.saves import attention, live
from gradwatch.record.saves.live import LiveSave, Packed
from gradwatch.record.saves.rereads import Rereads
from gradwatch.record.torch import checkpointing, ops, tensors
from gradwatch.record.torch.ops import OBSERVING, Kind
from gradwatch.trace.model import CONSTRAINING_OPS, Call, Frames, KeptAs, Region, Save

MOST_KEPT_OF_A_FUNCTION = 2000
"""A solver's forward pass is long, and is written so as to need no memory."""

_missed_values = -1
"""When a large tensor was last replaced with its values unknown. Later ones are fingerprinted."""


_Reread = tuple[Outside, Call, int, int, KeptAs, set[Frames] | None]
"""A read, with the identity and the version of its tensor, and the refills of that."""
Dropped = tuple[ref[Packed], Call, list[tuple[int, ref[LiveSave]]], int, checkpointing.State]
"""A tensor that the checkpoint packed, with its call, that call's saves and its node's number.
It becomes a live save if the function writes to it."""
_ENCLOSING, _REREAD = Kind.ENCLOSING, KeptAs.REREAD
_UPDATES = {OBSERVING, "add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "addmm_"}


def note_missed_values() -> None:
    global _missed_values
    _missed_values = next(watches.clock)


class FirstRun(Trail):
    def __init__(self, started: int, is_checkpoint: bool) -> None:
        super().__init__(started)
        self.is_checkpoint = is_checkpoint
        """If not, it is a custom Function, whose backward need not follow the same path."""
        self.start: Call | None = None
        self.arguments: set[int] = set()
        self.read: dict[Outside, Invocation] = {}
        """The first call to read each tensor."""
        self.written: set[Outside] = set()
        """Those that this call wrote to. It may have resized them, as an observer does."""
        self.saved_early: dict[int, Call] = {}
        """By identity, the first write to each argument that a Function had already kept."""
        self.returned: list[Sketched] = []
        """Under `--deep`: those of a Function's results that require grad."""
        self.packed_by: list[Call] = []
        """The call for each tensor that a non-reentrant checkpoint packed."""
        self.dropped: dict[int, list[Dropped]] = {}
        self.has_live_packs = self.has_unseen_reads = False
        self.reads_a_graph = False
        """Other than through an argument, so that a pass of its own goes on through that graph."""
        self._addresses: set[int] = set()
        self._settled: set[Outside] = set()
        """Those whose values it has used."""
        self._looked_up: set[Outside] = set()
        self._extents: set[tuple[int, ...]] = set()
        self._refills: dict[int, set[Frames]] = {}
        """The expressions by which it fills each memory. It will put the same there again."""
        self._rereads: list[_Reread] = []
        self.saves = Rereads()
        """Those of its reads that have been made live."""
        self._is_deferring = False

    def add(self, one: Invocation, operands: list[Tensor], targets: list[Tensor] | None) -> bool:
        is_new = False
        for read, tensor in compress(zip(one.reads, operands), one.reads):  # noqa: B905
            is_target = targets is not None and id(tensor) in map(id, targets)
            if read and read not in self._settled:
                one.is_unsettled = True
                if read not in self.read:
                    self.read[read], is_new = one, True
                    self._note_read(read, tensor, is_target)
            if read and is_target and not self._goes_on_from_old_values(one, read):
                self._note_refill(one, read)
        self.ended = one.call.time
        if one.op.kind is _ENCLOSING:
            self.has_unseen_reads = True
        if self.is_checkpoint or (
            (is_new or (watches.options.deep and checkpointing.may_be_random(one.op.name)))
            and len(self.invocations) < MOST_KEPT_OF_A_FUNCTION
        ):
            self.invocations.append(one)
        return False

    def _note_refill(self, write: Invocation, target: Outside) -> None:
        """A write to what it has already used is none, unless it had filled that itself."""
        address = target.storage.address
        if target not in self._settled or address in self._refills:
            self._refills.setdefault(address, set()).add(write.call.frames[:1])
            if not ops.writes_selected_parts(write.op.name):
                self._extents.add(target.extent)

    def _goes_on_from_old_values(self, write: Invocation, target: Outside) -> bool:
        name = write.op.name
        if name == "masked_fill_":  # it prunes a weight, but may fill a buffer
            return any(one.is_trained and one.storage is target.storage for one in self.read)
        # `mul_(0)` is a way to empty a tensor.
        return name in CONSTRAINING_OPS or (name in _UPDATES and write.plain.get(1) != 0)

    def _note_read(self, read: Outside, tensor: Tensor, is_target: bool) -> None:
        address = read.storage.address
        if is_target:
            self.written.add(read)
        if not (read.is_weight or is_target or address in self.arguments):
            self.reads_a_graph |= read.requires_grad and not read.is_trained
            is_wanted = attention.is_eager or _missed_values > watches.unbroken_since
            read.remember_values(tensors.version(tensor), may_hash=is_wanted or read.is_small)
        if self._may_read_again(read):
            self._addresses.add(address)

    def _may_read_again(self, read: Outside) -> bool:
        """A custom Function saves the arguments that it needs, unless a module holds them."""
        is_held = read.is_weight or bool(read.memory.owners)
        return self.is_checkpoint or is_held or read.storage.address not in self.arguments

    def settle(self, one: Invocation, operands: list[Tensor], results: list[Tensor]) -> None:
        """After the call. A view, an update or a look at its shape is no use of a tensor."""
        unused = one.call.arguments[:1] if one.op.name == "__setitem__" else one.call.results
        reads = one.reads[: len(ops.values_read(one.op, operands))]
        for read, tensor in compress(zip(reads, operands), reads):  # noqa: B905
            if read and (address := read.storage.address) not in unused:
                refills, is_new = self._refills.get(address), read.extent not in self._extents
                if refills and is_new and self.is_checkpoint:
                    is_lookup = ops.looks_up(one.op)
                    if one.call.frames[:1] not in refills:
                        one.takings = Takings(read.storage, is_lookup, operands, results)
                    if is_lookup or read in self._looked_up:  # it may take just what was put there
                        self._looked_up.add(read)
                        continue
                self._settled.add(read)
                if is_new and (self.is_checkpoint or not refills) and self._may_read_again(read):
                    self._extents.add(read.extent)
                    self._defer(read, tensor, one.call, _REREAD)

    def claim_the_dead(self) -> None:
        """At its end. No call shows what `from_numpy` makes, but nothing outside held these."""
        for read in self.read:
            if not read.born and read.storage() is None:
                read.born = self.started

    def reread_among(self, addresses: Sequence[int]) -> set[int]:
        return self._addresses.intersection(addresses)

    def note_checked(self, arguments: list[Tensor], call: Call) -> None:
        """A non-reentrant checkpoint has no node, yet checks the versions of its arguments."""
        for tensor in arguments:
            if read := outside.of(tensor, tensors.address(tensor), self.started):
                self._defer(read, tensor, call, KeptAs.GUESSED)

    def _defer(self, read: Outside, tensor: Tensor, call: Call, kept_as: KeptAs) -> None:
        if not self._is_deferring:
            log.defer(self)
        # A tensor and its `.data` have one record, but not one counter.
        version = tensors.version(tensor if read.counter is None else read.counter)
        storage = read.storage
        refills = self._refills.get(storage.address)
        self._rereads.append((read, call, tensors.identity(tensor), version, kept_as, refills))
        storage.is_reread = self._is_deferring = True
        if storage.cleared_at <= watches.all_seen_since:
            storage.look_for_outside_access()
        if (
            storage.exported
            or storage.is_gradient
            or live.all_are_exposed
            or watches.options.values
        ):
            self.make_live()

    def make_live(self) -> None:
        log.end_deferring(self)
        self._is_deferring = False
        for read, call, identity, version, kept_as, refills in self._rereads[len(self.saves) :]:
            save = Save(
                "input", call, read.memory, read.region, identity, version, version, kept_as
            )
            save.requires_grad, save.unread = read.requires_grad, kept_as is KeptAs.GUESSED
            self.saves.append(one := live.start_reread(save, read.storage, read.counter))
            one.refills = refills

    def before_write(self, tensor: Tensor) -> None:
        """Make live saves of what was packed on this memory, if the function made it."""
        address = tensors.address(tensor)
        if address not in self.dropped:
            return
        storage = storages.of(tensor)
        born = self.made.get(address) or (storage.origin.time if storage.origin else 0)
        for reference, call, saves_of_call, number, state in self.dropped.pop(address):
            # An earlier one was on memory that has since been freed.
            if self.started <= born <= call.time and (packed := reference()):
                offset, stride, (shape, dtype, identity, version, requires_grad) = state
                memory, region = storage.evidence(tensor), Region(offset, shape, stride, dtype)
                save = Save("tensor", call, memory, region, identity, version, version)
                save.kept_as, save.requires_grad = KeptAs.HOOKED, requires_grad
                packed.live = live.start(save, storage, None, is_counted=False)
                saves_of_call.append((number, ref(packed.live)))
                self.has_live_packs = True
