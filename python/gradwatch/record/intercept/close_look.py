"""The work on a call that a log entry is not enough for.

That is a call that writes, fails, or saves memory that can change with no call at all. It is also
each of a watch's first calls, and each within a backward pass that a write has reached.
"""

from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log
from gradwatch.record.calls.entries import Entry
from gradwatch.record.cuts import calls
from gradwatch.record.intercept import checkpoints
from gradwatch.record.intercept.enclosed_call import EnclosedCall
from gradwatch.record.intercept.keeper import Keeper
from gradwatch.record.intercept.overwrites import Overwrites
from gradwatch.record.intercept.saved_hooks import Packer
from gradwatch.record.passes import shared_gradients
from gradwatch.record.saves import alarms, attention, graph, hidden, live, refused, unwritable
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import checkpointing, nodes, ops, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call, Node


class CloseLook:
    _overwrites: Overwrites | None = None
    _shared: shared_gradients.SharedWrite | None = None
    _keeper: Keeper | None = None

    def __init__(
        self,
        op: Op,
        call: Call,
        args: tuple[Any, ...],
        operands: list[Tensor],
        within: EnclosedCall | None,
    ) -> None:
        self._op, self._call, self._args, self._operands = op, call, args, operands
        self._within, self._run = within, within.run if within else None
        self._targets: list[Tensor] = []
        self.written: list[Tensor] = []
        self._spoiled: list[LiveSave] = []

    def prepare(self, kwargs: dict[str, Any], may_write: bool) -> Packer | None:
        """Returns the saved-tensor hooks that the call must run under."""
        op, call, within, run = self._op, self._call, self._within, self._run
        if run:
            run.poll(call)
        elif (live.exposed or attention.is_eager) and attention.poll(call):
            attention.trace_for_longer()
        if may_write:
            self._before_write(kwargs)
        if run and run.is_tainted:
            read = ops.values_read(op, self._operands)
            run.examine().before_call(read, self._targets, within.rereads if within else [])
        packer = within and within.begin(
            op, self._args, kwargs, self._targets if may_write else None
        )
        return packer or self._keeper

    def _before_write(self, kwargs: dict[str, Any]) -> None:
        op, call, within, operands = self._op, self._call, self._within, self._operands
        if op.kind is Kind.DETACH and operands:
            calls.before_detach(call, operands[0])
        self._versions = tensors.versions(operands)
        if within and within.checkpoint and op.kind not in (Kind.NORM, Kind.ENCLOSING):
            for tensor in operands:
                within.checkpoint.before_write(tensor)
        self._overwrites = Overwrites(op, call, self._args, kwargs, self._run)
        self._targets = targets = self._overwrites.targets
        if targets and checkpoints.reentrant:
            checkpoints.before_write(call, targets)
        if targets and self._run:
            self._shared = shared_gradients.before_write(self._run, call, targets[0])
        is_enclosed = (within and within.hooks) or checkpoints.reentrant
        if targets and watches.options.keep_going and not is_enclosed:
            self._keeper = Keeper.if_needed(call, targets, operands)

    def record_writes(self, entry: Entry | None, succeeded: bool = True) -> None:
        if self._overwrites:
            now = tensors.versions(self._operands)
            if entry and now != self._versions and not self._op.writes_as_declared:
                # A write that nothing announced starts a search, which may meet this call's node.
                log.here.log.keep_findable(entry)
            changed = self._overwrites.finish(self._operands, self._versions, now, succeeded)
            self.written, self._spoiled = changed
        if self._spoiled and self._run and ops.uses_what_it_writes(self._op, self._args):
            self._run.examine().used_as_written(self._spoiled)
        if self._shared and self._run:
            self._shared.report(self._run, self._call)

    def fail(self, error: Exception) -> None:
        # That op saves only once it has run, and a recomputation may stop just there.
        has_run = self._op.name == ops.OBSERVING and checkpointing.is_early_stop(error)
        self.record_writes(None, succeeded=has_run)
        if self._within:
            self._within.fail(error)
            if checkpointing.is_early_stop(error):
                return
        thread = log.here.log
        if self._op.kind is Kind.ENCLOSING and thread.has_explained(error, self._call):
            return
        evidence = self._call, error, self._operands, self._targets
        if incident := refused.explain(*evidence) or unwritable.explain(*evidence):
            alarms.report(incident)
            thread.note_explained(error)

    def finish(
        self,
        entry: Entry | None,
        roots: list[RealNode],
        fresh: list[Tensor],
        cannot_wait: bool,
        is_eager: bool,
    ) -> None:
        call = self._call
        made = self._record_nodes(entry, roots, fresh, cannot_wait) if entry and roots else []
        if is_eager and entry and roots:
            made += attention.draw(entry, roots)
        if self._within:
            self._within.finish(entry, roots, fresh + self.written, made)
        if self._run:
            if self._op.kind is Kind.EXPORT and live.exposed:
                self._run.examine().guard(live.exposed.members())
            self._run.after_call(fresh + self.written, made, self._spoiled)
        elif live.exposed:
            attention.trace_lines(call if made or self._op.kind is Kind.EXPORT else None)
        # A step is stopped at its end, not half done.
        if self._spoiled and watches.options.break_on_write and not call.step:
            alarms.stop_at_write(self._spoiled)

    def _record_nodes(
        self, entry: Entry, roots: list[RealNode], fresh: list[Tensor], cannot_wait: bool
    ) -> list[Node]:
        if region := log.here.log.compiled:
            entry.call, region.results = region, region.results + self._call.results
        made: dict[RealNode, Node] = {}
        if any(map(nodes.may_hide_saves, roots)):
            given = self._operands
            if self.written:
                given = ops.possibly_saved(self._op, self._args, given)
            made = hidden.record(entry, roots, [] if self._keeper else given + fresh)
        if cannot_wait or (self._run and self._run.is_tainted):
            made |= graph.record_call(entry, roots, saves_only=True)
        return list(made.values())
