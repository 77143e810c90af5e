"""Which of the user's expressions passed a tensor to a call."""

import ast
import builtins
from collections.abc import Sequence
from itertools import pairwise

from gradwatch.diagnose.source.syntax import (
    Located,
    Syntax,
    Tree,
    called_name,
    is_called_by_user,
    is_direct,
    is_reference,
    is_store,
    last_name,
    library_scopes,
    names_in,
)
from gradwatch.trace.frames import user_frame
from gradwatch.trace.model import CHECKPOINT_OP, REENTRANT_CHECKPOINT_OP, Call

_CHECKPOINTS = (CHECKPOINT_OP, REENTRANT_CHECKPOINT_OP)
_DECORATED_CHECKPOINT = "_CheckpointedFunction.__call__"
_COMMUTING = ("add", "mul")


def arguments_on(syntax: Syntax, call: Call, address: int) -> list[ast.expr]:
    """Those that are known to have passed this memory."""
    return [] if _either_side(syntax, call, address) else _by_position(syntax, call, address)


def possible_arguments_on(syntax: Syntax, call: Call, address: int) -> list[ast.expr]:
    return _either_side(syntax, call, address) or _by_position(syntax, call, address)


def passed_for(tree: Tree, parameter: ast.expr, call: Located) -> ast.expr | None:
    """The reference that a call of its function gave for it."""
    home = tree.function(parameter)
    if not (isinstance(parameter, ast.Name) and isinstance(home, ast.FunctionDef)):
        return None
    is_rebound = any(is_store(n) and last_name(n) == parameter.id for n in ast.walk(home))
    if is_rebound or not isinstance(call, ast.Call) or called_name(call) != home.name:
        return None
    is_method = isinstance(tree.parents[home], ast.ClassDef)
    is_unpacked = any(isinstance(one, ast.Starred) for one in call.args)
    is_unbound = "self" in map(last_name, call.args[:1])
    if is_unpacked or (is_method and (is_unbound or home.decorator_list)):
        return None
    names = [one.arg for one in (*home.args.posonlyargs, *home.args.args)][is_method:]
    given = dict(zip(names, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
    value = given.get(parameter.id)
    return value if value and is_reference(value) else None


def _either_side(syntax: Syntax, call: Call, address: int) -> list[ast.expr]:
    """`rate * x` and `x * rate` make the very same call, so a variable may be the number."""
    found = syntax.of(call) if call.op in _COMMUTING and is_direct(call) else None
    if found and isinstance(node := found[1], ast.BinOp) and [*call.arguments] == [address, 0]:
        return [node.left, node.right] if names_in(node.left) and names_in(node.right) else []
    return []


def _by_position(syntax: Syntax, call: Call, address: int) -> list[ast.expr]:
    found = syntax.of(call)
    if found is None or not address:
        return []
    scopes = library_scopes(call)
    node, passed = found[1], list(call.arguments)
    if is_direct(call):
        written = _operands(node, call)
        match node:
            case ast.Subscript(value, ast.Tuple(parts)) if call.listed:
                written, passed = [value, *parts], [passed[0], *call.listed]
            case ast.Call(_, [ast.List(parts) | ast.Tuple(parts), *_]) if call.listed:
                written, passed = parts, [*call.listed]
    elif call.op in _CHECKPOINTS and (written := _checkpointed_arguments(*found, call)):
        passed = passed[len(passed) - len(written) :]
    elif scopes and isinstance(node, ast.Call) and is_called_by_user(scopes[-1]):
        written, passed = _of_another_name(node, scopes[-1].arguments), list(scopes[-1].arguments)
    else:
        return []
    if any(isinstance(argument, ast.Starred) for argument in written):
        return []
    return [argument for argument, at in zip(written, passed, strict=False) if at == address]


def _checkpointed_arguments(tree: Tree, node: Located, call: Call) -> list[ast.expr]:
    """The user's expressions for the arguments of a checkpoint's function."""
    if not isinstance(node, ast.Call):
        return []
    own = user_frame(call)
    callees = (inner[0].co_qualname for inner, outer in pairwise(call.frames) if outer is own)
    if _DECORATED_CHECKPOINT in callees:
        return node.args
    return node.args[1:] if tree.text(node.func).endswith("checkpoint") else []


def _operands(node: Located, call: Call) -> list[ast.expr]:
    match node:
        case ast.Call():
            return _of_call(node, call)
        case ast.BinOp(left, _, right):
            reflected = call.op.startswith("__r") or not names_in(left)
            return [right, left] if reflected else [left, right]
        case ast.AugAssign(target, _, value):  # after `total = 0`, `total += x` is `x + 0`
            reflected = call.op.startswith("__r") or call.op in _COMMUTING
            return [value, target] if reflected else [target, value]
        case ast.Subscript():
            return [node.value, node.slice]
        case ast.Attribute():
            return [node.value]
    return []


def _of_call(node: ast.Call, call: Call) -> list[ast.expr]:
    if called_name(node).strip("_") != call.op.rpartition(".")[2].strip("_"):
        return [] if call.is_method else _of_another_name(node, call.arguments)
    match node:
        case ast.Call(ast.Attribute(owner)) if last_name(owner) == "operator":
            return []
        case ast.Call(ast.Attribute(owner)) if call.is_method and last_name(owner) != "Tensor":
            return [owner, *node.args] if len(call.arguments) <= len(node.args) + 1 else []
        case ast.Call(_, [equation, ast.List(listed) | ast.Tuple(listed)]) if call.op == "einsum":
            return [equation, *listed]
        case ast.Call(ast.Name()) if call.is_method:
            return []
    return node.args


def _of_another_name(node: ast.Call, passed: Sequence[int]) -> list[ast.expr]:
    """Code in C, such as `map` or `partial`, may stand in between, and it leaves no frame."""
    name = called_name(node)
    is_builtin = isinstance(node.func, ast.Name) and hasattr(builtins, name)
    is_pythons = is_builtin or name in ("reduce", "prod")
    return [] if is_pythons or any(passed[len(node.args) :]) else node.args
