"""The wrappers for what a function mode cannot see, in place only while something is watched."""

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from gradwatch.record import internals, locations, stacks
from gradwatch.record.engine import wrap_engine
from gradwatch.record.graph import newest_node, record_of
from gradwatch.record.mode import Mode
from gradwatch.record.observer import observe
from gradwatch.record.ops import Kind, Op, tensors_in
from gradwatch.record.optimizers import StepHooks
from gradwatch.record.state import Checkpoint
from gradwatch.trace.model import COMPILED_OP, Sight

Function = Callable[..., Any]
_INHERITED: Any = object()
_FAST_PATH_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Replacements:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        replacement = make(getattr(owner, name))
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._made:
            owner, name, original, replacement = self._made.pop()
            if vars(owner).get(name) is not replacement:
                continue  # someone has wrapped it since; ours passes calls through
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class Patches:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.state = mode.state
        self._replacements = Replacements()
        self._traceable = Replacements()
        """Those that the compiler could trace into, so they are off while it runs."""
        self._handles: list[Any] = []

    def install(self) -> None:
        wrap = self._replacements.wrap
        wrap(*internals.ENGINE, functools.partial(wrap_engine, self.mode))
        wrap(*internals.FUNCTION_APPLY, lambda _: self._function_apply())
        wrap(*internals.COMPILED_SWITCH, self._compiled_switch)
        for owner, name in internals.SCRIPT_CALLS:
            wrap(owner, name, functools.partial(self._opaque, "TorchScript"))
        if hasattr(*internals.DDP_BROADCAST):
            wrap(*internals.DDP_BROADCAST, functools.partial(self._opaque, "buffer broadcast"))
        wrap(threading.Thread, "_bootstrap_inner", self._thread_body)
        wrap(warnings, "_showwarnmsg", locations.relocating_warnings)
        self._wrap_traceable()
        hooks = StepHooks(self.mode)
        internals.hide_from_compiler(StepHooks.before, StepHooks.after)
        self._handles = [
            optimizers.register_optimizer_step_pre_hook(hooks.before),
            optimizers.register_optimizer_step_post_hook(hooks.after),
        ]

    def remove(self) -> None:
        self._replacements.undo()
        self._traceable.undo()
        while self._handles:
            self._handles.pop().remove()

    def _function_apply(self) -> Any:
        state = self.state

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = internals.native_apply.__get__(None, cls)
            thread = state.thread
            if not (self.state.is_recording() and (thread.compiled or self.mode.is_on())):
                return original(*args, **kwargs)
            op = Op(f"{cls.__name__}.apply", Kind.ENCLOSING)
            if internals.is_checkpoint_function(cls) and not thread.checkpoint:
                return self._observe_checkpoint(op, original, args, kwargs)
            return observe(state, op, original, args, kwargs)

        internals.hide_from_compiler(apply)
        return classmethod(apply)

    def _observe_checkpoint(self, op: Op, apply: Function, args: Any, kwargs: Any) -> Any:
        """A reentrant checkpoint has one node, which carries all that its function read."""
        state = self.state
        checkpoint = Checkpoint(state.ledger, next(stacks.clock))

        def run_function(*args: Any, **kwargs: Any) -> Any:
            state.thread.checkpoint = checkpoint
            try:
                return apply(*args, **kwargs)
            finally:
                state.thread.checkpoint = None

        result = observe(state, op, run_function, args, kwargs)
        with state.guarded():
            real = next(filter(None, map(newest_node, tensors_in([result]))), None)
            if (node := record_of(real)) and checkpoint.unattached:
                state.graph.attach(node, real, checkpoint.unattached)
                checkpoint.unattached = []
        return result

    def _opaque(self, name: str, original: Function) -> Function:
        op = Op(name, Kind.ENCLOSING)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.state.is_recording() and self.mode.is_on():
                return observe(self.state, op, original, args, kwargs)
            return original(*args, **kwargs)

        internals.hide_from_compiler(call)
        return call

    def _compiled_switch(self, original: Function) -> Function:
        """Step out of a compiled call, so that the compiler sees what it would see unwatched."""
        state = self.state
        entries: dict[int, tuple[int, int | None, int]] = {}

        def switch(callback: Any) -> Any:
            frame, thread = sys._getframe(1), state.thread
            ident = threading.get_ident()
            if thread.compiled is None:
                if internals.is_compiled_entry(frame) and self.mode.is_on():
                    with state.guarded():
                        state.coasting.catch_up()
                        thread.compiled = stacks.capture(COMPILED_OP)
                        state.poller.counters(thread.compiled)
                        state.lines.stop()
                        self._traceable.undo()
                        first_node = internals.next_sequence_number()
                        entries[ident] = id(frame), self.mode.switch_off(), first_node
            elif ident in entries and entries[ident][0] == id(frame):
                _, place, first_node = entries.pop(ident)
                call, thread.compiled = thread.compiled, None
                self.mode.switch_back(place)
                with state.guarded():
                    thread.spans.append((first_node, internals.next_sequence_number(), call))
                    state.poller.counters(call, Sight.CALL)
                    if state.recordings:
                        self._wrap_traceable()
            return original(callback)

        internals.hide_from_compiler(switch)
        return switch

    def _thread_body(self, original: Function) -> Function:
        def bootstrap(thread: threading.Thread) -> None:
            self.state.lines.alone = False
            self.mode.switch_on()
            try:
                original(thread)
            finally:
                self.mode.switch_off()

        return bootstrap

    def _wrap_traceable(self) -> None:
        self._traceable.undo()
        for module in _FAST_PATH_MODULES:
            self._traceable.wrap(module, "forward", self._fast_path)
        self._traceable.wrap(torch.Tensor, "set_", self._set_storage)
        self._traceable.wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)

    def _zero_grad(self, original: Function) -> Function:
        """Dropping the gradients writes nothing, but passes the mode twice for each parameter."""

        @functools.wraps(original)
        def zero_grad(optimizer: Any, set_to_none: bool = True) -> Any:
            self.state.zeroed[id(optimizer)] = optimizer
            place = self.mode.switch_off() if set_to_none else None
            try:
                return original(optimizer, set_to_none)
            finally:
                self.mode.switch_back(place)

        return zero_grad

    def _set_storage(self, original: Function) -> Function:
        """The one in-place method that PyTorch hides from modes."""
        state = self.state

        def set_(*args: Any, **kwargs: Any) -> Any:
            call = None
            if (state.ledger.live or state.coasting.pending) and state.is_recording():
                with state.guarded():
                    state.coasting.catch_up()
                    call = stacks.capture("set_")
                    state.poller.counters(call)
            result = original(*args, **kwargs)
            if call:
                with state.guarded():
                    state.poller.counters(call, Sight.CALL)
            return result

        return set_

    def _fast_path(self, original: Any) -> Function:
        """Under any function mode these modules skip their fused kernels, and give other values."""
        op = Op(original.__qualname__.partition(".")[0], Kind.ENCLOSING)

        def step_aside(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if module.training or not self.state.is_recording() or _needs_grad(module, args):
                return original(module, *args, **kwargs)
            place = self.mode.switch_off()
            if place is None:
                return original(module, *args, **kwargs)
            try:
                return observe(self.state, op, functools.partial(original, module), args, kwargs)
            finally:
                self.mode.switch_back(place)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return step_aside(self, args, kwargs)

        # TorchScript reads the original's source, but looks its names up in this one's globals.
        twin = types.FunctionType(
            forward.__code__, original.__globals__, closure=forward.__closure__
        )
        return functools.update_wrapper(twin, original)


def _needs_grad(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """If so, the fast path is ruled out anyway."""
    with internals.no_function_modes():
        if not torch.is_grad_enabled():
            return False
        inputs = tensors_in(args[:1])
        return any(tensor.requires_grad for tensor in inputs) or all(
            parameter.requires_grad for parameter in module.parameters()
        )
