"""The syntax at a site: which expression a call was."""

import ast
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from types import CodeType
from typing import TypeGuard

from gradwatch.trace.frames import (
    PACKAGE_FOLDER,
    all_frames,
    is_plumbing,
    is_torch_file,
    user_frame,
)
from gradwatch.trace.model import Call, Scope
from gradwatch.trace.sources import Site, Sites, Source

Located = ast.expr | ast.stmt
Position = tuple[int, int]
"""A line and a byte column."""
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Loop = ast.For | ast.AsyncFor | ast.While
_COLLECTING = ("list", "tuple", "dict", "set", "sorted")
_CALLING = (
    ast.Call,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.Subscript,
    ast.Attribute,
    ast.AugAssign,
    ast.ListComp,
    ast.DictComp,
)

TELL_NO_VALUES = frozenset(("shape", "size", "ndim", "dtype", "device"))


def _without_annotations(root: ast.Module) -> ast.Module:
    """`h: Tensor = f(x)` does what `h = f(x)` does, so nothing else has to know both forms."""
    blocks = (v for node in ast.walk(root) for _, v in ast.iter_fields(node) if type(v) is list)
    for block in blocks:
        for index, node in enumerate(block):
            if isinstance(node, ast.AnnAssign) and node.value:
                block[index] = ast.copy_location(ast.Assign([node.target], node.value), node)
    return root


def code_of(definition: ast.FunctionDef) -> list[ast.stmt]:
    """Its body, less the docstring."""
    return definition.body[1:] if ast.get_docstring(definition) else definition.body


def _as_definition(node: ast.AST) -> ast.FunctionDef | None:
    """A lambda is a function whose body returns its expression."""
    if not isinstance(node, ast.Lambda):
        return node if isinstance(node, ast.FunctionDef) else None
    body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(ast.FunctionDef("<lambda>", node.args, body, []), node)


class Tree:
    """One parsed source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._lines = source.compiled.encode().split(b"\n")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.root = _without_annotations(ast.parse(source.compiled))
        except (SyntaxError, ValueError):
            self.root = ast.Module([], [])

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.root) for child in ast.iter_child_nodes(node)}

    @cached_property
    def _by_end(self) -> dict[tuple[int | None, int | None], list[Located]]:
        index: dict[tuple[int | None, int | None], list[Located]] = {}
        for node in self.parents:
            if isinstance(node, _CALLING):
                index.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return index

    def at(self, site: Site) -> Located | None:
        line, last, start, end = site.span
        ending = self._by_end.get((last, end), [])
        exact = (node for node in ending if (node.lineno, node.col_offset) == (line, start))
        # In a method chain over several lines, Python moves the start to the method's name.
        chained = (n for n in ending if isinstance(n, ast.Call | ast.Attribute) and n.lineno < line)
        return next(exact, None) or next(chained, None)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(up for up in (node, *self.ancestors(node)) if isinstance(up, ast.stmt))

    def statement_on(self, line: int) -> ast.stmt | None:
        """The innermost statement that covers a line."""
        statements = (node for node in self.parents if isinstance(node, ast.stmt))
        covering = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
        return covering[-1] if covering else None

    def statement_at(self, site: Site) -> ast.stmt | None:
        found = self.at(site)
        return self.statement(found) if found else self.statement_on(site.span[0])

    def first_on_its_line(self, statement: ast.stmt) -> ast.stmt:
        return next(one for one in self.block(statement) if one.lineno == statement.lineno)

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """The list of statements that this one stands in."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def below(self, statement: ast.stmt) -> list[ast.stmt]:
        """The statements of its block that follow it."""
        return [one for one in self.block(statement) if is_after(one, statement)]

    def function(self, node: ast.AST) -> ast.AST:
        """The function around a node, or else the whole module."""
        return next((up for up in self.ancestors(node) if isinstance(up, Function)), self.root)

    def loops(self, node: ast.AST) -> list[Loop]:
        """The loops around a node within its function, innermost first."""
        home = self.function(node)
        found = (up for up in self.ancestors(node) if isinstance(up, Loop))
        return [loop for loop in found if self.function(loop) is home]

    def text(self, node: Located | ast.keyword) -> str:
        lines = self._lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return b"\n".join(lines).decode()

    def mentions(self, scope: ast.AST, text: str) -> list[ast.expr]:
        """The references within it that are spelled so."""
        return [one for one in filter(is_reference, ast.walk(scope)) if self.text(one) == text]

    def assigned(self, node: ast.AST) -> ast.expr | None:
        """The target that receives exactly this expression's value."""
        match self.parents.get(node):
            case ast.Assign(targets=[target], value=value) if value is node:
                return target
            case ast.Tuple(elts=values) as together if node in values:
                targets = self.assigned(together)
                if isinstance(targets, ast.Tuple) and len(targets.elts) == len(values):
                    return targets.elts[values.index(node)]
        return None

    def renamings(self, statement: ast.stmt) -> list[ast.Name]:
        """Where what it assigns is given another name further down, as `new` is in `w = new`."""
        own = self.stored_by(statement)
        home = next(iter(self.loops(statement)), None) or self.function(statement)
        names = (node for node in ast.walk(home) if isinstance(node, ast.Name) and node.id in own)
        return [name for name in names if is_after(name, statement) and self.assigned(name)]

    def stored_by(self, node: ast.AST) -> set[str]:
        """The text of all that is assigned to within it."""
        parts = (part for part in ast.walk(node) if isinstance(part, ast.expr))
        return {self.text(part) for part in parts if is_store(part)}


class Syntax:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self._trees: dict[Source, Tree] = {}
        self._definitions: dict[tuple[str, CodeType], tuple[Tree, ast.FunctionDef] | None] = {}

    def tree(self, source: Source) -> Tree:
        if source not in self._trees:
            self._trees[source] = Tree(source)
        return self._trees[source]

    def tree_of(self, filename: str) -> Tree:
        return self.tree(self.sites.source(filename))

    def at(self, site: Site | None) -> tuple[Tree, Located] | None:
        node = self.tree(site.source).at(site) if site else None
        return (self.tree(site.source), node) if site and node else None

    def of(self, call: Call | None) -> tuple[Tree, Located] | None:
        """The user's expression during which the call was made."""
        return self.at(self.sites.of(call))

    def definition(self, code: CodeType) -> tuple[Tree, ast.FunctionDef] | None:
        key = code.co_filename, code  # code objects of two files can be equal
        if key not in self._definitions:
            source, first_line = self.sites.start(code)
            tree = self.tree(source)
            fitting = [
                (tree, node)
                for node in filter(None, map(_as_definition, tree.parents))
                if node.name == code.co_name
                and min([node.lineno, *(d.lineno for d in node.decorator_list)]) == first_line
            ]
            self._definitions[key] = fitting[0] if len(fitting) == 1 else None
        return self._definitions[key]

    def is_beside(self, one: Site, other: Site) -> bool:
        """Whether both are in one function."""
        tree = self.tree(one.source)
        homes = (tree.statement_on(site.span[0]) for site in (one, other))
        return one.is_beside(other) and len({home and tree.function(home) for home in homes}) == 1

    def beside(self, call: Call | None, site: Site | None) -> Site | None:
        """Where the call's stack passes through the function of `site`."""
        stack = self.sites.user_stack(call) if call else []
        return next((own for own in stack if site and self.is_beside(own, site)), None)

    def widened(self, site: Site | None) -> Site | None:
        """The site of an assignment's target, or of a mere line, as its whole statement."""
        found = self.at(site)
        if site is None or (found and not is_store(found[1])):
            return site
        tree = self.tree(site.source)
        last = tree.statement(found[1]) if found else tree.statement_on(site.span[0])
        if last is None or hasattr(last, "body") or last.lineno != site.span[0]:
            return site
        # A mere line does not tell which of its statements it was, as in `a; b`.
        first = last if found else tree.first_on_its_line(last)
        span = (last.lineno, last.end_lineno or 0, first.col_offset, last.end_col_offset or 0)
        return Site(site.source, span, site.function)

    def value_of(self, call: Call | None) -> tuple[Tree, Located] | None:
        """The user's expression whose value is the call's result."""
        found = self.of(call) if call and (is_direct(call) or is_final(call)) else None
        return None if found and called_name(found[1]) in _COLLECTING else found


def is_direct(call: Call) -> bool:
    """The user's expression is this very call, not a library function that made it."""
    own = user_frame(call)
    if own not in call.frames:
        return False
    inner = call.frames[: call.frames.index(own)]
    names = [code.co_name for code, _ in inner if not code.co_filename.startswith(PACKAGE_FOLDER)]
    return names in ([], ["apply"])


def is_within_torch(call: Call) -> bool:
    """No other package's code lies between the user's expression and the call."""
    own = user_frame(call)
    inner = takewhile(lambda frame: frame != own, all_frames(call.frames, call.scope))
    files = (code.co_filename for code, _ in inner)
    return all(map(is_plumbing, files))


def passes_through(call: Call, torch_file: str) -> bool:
    files = (code.co_filename for code, _ in all_frames(call.frames, call.scope))
    return any(is_torch_file(name) and name.endswith(torch_file) for name in files)


def library_scopes(call: Call) -> list[Scope]:
    """The module calls between the call and the user's code, innermost first."""
    own, scopes = user_frame(call), []
    frames, scope = call.frames, call.scope
    while scope and own not in frames:
        scopes.append(scope)
        frames, scope = scope.frames, scope.parent
    return scopes


def is_in_model(call: Call) -> bool:
    """The user's line that made it runs within a module's call."""
    inner = library_scopes(call)
    return bool(inner[-1].parent if inner else call.scope)


def is_called_by_user(scope: Scope) -> bool:
    return bool(scope.frames) and not is_torch_file(scope.frames[0][0].co_filename)


def is_torch_alone(call: Call) -> bool:
    """Nothing but PyTorch's own code lies between the user's expression and the call."""
    scopes = library_scopes(call)
    builtin = bool(scopes) and all(scope.module.builtin for scope in scopes)
    return is_direct(call) or (builtin and is_called_by_user(scopes[-1]))


def is_final(call: Call) -> bool:
    """The last call of some `torch.nn` modules, whose result they hand to the user's code."""
    scopes, time = library_scopes(call), call.time
    for scope in scopes:
        if scope.latest != time or not scope.module.builtin:
            return False
        time = scope.time
    return bool(scopes) and is_called_by_user(scopes[-1])


def start_of(node: Located | ast.keyword) -> Position:
    return node.lineno, node.col_offset


def end_of(node: Located | ast.keyword | ast.arg) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def is_after(node: Located, other: Located) -> bool:
    """Lines would not tell, since several statements may share one."""
    return start_of(node) >= end_of(other)


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def parameters_in(node: ast.AST) -> set[str]:
    """With those of the functions and lambdas within it."""
    return {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}


def own_parameters(scope: ast.AST) -> set[str]:
    """Those of a `def` alone. Any other scope has none."""
    return parameters_in(scope.args) if isinstance(scope, ast.FunctionDef) else set()


def called_name(call: ast.AST) -> str:
    return last_name(getattr(call, "func", None))


def last_name(node: ast.AST | None) -> str:
    """Of a variable or an attribute. A literal key is spelled as in a path."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return f"[{node.slice.value!r}]"
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def paired(target: ast.AST, value: ast.expr) -> list[tuple[ast.AST, ast.expr]]:
    """Each part of an assignment's target, with the part of the value that it gets."""
    match target, value:
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            return list(zip(targets, values, strict=True))
    return [(target, value)]


def is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def is_read_after(tree: Tree, node: Located, text: str, skipping: type | None = None) -> bool:
    """Further down in its function, for its values, and not only to write to it or print it.

    `skipping` is a kind of statement that does not count if the text is all that it uses.
    """
    own = tree.statement(node)
    for use in tree.mentions(tree.function(node), text):
        if not is_store(use) and is_after(use, own):
            member = getattr(tree.parents[use], "attr", "")
            calls = (up for up in tree.ancestors(use) if isinstance(up, ast.Call))
            is_printed = any(tree.text(call.func) == "print" for call in calls)
            is_skipped = type(tree.parents[use]) is skipping or is_store(tree.parents[use])
            if not (is_printed or is_skipped or member.endswith("_") or member in TELL_NO_VALUES):
                return True
    return False


def is_zeroed_after(tree: Tree, node: Located, text: str) -> bool:
    """Its block goes on to zero this tensor's `.grad`, which a new leaf would not have."""
    statement = tree.statement(node)
    later = tree.below(statement)
    if isinstance(block := tree.parents[statement], ast.With):
        later += tree.below(block)
    calls = (call for other in later for call in ast.walk(other) if isinstance(call, ast.Call))
    zeroing = (tree.text(call) for call in calls if called_name(call) == "zero_")
    return any(one.startswith(f"{text}.grad.") for one in zeroing)


def is_reference(node: ast.AST) -> TypeGuard[ast.expr]:
    """A name, or a path of attributes and constant subscripts from one."""
    match node:
        case ast.Attribute(value) | ast.Subscript(
            value, ast.Constant() | ast.UnaryOp(_, ast.Constant())
        ):
            return is_reference(value)
    return isinstance(node, ast.Name)
