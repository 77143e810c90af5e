"""The wrapper around PyTorch's engine, through which every backward passes."""

import sys
from collections.abc import Callable
from typing import Any

from gradwatch.record import internals, stacks
from gradwatch.record.backward import Run
from gradwatch.record.mode import Mode
from gradwatch.record.state import State
from gradwatch.trace.frames import instruction_key
from gradwatch.trace.model import Pass


class _Entry:
    """One call of the engine. In a steady loop it has no `Run` until something needs one."""

    __slots__ = ("arguments", "call", "run", "site", "state")

    def __init__(self, state: State, arguments: dict[str, Any]) -> None:
        self.state = state
        self.arguments = arguments
        self.run: Run | None = None
        state.resume()
        op = "backward" if arguments.get("accumulate_grad") else "grad"
        self.call = stacks.capture(op, sys._getframe(2))
        self.site = instruction_key(self.call)
        coasting = state.coasting
        if coasting.unrecorded_pass:
            coasting.catch_up()
        frees_all = not (arguments["keep_graph"] or arguments.get("inputs"))
        if frees_all and coasting.skip_pass(self.site, arguments["outputs"]):
            coasting.unrecorded_pass = self._record
        else:
            coasting.record_pending()
            self._record()

    def _record(self) -> None:
        self.run = Run(self.state, self.call, self.arguments)
        self.run.begin()

    def succeed(self, results: Any) -> None:
        state, run = self.state, self.run
        if run is None:
            state.coasting.pass_skipped(self.site)
            state.graph.recent_passes.append(Pass(self.call, False, False, skipped=True))
            for recording in state.recordings:
                recording.count_skipped_pass(self.site)
            return
        run.succeed(results)
        if not run.outer:
            options = state.ledger.options
            steady = not (run.alarmed or options.deep or options.values)
            state.coasting.count_pass(
                self.site, steady, len(run.backward.executing), state.thread.spans
            )

    def fail(self, error: BaseException) -> None:
        self.state.coasting.stop()
        if self.run:
            self.run.fail(error)


def wrap_engine(mode: Mode, original: Callable[..., Any]) -> Callable[..., Any]:
    state = mode.state

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        entry = None
        if state.is_recording():
            with state.guarded():
                entry = _Entry(state, internals.engine_arguments(args, kwargs))
        if entry is None:
            return original(*args, **kwargs)
        # PyTorch turned the mode off for this call, but hooks and custom backwards write too.
        joined = not state.thread.compiled and mode.switch_on()
        try:
            results = original(*args, **kwargs)
        except BaseException as error:
            with state.guarded():
                entry.fail(error)
            raise
        else:
            with state.guarded():
                entry.succeed(results)
        finally:
            if joined:
                mode.switch_off()
            if entry.run:
                entry.run.close()
        if entry.run and entry.run.alarmed and not entry.run.outer:
            with state.guarded():
                state.announce_silent()
        return results

    internals.hide_from_compiler(run_backward)
    return run_backward
