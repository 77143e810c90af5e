"""The list of all that is wrapped, in place only while something is watched."""

import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import thread as executors
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as step_hooks

from gradwatch.record.intercept import (
    batches,
    compiled,
    gradient_helpers,
    mode,
    new_leaves,
    new_processes,
    new_threads,
    offloading,
    optimizers,
    regions,
    shards,
    tracebacks,
    unseen_calls,
    user_warnings,
)
from gradwatch.record.intercept.engine import wrap_engine
from gradwatch.record.intercept.replacements import Replacements, disguised
from gradwatch.record.torch import checkpointing, compiler, dispatch, entrances, modes, sharding

Function = Callable[..., Any]
_FAST_PATH_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)

_lasting = Replacements()
_traceable = Replacements()
"""Those that the compiler could trace into, so they are off while it runs."""
_handles: list[Any] = []


def install() -> None:
    remove()  # an interrupt may have cut the last removal short
    wrap = _lasting.wrap
    wrap(*entrances.ENGINE, wrap_engine)
    wrap(*entrances.FUNCTION_APPLY, unseen_calls.function_apply)
    wrap(*entrances.COMPILED_SWITCH, partial(compiled.switch, _traceable.undo, _wrap_traceable))
    wrap(*compiler.NODE_MAKER, compiled.create_node)
    wrap(*entrances.ANOMALY_STACK, tracebacks.plain_anomaly_stack)
    for owner, name in entrances.SCRIPT_CALLS:
        wrap(owner, name, partial(unseen_calls.opaque, "TorchScript"))
    wrap(*checkpointing.FINAL_CHECK, unseen_calls.unwatched)
    wrap(*sharding.BUFFER_SYNC, unseen_calls.buffer_sync)
    wrap(threading.Thread, "start", new_threads.thread_start)
    wrap(threading.Thread, "_bootstrap_inner", new_threads.thread_body)
    wrap(executors._WorkItem, "run", new_threads.executor_task)
    wrap(BaseProcess, "start", new_processes.process_start)
    wrap(subprocess.Popen, "__init__", new_processes.command_start)
    wrap(os, "system", new_processes.shell_command)
    wrap(*entrances.BATCH_LOADING, batches.fetch)
    wrap(*entrances.REPLICATE, new_threads.replicate)
    wrap(torch.cuda.CUDAGraph, "capture_begin", regions.capture_begin)
    wrap(torch.cuda.CUDAGraph, "capture_end", regions.capture_end)
    wrap(torch.cuda.CUDAGraph, "replay", regions.replay)
    wrap(warnings, "_showwarnmsg", user_warnings.reissuing)
    _wrap_traceable()
    entrances.hide_from_compiler(optimizers.before_step, optimizers.after_step)
    _handles.append(step_hooks.register_optimizer_step_pre_hook(optimizers.before_step))
    _handles.append(step_hooks.register_optimizer_step_post_hook(optimizers.after_step))


def remove() -> None:
    user_warnings.remove_filter()
    regions.resume()
    compiled.forget_running()
    _lasting.undo()
    _traceable.undo()
    for handle in _handles:
        handle.remove()
    _handles.clear()


def _wrap_traceable() -> None:
    def wrap(owner: object, name: str, make: Callable[[Function], Function]) -> None:
        _traceable.wrap(owner, name, lambda original: disguised(make(original), original))

    _traceable.undo()
    for module in _FAST_PATH_MODULES:
        wrap(module, "forward", unseen_calls.fast_path)
    for owner, name in sharding.gathering():
        wrap(owner, name, shards.gather)
    if triton := sys.modules.get("triton.runtime.jit"):  # the compiler has imported it, if any
        _traceable.wrap(triton.JITFunction, "run", regions.triton_launch)
    for owner in (torch.optim.Optimizer, nn.Module):
        wrap(owner, "zero_grad", gradient_helpers.zero_grad)
    # Pickle wants both of its names to be one object.
    if getattr(*entrances.TOTAL_NORM, None) is getattr(nn.utils, "get_total_norm", False):
        wrap(*entrances.TOTAL_NORM, gradient_helpers.total_norm)
        _traceable.wrap(nn.utils, "get_total_norm", lambda _: getattr(*entrances.TOTAL_NORM))
    wrap(entrances.PROFILER_BLOCK, "__enter__", _profiler_enter)
    wrap(entrances.PROFILER_BLOCK, "__exit__", _profiler_exit)
    _traceable.wrap(torch.Tensor, "set_", unseen_calls.set_storage)
    _traceable.wrap(torch.UntypedStorage, "resize_", offloading.resize_storage)
    _traceable.wrap(*entrances.NEW_PARAMETER, lambda new: staticmethod(new_leaves.constructor(new)))
    _traceable.wrap(*entrances.NEW_VARIABLE, new_leaves.constructor)
    for user in dispatch.USERS:
        _traceable.wrap(user, dispatch.NAME, partial(dispatch.short_cut, mode.MODE))


def _profiler_enter(original: Function) -> Function:
    """The profiler's own ops are of no interest, and cost more under a mode than a tensor's."""

    def enter(block: Any) -> Any:
        if not mode.is_alone():
            return original(block)
        with modes.no_function_modes():
            return original(block)

    return enter


def _profiler_exit(original: Function) -> Function:
    def leave(block: Any, kind: type | None, *error: Any) -> Any:
        if kind is not None:
            optimizers.end_step(sys._getframe(2), error[0])
        if not mode.is_alone():
            return original(block, kind, *error)
        with modes.no_function_modes():
            return original(block, kind, *error)

    return leave
