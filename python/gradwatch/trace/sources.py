"""From a frame to the text that the user sees."""

from dataclasses import dataclass
from functools import cached_property
from types import CodeType

from gradwatch.trace.bytecode import Placement
from gradwatch.trace.frames import (
    Span,
    all_frames,
    is_users_file,
    library_frame,
    name_of,
    span_of,
    user_frame,
)
from gradwatch.trace.model import Call
from gradwatch.trace.versions import Outdated, Versions


@dataclass(frozen=True)
class Cell:
    """A notebook cell as its editor showed it."""

    label: str
    text: str
    cell_id: str | None = None
    skipped_lines: int = 0
    """Leading blank lines that the shell dropped before compiling."""
    failed: bool = False


cells: dict[str, Cell] = {}
"""Hosts keep this filled: each cell that has run, by the file name of its code, oldest first."""


def require_cell(label: str, text: str) -> None:
    """The lab extension calls this, to learn whether a report is of this kernel."""
    if not any((cell.label, cell.text) == (label, text) for cell in cells.values()):
        raise KeyError(label)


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
    outdated: Outdated | None = None
    """The file has changed since. `compiled` is then the text that ran, or empty if unknown."""

    @property
    def shift(self) -> int:
        return self.cell.skipped_lines if self.cell else 0

    @cached_property
    def _compiled_lines(self) -> list[str]:
        return self.compiled.split("\n")

    def shows_as_compiled(self, line: int) -> bool:
        """Whether the editor has this line as it ran, so that it can be edited."""
        return not self.outdated and self.quotes_as_compiled(line)

    def quotes_as_compiled(self, line: int) -> bool:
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


class Sites:
    """Looks up the sites of one report, each once."""

    def __init__(self) -> None:
        self._versions: dict[str, Versions] = {}
        self._sources: dict[tuple[str, str], Source] = {}
        self._first_sources: dict[str, Source] = {}
        self._placed: dict[int, tuple[CodeType, Source, Placement]] = {}
        self._sites: dict[tuple[int, int], Site] = {}

    @property
    def sources(self) -> list[Source]:
        """Those looked up so far. A file has several if code of several versions ran."""
        return list(self._sources.values())

    def source(self, filename: str) -> Source:
        """The version that its code was first seen to run, or else the one that is loaded."""
        known = self._first_sources.get(filename)
        return known or self._source(filename, self._versions_of(filename).loaded_text)

    def module_of(self, source: Source) -> str | None:
        return self._versions_of(source.filename).module

    def at(self, code: CodeType, offset: int) -> Site:
        key = (id(code), offset)
        if key not in self._sites:
            source, placement = self._place(code)
            self._sites[key] = Site(source, placement.moved(span_of(code, offset)), name_of(code))
        return self._sites[key]

    def start(self, code: CodeType) -> tuple[Source, int]:
        """Where its definition begins, which is not `co_firstlineno` if the text has moved."""
        source, placement = self._place(code)
        return source, placement.first_line

    def of(self, call: Call | None) -> Site | None:
        frame = call and user_frame(call)
        return self.at(*frame) if frame else None

    def in_library(self, call: Call | None) -> Site | None:
        frame = library_frame(call)
        return self.at(*frame) if frame else None

    def user_stack(self, call: Call) -> list[Site]:
        """The user's own frames, innermost first."""
        frames = all_frames(call.frames, call.scope)
        return [self.at(*frame) for frame in frames if is_users_file(frame[0].co_filename)]

    def cell_of(self, call: Call) -> Source | None:
        """The cell that was running. No file is looked at, so none gets a notice for this."""
        frames = all_frames(call.frames, call.scope)
        own = [frame for frame in frames if is_users_file(frame[0].co_filename)]
        return self.at(*own[-1]).source if own and own[-1][0].co_filename in cells else None

    def _place(self, code: CodeType) -> tuple[Source, Placement]:
        if id(code) not in self._placed:
            text, placement = self._versions_of(code.co_filename).text_of(code)
            source = self._source(code.co_filename, text)
            self._first_sources.setdefault(code.co_filename, source)
            self._placed[id(code)] = code, source, placement
        return self._placed[id(code)][1:]

    def _source(self, filename: str, compiled: str) -> Source:
        if (filename, compiled) not in self._sources:
            cell = cells.get(filename)
            lines = (cell.text if cell else compiled).replace("\r\n", "\n").split("\n")
            outdated = self._versions_of(filename).outdated(compiled)
            self._sources[filename, compiled] = Source(filename, compiled, lines, cell, outdated)
        return self._sources[filename, compiled]

    def _versions_of(self, filename: str) -> Versions:
        if filename not in self._versions:
            self._versions[filename] = Versions(filename)
        return self._versions[filename]
