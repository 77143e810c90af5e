"""Whose code a recorded frame is, and where in it the call stands."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType

from gradwatch.trace.model import Call, Frames, Scope

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED_MARKS = ("site-packages", "dist-packages", "torchinductor_")

Span = tuple[int, int, int, int]
"""First line, last line, and their byte columns, as `ast` counts them."""


stand_ins: dict[str, str] = {}
"""A cell's own file name for top-level code that is running under a name shared by many cells."""


@lru_cache(maxsize=16)
def renamed(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)


@cache
def is_users_file(filename: str) -> bool:
    if filename.startswith("<"):
        return filename.startswith(("<ipython-input", "<stdin", "<python-input"))
    installed = (PACKAGE_FOLDER, _STANDARD_LIBRARY, _torch_folder())
    return not (filename.startswith(installed) or any(m in filename for m in _INSTALLED_MARKS))


def is_torch_file(filename: str) -> bool:
    return filename.startswith(_torch_folder())


def _torch_folder() -> str:
    # A source checkout of torch lies outside site-packages.
    path = getattr(sys.modules.get("torch"), "__file__", None)
    return os.path.dirname(path) + os.sep if path else PACKAGE_FOLDER


def all_frames(frames: Frames, scope: Scope | None) -> Iterator[tuple[CodeType, int]]:
    yield from frames
    while scope:
        yield from scope.frames
        scope = scope.parent


def user_frame(call: Call) -> tuple[CodeType, int] | None:
    """The innermost frame of the user's own code, or else of any code outside PyTorch."""
    part: Call | Scope | None = call
    scope = call.scope
    while part:  # each write asks, so this is spelled out
        for frame in part.frames:
            if is_users_file(frame[0].co_filename):
                return frame
        part, scope = scope, scope and scope.parent
    plumbing = (PACKAGE_FOLDER, _STANDARD_LIBRARY, _torch_folder(), "<")
    frames = all_frames(call.frames, call.scope)
    outside = (
        f
        for f in frames
        if not f[0].co_filename.startswith(plumbing) or f[0].co_filename == "<string>"
    )
    return next(outside, None)


def instruction_key(call: Call) -> tuple[int, int] | None:
    """Tells calling expressions apart with no source lookup, for as long as the call is kept.

    Only the code object itself will do: IPython compiles each top-level statement alone.
    """
    frame = user_frame(call)
    return frame and (id(frame[0]), frame[1])


def line_key(call: Call | None) -> tuple[str, int] | None:
    frame = call and user_frame(call)
    return (frame[0].co_filename, span_of(*frame)[0]) if frame else None


def span_of(code: CodeType, offset: int) -> Span:
    line, last, start, end = _positions(code, code.co_filename)[max(offset, 0) // 2]
    line = line or code.co_firstlineno
    return line, last or line, start or 0, end or 0


@lru_cache(maxsize=256)
def _positions(code: CodeType, filename: str) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())
