"""Recording an optimizer step as one event.

PyTorch's own optimizers run with the mode off, which is most of what makes watching cheap. If a
live node holds a parameter, the mode stays on to see which op writes, and what changes.
"""

import sys
import threading
from collections.abc import Callable
from inspect import isfunction, unwrap
from itertools import repeat
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks, storages
from gradwatch.record.cuts import following, no_gradient, starving
from gradwatch.record.intercept import mode
from gradwatch.record.nans import forward
from gradwatch.record.passes import running
from gradwatch.record.saves import alarms, graph, live, unwritable, writes
from gradwatch.record.torch import entrances, tensors
from gradwatch.trace.frames import is_torch_file
from gradwatch.trace.model import STEP_OP

_grad = attrgetter("grad")


class Step:
    def __init__(self, optimizer: Optimizer, has_closure: bool, frame: FrameType) -> None:
        self.frame = id(frame)
        self._thread = log.here.log
        self._enclosing = self._thread.step
        self._call = stacks.capture(STEP_OP, frame)
        self._call.step = self._enclosing
        is_builtin = type(optimizer).__module__.startswith("torch.optim.")
        groups = optimizer.param_groups
        self._weights = [p for group in groups for p in group["params"] if p.grad is not None]
        self._storages = storages.of_all(self._weights)
        is_plain = is_builtin and not (has_closure or entrances.has_step_hooks(optimizer))
        self._is_one_event = is_plain and not self._holds_a_saved_weight()
        self._versions = tensors.versions(self._weights)
        self._finite = forward.finite_among(self._weights) if forward.is_on else None
        # A closure computes the gradients within the step.
        self._looks_afterwards = optimizer if has_closure else None
        if not (has_closure or starving.settled.has(optimizer)):
            starving.at_step(optimizer, self._call)
        self._place: int | None = None
        self._joined = False

    def _holds_a_saved_weight(self) -> bool:
        if not (live.by_save or log.has_unsearched_results()):
            return False
        written, held, grads = self._weights, self._storages, [*map(_grad, self._weights)]
        # Most gradients are new, and no call has used them.
        are_new = storages.known.keys().isdisjoint(tensors.tensor_addresses(grads))
        if self._thread.has_unseen_calls or not are_new:
            written, held = written + grads, held + storages.of_all(grads)
        if any(map(log.may_be_saved, held, written)):
            graph.catch_up()
        if not live.by_save:
            return False
        saves = [one for storage in held for one in live.on(storage)]
        writes.drop_freed_unwatched(saves)
        if saves and (run := running.current()):
            run.examine().examined.release_finished(saves)
        return any(one.is_live for one in saves)

    def open(self) -> None:
        _open.steps.append(self)
        self._thread.step = self._enclosing or self._call
        if self._is_one_event:
            self._place = mode.switch_off()
        else:
            self._joined = mode.switch_on()

    def close(self) -> None:
        self._thread.step = self._enclosing
        mode.switch_back(self._place)
        if self._joined:
            mode.switch_off()
        _open.steps.remove(self)

    def record(self, error: BaseException | None) -> None:
        succeeded = error is None
        if self._looks_afterwards and succeeded:
            starving.at_step(self._looks_afterwards, self._call)
        if self._finite:
            forward.note_step(self._call, self._finite)
        if self._is_one_event:
            after = tensors.versions(self._weights)
            changes = [*zip(self._weights, self._storages, self._versions, after, repeat(None))]
            writes.record(
                self._call, changes if succeeded else [c for c in changes if c[3] > c[2]], []
            )
            if error is not None and (
                incident := unwritable.explain(self._call, error, [], self._weights)
            ):
                alarms.report(incident)
        elif succeeded and watches.options.break_on_write and not self._enclosing:
            hit = (one for one in live.touched.members() if one.save.hits)
            alarms.stop_at_write(
                [one for one in hit if one.save.hits[-1].write.call.step is self._call]
            )


class _OpenSteps(threading.local):
    def __init__(self) -> None:
        self.steps: list[Step] = []


_open = _OpenSteps()


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not (torch.compiler.is_compiling() or log.here.log.compiled):
        has_closure = len(args) + len(kwargs) > 1 and _are_any_given(*args[1:], *kwargs.values())
        if step := watches.safely(Step, optimizer, has_closure, sys._getframe(1)):
            step.open()


def _are_any_given(*values: Any) -> bool:
    return any(value is not None for value in values)


def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        end_step(sys._getframe(1), None)


def end_step(frame: FrameType, error: BaseException | None) -> None:
    """A step that raises skips the hook after it, but still leaves its profiler block."""
    if _open.steps and (step := _open.steps[-1]).frame == id(frame):
        step.close()
        watches.safely(step.record, error)


def forget_steps() -> None:
    """An interrupt can land between any two lines above."""
    _open.steps.clear()
    log.here.log.step = None


def zero_grad_unseen(original: Callable[..., Any]) -> Callable[..., Any]:
    """Dropping the gradients writes nothing, but would pass the mode twice for each parameter."""
    is_stock = is_torch_file(original.__code__.co_filename) if isfunction(original) else False
    drops_by_default = is_stock and unwrap(original).__defaults__ == (True,)

    def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        place = None
        try:
            is_dropping = drops_by_default and (*args, *kwargs.values()) in ((), (True,))
            if is_dropping and not (following.is_on or no_gradient.drops_awaited):
                place = mode.switch_off()
            return original(optimizer, *args, **kwargs)
        finally:
            mode.switch_back(place)

    return zero_grad
