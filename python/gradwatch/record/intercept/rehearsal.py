"""Finding the lines of an autograd error that the compiler met while it traced a function.

The compiler's graph is run again under the watch, on tensors with no data. So none of the user's
code runs twice, and nothing is computed or written.
"""

import sys
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, fx

from gradwatch.record import watches
from gradwatch.record.calls import stacks
from gradwatch.record.passes import stale_saves
from gradwatch.record.saves import alarms
from gradwatch.record.torch import compiler, modes, nodes, tensors
from gradwatch.record.torch.compiler import TracedCall
from gradwatch.record.torch.nodes import Refusal
from gradwatch.trace.incident import Compiled, Incident
from gradwatch.trace.model import Call, Frames, IncidentKind


class Rehearsal:
    def __init__(self, graph: fx.Graph, call: Call) -> None:
        self.graph, self._call = graph, call
        self._traced: dict[TracedCall, Frames] = {}
        self._without_example: list[TracedCall] = []
        self._values: dict[fx.Node, Any] = {}
        self._handed_on: list[Tensor] = []
        """What leaves the graph, or enters a part of it that is not run."""

    def note(self, node: fx.Node, frames: Frames) -> None:
        self._take_examples()
        self._traced[traced := TracedCall(node)] = frames
        self._without_example.append(traced)

    def _take_examples(self) -> None:
        self._without_example = [one for one in self._without_example if not one.take_example()]

    def explain(self, error: BaseException | None) -> None:
        """`error` is the one that is leaving the compiled call, if any."""
        refusal = nodes.read_error(error) if compiler.is_own_error(error) else None
        if refusal is None:
            return
        self._take_examples()
        before = self._counts()
        # The error is meant to come again, and any other only ends the search.
        with (
            suppress(Exception),
            warnings.catch_warnings(action="ignore"),
            torch.enable_grad(),
            compiler.without_data(),
            ExitStack() as cleanup,
        ):
            self._run(cleanup)
        found = [one for one, count in self._counts().items() if count != before.get(one)]
        watches.safely(self._conclude, found, refusal, str(error))

    @staticmethod
    def _counts() -> dict[Incident, int]:
        return {one: one.count for each in watches.audience() for one in each.incidents.values()}

    def _run(self, cleanup: ExitStack) -> None:
        for traced, frames in self._traced.items():
            stacks.pose_as(sys._getframe(), frames, self._call)
            node: Any = traced.node
            args, kwargs = fx.node.map_arg(traced.arguments, self._values.__getitem__)
            if node.target is compiler.ENTER_AUTOCAST:  # it decides what is saved
                self._values[node] = block = cleanup.enter_context(ExitStack())
                block.enter_context(torch.autocast(*args))
            elif node.target is compiler.EXIT_AUTOCAST:
                args[0].close()
            elif not traced.is_plain:
                self._handed_on += tensors.among(args)
                self._values[node] = traced.stand_in()
            elif node.op == "call_method":
                self._values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                self._values[node] = node.target(*args, **kwargs)
        stacks.pose_as(sys._getframe(), (), self._call)
        ends = [end for end in self._handed_on if end.requires_grad]
        with modes.no_function_modes():
            gradients = [*map(torch.ones_like, ends)]
        torch.autograd.backward(ends, gradients)

    def _conclude(self, found: list[Incident], refusal: Refusal, message: str) -> None:
        given = [value for node, value in self._values.items() if node.op == "placeholder"]
        shared = set(tensors.addresses(given + self._handed_on))
        for incident in found:
            is_private = incident.save is not None and incident.save.address not in shared
            incident.compiled = Compiled(self._call, is_private)
        if not found:
            incident = Incident(refusal.kind, refused=self._call)
            if refusal.kind is IncidentKind.VERSION:
                incident = stale_saves.placeholder("tensor", self._call, refusal).incident(
                    refusal.kind
                )
            incident.message, incident.compiled = message, Compiled(self._call, False)
            alarms.report(incident)
