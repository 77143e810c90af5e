"""Keeping gradwatch's frames out of the user's tracebacks and warnings."""

import os
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType

from gradwatch.trace.frames import PACKAGE_FOLDER

_RECORDER_FOLDER = os.path.join(PACKAGE_FOLDER, "record", "")


def _is_recorder(code: CodeType) -> bool:
    return code.co_filename.startswith(_RECORDER_FOLDER)


def _is_dispatcher(code: CodeType) -> bool:
    """It hands a Python function's call to the mode, which then calls that function again."""
    return code.co_name == "handle_torch_function"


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
    kept: list[TracebackType] = []
    while entry:
        if not _is_recorder(entry.tb_frame.f_code):
            kept.append(entry)
        elif len(kept) > 2 and _is_dispatcher(kept[-1].tb_frame.f_code):
            del kept[-2:]
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None


def relocating_warnings(
    show: Callable[[warnings.WarningMessage], None],
) -> Callable[[warnings.WarningMessage], None]:
    """PyTorch points its warnings at the caller, which under a mode is gradwatch."""

    def relocate(warning: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe(1)
        if warning.filename.startswith(_RECORDER_FOLDER):
            while frame and frame.f_code.co_filename != warning.filename:
                frame = frame.f_back
            if frame:
                frame.f_globals.pop("__warningregistry__", None)  # or it is shown once in all
            while frame and (_is_recorder(frame.f_code) or _is_dispatcher(frame.f_code)):
                skipped = frame.f_back if _is_dispatcher(frame.f_code) else frame
                frame = skipped and skipped.f_back
            if frame:
                place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
                registry = frame.f_globals.setdefault("__warningregistry__", {})
                warnings.warn_explicit(warning.message, warning.category, *place, registry)
                return
        show(warning)

    return relocate
