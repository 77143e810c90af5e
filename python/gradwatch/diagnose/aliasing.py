"""Whether a write may go to a new tensor instead: only if nothing else relies on seeing it."""

import ast

from gradwatch.diagnose.story import Story
from gradwatch.diagnose.syntax import Located, Tree, is_torch_alone
from gradwatch.trace.model import Call, Memory, Write
from gradwatch.trace.sources import all_frames

_STORING_CALLS = {"append", "appendleft", "extend", "insert", "add", "put", "push", "update"}
_STORING_CALLS |= {"setattr", "setdefault", "register_buffer", "dict", "save_for_backward"}
_FORGETFUL = {"torch", "F", "print", "len", "float", "int"}
_HOLDERS = (ast.Tuple, ast.List, ast.Dict, ast.Set, ast.IfExp, ast.BoolOp, ast.keyword, ast.Starred)


def makers(story: Story) -> list[Call]:
    """The calls whose result is the written tensor itself."""
    save = story.save
    found = [save.memory.origin, save.call if save.is_result else None] if save else []
    return [call for call in found if call]


def is_private(story: Story, write: Write, tree: Tree, target: ast.expr) -> bool:
    """Whether `target`, the written expression, is the only way to the tensor."""
    if write.target is None or write.target.chain or write.target.leaf or write.memory.owners:
        return False
    if write.target.no_grad and story.save and (story.save.requires_grad or story.save.is_result):
        return False  # a new tensor made here would have no graph
    if any(map(passed_hooks, makers(story))) or _other_aliases_live_on(story, write):
        return False
    values = list(filter(None, map(story.syntax.value_of, makers(story))))
    if not isinstance(target, ast.Name):
        return any(value is target for _, value in values)
    home = tree.function(target)
    if any(
        isinstance(n, ast.Global | ast.Nonlocal) and target.id in n.names for n in ast.walk(home)
    ):
        return False
    for made_in, value in values:
        same_scope = made_in.function(value) is home or (
            home is tree.root and made_in.function(value) is made_in.root
        )
        if same_scope and _binds(made_in.assigned(value), target.id):
            scopes = {(tree, home), (made_in, made_in.function(value))}
            harmless = _calls_into_torch(story)
            escapes = any(_name_escapes(*scope, target, harmless) for scope in scopes)
            return not escapes and (home is not tree.root or _read_by_name(story, write, target.id))
    return False


def passed_hooks(call: Call) -> bool:
    """A module with hooks runs its forward from `inner`, and a hook may have kept the result."""
    frames = all_frames(call.frames, call.scope)
    return any(code.co_qualname.endswith("_call_impl.<locals>.inner") for code, _ in frames)


def _binds(target: ast.expr | None, name: str) -> bool:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


def _is_kept(tree: Tree, node: ast.AST) -> bool:
    """The expression's value is stored somewhere, not just computed with."""
    parent = tree.parents.get(node)
    if isinstance(parent, _HOLDERS):
        return _is_kept(tree, parent)
    if isinstance(parent, ast.Call) and node is not parent.func:
        return getattr(parent.func, "attr", getattr(parent.func, "id", "")) in _STORING_CALLS
    return isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.Yield | ast.For)


def _calls_into_torch(story: Story) -> set[ast.AST]:
    """The user's calls that are known to have gone straight to PyTorch, which keeps no argument."""
    calls = {node.call for node in story.graph} | {write.call for write in story.incident.writes}
    straight = (call for call in (*calls, story.saving_call) if call and is_torch_alone(call))
    return {found[1] for found in map(story.syntax.of, straight) if found}


def _is_handed_over(tree: Tree, node: ast.AST, harmless: set[ast.AST]) -> bool:
    """It is an argument of code that may keep it."""
    parent = tree.parents.get(node)
    if isinstance(parent, _HOLDERS):
        return _is_handed_over(tree, parent, harmless)
    if not isinstance(parent, ast.Call) or parent in harmless:
        return False
    return tree.text(parent.func).partition(".")[0] not in _FORGETFUL


def _name_escapes(tree: Tree, scope: ast.AST, target: ast.Name, harmless: set[ast.AST]) -> bool:
    """Whether the name is stored elsewhere before the write. After it, the new tensor is stored."""
    in_scope = target in tree.parents
    loops = tree.loops(target) if in_scope else []
    horizon = (loops[-1].end_lineno or 0) if loops else target.lineno if in_scope else float("inf")
    uses = (n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == target.id)
    reads = (use for use in uses if isinstance(use.ctx, ast.Load) and use.lineno <= horizon)
    return any(_is_kept(tree, use) or _is_handed_over(tree, use, harmless) for use in reads)


def _other_aliases_live_on(story: Story, write: Write) -> bool:
    memory = write.memory
    for alias in memory.aliases or ():
        found = story.syntax.of(alias.call) if alias.call.time < write.call.time else None
        if found and _is_kept(*found) and story.syntax.value_of(alias.call):
            return True
    own = _descendants(memory, write)
    return any(identity not in own for _, identity in _later_readers(write))


def _later_readers(write: Write) -> list[tuple[Call, int]]:
    return [reader for reader in write.memory.readers or () if reader[0].time > write.call.time]


def _descendants(memory: Memory, write: Write) -> set[int]:
    """The written tensor, and the aliases made from it after the write."""
    own = {write.target.identity} if write.target else set()
    for alias in memory.aliases or ():
        if alias.call.time > write.call.time and alias.parent in own:
            own.add(alias.tensor)
    return own


def _read_by_name(story: Story, write: Write, name: str) -> bool:
    """A global may have been handed to other code, so each later use must start from the name."""
    written = story.syntax.of(write.call)
    result = written[0].assigned(written[1]) if written else None
    allowed = {name, getattr(result, "id", name)}
    for call, identity in _later_readers(write):
        stack = story.sites.user_stack(call)
        found = story.syntax.at(stack[-1]) if stack else None
        if write.target and identity == write.target.identity and found:
            mentioned = ast.walk(found[0].statement(found[1]))
            if not any(isinstance(node, ast.Name) and node.id in allowed for node in mentioned):
                return False
    return True


def is_used_later(tree: Tree, call: Located, name: ast.Name) -> bool:
    """Whether the name may be read after the call, before the statement binds it again."""
    statement = tree.statement(call)
    rebinds = isinstance(statement, ast.Assign) and _binds(statement.targets[0], name.id)
    scope = statement if rebinds or isinstance(statement, ast.Return) else tree.function(call)
    uses = [
        n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name.id and n is not name
    ]
    reads = [use for use in uses if isinstance(use.ctx, ast.Load)]
    if scope is statement:
        return bool(reads)
    return bool(tree.loops(call)) or any(use.lineno >= statement.lineno for use in reads)


def is_unshared_alias(story: Story, write: Write) -> bool:
    """The write went through a detached alias of an activation that nothing else read later."""
    target, save = write.target, story.save
    if not (target and target.chain and save and save.is_result and not write.memory.owners):
        return False
    own = _descendants(write.memory, write)
    is_detached = target.chain[-1].op in ("detach", ".data")
    return is_detached and all(identity in own for _, identity in _later_readers(write))
