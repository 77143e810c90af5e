"""A custom backward or a hook writes into its incoming gradient, which another branch also holds.

An addition hands one tensor to both its inputs. The engine's queues cannot be looked into, so
reference counts tell that the tensor is shared, and the nodes above are run on a blank to tell
with whom.
"""

import sys
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import storages
from gradwatch.record.passes.examined import ExaminedPass
from gradwatch.record.passes.running import RunningPass
from gradwatch.record.saves import alarms, graph
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import gradients_in, modes, nodes, tensors
from gradwatch.trace import graphs
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import Call, IncidentKind, Node, Region

Inlet = tuple[Node, int]
"""A node, and which of its incoming gradients."""

_cleared: dict[Hashable, int] = {}
"""When each write was found harmless, by its expression and the way its gradient was held.
The graph may change, so a pass that is recorded anyway asks again."""


class SharedWrite(NamedTuple):
    """A write that is about to reach another node's gradient."""

    storage: storages.Storage
    region: Region
    before: fingerprints.Fingerprint | None
    giver: Node
    other: Node

    def report(self, run: RunningPass, call: Call) -> None:
        """Call it after the write."""
        writes = [write for write in self.storage.writes or () if write.call is call]
        if writes and fingerprints.differs(self.before, self.storage(), self.region):
            backward = run.examine().examined.backward
            incident = Incident(IncidentKind.SILENT, self.other, None, writes, backward)
            incident.shared_by = self.giver
            run.alarmed |= alarms.report(incident)


def before_write(run: RunningPass, call: Call, target: Tensor) -> SharedWrite | None:
    if tensors.COUNTS_HOLDERS and not tensors.other_holders(target):
        return None
    found = gradients_in.on_memory_of(target, sys._getframe())
    if found and not tensors.COUNTS_HOLDERS:
        watches.note_blind_spot("old_torch.shared_gradient")
        return None
    if found is None or found.other_holders < 1:
        return None
    is_whole = target.nbytes == tensors.storage(target).nbytes()
    key = instruction_key(call), found.other_holders, is_whole
    if not run.is_recorded and _cleared.get(key, 0) > watches.unbroken_since:
        return None
    examined = run.examine().examined
    running = graph.record_of(nodes.running_node())
    is_known = running is not None and running in examined.executing
    sharers = _Queues(examined, running).sharers(found.index) if running and is_known else None
    if sharers is None:
        _cleared[key] = call.time
        return None
    storage, region = storages.of(target), tensors.region(target)
    before = fingerprints.take(storage(), region)
    return SharedWrite(storage, region, before, *sharers)


class _Queues:
    """The gradients that wait in the engine while one node runs."""

    def __init__(self, examined: ExaminedPass, running: Node) -> None:
        self._real, self._running = examined.real, running
        order = graphs.engine_order(examined.backward.executing)
        self._waiting = set(order[order.index(running) + 1 :])
        self._givers: dict[Inlet, list[Node]] = {}
        for node in order[: order.index(running)]:
            for inlet in filter(None, self._inlets_below(node)):
                self._givers.setdefault(inlet, []).append(node)

    def _inlets_below(self, node: Node) -> list[Inlet | None]:
        edges = ((graph.record_of(real), index) for real, index in self._real[node].next_functions)
        return [(below, index) if below else None for below, index in edges]

    def sharers(self, index: int) -> tuple[Node, Node] | None:
        """The node that gave this gradient out twice, and one that has yet to use it."""
        own = inlet = (self._running, index)
        # A second gradient for one inlet is added to the first, in new memory.
        while len(givers := self._givers.get(inlet, [])) == 1:
            held = self._handed_down(givers[0], self._blank(givers[0]))
            if own not in held:
                break
            for other, region in held.items():
                if other[0] in self._waiting and fingerprints.overlap(region, held[own]):
                    return givers[0], other[0]
            inlet = givers[0], 0
        return None

    def _blank(self, node: Node) -> Tensor:
        return torch.empty(node.shape or (), dtype=node.dtype, device="meta")

    def _handed_down(self, top: Node, blank: Tensor) -> dict[Inlet, Region]:
        """Where this gradient's memory ends up, through the nodes that have run."""
        found, pending = {}, [(top, blank)]
        while pending:
            node, gradient = pending.pop()
            for inlet, part in zip(
                self._inlets_below(node), self._run(node, gradient), strict=False
            ):
                is_same = part is not None and tensors.address(part) == tensors.address(blank)
                if inlet and part is not None and is_same and len(self._givers[inlet]) == 1:
                    if not gradients_in.fits(self._real[inlet[0]], inlet[1], part):
                        continue
                    found[inlet] = tensors.region(part)
                    if inlet[0] is not self._running and inlet[0] not in self._waiting:
                        pending.append((inlet[0], part))
        return found

    def _run(self, node: Node, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Only one that saves nothing can pass its gradient on as it is."""
        real = self._real[node]
        if node.name == gradients_in.OF_MODULE_HOOKS and len(node.inputs) == 1:
            return (gradient,)
        if node.leaf or nodes.slots(real) or nodes.hides_saves(real):
            return ()
        try:
            with torch.no_grad(), modes.unobserved():
                results = real(gradient)
        except (RuntimeError, TypeError):  # it computes, or takes several gradients
            return ()
        return results if isinstance(results, tuple) else (results,)
