"""Making warnings come from where they would unwatched.

A warning is pinned to the frame so many levels up, and filtered by that frame's module. Under a
mode that can be gradwatch's frame, or the wrong one of PyTorch's. So a filter lets all such
warnings through, and each is issued again from the right frame, for the user's filters to judge.
"""

import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from gradwatch.record.intercept import tracebacks
from gradwatch.trace.frames import frames_from

_IN_THE_WAY = re.compile(r"gradwatch\.record\.|torch\.(overrides|_tensor|autograd)$")
FILTER = ("always", None, Warning, _IN_THE_WAY, 0)


def put_filter_first() -> None:
    remove_filter()
    filters: Any = warnings.filters
    filters.insert(0, FILTER)


def remove_filter() -> None:
    filters: Any = warnings.filters
    with suppress(ValueError):
        filters.remove(FILTER)


def reissuing(show: Callable[[warnings.WarningMessage], None]) -> Callable[..., None]:
    def reissue(warning: warnings.WarningMessage) -> None:
        was_first = warnings.filters[:1] == [FILTER]
        level = _level_in_the_way(warning) if was_first else None
        if level is None:
            show(warning)
            return
        frames = tracebacks.plain_frames(sys._getframe(1))
        frame = next(islice(frames, level, None), None) or sys._getframe(1)
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
        registry = frame.f_globals.setdefault("__warningregistry__", {})
        try:
            remove_filter()
            warnings.warn_explicit(warning.message, warning.category, *place, registry)
        finally:
            put_filter_first()

    return reissue


def _level_in_the_way(warning: warnings.WarningMessage) -> int | None:
    """How far up the stack the warning was pinned, if it was our filter that let it through."""
    for level, frame in enumerate(frames_from(sys._getframe(1).f_back)):
        if (frame.f_code.co_filename, frame.f_lineno) == (warning.filename, warning.lineno):
            return level if _IN_THE_WAY.match(frame.f_globals.get("__name__", "")) else None
    return None
