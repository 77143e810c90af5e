"""Changes to the user's source, gathered and then given as edits of whole lines."""

import ast
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple, TypeVar

from gradwatch.diagnose.source.syntax import Located, Position, Tree, end_of, start_of
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.sources import Source

MOST_LINES_BRIDGED = 3
_T = TypeVar("_T")
_REMOVED = "\0"
"""Stands where a statement was, until its line is known to be empty. No source can hold it."""


class UnsureError(Exception):
    """A rewrite does not apply here, or cannot be shown to be right."""


def require(condition: object) -> None:
    if not condition:
        raise UnsureError


def known(value: _T | None) -> _T:
    if value is None:
        raise UnsureError
    return value


def as_kind(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise UnsureError
    return value


def only(values: Collection[_T]) -> _T:
    require(len(values) == 1)
    return next(iter(values))


class Edit(NamedTuple):
    source: Source
    line: int
    old: str
    new: str


class Splice(NamedTuple):
    start: Position
    end: Position
    text: str
    lines: range
    """The lines that it belongs to."""
    is_between_statements: bool = False


def _lines(node: Located) -> range:
    return range(node.lineno, end_of(node)[0] + 1)


def _neighbours(tree: Tree, statement: ast.stmt) -> tuple[ast.stmt | None, ast.stmt | None]:
    """The statements that a semicolon joins to it, on its left and on its right."""
    joined = [(a, b) for a, b in pairwise(tree.block(statement)) if a.end_lineno == b.lineno]
    left = next((a for a, b in joined if b is statement), None)
    return left, next((b for a, b in joined if a is statement), None)


def _indentation(tree: Tree, statement: ast.stmt) -> str:
    """That of a statement which shares its lines with none but its neighbours."""
    left, right = _neighbours(tree, statement)
    last, end = end_of(statement)
    require(right or tree.source.text_at(last).encode()[end:].strip(b"; \t")[:1] in (b"", b"#"))
    if left:
        return _indentation(tree, left)
    before = tree.source.text_at(statement.lineno).encode()[: statement.col_offset].decode()
    require(not before.strip() and not tree.text(statement).startswith("elif"))
    require(not getattr(statement, "decorator_list", None))
    return before


def _indented(rows: Iterable[str], indent: str) -> str:
    return "".join(f"{indent}{row}\n" if row else "\n" for row in rows)


def indentation_step(tree: Tree) -> str:
    """One level of indentation, as this source has it."""
    bodies = (getattr(statement, "body", None) for statement in tree.root.body)
    inner = (tree.source.text_at(body[0].lineno) for body in bodies if body)
    return next(filter(None, (line[: len(line) - len(line.lstrip())] for line in inner)), "    ")


class Patch:
    """Each method raises `UnsureError` where the source does not allow the change."""

    def __init__(self) -> None:
        self._splices: dict[Tree, list[Splice]] = {}

    def __bool__(self) -> bool:
        return bool(self._splices)

    def touches(self, tree: Tree) -> bool:
        return tree in self._splices

    def inserted_at(self, tree: Tree, at: Position) -> list[str]:
        return [one.text for one in self._splices.get(tree, ()) if one.start == one.end == at]

    def merged(self, other: "Patch") -> "Patch":
        both = Patch()
        for patch in (self, other):
            for tree, splices in patch._splices.items():
                for splice in splices:
                    both._add(tree, splice)
        return both

    def _add(self, tree: Tree, splice: Splice) -> "Patch":
        if splice not in self._splices.setdefault(tree, []):
            self._splices[tree].append(splice)
        return self

    def splice(self, tree: Tree, start: Position, end: Position, text: str) -> "Patch":
        return self._add(tree, Splice(start, end, text, range(start[0], end[0] + 1)))

    def replace(self, tree: Tree, node: Located, text: str) -> "Patch":
        return self.splice(tree, start_of(node), end_of(node), text)

    def surround(self, tree: Tree, node: Located, before: str, after: str) -> "Patch":
        if before:
            self.splice(tree, start_of(node), start_of(node), before)
        return self.splice(tree, end_of(node), end_of(node), after)

    def insert_before(self, tree: Tree, statement: ast.stmt, new: Iterable[str]) -> "Patch":
        indent, (left, _) = _indentation(tree, statement), _neighbours(tree, statement)
        text, at = _indented(new, indent), (statement.lineno, 0)
        if left:
            self._part(tree, left, statement)
            text, at = (text + indent).removeprefix(indent), start_of(statement)
        return self._add(tree, Splice(at, at, text, _lines(statement)[:1], True))

    def insert_after(self, tree: Tree, statement: ast.stmt, new: Iterable[str]) -> "Patch":
        require(not isinstance(statement, ast.Return | ast.Raise))
        indent, (_, right) = _indentation(tree, statement), _neighbours(tree, statement)
        text, at = _indented(new, indent), (_lines(statement).stop, 0)
        if right:
            self._part(tree, statement, right)
            text, at = f"\n{text}"[:-1], end_of(statement)
        return self._add(tree, Splice(at, at, text, _lines(statement)[-1:], True))

    def _part(self, tree: Tree, left: ast.stmt, right: ast.stmt) -> None:
        """A new line takes the semicolon's place."""
        text = "\n" + _indentation(tree, left)
        self._add(tree, Splice(end_of(left), start_of(right), text, _lines(right)[:1], True))

    def remove(self, tree: Tree, statements: list[ast.stmt]) -> "Patch":
        """A `with` block that would be left empty goes too."""
        for statement in statements:
            parent = tree.parents[statement]
            if isinstance(parent, ast.With) and all(inner in statements for inner in parent.body):
                others = [other for other in statements if other not in parent.body]
                return self.remove(tree, [*others, parent])
        for statement in statements:
            _indentation(tree, statement)
            lines, (left, right) = _lines(statement), _neighbours(tree, statement)
            for pair in ((left, statement), (statement, right)):
                if pair[0] and pair[1]:
                    self._part(tree, pair[0], pair[1])
            if left or right:
                end, text = (end_of(statement), "") if right else ((lines.stop, 0), "\n")
                self._add(tree, Splice(start_of(statement), end, _REMOVED + text, lines))
            else:
                self._add(tree, _without(lines))
        return self

    def remove_lines(self, tree: Tree, node: Located) -> "Patch":
        """For what has its lines to itself, as a decorator does."""
        return self._add(tree, _without(_lines(node)))

    def take_lines(self, tree: Tree, statement: ast.stmt) -> list[str]:
        """The statement's lines, unindented, with the changes within it, which leave the patch."""
        lines, indent = _lines(statement), _indentation(tree, statement)
        strings = (n for n in ast.walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
        require(all(len(_lines(string)) == 1 for string in strings))
        require(all(map(tree.source.shows_as_compiled, lines)))
        splices = self._splices.pop(tree, [])
        left, right = _neighbours(tree, statement)
        start = start_of(statement) if left else (lines.start, 0)
        end = end_of(statement) if right else (lines.stop, 0)
        within = [s for s in splices if start <= s.start <= s.end <= end]
        within = [splice for splice in within if not splice.is_between_statements]
        if others := [splice for splice in splices if splice not in within]:
            self._splices[tree] = others
        beside = [((lines.start, 0), start), (end, (lines.stop, 0))]
        text = _spliced(tree, lines, [*within, *(Splice(*span, "", lines) for span in beside)])
        return [row.removeprefix(indent) for row in text.split("\n")]

    def edits(self) -> list[Edit]:
        found = []
        for tree, own in self._splices.items():
            splices = [*own, *_doubled_blanks(tree, own)]
            source, runs = tree.source, list(_runs(splices))
            require(is_users_file(source.filename))
            whole = source.compiled.split("\n")
            for lines in reversed(runs):
                require(all(map(source.shows_as_compiled, lines)))
                new = _spliced(tree, lines, [s for s in splices if s.lines.start in lines])
                whole[lines.start - 1 : lines.stop - 1] = [new]
                old = "\n".join(map(source.text_at, lines))
                found.append(Edit(source, lines.start + source.shift, old, new))
            require(_parses("\n".join(whole)))
        return sorted(found, key=lambda edit: (edit.source.filename, edit.line))


def _without(lines: range) -> Splice:
    return Splice((lines.start, 0), (lines.stop, 0), "", lines)


def _doubled_blanks(tree: Tree, splices: list[Splice]) -> Iterator[Splice]:
    """A paragraph that goes takes along one of the blank lines around it."""
    rows = tree.source.compiled.rstrip().split("\n")
    blank = {line for line, row in enumerate(rows, 1) if not row.strip()}
    removed = {line for one in splices if one == _without(one.lines) for line in one.lines}
    filled = {one.start[0] for one in splices if one.text}
    for start in sorted(line for line in removed if line - 1 in blank):
        end = next(line for line in count(start) if line not in removed)
        if end in blank and filled.isdisjoint(range(start, end + 1)):
            yield _without(range(end, end + 1))


def _runs(splices: list[Splice]) -> Iterator[range]:
    """The stretches of lines to show as one edit. A short gap is bridged, so a move reads whole."""
    touched = sorted({line for splice in splices for line in splice.lines})
    first = touched[0]
    for line, following in pairwise(touched):
        if following - line > MOST_LINES_BRIDGED + 1:
            yield range(first, line + 1)
            first = following
    yield range(first, touched[-1] + 1)


def _spliced(tree: Tree, lines: range, splices: list[Splice]) -> str:
    rows = [tree.source.text_at(line).encode() + b"\n" for line in lines]

    def offset(position: Position) -> int:
        return sum(map(len, rows[: position[0] - lines.start])) + position[1]

    text, parts, done = b"".join(rows), [], 0
    for splice in sorted(splices, key=lambda one: (one.start, one.end, one.lines.start)):
        require(offset(splice.start) >= done)
        parts += [text[done : offset(splice.start)], splice.text.encode()]
        done = offset(splice.end)
    new = b"".join([*parts, text[done:]]).decode()
    return re.sub(f"[ \t]*{_REMOVED}\n", "", new).removesuffix("\n")


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError:
        return False
    return True
