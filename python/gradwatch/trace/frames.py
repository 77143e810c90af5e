"""Whose code a recorded frame is, and where in it the call stands."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType, ModuleType, TracebackType

from gradwatch.trace.installed import installed_as, is_pythons_own
from gradwatch.trace.model import Call, Frames, Scope

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep

Span = tuple[int, int, int, int]
"""First line, last line, and their byte columns, as `ast` counts them."""


stand_ins: dict[str, str] = {}
"""A cell's own file name for top-level code that is running under a name shared by many cells."""


@lru_cache(maxsize=16)
def renamed(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)


class _Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    """An installed package other than PyTorch and gradwatch."""
    PLUMBING = auto()


_own_packages: list[str] = []


@contextmanager
def counting_as_own(packages: Iterable[str]) -> Iterator[None]:
    """Take these installed packages, or parts such as `peft.tuners`, for the user's code."""
    added = list(packages)
    _change_own_packages([*_own_packages, *added])
    try:
        yield
    finally:
        left = _own_packages.copy()
        for package in added:
            left.remove(package)
        _change_own_packages(left)


def _change_own_packages(packages: list[str]) -> None:
    differs = set(packages) != set(_own_packages)
    _own_packages[:] = packages
    if differs:
        _owner.cache_clear()
        is_users_file.cache_clear()


@cache
def _owner(filename: str) -> _Owner:
    if filename.startswith("<"):
        is_typed = filename.startswith(("<ipython-input", "<stdin", "<python-input"))
        return _Owner.USER if is_typed else _Owner.PLUMBING
    folder, separator, name = filename.rpartition(os.sep)
    if _holds_plumbing(folder := folder + separator):
        return _Owner.PLUMBING
    if (path := _installed_folder(folder)) is None:
        return _Owner.PLUMBING if is_pythons_own(filename) or _is_generated(name) else _Owner.USER
    for package in _own_packages:
        if f"{path}{name.removesuffix('.py')}.".replace(os.sep, ".").startswith(f"{package}."):
            return _Owner.USER
    return _Owner.LIBRARY


def _is_generated(name: str) -> bool:
    """A loaded module in a temporary file that is named after it, as PyG makes for each layer."""
    found = re.fullmatch(r"(.+)_\w{8}\.py", name)
    module = sys.modules.get(found[1]) if found else None
    return type(module) is ModuleType and str(vars(module).get("__file__")).endswith(name)


# The first watch asks about thousands of modules, which lie in far fewer folders.
_installed_folder = cache(installed_as)


@cache
def _holds_plumbing(folder: str) -> bool:
    is_generated = f"{os.sep}torchinductor_" in folder
    return is_generated or is_plumbing(folder)


@cache
def is_users_file(filename: str) -> bool:
    return _owner(filename) is _Owner.USER


def is_library_file(filename: str) -> bool:
    return _owner(filename) is _Owner.LIBRARY


def is_torch_file(filename: str) -> bool:
    return filename.startswith(_torch_folder())


def _torch_folder() -> str:
    # A source checkout of torch lies outside site-packages.
    path = getattr(sys.modules.get("torch"), "__file__", None)
    return os.path.dirname(path) + os.sep if path else PACKAGE_FOLDER


def is_plumbing(filename: str) -> bool:
    return is_torch_file(filename) or filename.startswith(PACKAGE_FOLDER)


def all_frames(frames: Frames, scope: Scope | None) -> Iterator[tuple[CodeType, int]]:
    yield from frames
    while scope:
        yield from scope.frames
        scope = scope.parent


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def traceback_entries(entry: TracebackType | None) -> list[TracebackType]:
    """Outermost first. Unlike `traceback.walk_tb`, they tell the very instruction."""
    found = []
    while entry:
        found.append(entry)
        entry = entry.tb_next
    return found


def user_frame(call: Call) -> tuple[CodeType, int] | None:
    """The innermost frame of the user's own code, or else of any code outside PyTorch."""
    part: Call | Scope | None = call
    scope = call.scope
    while part:  # each write asks, so this is spelled out
        for frame in part.frames:
            if is_users_file(frame[0].co_filename):
                return frame
        part, scope = scope, scope and scope.parent
    frames = all_frames(call.frames, call.scope)
    outside = (f for f in frames if is_library_file(name := f[0].co_filename) or name == "<string>")
    return next(outside, None)


def unmoved_frames(first: Call, second: Call) -> int:
    """How many of the user's outer frames are known to have stood still between two calls.

    A frame's callers are walked once while it runs, so such calls share those very records.
    """
    shared = set(map(id, all_frames(first.frames, first.scope)))
    frames = all_frames(second.frames, second.scope)
    return sum(id(frame) in shared and is_users_file(frame[0].co_filename) for frame in frames)


def library_frame(call: Call | None) -> tuple[CodeType, int] | None:
    """The line of an installed package that made the call, if none of the user's is nearer."""
    for frame in all_frames(call.frames, call.scope) if call else ():
        if (owner := _owner(frame[0].co_filename)) is not _Owner.PLUMBING:
            return frame if owner is _Owner.LIBRARY else None
    return None


def instruction_key(call: Call) -> tuple[int, int] | None:
    """Tells calling expressions apart with no source lookup, for as long as the call is kept.

    Only the code object itself will do: IPython compiles each top-level statement alone.
    """
    frame = user_frame(call)
    return frame and (id(frame[0]), frame[1])


def line_key(call: Call | None) -> tuple[str, int] | None:
    return line_of(user_frame(call) if call else None)


def line_of(frame: tuple[CodeType, int] | None) -> tuple[str, int] | None:
    return (frame[0].co_filename, span_of(*frame)[0]) if frame else None


def name_of(code: CodeType) -> str:
    """IPython 7 renames the code of a cell's statements, but leaves their qualified name."""
    return "<module>" if code.co_qualname == "<module>" else code.co_name


def span_of(code: CodeType, offset: int) -> Span:
    line, last, start, end = _positions(code, code.co_filename)[max(offset, 0) // 2]
    line = line or code.co_firstlineno
    return line, last or line, start or 0, end or 0


@lru_cache(maxsize=256)
def _positions(code: CodeType, filename: str) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())
