"""Reading from the source whether a variable's tensor may be kept under another name.

A use is harmless only if it is known to be: `x.contiguous()` may well return `x` itself.
"""

import ast
from collections.abc import Container

from gradwatch.diagnose.source.syntax import Tree, is_reference, is_store, own_parameters

_NO_TENSOR_KEPT = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "item", "tolist"}
_NO_TENSOR_KEPT |= {"clone", "sum", "mean", "max", "min", "argmax", "argmin", "std", "backward"}
_SAME_MEMORY = {"detach", "data", "numpy", "cpu", "view", "reshape", "flatten", "squeeze", "T"}
_FORGETFUL_CALLS = {"print", "len", "float", "int", "bool"}
_TORCH = {"torch", "F"}
_HOLDERS = (ast.Tuple, ast.List, ast.Dict, ast.Set, ast.IfExp, ast.BoolOp, ast.keyword, ast.Starred)
_DEAD_ENDS = (ast.Expr, ast.Return, ast.If, ast.While, ast.Assert, ast.Compare, ast.FormattedValue)


def may_be_kept(tree: Tree, use: ast.Name, fresh: Container[ast.AST]) -> bool:
    """`fresh` holds the calls that are known to have made a new tensor and kept nothing."""
    node: ast.AST = use
    is_held = False
    for parent in tree.ancestors(use):
        if parent in fresh or isinstance(parent, _DEAD_ENDS) or is_store(parent):
            return False
        match parent:
            case ast.BinOp() | ast.UnaryOp() | ast.AugAssign() if not is_held:
                return False
            case ast.Attribute(attr="retain_grad" | "register_hook"):
                return True
            case ast.Attribute(attr=name) if name in _NO_TENSOR_KEPT:
                return False
            case ast.Call(func=callee) if node is not callee:
                name = tree.text(callee)
                if name in _FORGETFUL_CALLS or (name.endswith("_like") and "torch" in name):
                    return False
                if name.partition(".")[0] not in _TORCH:
                    return True
            case ast.Assign(targets=[ast.Name(id=name)]) if name == use.id:
                return False
            case ast.Attribute() | ast.Subscript() | ast.Call() | ast.BinOp():
                pass
            case _ if isinstance(parent, _HOLDERS):
                is_held = True
            case _:
                return True
        node = parent
    return True


def records_of(tree: Tree, loop: ast.AST, text: str) -> list[ast.expr]:
    """The mentions by which a loop collects a tensor's memory, as `log.append(w.detach())` does."""
    mentions = tree.mentions(loop, text)
    collected = (one for one in mentions if not is_store(one) and _is_collected(tree, one))
    return [one for one in collected if not _may_serve_as_itself(tree, loop, one)]


def _may_serve_as_itself(tree: Tree, loop: ast.AST, use: ast.expr) -> bool:
    """A list of the weights themselves, as for clipping, needs their `.grad`."""
    match tree.parents[use]:
        case ast.Attribute() | ast.Subscript():
            return False
        case ast.Call(ast.Attribute(collection)):
            return len(tree.mentions(loop, tree.text(collection))) > 1
    return True


def _is_collected(tree: Tree, node: ast.AST) -> bool:
    match parent := tree.parents[node]:
        case ast.Call(ast.Attribute(attr="append"), [item]) | ast.Assign([ast.Subscript()], item):
            return item is node
        case ast.Attribute(attr=name):
            return name in _SAME_MEMORY and _is_collected(tree, parent)
        case ast.Call(inner) | ast.Subscript(inner):
            return inner is node and _is_collected(tree, parent)
    return isinstance(parent, ast.Tuple | ast.List) and _is_collected(tree, parent)


def name_escapes(tree: Tree, scope: ast.AST, at: ast.Name, fresh: Container[ast.AST]) -> bool:
    """Whether the name's tensor may be kept before `at`. From there on, a new tensor would be."""
    in_tree = at in tree.parents
    loops = tree.loops(at) if in_tree else []
    horizon = (loops[-1].end_lineno or 0) if loops else at.lineno if in_tree else float("inf")
    uses = (n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == at.id)
    reads = (use for use in uses if isinstance(use.ctx, ast.Load) and use.lineno <= horizon)
    return any(may_be_kept(tree, use, fresh) for use in reads)


def is_borrowed(tree: Tree, scope: ast.AST, name: ast.Name) -> bool:
    """Whether the name may, on another path, hold a tensor that belongs to someone else."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Name) and node.id == name.id and is_store(node):
            binding = tree.statement(node)
            copies_name = isinstance(binding, ast.Assign) and _names_a_part(binding.value, name.id)
            if tree.function(node) is scope and (copies_name or isinstance(binding, ast.For)):
                return True
    is_parameter = name.id in own_parameters(scope)
    return is_parameter and not _is_always_rebound(scope, name)


def _names_a_part(value: ast.expr, own: str) -> bool:
    """It is another variable's tensor, or a slice of that."""
    match value:
        case ast.IfExp(_, one, other):
            return _names_a_part(one, own) or _names_a_part(other, own)
        case ast.Subscript(whole) if not is_reference(value):
            return _names_a_part(whole, own) and getattr(whole, "id", None) != own
    return is_reference(value)


def _is_always_rebound(function: ast.AST, name: ast.Name) -> bool:
    """An assignment at the function's top level comes before this use."""
    before = (line for line in getattr(function, "body", ()) if line.lineno < name.lineno)
    targets = (target for line in before if isinstance(line, ast.Assign) for target in line.targets)
    return any(isinstance(target, ast.Name) and target.id == name.id for target in targets)
