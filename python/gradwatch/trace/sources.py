"""From a frame to the text that the user sees."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import CodeType

from gradwatch.trace.model import Call, Frames, Scope

PACKAGE_FOLDER = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED_MARKS = ("site-packages", "dist-packages", "torchinductor_")

Span = tuple[int, int, int, int]
"""First line, last line, and their byte columns, as `ast` counts them."""


@dataclass(frozen=True)
class Cell:
    """A notebook cell as its editor showed it."""

    label: str
    text: str
    cell_id: str | None = None
    skipped_lines: int = 0
    """Leading blank lines that the shell dropped before compiling."""


cells: dict[str, Cell] = {}
"""Hosts keep this filled: each cell that has run, by the file name of its code, oldest first."""


stand_ins: dict[str, str] = {}
"""A cell's own file name for top-level code that is running under a name shared by many cells."""


@lru_cache(maxsize=16)
def renamed(code: CodeType, filename: str) -> CodeType:
    return code.replace(co_filename=filename)


def cell_files() -> list[str]:
    """The file names of the cells, without those that were edited and run again."""
    return list({cell.cell_id or name: name for name, cell in cells.items()}.values())


@dataclass(eq=False)
class Source:
    filename: str
    compiled: str
    """The text that Python compiled. In a cell, magics have become calls."""
    lines: list[str]
    cell: Cell | None

    @property
    def shift(self) -> int:
        return self.cell.skipped_lines if self.cell else 0

    @cached_property
    def _compiled_lines(self) -> list[str]:
        return self.compiled.split("\n")

    def shows_as_compiled(self, line: int) -> bool:
        return self._compiled_lines[line - 1 : line] == [self.text_at(line)]

    def text_at(self, compiled_line: int) -> str:
        index = compiled_line + self.shift - 1
        return self.lines[index] if 0 <= index < len(self.lines) else ""


@dataclass(frozen=True, eq=False)
class Site:
    source: Source
    span: Span
    function: str

    @property
    def line(self) -> int:
        return self.span[0] + self.source.shift

    @property
    def code(self) -> str:
        return self.source.text_at(self.span[0])

    def is_beside(self, other: "Site") -> bool:
        """Whether both are in one function."""
        return (self.source, self.function) == (other.source, other.function)

    @property
    def is_users(self) -> bool:
        return is_users_file(self.source.filename)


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
    for frame in call.frames if call.scope is None else all_frames(call.frames, call.scope):
        if is_users_file(frame[0].co_filename):
            return frame
    plumbing = (PACKAGE_FOLDER, _STANDARD_LIBRARY, _torch_folder(), "<")
    frames = all_frames(call.frames, call.scope)
    outside = (
        f
        for f in frames
        if not f[0].co_filename.startswith(plumbing) or f[0].co_filename == "<string>"
    )
    return next(outside, None)


def instruction_key(call: Call) -> tuple[str, int, int] | None:
    """Tells calling expressions apart with no source lookup."""
    frame = user_frame(call)
    return frame and (frame[0].co_filename, frame[0].co_firstlineno, frame[1])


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


class Sites:
    """Looks up the sites of one report, each once."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._sites: dict[tuple[int, int], Site] = {}

    def source(self, filename: str) -> Source:
        if filename not in self._sources:
            cell = cells.get(filename)
            compiled = "".join(linecache.getlines(filename))
            text = cell.text if cell else compiled
            lines = text.replace("\r\n", "\n").split("\n")
            self._sources[filename] = Source(filename, compiled, lines, cell)
        return self._sources[filename]

    def at(self, code: CodeType, offset: int) -> Site:
        key = (id(code), offset)
        if key not in self._sites:
            source = self.source(code.co_filename)
            self._sites[key] = Site(source, span_of(code, offset), code.co_name)
        return self._sites[key]

    def of(self, call: Call | None) -> Site | None:
        frame = call and user_frame(call)
        return self.at(*frame) if frame else None

    def beside(self, call: Call | None, site: Site | None) -> Site | None:
        """Where the call's stack passes through the function of `site`."""
        stack = self.user_stack(call) if call and site else []
        return next((own for own in stack if site and own.is_beside(site)), None)

    def user_stack(self, call: Call) -> list[Site]:
        """The user's own frames, innermost first."""
        frames = all_frames(call.frames, call.scope)
        return [self.at(*frame) for frame in frames if is_users_file(frame[0].co_filename)]
