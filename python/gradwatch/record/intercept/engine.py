"""The wrapper around PyTorch's engine, through which every backward passes."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import log, stacks
from gradwatch.record.intercept import checkpoints, mode, repeats
from gradwatch.record.passes.running import RunningPass
from gradwatch.record.torch import compiler, entrances, modes


def wrap_engine(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        run = None
        if watches.is_recording():
            run = watches.safely(_new_pass, args, kwargs, sys._getframe(1))
        if run is None:
            return original(*args, **kwargs)
        try:
            if log.here.log.compiled or mode.is_on():
                results = original(*args, **kwargs)
            else:
                # PyTorch turned the mode off for this call, but hooks and custom backwards write.
                try:
                    modes.push_function_mode(mode.MODE)
                    results = original(*args, **kwargs)
                finally:
                    modes.pop_function_mode()
        except BaseException as error:
            _end(run, None, error)
            raise
        _end(run, results, None)
        if run.alarmed and not run.outer:
            _announce_silent()
        return results

    entrances.hide_from_compiler(run_backward)
    return run_backward


def _new_pass(
    args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
) -> RunningPass | None:
    if log.here.log.compiled and compiler.is_tracing():
        return None
    arguments = entrances.engine_arguments(args, kwargs)
    op = "backward" if arguments.get("accumulate_grad") else "grad"
    run = RunningPass(stacks.capture(op, caller), arguments)
    if run.outer:
        checkpoints.before_inner_pass(run.outer, run, arguments["outputs"])
    run.begin()
    return run


def _end(run: RunningPass, results: Any, error: BaseException | None) -> None:
    try:
        if repeats.by_pass:
            watches.safely(repeats.end_pass, run, error)
    finally:
        watches.safely(run.end, results, error)


def _announce_silent() -> None:
    for recording in watches.audience():
        announce, recording.on_silent = recording.on_silent, None
        if announce:
            watches.safely(announce)
