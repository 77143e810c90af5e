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
_START_CALL = f"get_ipython().run_line_magic({START_MAGIC!r}, "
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
            start = f"{_START_CALL}{line!r})\n"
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
    filename: str | None = None
    """Known once IPython has compiled it."""
    timed: bool = False


class CellRegister:
    """Tells the reports which cell each piece of compiled code came from."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.running: list[_Running] = []
        """More than one when a cell runs another, as `%%capture` does."""
        self._name_code = shell.compile.cache

    def install(self) -> None:
        self._register_history()
        # No event tells the file name that a cell's code gets.
        self._shell.compile.cache = self._name_and_register

    def uninstall(self) -> None:
        self._shell.compile.cache = self._name_code
        stand_ins.clear()

    def begin(self, text: str, cell_id: str | None) -> None:
        if not self.running:
            cell_id = cell_id or _requested_cell_id(self._shell)
        self.running.append(_Running(text, cell_id))

    def end(self, failed: bool) -> None:
        if not self.running:  # the cell that loaded gradwatch
            return
        cell = self.running.pop()
        if cell.timed:
            stand_ins.clear()
        if failed and cell.filename:
            cells[cell.filename] = replace(cells[cell.filename], failed=True)

    def hide_start(self) -> None:
        """Have tracebacks show the magic's line as typed, but as a comment, since they parse it."""
        cell = self.running[-1] if self.running else None
        lines = linecache.getlines(cell.filename) if cell and cell.filename else []
        if cell and lines and lines[0].startswith(_START_CALL):
            lines[0] = f"# {cell.text.lstrip().splitlines()[0]}\n"

    def _register_history(self) -> None:
        shell = self._shell
        history = shell.history_manager.input_hist_raw if shell.history_manager else []
        failures = getattr(shell.history_manager, "exceptions", ())
        transform = shell.input_transformer_manager.transform_cell
        for filename, number in sorted(_cell_numbers(shell).items(), key=lambda item: item[1]):
            if filename not in cells and 0 < number < len(history):
                text, compiled = history[number], "".join(linecache.getlines(filename))
                with suppress(SyntaxError):
                    if transform(text).strip() == compiled.strip():
                        cell = _cell(number, text, None)
                        cells[filename] = replace(cell, failed=number in failures)

    def _name_and_register(self, code: str, number: int = 0, raw_code: str | None = None) -> str:
        filename: str = self._name_code(code, number, raw_code=raw_code)
        cell = self.running[-1] if self.running else None
        if cell and cell.filename is None and cell.text == raw_code:
            cell.filename = filename
            _register(filename, self._enclosing(cell) or _cell(number, cell.text, cell.cell_id))
            if header := _TIMED_HEADER.match(cell.text):
                cell.timed = True
                self._stand_in_for_timed(cells[filename], cell.text[header.end() :])
        return filename

    def _enclosing(self, cell: _Running) -> Cell | None:
        """The editor's cell, if this one is only the body of a magic in it."""
        outer = cells.get(self.running[-2].filename or "") if len(self.running) > 1 else None
        is_body = outer and outer.text.rstrip().endswith("\n" + cell.text.rstrip())
        return _body_of(outer, cell.text) if outer and is_body else None

    def _stand_in_for_timed(self, cell: Cell, body: str) -> None:
        """`%%time` compiles every body under one name."""
        filename = f"<ipython-input-timed-{hash(cell.text):x}>"
        with suppress(SyntaxError):
            lines = self._shell.transform_cell(body).splitlines(keepends=True)
            linecache.cache[filename] = (0, None, lines, filename)
            stand_ins.update(dict.fromkeys(_TIMED_FILES, filename))
            _register(filename, _body_of(cell, body))


def _cell_numbers(shell: Any) -> dict[str, int]:
    """The number of each cell that has run, by its file name. IPython 7 keeps only their text."""
    if hasattr(shell.compile, "_filename_map"):
        return dict(shell.compile._filename_map)
    history = shell.history_manager.input_hist_parsed if shell.history_manager else []
    numbers = {text.strip(): number for number, text in enumerate(history)}
    texts = {name: "".join(linecache.getlines(name)) for name in vars(linecache)["_ipython_cache"]}
    return {name: numbers.get(text.strip(), 0) for name, text in texts.items()}


def _requested_cell_id(shell: Any) -> str | None:
    """IPython 7 does not pass it on, and Colab sends it in a place of its own."""
    metadata = (getattr(shell, "parent_header", None) or {}).get("metadata", {})
    found: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return found


def _cell(number: int, text: str, cell_id: str | None) -> Cell:
    return Cell(f"In [{number}]", text, cell_id, _leading_blank_lines(text))


def _body_of(cell: Cell, body: str) -> Cell:
    above = cell.text.rstrip().count("\n") - body.rstrip().count("\n")
    return replace(cell, skipped_lines=above + _leading_blank_lines(body))


def _register(filename: str, cell: Cell) -> None:
    cells.pop(filename, None)  # a cell that runs again moves to the end
    cells[filename] = cell
