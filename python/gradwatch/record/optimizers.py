"""Recording an optimizer step as one event."""

import sys
import threading
import weakref
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.record import internals, memories, stacks
from gradwatch.record.mode import Mode
from gradwatch.record.ops import tensors_in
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
        state.coasting.catch_up()
        self._enclosing = state.thread.step
        self._call = stacks.capture(STEP_OP, sys._getframe(2))
        self._call.step = self._enclosing
        state.last_step = self._call
        state.zeroed.pop(id(optimizer), None)
        self._parameters: list[Tensor] = []
        self._versions: list[int] | None = None
        builtin = type(optimizer).__module__.startswith("torch.optim.")
        custom = has_closure or not builtin or internals.has_step_hooks(optimizer)
        if not custom and self._only_counted():
            state.counted_steps[optimizer] = self._call
            self._place = mode.switch_off()
        elif self._list_parameters(optimizer) or custom:
            self._joined = mode.switch_on()
        else:
            self._versions = internals.versions(self._parameters)
            self._place = mode.switch_off()
        self._open = True
        state.thread.step = self._enclosing or self._call
        state.thread.resume = weakref.ref(self) if self._place is not None else None

    def _only_counted(self) -> bool:
        state = self._mode.state
        if not state.coasting.skipped_last or state.ledger.live:
            return False
        return state.count_again(self._call)

    def _list_parameters(self, optimizer: Optimizer) -> bool:
        """Note the parameters to update. Returns whether a live node holds one, or its grad."""
        state = self._mode.state
        groups = optimizer.param_groups
        self._parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        if not state.ledger.live:
            return False
        tensors = tensors_in([(parameter, parameter.grad) for parameter in self._parameters])
        held = [memories.known.get(address) for address in internals.addresses(tensors)]
        if run := state.current_run():
            for memory in held:
                run.release_finished(state.ledger.saves_on(memory))
        return any(memory and memory.saves for memory in held)

    def finish(self) -> None:
        state = self._mode.state
        if self._versions is not None:
            call, parameters, ledger = self._call, self._parameters, state.ledger
            by_verdict: dict[Verdict, list[Write]] = {}
            changes = zip(parameters, self._versions, internals.versions(parameters), strict=True)
            for parameter, before, after in changes:
                write = Write(call, STEP_OP, memories.of(parameter), before, after)
                by_verdict.setdefault(ledger.write(write, parameter, []), []).append(write)
            for verdict, writes in by_verdict.items():
                ledger.log(writes, verdict)
        elif state.ledger.options.break_on_write and not self._enclosing:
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
            has_closure = not set(map(type, (*args[1:], *kwargs.values()))) <= {NoneType}
            sys._getframe(1).f_locals[_STEP_KEY] = Step(self._mode, optimizer, has_closure)

    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        step = sys._getframe(1).f_locals.get(_STEP_KEY)
        if step:
            step.close()
            with self._mode.state.guarded():
                step.finish()
