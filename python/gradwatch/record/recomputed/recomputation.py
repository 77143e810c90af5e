"""Following a recomputation, to see whether backward gets what the forward pass had.

A difference alone is no alarm. It is followed through the calls that use its result, and counts
once a node saves something made from it.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.calls.storages import Storage
from gradwatch.record.recomputed import first_run, plain
from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.recomputed.matching import AnyOrder, InOrder
from gradwatch.record.recomputed.outside import Outside
from gradwatch.record.recomputed.takings import Takings
from gradwatch.record.recomputed.trail import Invocation, Sketched, Trail
from gradwatch.record.silent import sketches
from gradwatch.record.torch import checkpointing, ops, tensors
from gradwatch.trace.differences import Difference, Differs
from gradwatch.trace.model import Call, Region

REBUILT_INPUTS = 1e-4
"""How far apart, relatively, inputs may be and still count as the same."""
OTHER_VALUES = 1e-2
"""No rounding, in any dtype that is trained in, takes two results so far apart."""
_WHOLE_REFILLS = frozenset(("copy_", "fill_", "zero_"))
_REFILLS = _WHOLE_REFILLS | {"__setitem__"}


class Outcome(NamedTuple):
    """What a call did."""

    operands: list[Tensor]
    results: list[Tensor]
    """Those that it made or wrote."""
    is_view: bool
    saved: list[tuple[int, Region]]
    """The address and region of each tensor that its nodes saved."""


class Recomputation(Trail):
    def __init__(self, first: FirstRun, started: int, builds_graph: bool) -> None:
        """With `builds_graph`, backward runs through its nodes, and not through the first ones."""
        super().__init__(started)
        self.first = first
        self.builds_graph = builds_graph
        self.matcher = InOrder(first) if first.is_checkpoint else AnyOrder(first)
        self.harmful: Difference | None = None
        self.raised: str | None = None
        """The message of the last error that one of its calls raised, the early stop included."""
        self._tainted: dict[Hashable, Difference] = {}
        """By storage, or for a view by storage and region."""
        self._doubted: dict[Storage, Call] = {}
        """What was made from other takings, with the call that took them."""
        self._refilled: set[Storage] = set()
        """Scratch memory, as for streamed weights. Only what is put there matters."""

    def add(self, again: Invocation, operands: list[Tensor], targets: list[Tensor] | None) -> bool:
        self.ended = again.call.time
        if self.first.is_checkpoint:
            self.invocations.append(again)
        if again.op.name in _REFILLS and again.reads and (target := again.reads[0]):
            self._refilled.add(target.storage)
        original, differs = self.matcher.match(again)
        is_in_doubt = self._doubted or (original and original.takings)
        if (differs or is_in_doubt or self._tainted or watches.options.deep) and not self.harmful:
            again.original, again.is_suspect = original, True
        return again.is_suspect

    def judge(self, again: Invocation, outcome: Outcome) -> None:
        first = again.original
        read = ops.values_read(again.op, outcome.operands)
        if again.op.name in _WHOLE_REFILLS and _covers_its_memory(read[0], read[1:]):
            self._tainted.pop(storages.of(read[0]), None)
        causes = (self._cause_in(tensors.address(one), tensors.region(one)) for one in read)
        cause = next(filter(None, causes), None)
        if not outcome.is_view:  # the call that uses a view is the one to compare its values
            cause = self._other_tensors(first, again, len(read)) or cause
            cause = cause or self._other_count(first, again)
        argument = self._other_arguments(first, again, outcome)
        if outcome.saved and self.builds_graph:  # its node has the argument in its formula
            self.harmful = self.harmful or argument
        elif outcome.saved:
            cause = cause or self._other_op(again)
        cause = cause or argument or self._other_values(again)
        if first and first.inputs and again.inputs and not cause:
            start = again.op.name in _REFILLS  # what its target held is lost
            cause = self.other_path(first.inputs[start:], first.call.time, again.inputs[start:])
        if cause:
            # A dropout that is switched off returns its very argument.
            for tensor in outcome.results or outcome.operands[: outcome.is_view]:
                storage = storages.of(tensor)
                key = (storage, tensors.region(tensor)) if outcome.is_view else storage
                self._tainted.setdefault(key, cause)
        else:
            self._follow_doubt(first, read, outcome)
        given = tensors.tensor_addresses(outcome.operands)
        for address, region in outcome.saved:
            is_input = address in given
            self.harmful = self.harmful or (self._cause_in(address, region) if is_input else cause)

    def _follow_doubt(self, first: Invocation | None, read: list[Tensor], outcome: Outcome) -> None:
        """Changed entries of a partly filled tensor may be masked later, so they are no alarm."""
        doubt = next(filter(None, map(self._doubted.get, storages.of_all(read))), None)
        if first and first.takings and self._took_other_values(first.takings, outcome):
            doubt = doubt or first.call
        if doubt:
            self._doubted.update(dict.fromkeys(storages.of_all(outcome.results), doubt))
            if outcome.saved:
                watches.note_blind_spot("partly_filled", doubt)

    def _took_other_values(self, takings: Takings, outcome: Outcome) -> bool:
        """Where another line's write is known to have spoiled it, that raises the alarm."""
        saves = (one for one in self.first.saves if one.storage is takings.storage)
        differ = takings.differ(outcome.operands, outcome.results)
        return differ and not any(one.is_spoiled() for one in saves)

    def _cause_in(self, address: int, region: Region) -> Difference | None:
        storage = storages.known.get(address)
        return self._tainted.get(storage) or self._tainted.get((storage, region))

    def _other_tensors(
        self, first: Invocation | None, again: Invocation, count: int
    ) -> Difference | None:
        found = None
        for old, new in self._replaced(first, again, count):
            kind = Differs.TENSOR if old else Differs.EXTRA
            then, operand = (first.call, old.operand) if first and old else (None, None)
            difference = Difference(kind, then, again.call, operand, new.operand)
            is_other_weight = new.is_trained and (old is None or not old.may_be_remade_as(new))
            if self.builds_graph and again.has_nodes and is_other_weight:
                self.harmful = self.harmful or difference  # it gets the other's gradient
            elif old and new.storage not in self._refilled and self._has_other_values(old, new):
                key = (new.storage, new.region) if new.storage is old.storage else new.storage
                self._tainted.setdefault(key, difference)
                found = found or difference
        return found

    def _other_count(self, first: Invocation | None, again: Invocation) -> Difference | None:
        """A list is joined at once, or gone through by a call for each of its tensors."""
        run = self.first
        if not isinstance(self.matcher, InOrder):
            return None
        if first:
            # A history that the function adds to itself mostly serves a statistic.
            is_history = any(
                new and not old for old, new in zip(first.reads, again.reads, strict=False)
            )
            return None if is_history else other_length(first, again)
        reads = filter(None, again.reads)
        if not any(read.born >= run.started and not read.is_weight for read in reads):
            return None
        earlier = self.matcher.last_from_expression_of(again)
        return Difference(Differs.COUNT, earlier.call, again.call) if earlier else None

    def _replaced(
        self, first: Invocation | None, again: Invocation, count: int
    ) -> Iterator[tuple[Outside | None, Outside]]:
        """Each tensor that was read in the place of another, or of none."""
        run = self.first
        olds = first.reads if first and len(first.reads) == len(again.reads) else [None] * count
        for old, new in zip(olds, again.reads[:count], strict=False):
            if new is None or (old and (old.is_same_memory(new) or old.was_moved_to(new))):
                continue
            if old is None:
                is_known = run.has_unseen_reads or any(map(new.is_same_weight, run.read))
                if run.is_checkpoint and new.is_weight and not is_known:
                    yield None, new
            elif self._is_argument(old) or old.born >= run.started or self._was_resized(old, new):
                continue
            # A custom backward starts from what its forward made, such as a solver's last state.
            elif run.is_checkpoint or not run.started <= new.born <= run.ended:
                yield old, new

    def _was_resized(self, old: Outside, new: Outside) -> bool:
        """By the forward pass itself, whose write is judged as one."""
        is_itself = old.storage is new.storage and old.identity == new.identity
        return is_itself and old in self.first.written and math.prod(old.region.shape) <= 1

    def _is_argument(self, read: Outside) -> bool:
        """PyTorch hands a checkpoint its own arguments back, perhaps as copies."""
        return read.storage.address in self.first.arguments and not read.is_weight

    @staticmethod
    def _has_other_values(old: Outside, new: Outside) -> bool:
        differs = old.differs_from(new)
        if differs is None and old.storage() is None:
            first_run.note_missed_values()
            watches.note_blind_spot("replaced_tensor")
        return bool(differs)

    def _other_arguments(
        self, first: Invocation | None, again: Invocation, outcome: Outcome
    ) -> Difference | None:
        if not (first and self.first.is_checkpoint):
            return None
        # The call that uses a part compares its values, but not those of a function's argument.
        whole = next(filter(None, first.reads), None)
        is_compared = whole is not None and not self._is_argument(whole)
        is_other_part = outcome.is_view and is_compared and first.forms == again.forms
        return None if is_other_part else other_argument(first, again)

    def _other_op(self, again: Invocation) -> Difference | None:
        """What it saves goes to a node that another op made in the forward pass."""
        if again.original or not isinstance(self.matcher, InOrder):
            return None
        is_known = self.matcher.may_stand_in(again)
        return None if is_known else Difference(Differs.EXTRA, None, again.call)

    def _other_values(self, again: Invocation) -> Difference | None:
        if (given := again.given) is None or not again.got:
            return None
        op, is_random = again.op, checkpointing.may_be_random(again.op.name)
        # It adds no chance of its own, and its target may still be blank in part.
        if op.kind is ops.Kind.IN_PLACE and op.writes_as_declared and not is_random:
            return None
        near = REBUILT_INPUTS if is_random else 0
        alike = [
            one
            for one in self.matcher.namesakes(again)
            if one.plain == again.plain and sketches.agree(one.given, given, near)
        ]
        if not alike or any(sketches.agree(one.got, again.got, OTHER_VALUES) for one in alike):
            return None
        found = Difference(Differs.VALUES, alike[0].call, again.call)
        found.is_cut_short = again.forms is None and checkpointing.fills_after_saving(again.op.name)
        return found

    def other_path(self, old: list[Sketched], time: int, new: list[Sketched]) -> Difference | None:
        """Calls may come and go, as with a cache, so only values can show that one mattered."""
        if not isinstance(self.matcher, InOrder) or len(old) != len(new):
            return None
        for (address, values), (address_again, values_again) in zip(old, new, strict=True):
            if not sketches.agree([values], [values_again], OTHER_VALUES) and (
                found := self.matcher.unpaired_maker(address, time, address_again)
            ):
                if storage := storages.known.get(address_again):  # the call may save it
                    self._tainted.setdefault(storage, found)
                return found
        return None

    def unread_weight(self) -> Difference | None:
        """One that the forward pass used, and that this graph will give no gradient."""
        if not self.first.is_checkpoint or any(
            one.op.kind is ops.Kind.ENCLOSING for one in self.invocations
        ):
            return None
        again = {read for one in self.invocations for read in one.reads if read}
        for read, reader in self.first.read.items():
            is_left = read not in again and read.is_weight and read.is_trained
            if is_left and read.storage() is not None and not any(map(read.is_same_weight, again)):
                return Difference(Differs.MISSING, reader.call, None, read.operand)
        return None


def _covers_its_memory(target: Tensor, sources: list[Tensor]) -> bool:
    """So nothing that was there before a refill is left."""
    is_own_source = tensors.address(target) in tensors.tensor_addresses(sources)
    return tensors.base(target) is target and not is_own_source


def other_length(first: Invocation, again: Invocation) -> Difference | None:
    differs = again.op.name in ops.JOINING and len(first.reads) != len(again.reads)
    return Difference(Differs.COUNT, first.call, again.call) if differs else None


def other_argument(first: Invocation, again: Invocation) -> Difference | None:
    if not (names := again.other_arguments(first)):
        return None
    name = names[0]
    label = f"{name}=" if isinstance(name, str) else ""
    printed = plain.as_written if first.op.takes_index and name == 1 else repr
    then, now = (f"{label}{printed(one.plain[name])}" for one in (first, again))
    return Difference(Differs.ARGUMENT, first.call, again.call, first_text=then, text_again=now)
