"""One run of the engine. A healthy one is only counted, and its graph is never walked."""

import sys
from collections import deque
from functools import cached_property
from itertools import filterfalse
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.calls.entries import Entry
from gradwatch.record.cuts import following
from gradwatch.record.cuts import passes as cut_passes
from gradwatch.record.nans import backward as nans
from gradwatch.record.nans import forward
from gradwatch.record.passes import failure
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.passes.stale_reads import StaleReads, is_own_update
from gradwatch.record.saves import (
    alarms,
    attention,
    gradients,
    graph,
    live,
    polling,
    rereads,
    writes,
)
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import modes, nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import (
    ACCUMULATE_OP,
    MOST_EARLIER_PASSES,
    Call,
    KnownBy,
    Node,
    Pass,
    Verdict,
)

FEW_SAVES = 16
"""So few are polled one and all, which is cheaper than finding out which are on the graph."""
MOST_UNSEARCHED = 64

under_way: list["RunningPass"] = []
recent: deque[Pass] = deque(maxlen=MOST_EARLIER_PASSES)


def reset() -> None:
    under_way.clear()


def current() -> "RunningPass | None":
    if not under_way or nodes.running_node() is None:
        return None
    # A GPU's nodes run on a thread of the engine's, not on the one that called backward.
    own = log.here.log
    for run in reversed(under_way):
        if run.thread is own:
            return run
    return under_way[-1]


class RunningPass:
    """It holds real nodes, which the running engine keeps alive anyway."""

    _nan_check: nans.NanCheck | None = None
    _recorded: ExaminedPass | None = None
    leaves_its_graph = False
    """An inner pass that also runs older nodes. They outlive its roots, so each gets the mark."""

    def __init__(self, call: Call, arguments: dict[str, Any]) -> None:
        self.call = call
        self.thread = log.here.log
        self.outer = current()
        self._arguments = arguments
        self._accumulates = arguments.get("accumulate_grad", True)
        ends = arguments["outputs"]
        self._roots = [real for real in map(ExaminedPass.node_of, ends) if real is not None]
        keeps, creates = bool(arguments["keep_graph"]), arguments["create_graph"]
        self.record = Pass(call, keeps, creates, bool(arguments.get("inputs")))
        if self.outer:
            self.record.outer, self.record.run_for = self.outer.record, log.running_nodes_call()
        self._first_node = nodes.next_sequence_number()
        self._walk, self._walked = graph.under(self._roots), {*self._roots}
        self._gradient_versions = {} if self.outer else gradients.versions()
        self.reads: StaleReads | None = None
        """None until the pass is examined."""
        self.alarmed = False

    def begin(self) -> None:
        self._site = instruction_key(self.call)
        if live.exposed:
            attention.tracer.stop()
        is_wanted = attention.is_eager if self.outer else attention.wants_picture(self._site)
        builds_on_gradients = self._accumulates and (
            self.record.create_graph or (live.on_gradients and self._saves_of_gradients())
        )
        if is_wanted:
            self._record_graph(has_begun=False)
            is_wanted = attention.examines_pictures()
        if is_wanted or builds_on_gradients or (live.by_save and self._meets_a_write()):
            self.examine(has_begun=False)
        if self.record.create_graph and not self._recorded:
            graph.pin_entries(self._roots)
        if forward.is_on:
            outer = self.outer._nan_check if self.outer else None
            self._nan_check = nans.NanCheck(
                self._roots, tensors.among(self._arguments["grads"]), outer
            )
        under_way.append(self)
        if attention.is_eager:
            attention.review()
        self.thread.passes += 1
        if not self.outer:
            self.thread.outermost_pass = self.call
            self.thread.building = self._entry(sys.maxsize) if self.record.create_graph else None

    def _entry(self, end: int) -> Entry:
        return Entry(self.call, self._first_node, end, modes.are_saves_hooked())

    def _meets_a_write(self) -> bool:
        is_few = len(live.counted) + len(live.exposed) <= FEW_SAVES
        polling.counters(self.call, None if is_few else self._live_saves)
        if live.exposed and polling.values(
            self.call, live.exposed.members() if is_few else self._live_saves
        ):
            attention.trace_for_longer()
        return bool(live.touched) and any(map(live.touched.has, self._live_saves))

    def _reaches(self, real: RealNode) -> bool:
        """Walks no further than it must. A result that outlives the pass is mostly near its top."""
        if real not in self._walked:
            for found in self._walk:
                self._walked.add(found)
                if found is real:
                    break
        return real in self._walked

    @cached_property
    def _live_saves(self) -> list[LiveSave]:
        if self._recorded:
            return self._recorded.live_saves()
        self._walked.update(self._walk)
        held = [one for real in self._walked for one in graph.live_saves(real) if one.is_live]
        return held + rereads.behind(self._walked) if live.reread else held

    def _record_graph(self, has_begun: bool) -> ExaminedPass:
        if self._recorded is None:
            earlier = [run for run in recent if run.call.time < self.call.time]
            self._recorded = ExaminedPass(self.record, self._roots, self._arguments, earlier)
            if not has_begun:
                self._recorded.drop_freed_unwatched()
            for recording in () if self.outer else watches.audience():
                recording.add_backward(self._recorded.backward)
        return self._recorded

    def examine(self, has_begun: bool = True) -> StaleReads:
        """Record the graph, and hook the nodes that a write has reached."""
        if self.reads is None:
            self.reads = StaleReads(self._record_graph(has_begun))
            self.reads.begin()
        return self.reads

    def end(self, results: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                self._succeed(results)
            else:
                self._fail(error)
        finally:
            self._close()

    def _succeed(self, results: Any) -> None:
        nan_check = forward.is_on and self._nan_check  # an inner pass may have found the first
        if nan_check:
            with modes.no_transforms():
                if found := nan_check.find(self._arguments, results):
                    alarms.report(nans.incident(found, self.examine().examined.backward))
                    forward.review()
                    self.alarmed = True
        if following.is_on and not self.outer:
            cut_passes.succeeded(self.record, self._arguments, results, recent)
        if self._recorded:
            self._recorded.mark_run(self._recorded.backward.executing)
            self._look_at_gradients()
        else:
            for recording in () if self.outer else watches.audience():
                recording.count_skipped_pass(self._site)
        if sums := gradients.sums_by(self.call, self._gradient_versions):
            writes.tell(sums, Verdict.UNSAVED)
        if self.record.create_graph:
            self._log_new_graph(tensors.among(results or ()))
        if results:
            self._claim(tensors.among(results))
        self._account_for_freed()

    def _claim(self, results: list[Tensor]) -> None:
        """Or a function that takes a gradient would seem to read it from outside."""
        given = tensors.addresses(self._arguments["grads"])
        for storage in storages.of_all(results):
            if storage.address not in given:
                storage.claim(self.call)

    def _account_for_freed(self) -> None:
        run = self.record
        if (
            live.counted
            and not (self._recorded or run.retain_graph)
            and self._may_have_freed_saves()
        ):
            self._release_saves()
        if self.outer or not run.frees_all or self.thread.has_unseen_calls:
            for real in graph.under(self._roots) if self.leaves_its_graph else self._roots:
                graph.mark_run(real, run)
        if self.outer or run.retain_graph:
            return
        if run.frees_all:
            graph.drop_freed(self.thread, self._has_run)
            return
        results = self.thread.results.alive()
        for _, _, real in results:
            self._has_run(real)
        if len(results) > MOST_UNSEARCHED:
            graph.search(self.thread)

    def _has_run(self, real: RealNode) -> bool:
        # To show by walking that a node is not on this graph would take all of it.
        if real not in self._walked and nodes.is_intact(real):
            return False
        if has_run := self._reaches(real):
            graph.mark_run(real, self.record)
        return has_run

    @staticmethod
    def _may_have_freed_saves() -> bool:
        """One whose storage has gone, as a batch's does, needs no search."""
        if len(live.counted) > FEW_SAVES:
            return True
        for one in live.counted.members():
            if one.storage.address and one.storage() is None:
                one.release()
        return bool(live.counted)

    def _release_saves(self) -> None:
        self._walked.update(self._walk)
        for real in self._walked:
            if (node := graph.record_of(real)) and not node.leaf:
                saves = live.of(node)
                if self.record.frees_all or (saves and not node.hooked and nodes.is_freed(real)):
                    node.last_pass = self.record
                    for one in saves:
                        one.release()
        if live.reread and self.record.frees_all:
            for one in rereads.behind(self._walked):
                one.release()

    def _gradients(self) -> list[Tensor]:
        if not self._accumulates:
            return []
        self._walked.update(self._walk)
        leaves = (real.variable for real in self._walked if type(real) is nodes.AccumulateGrad)
        return [leaf.grad for leaf in leaves if leaf.grad is not None]

    def _saves_of_gradients(self) -> list[LiveSave]:
        held = map(storages.known.get, tensors.addresses(self._gradients()))
        return [one for storage in held for one in live.on(storage)]

    def _look_at_gradients(self) -> None:
        """A node may have saved a `.grad` that this pass added to."""
        if self.reads and live.by_save:
            polling.counters(self.call, self._saves_of_gradients(), KnownBy.CALL, ACCUMULATE_OP)

    @property
    def is_recorded(self) -> bool:
        return self._recorded is not None

    @property
    def is_tainted(self) -> bool:
        return bool(self.reads and self.reads.taint.causes)

    def poll(self, call: Call) -> None:
        """A hook or a custom backward is making a call."""
        if live.on_gradients:
            self._look_at_gradients()
        if (live.exposed or attention.is_eager) and (found := attention.poll(call)):
            self._suspect(found)

    def poll_counters(self, call: Call, saves: list[LiveSave]) -> None:
        if found := polling.counters(call, saves):
            self._suspect(found)

    def _suspect(self, spoiled: list[LiveSave]) -> None:
        """A write in an inner pass can reach what the passes around it have yet to read."""
        self.examine().suspect(spoiled)
        if self.outer:
            self.outer._suspect([*filterfalse(is_own_update, spoiled)])

    def after_call(
        self, made: list[Tensor], new_nodes: list[Node], spoiled: list[LiveSave]
    ) -> None:
        if self.is_tainted:
            self.examine().after_call(made, new_nodes)
        if spoiled:
            self._suspect(spoiled)

    def _log_new_graph(self, results: list[Tensor]) -> None:
        end = nodes.next_sequence_number()
        self.thread.add_unseen(entry := self._entry(end))
        if end == self._first_node:  # numbers are per thread, and a GPU's nodes are made on another
            entry = Entry(self.call, 0, sys.maxsize, entry.hooked)
        roots = self.thread.add_results(entry, results + self._gradients())
        if attention.is_eager:
            graph.record(roots)

    def _fail(self, error: BaseException) -> None:
        reads = self.examine()
        examined, backward = reads.examined, reads.examined.backward
        self._look_at_gradients()
        polling.counters(stacks.capture(self.call.op), examined.live_saves())
        backward.error = type(error).__name__
        if not self.thread.has_explained(error, self.call):
            lost = cut_passes.explain(error, self.record, self._arguments, recent)
            for incident in lost or failure.explain(examined, error, reads.reached):
                alarms.report(incident)
                self.thread.note_explained(error)
        if self.outer:
            if self.thread.has_explained(error, self.call):
                self.outer.thread.note_explained(error)
            outer = self.outer.examine().examined.backward
            outer.failed_at = graph.record_of(nodes.running_node())
        if backward.failed_at in examined.executing:
            order = graphs.engine_order(backward.executing)
            examined.mark_run(order[: order.index(backward.failed_at)])
        else:
            examined.release_finished(examined.live_saves())

    def _close(self) -> None:
        if self._nan_check:
            self._nan_check.close()
        if self in under_way:
            under_way.remove(self)
            self.thread.passes -= 1
        if self._recorded:
            self._recorded.unfollowed.make_live()
        if self.reads:
            self.alarmed |= self.reads.alarmed
            self.reads.close()
        if self.outer:
            self.outer.alarmed |= self.alarmed
        else:
            recent.append(self.record)
            self.thread.outermost_pass = self.thread.building = None
            self.thread.last_pass_at = self.call.time
            attention.after_pass()


def current_reads() -> StaleReads | None:
    return run.reads if (run := current()) else None
