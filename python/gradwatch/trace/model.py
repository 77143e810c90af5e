"""The records of a recording.

They hold no tensor and no autograd node. They point only backwards in time, so reference counting
frees the records of a finished training step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from types import CodeType
from typing import Any, NamedTuple

# The names of calls and writes that are no tensor op.
UNKNOWN_OP = "unknown"
GRADIENT_OP = ".grad"
ACCUMULATE_OP = ".grad +="
REBIND_OP = ".data ="
STEP_OP = "step"
BATCH_OP = "batch"
CHECKPOINT_OP = "checkpoint"
COMPILED_OP = "compiled region"
REENTRANT_CHECKPOINT_OP = "CheckpointFunction.apply"
CUDA_GRAPH_OP = "CUDA graph"
TRITON_OP = "Triton kernel"
BROADCAST_OP = "buffer broadcast"
GATHER_OP = "all-gather"

BLANK_OPS = ("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")
CONSTRAINING_OPS = ("clamp_", "clamp_min_", "clamp_max_", "clip_", "renorm_")

MOST_EARLIER_PASSES = 32
MOST_HITS = 8
"""The writes that a save keeps. Once it is stale, later ones are not followed."""

blank = object.__new__
"""Makes a record with only its defaults. Where every call or weight makes one, its other fields
are then set in line: on a small model, going through `__init__` costs a tenth of the step."""

Frames = tuple[tuple[CodeType, int], ...]
"""Code objects and instruction offsets, innermost first. Source lookup waits for a report.

Like addresses they are kept in tuples, which the garbage collector soon stops looking at."""


@dataclass(slots=True, eq=False)
class Module:
    """An `nn.Module` instance."""

    class_name: str
    inplace: bool
    builtin: bool
    """One of `torch.nn`'s own classes."""
    parent: Module | None = None
    attribute: str = ""
    variable: str | None = None
    first_caller: Frames | None = None
    first_method: str | None = None
    """If its first caller wrote `module.forward(x)` or the like, and not `module(x)`."""
    calls: int = 0
    weights: int = 0
    """How many parameters it has, with those of its children."""
    described_at: int = 0

    @property
    def root(self) -> Module:
        return self.parent.root if self.parent and not self.variable else self


@dataclass(eq=False)
class Scope:
    """One call of a module. Its frames reach up to the enclosing scope."""

    module: Module
    frames: Frames
    parent: Scope | None
    arguments: Sequence[int]
    time: int
    number: int
    """Which call of its module this is."""
    is_training: bool = True
    latest: int = 0
    """The time of the last call or scope directly within it."""


@dataclass(eq=False)
class Call:
    """One call into PyTorch. Its positional arguments and results are kept as memory addresses."""

    time: int
    op: str
    frames: Frames
    scope: Scope | None
    arguments: Sequence[int] = ()
    listed: Sequence[int] = ()
    """The parts of an index such as `[rows, columns]`, or of a list at which a graph was cut."""
    results: tuple[int, ...] = ()
    statistics: Sequence[int] = ()
    """The running statistics that it moves. Its node saves them, but never reads them."""
    is_method: bool = False
    step: Call | None = None
    """The optimizer step that this call is a part of."""
    in_backward: bool = False
    gradients_off: bool = False
    """It ran under `no_grad` or the like."""


class Region(NamedTuple):
    """Where a tensor lies in its memory, in elements."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    local: Any = None
    """For a DTensor, the `Region` of this rank's part, which is all that its memory holds."""


@dataclass(slots=True, eq=False)
class Alias:
    """A call that made a new tensor on the memory of `parent`. Both are tensor identities."""

    tensor: int
    parent: int
    call: Call
    version: int
    """The one that it began with."""


@dataclass(eq=False)
class Memory:
    """A storage, which views, `detach()` and `.data` all share."""

    address: int
    shape: tuple[int, ...]
    dtype: Any
    device: Any
    origin: Call | None = None
    made_leaf: Call | None = None
    exports: tuple[Call, ...] = ()
    """The last calls that shared it with NumPy or DLPack while a node had saved it."""
    variable: str | None = None
    owners: dict[int, tuple[Module, str]] | None = None
    """The parameters and buffers in it, by offset."""
    parameter: bool = False
    aliases: list[Alias] | None = None
    writes: list[Write] | None = None
    rebound_at: int = 0
    """When `tensor.data = ...` last took a tensor from it, or to it."""
    readers: list[tuple[Call, int]] | None = None
    """Calls that used it after it went stale, each with the tensor that it used."""
    joined_to_itself_by: Call | None = None
    """One of those that was given the same part of it several times, as `stack` can be."""

    @property
    def maker(self) -> Call | None:
        return self.made_leaf or self.origin

    def was_changed(self, since: int, until: float = math.inf) -> bool:
        times = (self.rebound_at, *(write.call.time for write in self.writes or ()))
        return any(time and since <= time < until for time in times)


class Verdict(StrEnum):
    """What a write met."""

    UNSAVED = "unsaved"
    BACKWARD_DONE = "backward_done"
    GRAPH_DROPPED = "graph_dropped"
    UNHELD = "unheld"
    """One of the three above, on a graph that was never recorded."""
    UNTOUCHED = "untouched"
    SAVED = "saved"


class KnownBy(Enum):
    """How a write is known."""

    CALL = "call"
    """It was made by `call`."""
    INSIDE = "inside"
    """PyTorch made it within the very call that saved the tensor."""
    LINE = "line"
    """The memory changed while the line of `call` ran."""
    WINDOW = "window"
    """It happened after `since` and before `call`."""
    UNWATCHED = "unwatched"


@dataclass(eq=False)
class Write:
    call: Call
    op: str
    memory: Memory
    before: int
    after: int
    known_by: KnownBy = KnownBy.CALL
    since: Call | None = None
    target: Target | None = None
    own_counter: bool = False
    """It went through `.data`, so its versions are not those of the memory's other tensors."""
    region: Region | None = None
    """Where it wrote, if a save was live on its memory or its call also read that."""


@dataclass(slots=True, eq=False)
class Target:
    """The written tensor, described only when the write met a saved one."""

    identity: int
    chain: list[Call]
    """The calls that led from the memory's first tensor to this one."""
    leaf: bool
    has_grad: bool
    no_grad: bool
    parameter: bool
    operands_need_grad: bool
    same_out_of_place: bool
    """An out-of-place twin exists, and would give the same dtype."""
    is_checkpoint_input: bool = False
    """It is a leaf only because a reentrant checkpoint detached it, to run its function again."""
    from_itself: bool = False
    """For a refused write to a leaf: the new values were computed from that leaf."""
    from_other_shapes: bool = False
    """And from leaves of another shape, unlike a copy or an average of its twins."""
    other_leaves: frozenset[int] = frozenset()
    """The addresses of all but itself that the new values were computed from."""
    through_a_gradient: bool = False
    """And from other leaves, by way of a gradient that was taken with `create_graph`."""


class Hit(NamedTuple):
    """A write that reached a saved tensor. `changed` is None where the values were not compared."""

    write: Write
    bumped: bool
    changed: bool | None
    values: str | None = None
    """With `--values`: the saved tensor just after this write, printed."""


class KeptAs(Enum):
    """How a node keeps a tensor for backward."""

    CHECKED = "checked"
    HOOKED = "hooked"
    """Packed by saved-tensor hooks, so PyTorch does not check its version."""
    STASHED = "stashed"
    """An attribute of a custom Function's `ctx`."""
    REREAD = "reread"
    """A checkpointed function will read it again."""
    GUESSED = "guessed"
    """The node hides what it saved; this argument or result may be among it."""


@dataclass(eq=False)
class Save:
    slot: str
    call: Call | None
    memory: Memory
    region: Region
    identity: int
    version: int
    seen_version: int
    kept_as: KeptAs = KeptAs.CHECKED
    requires_grad: bool = False
    hits: tuple[Hit, ...] = ()
    chain: list[Call] | tuple[()] = ()
    unread: bool = False
    """Backward ignores its values, as with running statistics in training mode."""
    was_emptied: bool = False
    """Its storage was shrunk, so what a later write finds there is not what was saved."""
    rebound_from: int = 0
    """The address that it had until `.data =` gave it other memory."""
    detached_by: Call | None = None
    values: str | None = None
    found_values: str | None = None
    """What backward read, or would read now if none has come."""

    @property
    def address(self) -> int:
        """That of its memory when it was saved."""
        return self.rebound_from or self.memory.address

    @property
    def may_have_changed(self) -> bool:
        """A write reached it, and is not known to have left its values alone."""
        return any(hit.changed is not False for hit in self.hits)

    @property
    def is_full(self) -> bool:
        return len(self.hits) >= MOST_HITS and any(hit.bumped for hit in self.hits)

    @property
    def signs_only(self) -> bool:
        """A ReLU's node reads only which entries are positive."""
        is_relu = self.call is not None and self.call.op in ("relu", "relu_")
        return is_relu and self.slot == "result"

    @property
    def is_result(self) -> bool:
        returned = self.call is not None and self.memory.address in self.call.results
        # An in-place op may save a part of its target's memory that it leaves alone.
        returned &= not any(h.write.call is self.call and h.changed is False for h in self.hits)
        return returned or (self.call is None and self.slot.startswith("result"))


@dataclass(slots=True, eq=False)
class Pass:
    """One run of backward."""

    call: Call
    retain_graph: bool
    create_graph: bool
    has_inputs: bool = False
    """It ran only the nodes that lead to some given inputs."""
    outer: Pass | None = None
    """The pass whose node ran this one, as a reentrant checkpoint's does."""
    run_for: Call | None = None
    """The call that made that node."""

    @property
    def outermost(self) -> Pass:
        return self.outer.outermost if self.outer else self

    @property
    def frees_all(self) -> bool:
        return not (self.retain_graph or self.has_inputs)


@dataclass(eq=False)
class Node:
    name: str
    serial: int
    """Greater than that of all its inputs."""
    priority: int
    """Of the nodes that are ready, the engine runs the highest first."""
    call: Call | None
    inputs: list[Node]
    saves: list[Save] | tuple[()] = ()
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    is_result: bool = False
    """Its call returned it, as opposed to making it along the way."""
    result_address: int = 0
    """Which result of its call it stands for, if there were several and it stands for one."""
    leaf: Memory | None = None
    leaf_offset: int = 0
    is_parameter: bool = False
    """Its leaf is an `nn.Parameter`, whether a module has it or not."""
    identity: int = 0
    variable: str | None = None
    last_pass: Pass | None = None
    freed_unwatched: bool = False
    saves_unseen: bool = False
    """A backward had freed them before the node was recorded, or it is only a sketch."""
    hooked: bool = False
    """It was made under saved-tensor hooks."""


@dataclass(slots=True, eq=False)
class RecordedPass:
    """A pass with its graph."""

    run: Pass
    roots: list[Node]
    executing: list[Node]
    earlier: list[Pass]
    failed_at: Node | None = None
    error: str | None = None
    count: int = 1
    skipped_since: int = 0
    """The later passes from its line that were only counted."""
    inputs: Sequence[Node] = ()
    """The nodes whose gradients it was asked for, if not all."""


class IncidentKind(Enum):
    VERSION = "version"
    NEXT_VERSION = "next_version"
    """Stale on the graph of a backward that failed elsewhere."""
    SILENT = "silent"
    LATENT = "latent"
    STOPPED = "stopped"
    FREED = "freed"
    RECOMPUTED = "recomputed"
    """A checkpoint's recomputation failed, having left the path of its forward pass."""
    DETACHED = "detached"
    LEAF = "leaf"
    LEAF_VIEW = "leaf_view"
    MULTI_VIEW = "multi_view"
    FUNCTION_VIEW = "function_view"
    NO_GRAD_VIEW = "no_grad_view"
    STALE_VIEW = "stale_view"
    INFERENCE = "inference"
    INFERENCE_WRITE = "inference_write"
    EXPANDED = "expanded"
    """Several elements of a written tensor share one place in memory."""
    OVERLAP = "overlap"
    """A call reads a part of the memory that it writes."""
    NO_GRAPH = "no_graph"
    UNUSED = "unused"
    """An input of `autograd.grad` is not on the graph."""
    NO_GRADIENT = "no_gradient"
    """The `.grad` of a leaf that backward did not reach was used."""
    NOT_REQUIRED = "not_required"
    """So was that of a tensor which does not require grad."""
    INPUT_NOT_REQUIRED = "input_not_required"
    """Such a tensor is an input of `autograd.grad`."""
    NOT_LEAF = "not_leaf"
    """A computed tensor was given to an optimizer, or its `.grad` was used."""
    UNREACHED = "unreached"
    NAN = "nan"
