"""What a program's backward passes should have read, found with no help from gradwatch."""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

FILE = "random_program.py"


@dataclass
class Result:
    error: str | None
    error_line: int | None
    state: str
    gradients: torch.Tensor
    steps: int


def execute(source, context=None):
    torch.manual_seed(0)
    names, error, line = {"torch": torch}, None, None
    code = compile(source, FILE, "exec")
    with context or nullcontext():
        try:
            exec(code, names)
        except RuntimeError as caught:
            error, line = str(caught), caught.__traceback__.tb_next.tb_lineno
    gradients = torch.stack([names["w"].grad, names["u"].grad])
    tensors = [names["w"], names["u"], names["w"].grad, names["u"].grad, *names["t"]]
    state = repr([(tensor.tolist(), tensor._version) for tensor in tensors])
    return Result(error, line, state, gradients, names.get("last", 0) + 1)


@dataclass(eq=False)
class Save:
    tensor: torch.Tensor
    copy: torch.Tensor
    version: int
    line: int
    bumped_on: int | None = None
    changed_on: int | None = None

    def differs(self):
        return not torch.allclose(self.tensor, self.copy, rtol=0, atol=0, equal_nan=True)


@dataclass
class Read:
    save: Save
    line: int


class CopiedSaves:
    """Runs a program with backward given a copy of each tensor as it was saved.

    Hooks switch PyTorch's version check off, so these make it themselves.
    """

    def __init__(self, source):
        self.refused = None
        self.changed = []
        self._saves, self._line = [], 1
        self.result = execute(source, self._running())

    @contextmanager
    def _running(self):
        before = sys.gettrace()
        sys.settrace(lambda frame, *_: self._trace if frame.f_code.co_filename == FILE else None)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            sys.settrace(before)

    def _trace(self, frame, event, argument):
        for save in self._saves:
            self._look_at(save)
        self._line = frame.f_lineno
        if frame.f_globals.get("step") != frame.f_globals.get("last"):
            self._saves.clear()  # only a loop's last step is at fault
        return self._trace

    def _look_at(self, save):
        if save.bumped_on is None and save.tensor._version != save.version:
            save.bumped_on = self._line
        if save.changed_on is None and save.differs():
            save.changed_on = self._line

    def _pack(self, tensor):
        # Autograd keeps a parameter itself, and so sees `u.data = ...`.
        kept = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        self._saves.append(Save(kept, tensor.detach().clone(), tensor._version, self._line))
        return self._saves[-1]

    def _unpack(self, save):
        self._look_at(save)
        if save.bumped_on:
            self.refused = Read(save, self._line)
            raise RuntimeError("a stale tensor")
        if save.differs():
            self.changed.append(Read(save, self._line))
        return save.copy
