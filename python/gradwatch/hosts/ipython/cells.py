"""Keeping track of IPython's cells, and making a watched cell an ordinary one."""

import ast
import linecache
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gradwatch.trace.frames import stand_ins
from gradwatch.trace.sources import Cell, cells

START_MAGIC = "_gradwatch_start"
_TIMED_HEADER = re.compile(r"\s*(%%gradwatch.*\n\s*)?%%time\b.*\n")
_TIMED_FILES = ("<timed exec>", "<timed eval>")
_CELL_MAGIC = re.compile(r"\s*get_ipython\(\)\.run_cell_magic\('gradwatch', ")


def unwrap_cell_magic(shell: Any, lines: list[str]) -> list[str]:
    """Turn IPython's call of `%%gradwatch` into one line that starts watching, then the body.

    A magic that ran the body itself would lose top-level `await`, line numbers and the failure.
    IPython also calls this just to look at a cell, so it has no side effect.
    """
    if len(lines) != 1 or not _CELL_MAGIC.match(lines[0]):
        return lines
    match ast.parse(lines[0].strip()).body:
        case [ast.Expr(ast.Call(args=[_, ast.Constant(str(line)), ast.Constant(str(body))]))]:
            start = f"get_ipython().run_line_magic({START_MAGIC!r}, {line!r})\n"
            padding = ["\n"] * _leading_blank_lines(body) if body.strip() else []
            try:
                transformed: str = shell.input_transformer_manager.transform_cell(body)
            except SyntaxError:  # the compiler will raise it, with the right line number
                return [start, *body.splitlines(keepends=True)]
            return [start, *padding, *_realigned(body, transformed)]
    return lines


def _leading_blank_lines(text: str) -> int:
    lines = text.split("\n")
    return next((index for index, line in enumerate(lines) if line.strip()), 0)


def _realigned(body: str, transformed: str) -> list[str]:
    """IPython joins a `!` or `%` line that is continued with a backslash. Give the lines back."""
    written = body.split("\n")[_leading_blank_lines(body) :]
    lines: list[str] = []
    for line in transformed.splitlines(keepends=True):
        lines.append(line)
        if "get_ipython()." in line and not line.rstrip().endswith("\\"):
            while len(lines) < len(written) and written[len(lines) - 1].endswith("\\"):
                lines.append("\n")
    return lines


@dataclass
class _Running:
    text: str
    cell_id: str | None
    compiled_before: dict[str, int]
    timed: tuple[str, int] | None = None
    """For the body of `%%time`: the file name that stands in for it, and the lines above it."""


class CellRegister:
    """Tells the reports which cell each piece of compiled code came from."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._numbers: dict[str, int] = getattr(shell.compile, "_filename_map", {})
        self.running: list[_Running] = []
        """More than one when a cell runs another, as `%%capture` does."""
        history = shell.history_manager.input_hist_raw if shell.history_manager else []
        transform = shell.input_transformer_manager.transform_cell
        for filename, number in self._numbers.items():
            if filename not in cells and 0 < number < len(history):
                with suppress(SyntaxError):
                    if transform(history[number]).strip() == _compiled(filename).strip():
                        _register(filename, number, history[number], None)

    def begin(self, text: str, cell_id: str | None) -> None:
        cell = _Running(text, cell_id, dict(self._numbers))
        self.running.append(cell)
        if header := _TIMED_HEADER.match(text):
            body = text[header.end() :]
            filename = f"<ipython-input-timed-{hash(text):x}>"
            with suppress(SyntaxError):
                lines = self._shell.transform_cell(body).splitlines(keepends=True)
                linecache.cache[filename] = (0, None, lines, filename)
                stand_ins.update(dict.fromkeys(_TIMED_FILES, filename))
                cell.timed = filename, header[0].count("\n") + _leading_blank_lines(body)

    def end(self) -> None:
        self.update()
        if self.running and self.running[-1].timed:
            stand_ins.clear()
        del self.running[-1:]

    def update(self) -> None:
        """Register the running cell, which IPython compiles only after announcing it."""
        if self.running:
            cell = self.running[-1]
            new = [
                item for item in self._numbers.items() if item not in cell.compiled_before.items()
            ]
            if new:
                filename, number = min(new, key=lambda item: item[1])
                _register(filename, number, cell.text, cell.cell_id)
                if cell.timed:
                    cells[cell.timed[0]] = replace(cells[filename], skipped_lines=cell.timed[1])


def _compiled(filename: str) -> str:
    return "".join(linecache.getlines(filename))


def _register(filename: str, number: int, text: str, cell_id: str | None) -> None:
    cells.pop(filename, None)  # a cell that runs again moves to the end
    cells[filename] = Cell(f"In [{number}]", text, cell_id, _leading_blank_lines(text))
