"""What PyTorch had at each line of an unwatched run, found with no help from gradwatch.

A line tracer compares every tensor's version and bytes between lines. A function mode only collects
the tensors, and saved-tensor hooks note each save and make PyTorch's version check in its place.
"""

import ast
import linecache
import re
import sys
import threading
from bisect import bisect_right
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Line(NamedTuple):
    number: int
    code: str


class Moment(NamedTuple):
    """A run of a line, or its rest after a call of the user's code. Its index is the time."""

    line: Line | None
    first_node: int
    resumed: bool


class Change(NamedTuple):
    time: int
    before: int
    after: int


@dataclass(eq=False)
class Memory:
    first: torch.Tensor
    """It shares the counter of the first tensor that was seen on this memory."""
    born: int
    version: int
    values: bytes
    shapes: set[tuple[int, ...]]
    """Those of its first tensor, and of any that covers all of it."""
    used: set[int] = field(default_factory=set)
    """The times at which a call into PyTorch had it."""
    changes: list[Change] = field(default_factory=list)

    def version_at(self, time):
        later = [change.before for change in self.changes if change.time > time]
        return later[0] if later else self.version


@dataclass(eq=False)
class Save:
    tensor: torch.Tensor
    memory: Memory | None
    time: int
    version: int
    copy: torch.Tensor
    spoilt: dict[int, torch.Tensor] = field(default_factory=dict)
    """Its values after each moment that changed them or its version."""
    reads: dict[int, torch.Tensor] = field(default_factory=dict)
    seen_version: int = 0
    bumped: int | None = None
    refused: bool = False


@dataclass(eq=False)
class Node:
    name: str
    time: int | None
    results: list[tuple[list[int], str]]
    saves: dict[str, Save] | None
    """None where the node hides them, or other hooks have packed them."""
    leaf: Memory | None
    inputs: list["Node"] = field(default_factory=list)


@dataclass(eq=False)
class Pass:
    time: int
    roots: list[Node]
    ran: list[Node] = field(default_factory=list)
    failed: bool = False


def same(one, other):
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def _bytes(tensor):
    # `.numpy()` would change the storage, by making it one that cannot be resized.
    return (
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone().numpy().tobytes()
    )


def _reader(name):
    """A function that looks a name up in a frame, or None for words such as `result of exp`."""
    if re.fullmatch(r"[\w.]+", name):
        first, *attributes = name.split(".")
        return lambda frame: reduce(
            getattr, attributes, eval(first, frame.f_globals, frame.f_locals)
        )
    with suppress(SyntaxError):
        if not any(isinstance(part, ast.Call) for part in ast.walk(ast.parse(name))):
            return lambda frame: eval(name, frame.f_globals, frame.f_locals)
    return None


class Truth(TorchFunctionMode):
    def __init__(self, is_users, names):
        """It also notes which memories, in which shapes, each of `names` ever stood for."""
        super().__init__()
        self.moments = [Moment(None, 0, False)]
        self.memories, self.saves, self.passes = {}, [], []
        self.named = defaultdict(dict)
        self._is_users = is_users
        self._readers = {name: reader for name in names if (reader := _reader(name))}

    @property
    def now(self):
        return len(self.moments) - 1

    def line_at(self, time):
        return None if time is None else self.moments[time].line

    def times_of(self, line):
        return [time for time, moment in enumerate(self.moments) if moment.line == line]

    def run_at(self, time):
        """When the run of this moment's line began."""
        line = self.line_at(time)
        while time and (self.moments[time].resumed or self.moments[time].line != line):
            time -= 1
        return time

    def run_of(self, time):
        """All the moments of that run."""
        times = self.times_of(self.line_at(time))
        return {other for other in times if self.run_at(other) == self.run_at(time)}

    @contextmanager
    def tracing(self):
        tracer, run_backward = sys.gettrace(), torch.autograd._engine_run_backward

        def backward(roots, *args, **kwargs):
            with self._following(roots), self:  # a mode is off within the call that it handles
                return run_backward(roots, *args, **kwargs)

        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        with self, hooks, patch("torch.autograd._engine_run_backward", backward):
            sys.settrace(self._trace)
            threading.settrace(self._trace)
            try:
                yield
            finally:
                threading.settrace(None)
                sys.settrace(tracer)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("__get__", "__set__"):  # the engine holds a lock around some
            return self._rebind(*args) if function == torch.Tensor.data.__set__ else function(*args)
        if function.__name__ in ("detach", "numpy"):  # a write by NumPy is no call into PyTorch
            return function(*args, **(kwargs or {}))
        self._collect((args, kwargs))
        result = function(*args, **(kwargs or {}))
        self._collect(result)
        return result

    def _rebind(self, tensor, value):
        """After `tensor.data = value`, that tensor's counter is the new memory's."""
        old = self.memory_of(tensor)
        old.first = old.first.data
        torch._C._autograd._unsafe_set_version_counter([old.first], [tensor._version])
        tensor.data = value
        new = self.memory_of(tensor)
        new.first, new.version = tensor.detach(), tensor._version

    def _collect(self, values):
        for memory in filter(None, map(self.memory_of, tree_leaves(values))):
            memory.used.add(self.now)

    def memory_of(self, tensor):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return None
        with torch._C.DisableTorchFunction():
            key = tensor.untyped_storage()._cdata
            if key not in self.memories:
                self.memories[key] = Memory(
                    tensor.detach(),
                    self.now,
                    tensor._version,
                    _bytes(tensor),
                    {tuple(tensor.shape)},
                )
            memory = self.memories[key]
            for one in (tensor, tensor._base):
                if one is not None and one.nbytes == tensor.untyped_storage().nbytes():
                    memory.shapes.add(tuple(one.shape))
        return memory

    def _trace(self, frame, event, argument):
        if not self._is_users(frame.f_code.co_filename):
            return None
        if event in ("line", "return"):
            with torch._C.DisableTorchFunction(), torch.no_grad():
                self._look(frame)
            if event == "return":
                frame = frame.f_back
                while frame and not self._is_users(frame.f_code.co_filename):
                    frame = frame.f_back
            code = frame and linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            line = frame and Line(frame.f_lineno, code.strip())
            number = torch._C._autograd._get_sequence_nr()
            self.moments.append(Moment(line, number, resumed=event == "return"))
        return self._trace

    def _look(self, frame):
        for name, read in self._readers.items():
            with suppress(NameError, AttributeError, LookupError, TypeError, SyntaxError):
                if memory := self.memory_of(tensor := read(frame)):
                    self.named[name].setdefault(memory, set()).add(tuple(tensor.shape))
        for memory in self.memories.values():
            version, values = memory.first._version, _bytes(memory.first)
            if (version, values) != (memory.version, memory.values):
                memory.changes.append(Change(self.now, memory.version, version))
                memory.version, memory.values = version, values
        for save in self.saves:
            self._look_at(save)

    def _look_at(self, save):
        last = next(reversed(save.spoilt.values()), save.copy)
        if save.tensor._version != save.seen_version or not same(save.tensor, last):
            save.spoilt[self.now] = save.tensor.detach().clone()
            save.seen_version = save.tensor._version
            if save.bumped is None and save.seen_version != save.version:
                save.bumped = self.now

    def _pack(self, tensor):
        with torch._C.DisableTorchFunction():
            # Autograd keeps a parameter itself, and so sees `weight.data = ...`.
            kept = tensor if tensor.is_leaf and tensor.requires_grad else tensor.detach()
            version, copy = tensor._version, tensor.detach().clone()
        save = Save(kept, self.memory_of(tensor), self.now, version, copy, seen_version=version)
        self.saves.append(save)
        return save

    def _unpack(self, save):
        with torch._C.DisableTorchFunction():
            self._look_at(save)
            save.memory = self.memory_of(save.tensor)
            save.reads[self.now] = save.tensor.detach().clone()
            if save.tensor._version != save.version:
                save.refused = True
                raise RuntimeError("modified by an inplace operation")
        return save.tensor

    @contextmanager
    def _following(self, outputs):
        found = {}
        roots = [torch.autograd.graph._get_grad_fn_or_grad_acc(output) for output in outputs]
        this = Pass(self.now, list(dict.fromkeys(self._node(root, found) for root in roots)))
        self.passes.append(this)
        handles = [
            real.register_prehook(lambda _, node=node: this.ran.append(node))
            for real, node in found.items()
            if not node.leaf
        ]
        try:
            yield
        except RuntimeError:
            this.failed = True
            raise
        finally:
            for handle in handles:
                handle.remove()

    def _node(self, real, found):
        if real not in found:
            if "truth" not in real.metadata:
                real.metadata["truth"] = self._describe(real)
            node = found[real] = real.metadata["truth"]
            sources = [self._node(source, found) for source, _ in real.next_functions if source]
            node.inputs = list(dict.fromkeys(sources))
        return found[real]

    def _describe(self, real):
        leaf = self.memory_of(getattr(real, "variable", None))
        starts = [moment.first_node for moment in self.moments]
        time = None if leaf else bisect_right(starts, real._sequence_nr()) - 1
        results = [(list(one.shape), str(one.dtype)) for one in real._input_metadata]
        saves = {slot: raw.data for slot, raw in _slots(real) if raw.data is not None}
        name = real.name().removeprefix("torch::autograd::")
        hidden = name == "CopySlices" or not all(isinstance(one, Save) for one in saves.values())
        return Node(name, time, results, None if hidden else saves, leaf)


def _slots(node):
    for name in dir(node):
        if (slot := name.removeprefix("_raw_saved_")) != name:
            raw = getattr(node, name)
            if isinstance(raw, tuple):
                yield from ((f"{slot}[{index}]", one) for index, one in enumerate(raw))
            else:
                yield slot, raw
