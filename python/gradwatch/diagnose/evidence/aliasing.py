"""Whether a write may go to a new tensor instead: only if nothing else relies on seeing it."""

import ast

from gradwatch.diagnose.evidence import readers
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.escapes import is_borrowed, name_escapes
from gradwatch.diagnose.source.syntax import (
    Located,
    Tree,
    called_name,
    is_after,
    is_reference,
    is_torch_alone,
    names_in,
    own_parameters,
)
from gradwatch.trace.frames import all_frames
from gradwatch.trace.model import Call, Memory, Write

_DETACHING = ("detach", ".data")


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
    if is_borrowed(tree, home, target):
        return False
    for made_in, value in values:
        same_scope = made_in.function(value) is home or (
            home is tree.root and made_in.function(value) is made_in.root
        )
        # After `product = 1`, the first `product *= x` makes a tensor.
        receiver = value.target if isinstance(value, ast.AugAssign) else made_in.assigned(value)
        if same_scope and _binds(receiver, target.id):
            scopes = {(tree, home), (made_in, made_in.function(value))}
            fresh = fresh_calls(story, write)
            escapes = any(name_escapes(*scope, target, fresh) for scope in scopes)
            return not escapes and (home is not tree.root or _read_by_name(story, write, target.id))
    return False


def is_given_away(story: Story) -> bool:
    """The tensor came in as an argument, and no caller on the way reads it again.

    Other calls of the same function were not looked at, so this is no promise.
    """
    write = story.write
    if write is None or write.memory.owners or _other_aliases_live_on(story, write):
        return False
    stack = story.sites.user_stack(write.call)
    if _is_also_called_for_its_write([*filter(None, map(story.syntax.at, stack))]):
        return False
    for depth, site in enumerate(stack):
        found = story.syntax.at(site)
        if found is None:
            return False
        tree, node = found
        is_call = depth > 0 or story.namer.inplace_module(write.call) is not None
        passed = (
            [*node.args, *(k.value for k in node.keywords)] if isinstance(node, ast.Call) else []
        )
        for argument in passed if is_call else ():
            if isinstance(argument, ast.Attribute | ast.Subscript | ast.Starred):
                return False
            if isinstance(argument, ast.Name) and _may_be_read_again(
                story, write, tree, node, argument
            ):
                return False
        if not _is_parameter(tree, node):
            made = story.syntax.at(story.syntax.beside(write.memory.origin, site))
            if depth > 0:
                return made is not None and _is_only_way(made[1], tree, node)
            if made:
                return False
    return False


def _is_also_called_for_its_write(stack: list[tuple[Tree, Located]]) -> bool:
    """Somewhere the writing function's result is dropped."""
    name = getattr(stack[0][0].function(stack[0][1]), "name", None) if stack else None
    nodes = (node for tree in {tree for tree, _ in stack} for node in tree.parents)
    return any(isinstance(one, ast.Expr) and called_name(one.value) == name for one in nodes)


def _is_only_way(made: Located, tree: Tree, call: Located) -> bool:
    """The new tensor went straight into the call, or by one name: no alias came between."""
    names = (name for name in ast.walk(call) if isinstance(name, ast.Name))
    is_named = any(_binds(tree.assigned(made), name.id) for name in names)
    return is_named or made is call or call in tree.ancestors(made)


def _is_parameter(tree: Tree, call: Located) -> bool:
    """Whether the call is handed one of its function's own arguments."""
    parameters = own_parameters(tree.function(call))
    return any(
        getattr(argument, "id", None) in parameters for argument in getattr(call, "args", ())
    )


def _may_be_read_again(
    story: Story, write: Write, tree: Tree, call: Located, name: ast.Name
) -> bool:
    saving = story.sites.user_stack(story.saving_call) if story.saving_call else []
    route = {found[1] for site in saving if (found := story.syntax.at(site))}
    fresh = fresh_calls(story, write) | route | {call}
    return is_used_later(tree, call, name) or name_escapes(tree, tree.function(call), name, fresh)


def passed_hooks(call: Call) -> bool:
    """A module with hooks runs its forward from `inner`, and a hook may have kept the result."""
    frames = all_frames(call.frames, call.scope)
    return any(code.co_qualname.endswith("_call_impl.<locals>.inner") for code, _ in frames)


def _binds(target: ast.expr | None, name: str) -> bool:
    parts = target.elts if isinstance(target, ast.Tuple) else [target]
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


def fresh_calls(story: Story, write: Write) -> set[ast.AST]:
    """The user's calls that went straight to PyTorch, and gave something other than this memory."""
    calls = {node.call for node in story.graph} | {story.saving_call}
    straight = sorted((c for c in calls if c and is_torch_alone(c)), key=lambda call: call.time)
    last = {found[1]: call for call in straight if (found := story.syntax.of(call))}
    fresh: set[ast.AST] = {
        expression
        for expression, call in last.items()
        if write.memory.address not in call.arguments or write.memory.address not in call.results
    }
    written = story.syntax.of(write.call)
    return fresh | ({written[1]} if written else set())


def _other_aliases_live_on(story: Story, write: Write) -> bool:
    memory = write.memory
    for alias in memory.aliases or ():
        found = story.syntax.of(alias.call) if alias.call.time < write.call.time else None
        if found and found[0].assigned(found[1]) and story.syntax.value_of(alias.call):
            return True
    return any_other_reader(story) is not None


def any_other_reader(story: Story) -> Call | None:
    """An edit changes each write that its line makes, to whichever tensor."""
    return next(filter(None, map(other_reader, story.first_writes)), None)


def other_reader(write: Write) -> Call | None:
    """The first call that went on to use the memory by way of another tensor."""
    own = _family(write.memory, write.target.identity, write.call) if write.target else set()
    return next((call for call, identity in later_readers(write) if identity not in own), None)


def detaching_call(write: Write) -> Call | None:
    chain = write.target.chain if write.target else []
    return next((call for call in reversed(chain) if call.op in _DETACHING), None)


def reader_of_the_original(story: Story, write: Write) -> Call | None:
    """The first call on the tensor behind a detached alias that was written for its own sake.

    Both have the same values, so whoever gives the loss both has taken the alias for a copy.
    """
    aliases = {alias.call: alias.tensor for alias in write.memory.aliases or ()}
    if (detaching := detaching_call(write)) is None or detaching not in aliases:
        return None
    family = _family(write.memory, aliases[detaching], detaching)
    not_reads = {*aliases, *(one.call for one in write.memory.writes or ())}
    reads = [(call, identity) for call, identity in later_readers(write) if call not in not_reads]
    of_alias = {call for call, identity in reads if identity in family}
    if of_alias.isdisjoint(node.call for node in story.graph) and not _is_named(story, write):
        return None
    return next((call for call, identity in reads if identity not in family), None)


def _is_named(story: Story, write: Write) -> bool:
    """As in `preview = image.data.mul_(0.5)`."""
    found = story.syntax.of(write.call)
    statement = found[0].statement(found[1]) if found and isinstance(found[1], ast.Call) else None
    return isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)


def later_readers(write: Write) -> list[tuple[Call, int]]:
    return [reader for reader in write.memory.readers or () if reader[0].time > write.call.time]


def _family(memory: Memory, identity: int, since: Call) -> set[int]:
    """A tensor, and the aliases made from it after that call."""
    own = {identity}
    for alias in memory.aliases or ():
        if alias.call.time > since.time and alias.parent in own:
            own.add(alias.tensor)
    return own


def _read_by_name(story: Story, write: Write, name: str) -> bool:
    """A global may have been handed to other code, so each later use must start from the name."""
    written = story.syntax.of(write.call)
    result = written[0].assigned(written[1]) if written else None
    allowed = {name, getattr(result, "id", name)}
    for call, identity in later_readers(write):
        stack = story.sites.user_stack(call)
        found = story.syntax.at(stack[-1]) if stack else None
        is_same_tensor = write.target and identity == write.target.identity
        if is_same_tensor and found and allowed.isdisjoint(names_in(found[0].statement(found[1]))):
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
    return bool(tree.loops(call)) or any(not is_after(statement, use) for use in reads)


def only_result_is_used(tree: Tree, call: Located, target: ast.expr) -> bool:
    if isinstance(tree.statement(call), ast.Expr):
        return False
    if isinstance(target, ast.Name):
        return not is_used_later(tree, call, target)
    if (replaced := tree.assigned(call)) and tree.text(replaced) == tree.text(target):
        return is_reference(target)
    return isinstance(target, ast.Call | ast.BinOp)


def is_unshared_alias(story: Story, write: Write) -> bool:
    """The write went through a detached alias of an activation that nothing else read later."""
    target, save = write.target, story.save
    if not (target and target.chain and save and save.is_result and not write.memory.owners):
        return False
    is_detached = target.chain[-1].op in _DETACHING
    if not is_detached or _is_read_after_backward(story) or any_other_reader(story):
        return False
    return not readers.is_result_read_later(story, write.call)


def _is_read_after_backward(story: Story) -> bool:
    """The run ended at the error, so only the text can tell of what comes later."""
    stack = story.sites.user_stack(story.backward_call) if story.backward_call else []
    for tree, call in filter(None, map(story.syntax.at, stack)):
        names = (node for node in ast.walk(tree.function(call)) if isinstance(node, ast.Name))
        if any(name.id == story.base.plain and is_after(name, call) for name in names):
            return True
    return False


def written_name(story: Story) -> tuple[Tree, Located, ast.Name] | None:
    write = story.write
    found = story.syntax.of(write.call) if write else None
    match arguments_on(story.syntax, write.call, write.memory.address) if write else []:
        case [ast.Name() as name, *_] if found:
            return *found, name
    return None
