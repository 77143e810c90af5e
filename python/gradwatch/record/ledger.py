"""The saves that live nodes hold, and the writes that reach them."""

import torch
from torch import Tensor

from gradwatch.record import contents, internals, memories
from gradwatch.trace.model import (
    MOST_HITS,
    Call,
    Hit,
    Incident,
    Keeping,
    Memory,
    Node,
    Region,
    Save,
    Sight,
    Target,
    Trouble,
    Verdict,
    Write,
)
from gradwatch.trace.recording import Options, Recording

MOST_WRITES_PER_MEMORY = 16


class Ledger:
    """It outlives each recording, which is how history carries from one cell to the next.

    Nodes die at any moment, even in the middle of a loop here, so loops run over copies.
    """

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.options = Options()
        self.live: dict[Save, Node | None] = {}
        self.touched: dict[Save, None] = {}
        """Live saves that a write has reached."""
        self.exposed: dict[Save, None] = {}
        """Live saves whose values could change with no sign, and have not yet."""
        self.unconfirmed: set[Save] = set()
        """Saves that an unwatched backward may have freed."""
        self.fresh_hits: list[Save] = []

    def save(self, slot: str, tensor: Tensor, call: Call | None, keeping: Keeping) -> Save:
        memory = memories.of(tensor)
        version = internals.version(tensor)
        save = Save(
            slot,
            call,
            memory,
            memories.region_of(tensor),
            internals.identity(tensor),
            version,
            version,
            internals.counter_of(tensor),
            keeping,
            tensor.requires_grad,
        )
        save.unread = call is not None and memory.address in call.statistics
        self.live[save] = None
        self._list_on(memory, save)
        if self.options.deep or contents.is_exposed(memory):
            self.expose(save)
        if self.options.values:
            save.values = contents.printed(save)
        return save

    @staticmethod
    def _list_on(memory: Memory, save: Save) -> None:
        if memory.saves is None:
            memory.saves = {}
        memory.saves[save] = None

    def expose(self, save: Save) -> None:
        save.digest = save.digest or contents.digest(save, self.options.deep)
        if save.digest and not save.hits and not save.unread:
            self.exposed[save] = None

    def release(self, saves: list[Save] | tuple[()], fate: Verdict) -> None:
        for save in saves:
            if save in self.live:
                self.live.pop(save, None)
                save.counter = None
                save.memory.fate = fate
                if save.memory.saves:
                    save.memory.saves.pop(save, None)
                if save.hits or save.digest or self.unconfirmed:
                    self.touched.pop(save, None)
                    self.exposed.pop(save, None)
                    self.unconfirmed.discard(save)

    def saves_on(self, memory: Memory | None) -> list[Save]:
        return [save for save in tuple(memory.saves or ()) if save in self.live] if memory else []

    def prepare(self, memory: Memory, region: Region) -> None:
        """Fingerprint what a coming write could change, to tell afterwards whether it did."""
        for save in self.saves_on(memory):
            if save.digest or save.unread or (save.hits and save.hits[-1].changed is not False):
                continue
            if contents.overlap(save.region, region):
                save.digest = contents.digest(save)

    def write(
        self, write: Write, tensor: Tensor, operands: list[Tensor], counted_only: bool = False
    ) -> Verdict:
        """Apply an observed write to the saves on its memory.

        `counted_only` says that some were recorded after it, so a missing bump proves nothing.
        """
        memory = write.memory
        if memory.aliases:
            chain = memories.alias_chain(memory, internals.identity(tensor), write.call.time)
            write.own_counter = any(call.op == ".data" for call in chain)
        if memory.writes is None:
            memory.writes = [write]
        else:
            memory.writes.append(write)
            del memory.writes[:-MOST_WRITES_PER_MEMORY]
        if not memory.saves:
            return memory.fate or Verdict.UNSAVED
        region = memories.region_of(tensor)
        verdict = Verdict.UNTOUCHED
        for save in self.saves_on(memory):
            self._withdraw_guess(save, write)
            bumped = self._take_bump(save, write)
            if save.call is write.call and not bumped:
                continue
            if not bumped and (counted_only or len(save.hits) >= MOST_HITS):
                verdict = Verdict.SAVED if save.hits else verdict
                continue
            write.own_counter = write.after > write.before and not bumped
            reached = save.memory is memory and contents.overlap(save.region, region)
            changed = contents.has_changed(save) if reached else False
            if bumped or (changed is not False and not save.unread):
                write.target = write.target or describe_target(write, tensor, operands)
                self.hit(save, Hit(write, bumped, changed))
                verdict = Verdict.SAVED
        return verdict

    @staticmethod
    def _withdraw_guess(save: Save, write: Write) -> None:
        """A poll may have noticed this write while it was still under way."""
        if save.hits:
            guess = save.hits[-1].write
            if guess.sight in (Sight.WINDOW, Sight.LINE) and guess.call.time > write.call.time:
                save.hits, save.seen_version = save.hits[:-1], guess.before

    @staticmethod
    def _take_bump(save: Save, write: Write) -> bool:
        if save.counter is not None:
            now = internals.version(save.counter)
        else:
            now = write.after if write.before == save.seen_version else save.seen_version
        bumped, save.seen_version = now > save.seen_version, now
        return bumped

    def hit(self, save: Save, hit: Hit) -> None:
        if not save.hits and save.call:
            save.chain = memories.alias_chain(save.memory, save.identity, save.call.time)
        if not save.hits and save.memory.readers is None:
            save.memory.readers = []
        if save.values:
            save.found_values = contents.printed(save)
            hit = hit._replace(values=save.found_values)
        first_bump = hit.bumped and not any(earlier.bumped for earlier in save.hits)
        if len(save.hits) < MOST_HITS or first_bump:
            save.hits += (hit,)
        elif hit.bumped and save.memory.saves:
            save.memory.saves.pop(save, None)  # or a loop of writes would take quadratic time
        if hit.changed is not False:
            self.exposed.pop(save, None)
        if save in self.live:
            self.touched[save] = None
            self.fresh_hits.append(save)

    def rebind(self, call: Call, tensor: Tensor, old: Memory, old_region: Region) -> None:
        """`tensor.data = ...` swapped its memory under every node that saved this very tensor."""
        new, region = memories.of(tensor), memories.region_of(tensor)
        if new is old and region == old_region:
            return
        if old.owners and old_region.offset in old.owners:
            new.owners = {**(new.owners or {}), region.offset: old.owners[old_region.offset]}
            new.parameter = old.parameter
        version = internals.version(tensor)
        write = Write(call, call.op, new, version, version)
        verdict = Verdict.UNTOUCHED if old.saves else old.fate or Verdict.UNSAVED
        for save in self.saves_on(old):
            self._list_on(new, save)  # views of the old memory still share its counter
            if save.identity == internals.identity(tensor) and not save.unread:
                save.rebound_from, save.memory, save.region = save.address, new, region
                if new is not old and old.saves:
                    old.saves.pop(save, None)
                write.target = write.target or describe_target(write, tensor, [])
                self.hit(save, Hit(write, False, contents.has_changed(save)))
                verdict = Verdict.SAVED
        self.log([write], verdict)

    def incident(self, trouble: Trouble, save: Save, node: Node | None = None) -> Incident:
        """The evidence on a save: the writes that bumped it, or else those that changed it."""
        bumps = [] if trouble is Trouble.SILENT else [hit for hit in save.hits if hit.bumped]
        hits = bumps or [hit for hit in save.hits if hit.changed is not False]
        node = node or self.live.get(save)
        found = save.seen_version if save.counter is None else internals.version(save.counter)
        return Incident(
            trouble,
            node,
            save,
            [hit.write for hit in hits],
            found_version=found,
            previous_pass=node.last_pass if node else None,
        )

    def log(self, writes: list[Write], verdict: Verdict) -> None:
        for recording in self.recordings:
            recording.add_writes(writes, verdict)

    def correct(self, save: Save, expected: int, found: int, unexplained: Write) -> None:
        """Adopt PyTorch's word for a save's version, and find its writes in the memory's history.

        `unexplained` stands in for the first write if the history does not reach back that far.
        """
        if save.version == expected and any(hit.bumped for hit in save.hits):
            return
        chain: list[Write] = []
        reached = found
        for write in reversed(save.memory.writes or ()):
            if (
                reached > expected
                and write.before < write.after == reached
                and not write.own_counter
            ):
                chain.insert(0, write)
                reached = write.before
        if reached > expected:
            unexplained.before, unexplained.after = expected, reached
            chain.insert(0, unexplained)
        save.version, save.seen_version, save.hits = expected, found, ()
        for write in chain:
            self.hit(save, Hit(write, True, None))


def describe_target(write: Write, tensor: Tensor, operands: list[Tensor]) -> Target:
    identity = internals.identity(tensor)
    same_dtype = all(operand.dtype in (tensor.dtype, torch.bool) for operand in operands)
    return Target(
        identity,
        memories.alias_chain(write.memory, identity, write.call.time),
        leaf=internals.base(tensor).is_leaf and tensor.requires_grad,
        has_grad=internals.base(tensor).is_leaf and internals.base(tensor).grad is not None,
        no_grad=not torch.is_grad_enabled(),
        parameter=isinstance(internals.base(tensor), torch.nn.Parameter),
        operands_need_grad=any(other.requires_grad for other in operands if other is not tensor),
        same_out_of_place=same_dtype and hasattr(Tensor, write.op.strip("_")),
    )
