"""Whether a piece of code that ran was compiled from a given text, and where in it it stands."""

import ast
import dis
import textwrap
import warnings
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from gradwatch.trace.frames import Span, span_of

_LAYOUT = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"}
"""They depend on how lines are broken, or on what else the file holds."""
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_VALUED = {*dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}


class Placement(NamedTuple):
    """Where the text has the code. With no spans, it is where the code says."""

    first_line: int
    spans: dict[Span, Span]

    def moved(self, span: Span) -> Span:
        if not self.spans or span in self.spans:
            return self.spans.get(span, span)
        on_its_line = (new[0] for old, new in self.spans.items() if old[0] == span[0])
        line = next(on_its_line, self.first_line)
        return line, line, 0, 0


class _Step(NamedTuple):
    name: str
    operand: object
    span: Span
    is_written: bool
    """Its operand is a name, a constant or an operator that the text spells out."""


class Listing:
    """All the code that a text compiles to."""

    def __init__(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(text)
                self._codes = list(_nested(compile(self._tree, "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError, RecursionError):
            self._tree, self._codes = ast.Module([], []), []
        self._by_name: dict[str, list[CodeType]] = {}
        for code in self._codes:
            self._by_name.setdefault(code.co_qualname, []).append(code)

    def defines(self, name: str) -> bool:
        return name in self._by_name

    def place(self, code: CodeType, name: str) -> Placement | None:
        """`name` is its qualified name. The text may have moved or reformatted it."""
        namesakes = self._by_name.get(name) or self._in_any_class(name)
        in_place = [twin for twin in namesakes if twin.co_firstlineno == code.co_firstlineno]
        if any(twin == code and twin.co_linetable == code.co_linetable for twin in in_place):
            return Placement(code.co_firstlineno, {})
        steps = _steps(code)
        for way in (_as_in_file, self._as_if_alone):
            alike = [placement for twin in namesakes if (placement := way(twin, steps))]
            if len(alike) == 1:
                return alike[0]
        if any(self._was_rewritten(twin, steps) for twin in in_place):
            return Placement(code.co_firstlineno, {})
        return None

    def _in_any_class(self, name: str) -> list[CodeType]:
        """`%autoreload` compiles a changed method alone, in a class of another name."""
        owner, dot, rest = name.partition(".")
        is_foreign = dot and not self.defines(owner)
        return [
            code for code in self._codes if is_foreign and code.co_qualname.endswith(dot + rest)
        ]

    def _as_if_alone(self, twin: CodeType, steps: list[_Step]) -> Placement | None:
        """`%autoreload` prints a changed function from its syntax tree, and compiles that."""
        for definition in ast.walk(self._tree):
            is_function = isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
            if is_function and _first_line(definition) == twin.co_firstlineno:
                alone = Listing(f"class _:\n{textwrap.indent(ast.unparse(definition), '    ')}")
                for code in alone._by_name.get(f"_.{twin.co_name}", ()):
                    if inner := _as_in_file(code, steps):
                        printed = next(ast.iter_child_nodes(alone._tree.body[0]))
                        back = dict(zip(_spans_in(printed), _spans_in(definition), strict=False))
                        spans = {old: back[new] for old, new in inner.spans.items() if new in back}
                        return Placement(twin.co_firstlineno, spans)
        return None

    def _was_rewritten(self, twin: CodeType, steps: list[_Step]) -> bool:
        """Whether the steps are the twin's with more put in, as pytest does in an `assert`.

        All that the text says must be done at its place, and nothing at a place that it lacks.
        """
        written = _steps(twin)
        known = self._spans | {step.span for step in written}
        if twin.co_name == "<module>":  # an editor's "run cell" compiles a part of the file
            lines = [step.span[0] for step in steps if step.is_written] or [0]
            written = [step for step in written if min(lines) <= step.span[0] <= max(lines)]
        placed = (step.span for step in steps if step.is_written and step.span[3])
        # Under pytest 7, an attribute in an `assert` of several lines is placed at its very end.
        ends = {(span[1], span[3]) for span in known if self._asserts.get(span[1], 0) == span[0]}
        strays = (span for span in placed if span not in known)
        is_placed = all((s[1], s[3]) in ends and s[0] > self._asserts[s[1]] for s in strays)
        return is_placed and self._said(written) <= self._said(steps)

    def _said(self, steps: list[_Step]) -> set[tuple[object, object]]:
        """Within an `assert`, pytest moves each part to the place of the whole."""
        said = (step for step in steps if step.is_written)
        return {(self._asserts.get(step.span[0], step.span), step.operand) for step in said}

    @cached_property
    def _spans(self) -> set[Span]:
        return set(_spans_in(self._tree))

    @cached_property
    def _asserts(self) -> dict[int, int]:
        nodes = (node for node in ast.walk(self._tree) if isinstance(node, ast.Assert))
        return {at: n.lineno for n in nodes for at in range(n.lineno, (n.end_lineno or 0) + 1)}


def _as_in_file(twin: CodeType, steps: list[_Step]) -> Placement | None:
    written = _steps(twin)
    if _meaning(written) != _meaning(steps):
        return None
    pairs = zip(steps, written, strict=True)
    return Placement(twin.co_firstlineno, {old.span: new.span for old, new in pairs})


def _first_line(definition: Any) -> int:
    return int((definition.decorator_list or [definition])[0].lineno)


def _spans_in(tree: ast.AST) -> list[Span]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.stmt))
    return [(n.lineno, n.end_lineno or 0, n.col_offset, n.end_col_offset or 0) for n in nodes]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[_Step]:
    steps: list[_Step] = []
    indexes, jumps = {}, []
    for instruction in dis.get_instructions(code):
        indexes[instruction.offset] = len(steps)
        if instruction.opcode in _JUMPS:
            jumps.append((len(steps), instruction.argval))
        if instruction.opname not in _LAYOUT:
            steps += _parts(instruction, code)
    for index, target in jumps:
        steps[index] = steps[index]._replace(operand=indexes[target])
    return steps


def _parts(instruction: dis.Instruction, code: CodeType) -> list[_Step]:
    span = span_of(code, instruction.offset)
    name, operand = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), instruction.argval
    if instruction.opcode in dis.hasconst:  # `dis` does not look up the names of keywords
        operand = code.co_consts[instruction.arg or 0]
    if isinstance(operand, CodeType):
        return [_Step(name, _meaning(_steps(operand)), span, False)]
    if instruction.opcode in _NAMING:
        # From Python 3.13, two accesses to variables are one instruction if they share a line.
        kinds = [word for word in name.split("_") if word in ("LOAD", "STORE")] or [name]
        variables = operand if isinstance(operand, tuple) else (operand,)
        return [_Step(kind, one, span, True) for kind, one in zip(kinds, variables, strict=False)]
    is_written = instruction.opcode in _VALUED or name == "LOAD_SMALL_INT"
    return [_Step(name, (type(operand), operand), span, is_written)]


def _meaning(steps: list[_Step]) -> tuple[object, ...]:
    return tuple((step.name, step.operand) for step in steps)
