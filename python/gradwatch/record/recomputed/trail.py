"""The calls of one run of a function, with what it takes to tell whether another run is alike."""

from __future__ import annotations

from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from gradwatch.record.recomputed import outside, plain
from gradwatch.record.recomputed.outside import Outside
from gradwatch.record.recomputed.takings import Takings
from gradwatch.record.silent.sketches import Sketch, sketches_of
from gradwatch.record.torch import checkpointing, ops, tensors
from gradwatch.record.torch.ops import Kind, Op
from gradwatch.trace.model import Call

TRAIL = "gradwatch_trail"
"""Where a custom node, or a checkpoint's hook, keeps its trail."""
_SEED_TYPES = (torch.int64, torch.uint64)
Form = tuple[Any, Any]
"""A shape and a dtype."""
Sketched = tuple[int, Sketch]
"""A tensor's address and its values."""


def sketched(values: list[Tensor]) -> list[Sketched]:
    return [*zip(tensors.tensor_addresses(values), sketches_of(values), strict=True)]


class Invocation:
    """One call in a trail."""

    forms: list[Form] | None = None
    """Those of its results. None if it did not return."""
    has_nodes = False
    nodes_made = 0
    inputs: list[Sketched] | None = None
    got: list[Sketch] | None = None
    """Under `--deep`: the values that it read, and those that it made."""
    is_unsettled = False
    """In a forward pass: it may be the first to use the values of a tensor from outside."""
    takings: Takings | None = None
    """In a forward pass: what it took from a tensor that the function fills only in part."""
    is_suspect = False
    """In a recomputation: it differs, or may use what does. Its saves must be looked at."""
    original: Invocation | None = None
    """The call that a suspect repeats."""

    def __init__(
        self,
        trail: Trail,
        op: Op,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: list[Tensor],
        addresses: tuple[int, ...],
    ) -> None:
        self.op, self.call = op, call
        self.reads: list[Outside | None] = [None] * len(operands)
        """For each tensor that it was given: its record, or None if this run made it."""
        for index, address in enumerate(addresses):
            if address not in trail.made:
                self.reads[index] = outside.of(operands[index], address, trail.started)
        self.plain = plain.among(args, kwargs) if kwargs or 0 in call.arguments else {}

    def is_like(self, other: Invocation) -> bool:
        return (
            self.reads == other.reads
            and self.plain == other.plain
            and self.op.name == other.op.name
        )

    def other_arguments(self, first: Invocation) -> list[int | str]:
        """Where its plain arguments differ in a way that could change its result."""
        if self.op.kind in (Kind.ENCLOSING, Kind.MAKE_LEAF):  # inner calls speak for the former
            return []
        return [
            name
            for name, value in self.plain.items()
            if (old := first.plain.get(name, value)) != value
            and repr(old) != repr(value)  # NaN is unequal to itself
            and name not in checkpointing.SPEED_OPTIONS
            # With no momentum, a norm layer passes one over the number of its calls.
            and (self.op.kind is not Kind.NORM or type(value) is bool)
        ]

    def sketch_inputs(self, operands: list[Tensor]) -> None:
        if not checkpointing.is_blank(self.op.name):
            read = ops.values_read(self.op, operands)
            self.inputs = sketched(read[checkpointing.is_random_fill(self.op.name) :])

    @property
    def given(self) -> list[Sketch] | None:
        return None if self.inputs is None else [values for _, values in self.inputs]

    def sketch_outputs(self, results: list[Tensor], packed: list[Tensor]) -> None:
        """What it saved comes first, since a recomputation's last call gives no results."""
        call = self.call
        made = [one for one in packed if tensors.address(one) not in call.arguments]
        self.got = sketches_of([*filterfalse(self._may_be_blank, made), *results])

    def _may_be_blank(self, saved: Tensor) -> bool:
        """A kernel fills only some bytes of its workspace, and a seed only if it has to draw."""
        is_seed = saved.dtype in _SEED_TYPES and saved.numel() <= 2 and not self.op.takes_index
        return is_seed or saved.dtype is torch.uint8


class Trail:
    def __init__(self, started: int) -> None:
        self.started = self.ended = started
        self.invocations: list[Invocation] = []
        self.made: dict[int, int] = {}
        """When it last made memory at each address."""

    def add(
        self, call: Invocation, operands: list[Tensor], targets: list[Tensor] | None, /
    ) -> bool:
        """Returns whether the call must be judged once it has run."""
        raise NotImplementedError
