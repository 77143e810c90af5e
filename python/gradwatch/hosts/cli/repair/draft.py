"""The user's files with edits made in memory. A line that no edit changes keeps its bytes."""

import codecs
import difflib
import tokenize
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, Self

from gradwatch.trace.frames import is_users_file
from gradwatch.wording import say


class UnusableEdit(Exception):
    """The message says why an edit cannot be made."""


class Edit(NamedTuple):
    path: Path | None
    label: str
    line: int
    old: str
    new: str


class _Line(NamedTuple):
    content: bytes
    end: bytes
    origin: int
    """Its number in the file on disk. A new line has that of the line in whose place it stands."""


@dataclass(frozen=True)
class _File:
    mark: bytes
    encoding: str
    lines: tuple[_Line, ...]

    @classmethod
    def read(cls, content: bytes) -> Self:
        mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        rows = content.removeprefix(mark).splitlines(keepends=True)
        encoding, _ = tokenize.detect_encoding(BytesIO(b"\n".join(content.splitlines())).readline)
        texts = [row.rstrip(b"\r\n") for row in rows]
        lines = (_Line(text, rows[at][len(text) :], at + 1) for at, text in enumerate(texts))
        return cls(mark, encoding.removesuffix("-sig"), tuple(lines))

    @property
    def content(self) -> bytes:
        return self.mark + b"".join(line.content + line.end for line in self.lines)

    def edited(self, edit: Edit) -> Self:
        old, new = edit.old.split("\n"), edit.new.split("\n") if edit.new else []
        start, stop = edit.line - 1, edit.line - 1 + len(old)
        before = self.lines[start:stop]
        if [line.content.decode(self.encoding, "replace") for line in before] != old:
            raise UnusableEdit(say("repair.unusable.misplaced", file=edit.label, line=edit.line))
        after: list[_Line] = []
        for change, first, last, low, high in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if change == "equal":
                after += before[first:last]
                continue
            for offset, text in enumerate(new[low:high]):
                like = before[min(first + offset, max(first, last - 1), len(before) - 1)]
                after.append(like._replace(content=self._encoded(text, edit)))
        return replace(self, lines=self._ended([*self.lines[:start], *after, *self.lines[stop:]]))

    def _encoded(self, text: str, edit: Edit) -> bytes:
        try:
            return text.encode(self.encoding)
        except UnicodeEncodeError:
            raise UnusableEdit(
                say("repair.unusable.encoding", file=edit.label, encoding=self.encoding)
            ) from None

    def _ended(self, lines: list[_Line]) -> tuple[_Line, ...]:
        """The last line has a line end only if the file's last line had one."""
        usual = self.lines[0].end or b"\n"
        lines = [line._replace(end=line.end or usual) for line in lines]
        if lines and not self.lines[-1].end:
            lines[-1] = lines[-1]._replace(end=b"")
        return tuple(lines)


@dataclass(frozen=True)
class Draft:
    _files: dict[Path, _File] = field(default_factory=dict)

    @property
    def contents(self) -> dict[Path, bytes]:
        return {path: file.content for path, file in sorted(self._files.items())}

    def edited(self, edits: list[Edit], imported: dict[Path, bytes]) -> "Draft":
        """The edits' line numbers all count in this draft, so the lowest is made first."""
        files = dict(self._files)
        for edit in sorted(edits, key=lambda edit: -edit.line):
            if edit.path is None or not is_users_file(str(edit.path)):
                raise UnusableEdit(say("repair.unusable.installed", file=edit.label))
            if edit.path not in imported:
                raise UnusableEdit(say("repair.unusable.not_imported", file=edit.label))
            file = files.get(edit.path) or _File.read(imported[edit.path])
            files[edit.path] = file.edited(edit)
        return Draft(files)

    def origin(self, path: Path | None, line: int) -> int:
        """The number on disk of this draft's line."""
        lines = self._files[path].lines[line - 1 : line] if path in self._files else ()
        return lines[0].origin if lines else line
