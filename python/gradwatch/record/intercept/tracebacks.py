"""Keeping gradwatch's frames out of the stacks and tracebacks that the user sees."""

import os
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType

from gradwatch.record.calls import stacks
from gradwatch.record.torch.dispatch import DISPATCHER, SHORT_CUT
from gradwatch.trace.frames import PACKAGE_FOLDER, frames_from, traceback_entries

_RECORDER_FOLDER = os.path.join(PACKAGE_FOLDER, "record", "")


def _plain_indexes(codes: list[CodeType]) -> list[int]:
    """Which frames of a stack, outermost first, an unwatched run would have had."""
    kept: list[int] = []
    for index, code in enumerate(codes):
        if not code.co_filename.startswith(_RECORDER_FOLDER):
            kept.append(index)
        elif len(kept) > 2 and kept[-1] == index - 1 and codes[index - 1] is DISPATCHER:
            del kept[-2:]
        elif len(kept) > 1 and codes[index - 1] is SHORT_CUT:
            del kept[-1]
    return kept


def plain_frames(innermost: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = list(frames_from(innermost))[::-1]
    return [frames[index] for index in reversed(_plain_indexes([one.f_code for one in frames]))]


def prune_traceback(error: BaseException) -> None:
    """Leave the frames that an unwatched run would have had, in all the chained exceptions."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            pending += filter(None, (error.__cause__, error.__context__))
            error.__traceback__ = _pruned(error.__traceback__)


def _pruned(entry: TracebackType | None) -> TracebackType | None:
    entries = traceback_entries(entry)
    kept = [entries[index] for index in _plain_indexes([one.tb_frame.f_code for one in entries])]
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None


def plain_anomaly_stack(original: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Anomaly mode keeps the stack of each forward call, as text."""

    def format_stack() -> list[str]:
        if getattr(sys.modules[original.__module__], "should_preserve_node_meta", False):
            return original()
        frames = reversed(plain_frames(stacks.caller()))
        return traceback.StackSummary.extract((one, one.f_lineno) for one in frames).format()

    return format_stack
