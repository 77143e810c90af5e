"""The calls of one run of a function, with what it takes to tell whether another run is alike."""

from typing import Any

import torch
from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.recomputed import outside
from gradwatch.record.recomputed.outside import Outside
from gradwatch.record.silent.sketches import Sketch, sketches_of
from gradwatch.record.torch import checkpointing, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call

Form = tuple[Any, Any]
"""A shape and a dtype."""
_PLAIN_VALUES = (int, float, str)


class Invocation:
    """One call in a trail."""

    __slots__ = ("call", "forms", "given", "got", "has_nodes", "op", "plain", "reads")

    def __init__(
        self, op: Op, call: Call, reads: list[Outside | None], plain: dict[int | str, Any]
    ) -> None:
        self.op, self.call = op, call
        self.reads = reads
        """For each tensor that it was given: its record, or None if this run made it."""
        self.plain = plain
        """Its numbers, flags and strings, by position or keyword."""
        self.forms: list[Form] | None = None
        """Those of its results. None if it did not return."""
        self.has_nodes = False
        self.given: list[Sketch] | None = None
        self.got: list[Sketch] | None = None
        """Under `--deep`: the values that it read, and those that it made."""

    def is_like(self, other: "Invocation") -> bool:
        return (
            self.reads == other.reads
            and self.plain == other.plain
            and self.op.name == other.op.name
        )

    def other_arguments(self, first: "Invocation") -> list[int | str]:
        """Where its plain arguments differ in a way that could change its result."""
        if self.op.kind in (Kind.ENCLOSING, Kind.MAKE_LEAF):  # inner calls speak for the former
            return []
        return [
            name
            for name, value in self.plain.items()
            if repr(first.plain.get(name, value)) != repr(value)
            and name not in checkpointing.SPEED_OPTIONS
            # With no momentum, a norm layer passes one over the number of its calls.
            and (self.op.kind is not Kind.NORM or type(value) is bool)
        ]

    def sketch_inputs(self, operands: list[Tensor]) -> None:
        if not checkpointing.is_blank(self.op.name):
            read = ops.values_read(self.op, operands)
            self.given = sketches_of(read[checkpointing.is_random_fill(self.op.name) :])

    def sketch_outputs(self, results: list[Tensor], packed: list[Tensor]) -> None:
        """What it saved comes first, since a recomputation's last call gives no results."""
        call = self.call
        made = [one for one in packed if tensors.address(one) not in call.arguments]
        # A kernel's workspace is bytes, of which it fills only some.
        self.got = sketches_of([one for one in made if one.dtype is not torch.uint8] + results)


class Trail:
    def __init__(self, started: int) -> None:
        self.started = started
        self.invocations: list[Invocation] = []
        self.made: dict[int, int] = {}
        """When it last made memory at each address."""

    def describe(
        self, op: Op, call: Call, args: tuple[Any, ...], kwargs: Any, operands: list[Tensor]
    ) -> Invocation:
        made, started = self.made, self.started
        reads = [
            None if (at := tensors.address(tensor)) in made else outside.of(tensor, at, started)
            for tensor in operands
        ]
        named = (*enumerate(args), *kwargs.items())
        plain = {name: value for name, value in named if isinstance(value, _PLAIN_VALUES)}
        invocation = Invocation(op, call, reads, plain)
        if watches.options.deep:
            invocation.sketch_inputs(operands)
        return invocation

    def note_results(
        self, invocation: Invocation, results: list[Tensor], operands: list[Tensor]
    ) -> None:
        invocation.forms = [(tensors.shape(tensor), tensor.dtype) for tensor in results]
        given = tensors.tensor_addresses(operands)
        for address in invocation.call.results:
            if address not in given:
                self.made[address] = invocation.call.time
