"""Reading from the source whether other code relies on a value's having no graph."""

import ast
from collections.abc import Iterable, Iterator

from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.syntax import Loop, Tree, called_name, is_store, names_in

_KEEPING = {"np", "numpy", "plt", "append", "deepcopy"}
_WITHOUT_GRAPH = ("item", "detach", "tolist", "size", "shape")


def is_graph_welcome(tree: Tree, statement: ast.stmt) -> bool:
    """What the statement makes is not kept, or handed to code that refuses a graph."""
    targets = [node for node in ast.walk(statement) if is_store(node)]
    is_on_an_object = any(isinstance(target, ast.Attribute) for target in targets)
    if is_on_an_object and any(map(_copies_an_object, ast.walk(tree.root))):
        return False
    users = (statement, *_callers(tree, statement))
    return not any(_is_refused(tree, one) for one in users)


def _copies_an_object(node: ast.AST) -> bool:
    return called_name(node) == "deepcopy" and any(map(flow.path_of, getattr(node, "args", ())))


def _assigned(statement: ast.stmt) -> set[str]:
    targets = filter(is_store, ast.walk(statement))
    return {name for target in targets for name in names_in(target)} - {"self"}


def _callers(tree: Tree, statement: ast.stmt) -> Iterator[ast.stmt]:
    """Those in the same file that call its function, if that returns what it makes."""
    home, assigned = tree.function(statement), _assigned(statement)
    returns = (node for node in ast.walk(home) if isinstance(node, ast.Return))
    if any(one is statement or names_in(one) & assigned for one in returns):
        for node in ast.walk(tree.root):
            is_call = isinstance(node, ast.Call) and called_name(node) == getattr(home, "name", "")
            if is_call and not _is_dropped(tree, node):
                yield tree.statement(node)


def _is_refused(tree: Tree, statement: ast.stmt) -> bool:
    assigned, own = _assigned(statement), set(ast.walk(statement))
    for node in ast.walk(tree.function(statement)):
        if isinstance(node, ast.Call):
            parts = tree.text(node.func).split(".")
            is_given = node in own or _carries(tree, node, assigned)
            if is_given and _KEEPING & {parts[0], parts[-1]}:
                return True
    return False


def _is_dropped(tree: Tree, value: ast.AST) -> bool:
    user = tree.parents[value]
    return getattr(user, "attr", "") in _WITHOUT_GRAPH or called_name(user) == "float"


def _carries(tree: Tree, node: ast.AST, names: set[str]) -> bool:
    uses = (one for one in ast.walk(node) if getattr(one, "id", None) in names)
    return not all(_is_dropped(tree, use) for use in uses)


def is_carried_round(statement: ast.stmt, loop: Loop) -> bool:
    """The loop's next turn reads what the statement assigns."""
    return is_read_first(flow.access([statement]).binds, loop)


def is_read_first(paths: Iterable[flow.Path], loop: Loop) -> bool:
    """Each turn reads what the one before has left there."""
    turn = flow.access([loop.test if isinstance(loop, ast.While) else loop.target, *loop.body])
    return bool(flow.overlap(paths, turn.reads))


def renews_an_attribute(tree: Tree, statement: ast.stmt) -> bool:
    """As `self.w = f(self.w)` does. The result lasts into the function's next call."""
    match statement:
        case ast.Assign([ast.Attribute() as target], value):
            read = (one for one in ast.walk(value) if isinstance(one, ast.Attribute))
            return tree.text(target) in map(tree.text, read)
    return False


def meets_itself(tree: Tree, statement: ast.stmt) -> bool:
    """Both sides of a later difference or call come from it, as a prediction and its target may."""
    derived = _assigned(statement)
    for later in tree.below(statement) if len(derived) == 1 else ():
        for node in ast.walk(later):
            match node:
                case ast.BinOp(one, ast.Sub(), other) | ast.Call(args=[one, other]):
                    if _carries(tree, one, derived) and _carries(tree, other, derived):
                        return True
        if "backward" in map(called_name, ast.walk(later)):
            break
        derived |= _assigned(later) if _carries(tree, later, derived) else set()
    return False


def has_gradient_read(tree: Tree, statement: ast.stmt) -> bool:
    """What it assigns must then stay a leaf."""
    home = tree.function(statement)
    return any(tree.mentions(home, f"{name}.grad") for name in tree.stored_by(statement))
