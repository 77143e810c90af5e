"""The work on a call within a checkpoint or a custom Function, the first time or again."""

import threading
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls.entries import Entry
from gradwatch.record.intercept import checkpoints, repeats
from gradwatch.record.passes.running import RunningPass
from gradwatch.record.recomputed.first_run import FirstRun
from gradwatch.record.recomputed.recomputation import Outcome, Recomputation
from gradwatch.record.recomputed.trail import Invocation, Trail
from gradwatch.record.saves import graph
from gradwatch.record.torch import checkpointing, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import Call, Node


class RepeatedCall:
    """Checkpoints nest, so one call can be in a forward pass and in a recomputation at once."""

    checkpoint: FirstRun | None = None
    """The non-reentrant one whose forward pass it is in."""

    def __init__(self, trails: list[Trail], run: RunningPass | None) -> None:
        self._trails, self._run = trails, run
        self._invocations: list[Invocation] = []
        self.suspects: list[tuple[Recomputation, Invocation | None, Invocation]] = []
        """Each with the call that it repeats. What their nodes save must be looked at."""

    @classmethod
    def of(cls, call: Call, pack: Any, run: RunningPass | None) -> "RepeatedCall | None":
        hooked = pack and checkpoints.trail_under(pack, call.time)
        function = checkpoints.reentrant.get(threading.get_ident())
        repeat = run and checkpoints.repeat_in(run, call) if not _is_repeat(hooked) else None
        if not (hooked or function or repeat):
            return None
        made = cls([trail for trail in (hooked, function, repeat) if trail], run)
        if isinstance(hooked, FirstRun):
            made.checkpoint = hooked
        return made

    def begin(self, described: tuple[Any, ...], targets: list[Tensor]) -> None:
        """`described` is the op, the call, its arguments, its keywords and its tensors."""
        for trail in self._trails:
            self._invocations.append(invocation := trail.describe(*described))
            if isinstance(trail, FirstRun):
                trail.add(invocation, described[-1], targets)
            elif isinstance(trail, Recomputation):
                if self._run:
                    repeats.of(self._run).latest = trail
                first, is_suspect = trail.add(invocation)
                if is_suspect:
                    self.suspects.append((trail, first, invocation))

    def fail(self, error: Exception, operands: list[Tensor], packed: list[Tensor]) -> None:
        for trail in self._trails:
            if isinstance(trail, Recomputation):
                trail.raised = str(error)
        if checkpointing.is_early_stop(error):
            self._judge(operands, [], packed, [])

    def finish(
        self,
        entry: Entry | None,
        roots: list[RealNode],
        operands: list[Tensor],
        results: list[Tensor],
        packed: list[Tensor],
        made: list[Node],
    ) -> None:
        """`made` has those of its nodes that are recorded."""
        for trail, invocation in zip(self._trails, self._invocations, strict=True):
            invocation.has_nodes = bool(roots)
            trail.note_results(invocation, results, operands)
        if entry and roots and self.checkpoint:
            self.checkpoint.carry(entry, graph.record_of(roots[0]))
        if self.suspects or watches.options.deep:
            self._judge(operands, results, packed, made)

    def _judge(
        self, operands: list[Tensor], results: list[Tensor], packed: list[Tensor], made: list[Node]
    ) -> None:
        given = tensors.tensor_addresses(operands)
        returned = self._invocations[0].call.results
        is_written = any(one is other for one in results for other in operands)
        is_view = bool(returned) and not is_written and set(returned) <= set(given)
        for trail, invocation in zip(self._trails, self._invocations, strict=True):
            if invocation.given is not None and not is_view:
                packs_both_times = trail is self.checkpoint or _is_repeat(trail)
                invocation.sketch_outputs(results, packed if packs_both_times else [])
        saved = [(tensors.address(tensor), tensors.region(tensor)) for tensor in packed]
        saved += [
            (one.address, one.region) for node in made for one in node.saves if not one.unread
        ]
        for repeat, first, again in self.suspects:
            repeat.judge(first, again, Outcome(operands, results, is_view, saved))
            if self._run and not repeat.builds_graph:
                repeats.of(self._run).note(repeat)


def _is_repeat(trail: Trail | None) -> bool:
    """Whether it is the recomputation of a non-reentrant checkpoint."""
    return isinstance(trail, Recomputation) and not trail.builds_graph
