"""The mechanical fixes for a write that spoiled a saved tensor."""

import ast
from collections.abc import Iterator
from itertools import takewhile

from gradwatch.diagnose import aliasing, inplace_modules
from gradwatch.diagnose.advice import Fix
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.edits import Edit
from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.diagnose.story import Story
from gradwatch.trace.model import CHECKPOINT_OP, Call, Keeping, Save, Sight, Write
from gradwatch.wording import code, listing, say, sentence, shorten

_NO_TWIN = {"resize_", "resize_as_", "bernoulli_", "set_", "detach_"}
"""Ops whose namesake without the underscore does something else."""


def _fix(story: Story, key: str, edit: Edit | None, keeps: bool, **words: str) -> Iterator[Fix]:
    if edit:
        copies = "effect.keeps_copy" if key.startswith("copy") else "effect.keeps"
        effect = say(copies if keeps else "effect.others_blind")
        yield Fix(sentence(f"fix.{key}.title", **story.words, **words), effect, keeps, edit)


def at_the_write(story: Story) -> Iterator[Fix]:
    """Fixes that send the write to a new tensor."""
    write = story.write
    found = story.syntax.of(write.call) if write and write.sight is Sight.CALL else None
    if not (write and write.target and found):
        return
    earlier = takewhile(lambda hit: hit.write is not write, story.save.hits if story.save else ())
    if any(hit.changed is not False for hit in earlier):
        return  # an uncounted write came first, and mending this one would only hide it
    tree, expression = found
    arguments = story.syntax.arguments_on(write.call, write.memory.address)
    target = arguments[0] if arguments else None
    if module := story.namer.inplace_module(write.call):
        edit = inplace_modules.switch_off(story, module, tree, expression)
        keeps = inplace_modules.keeps_result(story, write, tree, expression)
        name = code(story.namer.module(module))
        yield from _fix(story, "module_out_of_place", edit, keeps, module=name)
        return
    if aliasing.is_unshared_alias(story, write):
        yield from _copy_alias(story, write)
    if (
        target is None
        or not syntax.is_direct(write.call)
        or (write.target.no_grad and write.target.leaf)
    ):
        return
    private = aliasing.is_private(story, write, tree, target)
    owned = write.memory.owners and not (story.incident.refused and isinstance(target, ast.Name))
    if owned or (
        not private and (write.target.no_grad or _is_left_unread(tree, expression, target))
    ):
        return
    alike = (other.writes[0].target for other in story.incident.also if other.writes)
    same_dtype = all(other and other.same_out_of_place for other in alike)
    edit = (
        _out_of_place(write, tree, expression, target)
        if same_dtype or not write.op.endswith("_")
        else None
    )
    yield from _fix(story, "out_of_place", edit, private)
    statement = tree.statement(expression)
    saved = story.syntax.of(story.saving_call)
    saves_there = saved and story.node and saved[0].statement(saved[1]) is statement
    is_statement = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
    can_copy = not edit and is_statement and not saves_there
    if can_copy and isinstance(target, ast.Name) and _is_bound_here(tree, target):
        copy = edits.insert_before(tree, statement, [f"{target.id} = {target.id}.clone()"])
        yield from _fix(story, "copy_before_write", copy, private, name=code(target.id))


def is_for_others(story: Story) -> bool:
    """The written name is a loop's variable that is not read again, so a copy would be lost."""
    found = written_name(story)
    return found is not None and _is_loop_variable(*found) and _is_left_unread(*found)


def _is_loop_variable(tree: Tree, write: Located, name: ast.Name) -> bool:
    loops = (loop for loop in tree.loops(write) if isinstance(loop, ast.For))
    return any(name.id in syntax.names_in(loop.target) for loop in loops)


def is_handed_back(story: Story) -> bool:
    """The written name is returned afterwards, so the caller would get a new tensor too."""
    found = written_name(story)
    if found is None:
        return False
    tree, write, name = found
    match getattr(tree.function(write), "body", None):
        case [*_, ast.Return(value)] if value:
            return name.id in syntax.names_in(value)
    return False


def written_name(story: Story) -> tuple[Tree, Located, ast.Name] | None:
    write = story.write
    found = story.syntax.of(write.call) if write else None
    match story.syntax.arguments_on(write.call, write.memory.address) if write else []:
        case [ast.Name() as name, *_] if found:
            return *found, name
    return None


def _is_left_unread(tree: Tree, write: Located, target: ast.expr) -> bool:
    """Then the write was made for others to see, and a new tensor would just be dropped."""
    statement = tree.statement(write)
    if not (
        isinstance(target, ast.Name)
        and isinstance(statement, ast.AugAssign | ast.Expr | ast.Assign)
    ):
        return False
    if isinstance(statement, ast.Assign) and not syntax.is_store(write):
        return False
    home = tree.function(statement)
    names = [n for n in ast.walk(home) if isinstance(n, ast.Name) and n.id == target.id]
    is_loop_variable = _is_loop_variable(tree, statement, target)
    if not is_loop_variable and (home is tree.root or tree.loops(statement)):
        return False
    return not any(name.lineno > (statement.end_lineno or 0) for name in names)


def _is_bound_here(tree: Tree, name: ast.Name) -> bool:
    """Assigning to a name from an outer scope would make it a local, and break its use."""
    home = tree.function(name)
    nodes = list(ast.walk(home))
    is_parameter = any(isinstance(node, ast.arg) and node.arg == name.id for node in nodes)
    is_assigned = any(
        isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
        for node in nodes
    )
    nested = (ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
    in_expression_scope = any(isinstance(up, nested) for up in tree.ancestors(name))
    return (home is tree.root or is_parameter or is_assigned) and not in_expression_scope


def _out_of_place(write: Write, tree: Tree, expression: Located, target: ast.expr) -> Edit | None:
    has_twin = write.target and write.target.same_out_of_place and write.op not in _NO_TWIN
    if isinstance(expression, ast.AugAssign):
        # A subscript of a tensor makes a view first, and one of a list or dict does not.
        simple = has_twin and (
            isinstance(target, ast.Name) or not (write.target and write.target.chain)
        )
        return edits.spelled_out(tree, expression) if simple else None
    if not isinstance(expression, ast.Call) or (write.op.endswith("_") and not has_twin):
        return None
    if write.op.endswith("_") and not write.call.is_method:
        return None
    if isinstance(statement := tree.parents[expression], ast.Expr):
        bracketed = statement.col_offset != expression.col_offset
        if isinstance(target, ast.Name) and _is_bound_here(tree, target) and not bracketed:
            return edits.out_of_place_call(tree, expression, write.op, target.id)
    elif aliasing.only_result_is_used(tree, expression, target):
        return edits.out_of_place_call(tree, expression, write.op, None)
    return None


def _copy_alias(story: Story, write: Write) -> Iterator[Fix]:
    made = write.target.chain[-1] if write.target else None
    found = story.syntax.of(made) if made and syntax.is_direct(made) else None
    if not (found and isinstance(found[1], ast.expr)):
        return
    tree, alias = found[0], found[1]
    # An alias that is written and then dropped was written for the original's sake.
    is_dropped = isinstance(tree.statement(alias), ast.Expr | ast.AugAssign)
    if not is_dropped and not any(map(syntax.is_store, (alias, *tree.ancestors(alias)))):
        name = code(shorten(tree.text(alias)))
        yield from _fix(story, "copy_before_write", edits.cloned(tree, [alias]), True, name=name)


def at_the_save(story: Story) -> Iterator[Fix]:
    """Fixes that put the saved tensor out of the write's reach. All others still see it."""
    save, call = story.save, story.saving_call
    found = story.syntax.of(call)
    if not (save and call and found) or save.keeping is Keeping.REREAD:
        return
    tree, expression = found
    if not save.is_result:
        arguments = _saved_arguments(story)
        if arguments and not _written_within(story, save, call):
            texts = dict.fromkeys(code(shorten(tree.text(node))) for node in arguments)
            edit = edits.cloned(tree, arguments)
            yield from _fix(story, "copy_when_saved", edit, True, name=listing(list(texts)))
    elif (
        story.syntax.value_of(call) and len(call.results) == 1 and isinstance(expression, ast.expr)
    ):
        inputs = story.syntax.arguments_on(call, save.memory.address)
        overwrites_input = save.memory.address in call.arguments
        is_temporary = bool(inputs) and isinstance(inputs[0], ast.Call | ast.BinOp)
        if (not overwrites_input or is_temporary) and not aliasing.passed_hooks(call):
            yield from _fix(story, "copy_result", edits.cloned(tree, [expression]), True)


def _saved_arguments(story: Story) -> list[ast.expr]:
    """Each expression on the saving line that passed a spoiled tensor, if all of them are known."""
    found: dict[ast.expr, None] = {}
    for incident in (story.incident, *story.incident.also):
        save = incident.save
        arguments = story.syntax.arguments_on(save.call, save.address) if save and save.call else []
        if not arguments or syntax.is_store(arguments[0]):
            return []
        found.update(dict.fromkeys(arguments))
    return list(found)


def _written_within(story: Story, save: Save, call: Call) -> bool:
    """The expression that saved the tensor also writes it, and a copy would hide that write."""
    scopes, site = set(syntax.library_scopes(call)), story.sites.of(call)
    for write in (*story.incident.writes, *(save.memory.writes or ())):
        in_checkpoint = call.op == CHECKPOINT_OP and site in story.sites.user_stack(write.call)
        if write.call is call or in_checkpoint or scopes & set(syntax.library_scopes(write.call)):
            return True
    return False
