"""Pinning a NumPy write to its line, by comparing fingerprints between the user's lines."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradwatch.record import internals, stacks
from gradwatch.record.polling import Poller
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.model import UNKNOWN_OP, Call, Sight

BUDGET = 1 << 27
"""Bytes to hash in one recording. Tracing is too slow to keep up, so later writes get a window."""
_BYTES_PER_FRAME = 1 << 11


class LineTracer:
    """Traces one thread, while a live node holds exposed memory and no debugger is tracing."""

    def __init__(self, poller: Poller, on_fault: Callable[[Exception], None]) -> None:
        self._poller = poller
        self._on_fault = on_fault
        self._tracer = self._trace
        self.budget = BUDGET
        self.alone = True
        """No other thread of the user's could be the writer."""
        self.line: Call | None = None

    def start(self) -> None:
        if self.line or self.budget <= 0 or sys.gettrace() is not None:
            return
        self.line = stacks.capture(UNKNOWN_OP)
        self._set_local_tracer(self._tracer)
        sys.settrace(self._tracer)

    def stop(self) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
            self._set_local_tracer(None)
        self.line = None

    @staticmethod
    def _set_local_tracer(tracer: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if is_users_file(frame.f_code.co_filename):
                frame.f_trace = tracer
            frame = frame.f_back

    def settle(self) -> None:
        """Blame the running line for any change since the last look."""
        if self.line:
            certain = self.alone and not _other_thread_runs_user_code()
            self.budget -= self._poller.values(self.line, Sight.LINE if certain else Sight.WINDOW)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not is_users_file(frame.f_code.co_filename):
            self.budget -= _BYTES_PER_FRAME
            if self.budget <= 0:
                self.stop()
            return None
        try:
            with internals.no_function_modes():
                self.settle()
                if self.budget <= 0 or not self._poller.ledger.exposed or not self.line:
                    self.stop()
                    return None
                self.line = stacks.capture(UNKNOWN_OP, frame.f_back if event == "return" else frame)
        except Exception as error:
            self.stop()
            self._on_fault(error)
            return None
        return self._tracer


def _other_thread_runs_user_code() -> bool:
    others = sys._current_frames()
    del others[threading.get_ident()]  # a frame that held itself would keep its callers' tensors
    frame: FrameType | None
    for frame in others.values():
        while frame:
            if is_users_file(frame.f_code.co_filename):
                return True
            frame = frame.f_back
    return False
