"""Recording an optimizer step as one event."""

import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.record import internals, memories, stacks
from gradwatch.record.mode import Mode
from gradwatch.trace.model import STEP_OP, Verdict, Write

_STEP_KEY = "__gradwatch_step__"


class Step:
    """It lives in the step's frame, so it ends even if the step raises and skips the post-hook.

    PyTorch's own optimizers run with the mode off, which is most of what makes watching cheap.
    If a live node holds a parameter, the mode stays on to see which op writes, and what changes.
    """

    def __init__(self, mode: Mode, optimizer: Optimizer, has_closure: bool) -> None:
        self._mode = mode
        self._thread = threading.get_ident()
        self._place: int | None = None
        self._joined = False
        self._open = False
        state = mode.state
        self._enclosing = state.thread.step
        self._call = stacks.capture(STEP_OP)
        self._call.step = self._enclosing
        self._parameters: list[Tensor] = [
            parameter
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        self._versions: list[int] | None = None
        for parameter in self._parameters if state.ledger.live else ():
            if run := state.current_run():
                run.release_finished(state.ledger.saves_on(memories.of(parameter)))
        builtin = type(optimizer).__module__.startswith("torch.optim.")
        custom = has_closure or not builtin or internals.has_step_hooks(optimizer)
        if custom or (state.ledger.live and self._meets_saves()):
            self._joined = mode.switch_on()
        else:
            self._versions = [internals.version(parameter) for parameter in self._parameters]
            self._place = mode.switch_off()
        self._open = True
        state.thread.step = self._enclosing or self._call
        state.thread.resume = weakref.WeakMethod(self.close) if self._place is not None else None

    def _meets_saves(self) -> bool:
        tensors = (tensor for item in self._parameters for tensor in (item, item.grad))
        found = (memories.known.get(internals.address(tensor)) for tensor in tensors)  # type: ignore[arg-type]
        return any(memory and memory.saves for memory in found)

    def finish(self) -> None:
        state = self._mode.state
        if self._versions is not None:
            by_verdict: dict[Verdict, list[Write]] = {}
            for parameter, before in zip(self._parameters, self._versions, strict=True):
                after = internals.version(parameter)
                write = Write(self._call, STEP_OP, memories.of(parameter), before, after)
                by_verdict.setdefault(state.ledger.write(write, parameter, []), []).append(write)
            for verdict, writes in by_verdict.items():
                state.ledger.log(writes, verdict)
        elif not self._enclosing:
            touched = list(state.ledger.touched)
            state.stop_at_write([s for s in touched if s.hits[-1].write.call.step is self._call])

    def close(self) -> None:
        if self._open and threading.get_ident() == self._thread:
            self._open = False
            thread = self._mode.state.thread
            thread.step, thread.resume = self._enclosing, None
            self._mode.switch_back(self._place)
            if self._joined:
                self._mode.switch_off()

    __del__ = close


class StepHooks:
    def __init__(self, mode: Mode) -> None:
        self._mode = mode

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = self._mode.state
        if torch.compiler.is_compiling() or state.thread.compiled:
            return
        with state.guarded():
            state.resume()
            has_closure = any(value is not None for value in (*args[1:], *kwargs.values()))
            sys._getframe(1).f_locals[_STEP_KEY] = Step(self._mode, optimizer, has_closure)

    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        step = sys._getframe(1).f_locals.get(_STEP_KEY)
        if step:
            step.close()
            with self._mode.state.guarded():
                step.finish()
