"""Pinning a NumPy write to its line, by looking for changes between the user's lines."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradwatch.record import watches
from gradwatch.record.calls import stacks
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.model import UNKNOWN_OP, Call

BUDGET = 1 << 27
"""Bytes to hash in one watch. Tracing is too slow to keep up, so later writes get a window."""
_BYTES_PER_FRAME = 1 << 11


class LineTracer(threading.local):
    """Traces its thread, unless a debugger does.

    `look` is given the line that has just run. It returns what looking cost, which is nothing
    once there is nothing left to look at.
    """

    def __init__(self, look: Callable[[Call], int]) -> None:
        self._look = look
        self._tracer = self._trace
        self._line: Call | None = None
        self._is_paused = False
        self.budget = 0

    @property
    def is_on(self) -> bool:
        return self._is_paused or sys.gettrace() is self._tracer

    def paused(self, work: Callable[..., Any], *args: Any) -> Any:
        """For work that has no lines of the user's. Python runs all code slower while it traces."""
        if sys.gettrace() is not self._tracer:
            return work(*args)
        try:
            sys.settrace(None)
            self._is_paused = True
            return work(*args)
        finally:
            self._is_paused = False
            if self._line and sys.gettrace() is None:
                sys.settrace(self._tracer)

    def start(self) -> None:
        if self.budget > 0 and sys.gettrace() is None and not self._is_paused:
            self._line = stacks.capture(UNKNOWN_OP)
            self._set_local_tracers(self._tracer)
            sys.settrace(self._tracer)

    def stop(self) -> None:
        """Look once more, for the line that is running."""
        line, self._line = self._line, None
        if self.is_on:  # even with no line, if an interrupt came just here last time
            sys.settrace(None)
            self._is_paused = False
            self._set_local_tracers(None)
            if line:
                self._look(line)

    @staticmethod
    def _set_local_tracers(tracer: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if is_users_file(frame.f_code.co_filename):
                frame.f_trace = tracer
            frame = frame.f_back

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if is_users_file(frame.f_code.co_filename):
            return watches.safely(self._next_line, frame.f_back if event == "return" else frame)
        self.budget -= _BYTES_PER_FRAME
        return None

    def _next_line(self, frame: FrameType | None) -> Any:
        cost = self._look(self._line) if self._line and watches.running else 0
        self.budget -= cost
        if not cost or self.budget <= 0:
            self.stop()
            return None
        self._line = stacks.capture(UNKNOWN_OP, frame)
        return self._tracer
