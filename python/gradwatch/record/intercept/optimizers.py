"""Following an optimizer's step, which is its updates and the calls of its closure."""

import sys
import threading
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks
from gradwatch.record.cuts import following, passes, starving
from gradwatch.record.intercept import mode
from gradwatch.record.intercept.updates import Update, is_builtin
from gradwatch.record.saves import alarms, live
from gradwatch.record.torch import entrances
from gradwatch.trace.model import STEP_OP

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Step:
    _update: Update | None = None
    _joined = False

    def __init__(self, optimizer: Optimizer, has_closure: bool, frame: FrameType) -> None:
        self.frame = id(frame)
        self._optimizer, self._has_closure, self._thread = optimizer, has_closure, log.here.log
        self._enclosing = self._thread.step
        self._call = stacks.capture(STEP_OP, frame)
        self._call.step = self._enclosing
        has_hooks = entrances.has_step_hooks(optimizer)
        self.follows_closure = has_closure and is_builtin(optimizer) and not has_hooks
        """Other code might ask what its closure is, and so must be given the user's own."""
        if not self.follows_closure:
            self._update = Update(optimizer, self._call, not (has_closure or has_hooks))
        if passes.followed and not self._enclosing:
            is_next = passes.followed[-1].run.call.time == self._thread.last_pass_at
            if is_next or following.is_on:
                passes.note_step(self._call, optimizer)
        if not (has_closure or starving.is_settled(optimizer)):
            starving.at_step(optimizer, self._call)

    def open(self) -> None:
        _open.steps.append(self)
        self._thread.step = self._enclosing or self._call
        self._joined = mode.switch_on()
        if self._update:
            self._update.open()

    def followed(self, closure: Any) -> Any:
        def run_closure() -> Any:
            self.end_update(None)
            loss = closure()
            self._update = watches.safely(self._next_update)
            if self._update:
                self._update.open()
            return loss

        return run_closure if callable(closure) else closure

    def _next_update(self) -> Update:
        call = stacks.capture(STEP_OP)
        call.step = self._enclosing or self._call
        return Update(self._optimizer, call, runs_alone=True)

    def end_update(self, error: BaseException | None) -> None:
        update, self._update = self._update, None
        if update:
            update.close()
            watches.safely(update.record, error)

    def close(self, error: BaseException | None) -> None:
        try:
            self.end_update(error)
        finally:
            self._thread.step = self._enclosing
            if self._joined:
                mode.switch_off()
            _open.steps.remove(self)
        if error is None and (self._has_closure or watches.options.break_on_write):
            watches.safely(self._look_back)

    def _look_back(self) -> None:
        # The closure computed the gradients.
        if self._has_closure and not starving.is_settled(self._optimizer):
            starving.at_step(self._optimizer, self._call)
        if watches.options.break_on_write and not self._enclosing:
            hit = (one for one in live.touched.members() if one.save.hits)
            alarms.stop_at_write(
                [one for one in hit if one.save.hits[-1].write.call.step is self._call]
            )


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.steps: list[Step] = []


_open = _OpenSteps()


def before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    if torch.compiler.is_compiling() or log.here.log.compiled:
        return None
    if _open.steps and log.here.log.chore:  # it wraps this optimizer, and leaves the work to it
        _open.steps[-1].end_update(None)
    has_closure = len(args) + len(kwargs) > 1 and _are_any_given(*args[1:], *kwargs.values())
    if not (step := watches.safely(Step, optimizer, has_closure, sys._getframe(1))):
        return None
    step.open()
    if not step.follows_closure:
        return None
    named = {name: step.followed(value) for name, value in kwargs.items()}
    return (optimizer, *map(step.followed, args[1:])), named


def _are_any_given(*values: Any) -> bool:
    return any(value is not None for value in values)


def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        end_step(sys._getframe(1), None)


def end_step(frame: FrameType, error: BaseException | None) -> None:
    """A step that raises skips the hook after it, but still leaves its profiler block."""
    if _open.steps and (step := _open.steps[-1]).frame == id(frame):
        step.close(error)


def forget_steps() -> None:
    """An interrupt can land between any two lines above."""
    _open.steps.clear()
