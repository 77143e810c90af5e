"""Recording one call into PyTorch: what it wrote, what it made and what it saved."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradwatch.record import attachments, failure, internals, memories, stacks
from gradwatch.record.graph import newest_node, tell_results_apart
from gradwatch.record.hooked import Packer
from gradwatch.record.internals import RealNode
from gradwatch.record.ops import Kind, Op, expected_targets, has_array, tensors_in, values_read
from gradwatch.record.state import Checkpoint, State
from gradwatch.trace.frames import user_frame
from gradwatch.trace.model import Keeping, Node, Sight, Verdict, Write

MOST_READERS = 40
MOST_EXPORTS = 4


def observe(
    state: State,
    op: Op,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Make the call, and record it. This is the hot path, hence no `State.guarded`."""
    seen = None
    try:
        with internals.no_function_modes():
            seen = Observation(state, op, args, kwargs)
    except Exception as error:
        state.fault(error)
    if seen is None:
        return function(*args, **kwargs)
    packer = seen.packer
    try:
        if packer is None:
            result = function(*args, **kwargs)
        else:
            internals.push_saved_hooks(packer, packer.unpack)
            try:
                result = function(*args, **kwargs)
            finally:
                internals.pop_saved_hooks()
    except Exception as error:
        with state.guarded():
            seen.fail(error)
        raise
    try:
        with internals.no_function_modes():
            seen.finish(result)
    except Exception as error:
        state.fault(error)
    return result


class Observation:
    """One call, looked at before it runs and after."""

    def __init__(self, state: State, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.state = state
        self.op = op
        self.args = args
        self.call = call = stacks.capture(op.name, sys._getframe(3))
        self.tensors = tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        call.arguments = internals.addresses(args if op.name != "einsum" else (None, *tensors))
        call.is_method = op.is_method
        self.versions = internals.versions(tensors)
        self.plain = op.kind is Kind.PLAIN and not (
            kwargs and (kwargs.get("inplace") or "out" in kwargs)
        )
        self.targets: list[Tensor] = []
        if not self.plain:
            self._expect_writes(kwargs)
        coasting = state.coasting
        if coasting.unrecorded_pass:
            coasting.catch_up()
        hooks = internals.active_saved_hooks(False)
        self.only_counted = self.spares_saves = False
        if coasting.thread and self.targets:
            self.only_counted = coasting.is_harmless(self.targets) and state.count_again(call)
            self.spares_saves = not (hooks or state.runs) and self._writes_unsaved_result()
        if not (self.plain or self.only_counted or self.spares_saves):
            coasting.catch_up()
        self.run = run = state.current_run() if state.runs else None
        if run:
            call.in_backward = True
            if run.silent.tainted:
                run.silent.before_call(values_read(op, tensors), self.targets)
        if state.ledger.live:
            state.poller.tick(call)
            if self.targets or op.kind in (Kind.REBIND, Kind.EXPORT, Kind.DETACH):
                self._prepare()
        self.packer = packer = Packer(state, call, hooks) if hooks else None
        self.checkpoint = state.thread.checkpoint or (packer.checkpoint() if packer else None)
        if self.checkpoint:
            self._note_rereads(self.checkpoint)
        self.first_node = internals.next_sequence_number()

    def _expect_writes(self, kwargs: dict[str, Any]) -> None:
        op, args = self.op, self.args
        self.targets = expected_targets(op, args, kwargs)
        self.plain = op.kind in (Kind.PLAIN, Kind.NORM) and not self.targets
        if op.kind is Kind.NORM:
            self.call.statistics = internals.addresses(self.targets)
        elif op.kind is Kind.REBIND:
            self.rebound = memories.of(args[0]), memories.region_of(args[0])

    def _writes_unsaved_result(self) -> bool:
        # A slice assignment writes to a view, and so gets a node that hides what it saved.
        is_simple = self.op.kind in (Kind.IN_PLACE, Kind.PLAIN) and self.op.name != "__setitem__"
        if not is_simple or len(self.targets) > 1 or self.targets[0] is not self.tensors[0]:
            return False
        return self.state.coasting.is_unsaved_result(self.targets[0], self.tensors)

    def _prepare(self) -> None:
        """Look at the saves that the call is about to affect."""
        state, kind = self.state, self.op.kind
        for tensor in self.targets or self.tensors[:1]:
            address = internals.address(tensor)
            memory = memories.known.get(address)
            if not address:
                state.poller.counters(self.call)
            if not (memory and memory.saves):
                continue
            if self.run:
                self.run.release_finished(state.ledger.saves_on(memory))
            saves = state.ledger.saves_on(memory)
            state.poller.check_counters(saves, self.call)
            if kind is Kind.EXPORT:
                memory.exports = (*memory.exports, self.call)[-MOST_EXPORTS:]
                for save in saves:
                    state.ledger.expose(save)
            elif kind is Kind.DETACH:
                for save in saves:
                    if save.identity == internals.identity(tensor) and tensor.grad_fn is not None:
                        save.detached_by = self.call
            else:
                state.ledger.prepare(memory, memories.region_of(tensor))

    def fail(self, error: Exception) -> None:
        self._record_writes([])
        if self.op.kind is Kind.ENCLOSING and self.state.explained == str(error):
            return
        if incident := failure.explain_call(self.call, error, self.tensors, self.targets):
            self.state.report(incident)
            self.state.explained = incident.message

    def finish(self, result: Any) -> None:
        state, ledger = self.state, self.state.ledger
        end = internals.next_sequence_number()
        if isinstance(result, Tensor):
            results = [result]
        else:
            results = tensors_in(result) if isinstance(result, tuple | list) else []
        if ledger.touched and not self.run:
            self._note_readers()
        unchanged = self.plain and internals.versions(self.tensors) == self.versions
        if self.only_counted:  # unless it drew its target into a graph
            unchanged = end == self.first_node or self.op.kind is Kind.NORM
        self.call.results = internals.tensor_addresses(results)
        if unchanged and state.coasting.thread and self._defer(results, end):
            return
        if self.spares_saves and end != self.first_node:
            span = (self.first_node, end, self.call)
            state.coasting.defer_write(span, self.targets[0], self.tensors, self.versions[0])
            return
        written = [] if unchanged else self._record_writes(self.targets)
        fresh = self._record_results(results)
        if end != self.first_node:
            self._record_nodes(fresh, written, end)
        if self.op.kind is not Kind.PLAIN:
            self._finish_special()
        if self.run and self.run.silent.call_taint:
            for tensor in fresh + written:
                self.run.silent.tainted.setdefault(memories.of(tensor), self.run.silent.call_taint)
        if ledger.exposed and not self.run and not state.thread.compiled and state.thread.watches:
            state.lines.start()
        if ledger.fresh_hits:
            hits, ledger.fresh_hits = ledger.fresh_hits, []
            if self.run:
                self.run.silent.suspect(hits)
            if not self.call.step:  # a step is stopped at its end, not half done
                state.stop_at_write(hits)

    def _defer(self, results: list[Tensor], end: int) -> bool:
        if end == self.first_node or not results or self.packer or self.run:
            return False
        if self.op.name == "__getitem__" and has_array(self.args[1]):
            return False
        if not self.state.coasting.can_defer(self.tensors):
            return False
        self.state.coasting.defer((self.first_node, end, self.call), results, self.tensors)
        if len(results) > 1 or self.call.results[0] in self.call.arguments:
            self._record_results(results)
        return True

    def _finish_special(self) -> None:
        if self.op.kind is Kind.REBIND:
            self.state.ledger.rebind(self.call, self.args[0], *self.rebound)
        elif self.op.kind is Kind.MAKE_LEAF and self.tensors:
            memories.of(self.tensors[0]).made_leaf = self.call

    def _record_writes(self, expected: list[Tensor]) -> list[Tensor]:
        changes = [
            (tensor, before, after)
            for tensor, before in zip(self.tensors, self.versions, strict=True)
            if (after := internals.version(tensor)) != before
        ]
        if not changes and not expected:
            return []
        late = bool(self.state.coasting.pending)
        self.state.coasting.catch_up()
        # An operand that is a view of the target changes version along with it.
        intended = set(map(id, self.targets))
        changes.sort(key=lambda change: id(change[0]) not in intended)
        bumped = {id(tensor) for tensor, _, _ in changes}
        for tensor in expected:
            if id(tensor) not in bumped and self._may_write_uncounted(tensor):
                changes.append((tensor, internals.version(tensor), internals.version(tensor)))
        self._join_step()
        ledger, call = self.state.ledger, self.call
        by_verdict: dict[Verdict, list[Write]] = {}
        done = set()
        for tensor, before, after in changes:
            memory = memories.of(tensor)
            if after != before and memory in done:
                continue
            done.add(memory)
            if not memory.address:  # with no storage to go by, only counters link it to saves
                self.state.poller.counters(call, Sight.CALL)
            if self.op.kind is Kind.ENCLOSING and memory.writes:
                inner = memory.writes[-1]
                before = inner.after if inner.call.time > call.time else before
                if before >= after:
                    continue
            write = Write(call, call.op, memory, before, after)
            verdict = ledger.write(write, tensor, self.tensors, counted_only=late)
            if verdict is Verdict.SAVED or memory.parameter or not call.step:
                by_verdict.setdefault(verdict, []).append(write)
        for verdict, writes in by_verdict.items():
            ledger.log(writes, verdict)
        return [tensor for tensor, _, _ in changes]

    def _may_write_uncounted(self, tensor: Tensor) -> bool:
        if self.op.kind in (Kind.UNCOUNTED, Kind.NORM):
            return True
        # An in-place name with no bump is mostly a no-op, so only a fingerprint can convict it.
        saves = self.state.ledger.saves_on(memories.known.get(internals.address(tensor)))
        return bool(saves) and all(save.digest for save in saves)

    def _join_step(self) -> None:
        step = self.state.thread.step
        if step and user_frame(step) == user_frame(self.call):
            self.call.step = step

    def _record_results(self, results: list[Tensor]) -> list[Tensor]:
        """Note where each new tensor came from, and return those."""
        call, fresh = self.call, []
        for tensor, address in zip(results, call.results, strict=True):
            for argument in self.tensors:
                if tensor is argument:
                    break
            else:
                fresh.append(tensor)
                memory = memories.known.get(address)
                if address and address in call.arguments:
                    parent = self.tensors[internals.addresses(self.tensors).index(address)]
                    memories.add_alias(memory or memories.of(parent), tensor, parent, call)
                elif memory is None:
                    memories.create(tensor, address).origin = call
                elif self.packer and not (memory.origin or memory.owners):
                    memory.origin = call
        return fresh

    def _record_nodes(self, fresh: list[Tensor], written: list[Tensor], end: int) -> None:
        state = self.state
        state.coasting.catch_up()
        call = state.thread.compiled or self.call
        if call is not self.call:
            call.results = [*call.results, *self.call.results]
        span = (self.first_node, end, call)
        made: list[tuple[Node, RealNode]] = []
        roots = [tensor.grad_fn for layers in map(internals.layers, fresh) for tensor in layers]
        for root in roots + list(map(newest_node, written)):
            if root is not None:
                new = state.graph.record(root, span, state.thread.spans, self.packer is not None)
                if new:
                    new[-1][0].is_result = True
                    made += new
        if len(fresh) > 1:
            tell_results_apart(fresh)
        if len(made) < end - self.first_node:
            state.thread.spans.append(span)
        if not made:
            return
        for recording in state.recordings:
            recording.loose_nodes.append(made[-1][0])
        if self.packer:
            attachments.attach_packed(state.graph, made, self.packer)
        if written or self.op.kind is Kind.ENCLOSING:
            candidates = attachments.possibly_saved(self.op.name, self.args, self.tensors) + fresh
            attachments.attach_hidden(state.graph, made, candidates)
        if self.checkpoint and self.checkpoint.unattached and not state.thread.checkpoint:
            state.graph.attach(*made[-1], self.checkpoint.unattached)
            self.checkpoint.unattached = []
        if self.run and self.run.silent.tainted:
            for save in (save for node, _ in made for save in node.saves):
                if save.keeping is Keeping.CHECKED and not save.unread:
                    self.run.silent.saved_again(save)

    def _note_readers(self) -> None:
        """Who uses a tensor after the write decides whether the write can be made out of place."""
        for tensor in self.tensors:
            memory = memories.known.get(internals.address(tensor))
            if memory and memory.readers is not None and len(memory.readers) < MOST_READERS:
                memory.readers.append((self.call, internals.identity(tensor)))

    def _note_rereads(self, checkpoint: Checkpoint) -> None:
        """The recomputation will read again whatever came from outside the checkpoint."""
        for tensor in self.tensors:
            memory = memories.of(tensor)
            outside = memory.origin is None or memory.origin.time < checkpoint.started
            if outside and memory.address and memory.address not in checkpoint.read:
                checkpoint.read.add(memory.address)
                if not any(tensor is target for target in self.targets):
                    save = self.state.ledger.save("input", tensor, self.call, Keeping.REREAD)
                    checkpoint.unattached.append(save)
