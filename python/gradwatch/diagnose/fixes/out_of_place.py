"""Sending the write to a new tensor."""

import ast
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from gradwatch.diagnose.evidence import aliasing, kept_values, leaves
from gradwatch.diagnose.evidence.readers import Reader
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import inplace_modules
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import first_of
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, UnsureError, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.trace.model import Call, KnownBy, Target, Write
from gradwatch.trace.variables import TensorValue
from gradwatch.wording import code, listing, shorten

_NO_TWIN = {"resize_", "resize_as_", "bernoulli_", "set_", "detach_"}
"""Ops whose namesake without the underscore does something else."""


class _Written(NamedTuple):
    write: Write
    target: Target
    tree: Tree
    expression: Located


def _written(story: Story) -> _Written:
    write = known(story.write)
    require(write.known_by is KnownBy.CALL)
    # If an uncounted write came first, mending this one would only hide that.
    earlier = takewhile(lambda hit: hit.write is not write, story.save.hits if story.save else ())
    require(all(hit.changed is False for hit in earlier))
    return _Written(write, known(write.target), *known(story.syntax.of(write.call)))


def _offer(story: Story, key: str, patch: Patch, keeps: bool, **words: str) -> Fix:
    if story.incident.refused:
        effect, keeps = "new_output" if "module" in words else "new_tensor", False
    elif keeps:
        effect = "keeps_copy" if "name" in words else "keeps"
    elif listed := kept_values.list_of_one_tensor(story):
        effect, words["list"] = "own_entries", code(listed)
    elif start := kept_values.start_of_each_step(story):
        effect, words["start"] = "same_start", code(start)
    else:
        reader = story.sites.of(aliasing.any_other_reader(story))
        effect = "reader_blind" if reader else "others_blind"
        words["reader"] = story.line_words(reader)
    return offer(story, key, patch, keeps_result=keeps, effect=effect, **words)


def module_out_of_place(story: Story) -> Fix:
    """With the others that the same line runs, as in a `Sequential`, if those are as sure."""
    write, _, tree, expression = _written(story)
    module = known(story.namer.inplace_module(write.call))
    patch = inplace_modules.switch_off(story, module, tree, expression)
    keeps = inplace_modules.keeps_result(story, write, tree, expression)
    modules = [module]
    for other in story.first_writes[1:]:
        with suppress(UnsureError):
            twin = known(story.namer.inplace_module(other.call))
            place = known(story.syntax.of(other.call))
            require(inplace_modules.keeps_result(story, other, *place))
            both = patch.merged(inplace_modules.switch_off(story, twin, *place))
            modules += [twin] if both.edits() != patch.edits() else []
            patch = both
    names = listing([code(story.namer.module(one)) for one in modules])
    return _offer(story, "module_out_of_place", patch, keeps, module=names)


def copy_alias(story: Story) -> Fix:
    write, target, _, _ = _written(story)
    require(aliasing.is_unshared_alias(story, write))
    return _copy_of(story, target.chain[-1], keeps=True)


def copy_detached(story: Story) -> Fix:
    """`detach()` is often taken for a copy. Whoever reads the original then sees the write too."""
    _, target, _, _ = _written(story)
    require(not story.is_weight and aliasing.any_other_reader(story))
    return _copy_of(story, only([c for c in target.chain if c.op == "detach"]), keeps=False)


def copy_supposed_copy(story: Story) -> Fix:
    """The program goes on to read both tensors, as if each had values of its own."""
    write = _written(story).write
    reader = story.sites.of(known(aliasing.reader_of_the_original(story, write)))
    require(not story.is_weight)
    patch, name = _cloned(story, known(aliasing.detaching_call(write)))
    line = story.line_words(reader)
    return offer(story, "copy_before_write", patch, effect="own_values", name=name, reader=line)


def _copy_of(story: Story, making: Call, keeps: bool) -> Fix:
    patch, name = _cloned(story, making)
    return _offer(story, "copy_before_write", patch, keeps, name=name)


def _cloned(story: Story, making: Call) -> tuple[Patch, str]:
    """The edit that copies an alias, and the name of that."""
    require(not story.namer.inplace_module(known(story.write).call) and syntax.is_direct(making))
    tree, alias = known(story.syntax.of(making))
    # An alias that is written and then dropped was written for the original's sake.
    require(not isinstance(tree.statement(alias), ast.Expr | ast.AugAssign))
    require(not any(map(syntax.is_store, (alias, *tree.ancestors(alias)))))
    patch = edits.call_method(Patch(), tree, [as_kind(alias, ast.expr)], "clone")
    return patch, code(shorten(tree.text(alias)))


def _replaceable(story: Story) -> tuple[ast.expr, bool]:
    """The written expression, and whether nothing else can see the write."""
    write, target, tree, expression = _written(story)
    require(syntax.is_direct(write.call) and not (target.no_grad and target.leaf))
    name = known(next(iter(arguments_on(story.syntax, write.call, write.memory.address)), None))
    require(not write.memory.owners or (story.incident.refused and isinstance(name, ast.Name)))
    private = aliasing.is_private(story, write, tree, name)
    is_unread = _is_left_unread(tree, expression, name, bool(aliasing.other_reader(write)))
    require(private or not (target.no_grad or is_unread))
    return name, private


def _use_twin(story: Story) -> Fix:
    (write, target, tree, expression), (name, private) = _written(story), _replaceable(story)
    alike = (other.writes[0].target for other in story.incident.also if other.writes)
    has_twin = write.op not in _NO_TWIN and all(t and t.same_out_of_place for t in (target, *alike))
    if isinstance(expression, ast.AugAssign):
        # A subscript of a tensor makes a view first, and one of a list or dict does not.
        require(has_twin and (isinstance(name, ast.Name) or not target.chain))
        return _offer(story, "out_of_place", edits.spell_out(Patch(), tree, expression), private)
    call, assign_to = as_kind(expression, ast.Call), None
    require(not write.op.endswith("_") or (has_twin and write.call.is_method))
    if isinstance(statement := tree.parents[call], ast.Expr):
        assign_to = as_kind(name, ast.Name).id
        require(_is_bound_here(tree, name) and statement.col_offset == call.col_offset)
    else:
        require(aliasing.only_result_is_used(tree, call, name))
    patch = edits.call_out_of_place(Patch(), tree, call, write.op, assign_to)
    return _offer(story, "out_of_place", patch, private)


def _copy_before_write(story: Story) -> Fix:
    (_, _, tree, expression), (name, private) = _written(story), _replaceable(story)
    statement, saved = tree.statement(expression), story.syntax.of(story.saving_call)
    require(not (saved and story.node and saved[0].statement(saved[1]) is statement))
    require(isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return))
    variable = as_kind(name, ast.Name).id
    require(_is_bound_here(tree, name))
    block = tree.block(statement)
    match block[: block.index(statement)]:
        case [*_, ast.Assign([ast.Name(bound)], ast.Name() as other)] if bound == variable:
            patch = edits.call_method(Patch(), tree, [other], "clone")
        case _:
            patch = Patch().insert_before(tree, statement, [f"{variable} = {variable}.clone()"])
    return _offer(story, "copy_before_write", patch, private, name=code(variable))


to_new_tensor = first_of(module_out_of_place, _use_twin, _copy_before_write)


def copy_entries(story: Story) -> Fix:
    return offer(story, "copy_entries", list=code(known(kept_values.list_of_one_tensor(story))))


def copy_for(readers: list[Reader], story: Story) -> Fix:
    """The one variable that is to show a refused write gets a copy, before it is passed on."""
    here, path = only(readers)
    tree, statement = here.tree, here.running.node
    passed = (one for one in ast.walk(here.current) if flow.path_of(one) == path)
    name, value = as_kind(next(passed, None), ast.Name), here.bindings.at(path)
    require(_is_bound_here(tree, name) and not here.running.is_header)
    require(isinstance(value, TensorValue) and not (value.leaf and leaves.is_optimized(story)))
    patch = Patch().insert_before(tree, statement, [f"{name.id} = {name.id}.clone()"])
    return offer(story, "copy_before_write", patch, effect="new_tensor", name=code(name.id))


def is_for_others(story: Story) -> bool:
    """The written name is a loop's variable that is not read again, so a copy would be lost."""
    found = aliasing.written_name(story)
    return found is not None and bool(_loop_of(*found)) and _is_left_unread(*found)


def _loop_of(tree: Tree, write: Located, name: ast.Name) -> ast.For | None:
    loops = (loop for loop in tree.loops(write) if isinstance(loop, ast.For))
    return next((loop for loop in loops if name.id in syntax.names_in(loop.target)), None)


def is_passed_on(story: Story) -> bool:
    """The new tensor would take the old one's place, in a list or with the caller."""
    write, target, _, expression = _written(story)
    is_item = isinstance(expression, ast.AugAssign) and isinstance(expression.target, ast.Subscript)
    return (is_item and not (target.chain or write.memory.aliases)) or is_handed_back(story)


def is_handed_back(story: Story) -> bool:
    """The written name is returned afterwards, so the caller would get a new tensor too."""
    found = aliasing.written_name(story)
    if found is None:
        return False
    tree, write, name = found
    match getattr(tree.function(write), "body", None):
        case [*_, ast.Return(value)] if value:
            return name.id in syntax.names_in(value)
    return False


def _is_left_unread(tree: Tree, write: Located, target: ast.expr, is_seen: bool = False) -> bool:
    """Then the write was made for others to see, and a new tensor would just be dropped.

    A later cell may read a global, so that counts only where another tensor `is_seen` to be read.
    """
    statement = tree.statement(write)
    if not (
        isinstance(target, ast.Name)
        and isinstance(statement, ast.AugAssign | ast.Expr | ast.Assign)
    ):
        return False
    if isinstance(statement, ast.Assign) and not syntax.is_store(write):
        return False
    home, loop = tree.function(statement), _loop_of(tree, statement, target)
    names = [n for n in ast.walk(loop or home) if isinstance(n, ast.Name) and n.id == target.id]
    if not loop and ((home is tree.root and not is_seen) or tree.loops(statement)):
        return False
    return not any(syntax.is_after(name, statement) for name in names)


def _is_bound_here(tree: Tree, variable: ast.expr) -> bool:
    """Assigning to a name from an outer scope would make it a local, and break its use."""
    name, home = as_kind(variable, ast.Name), tree.function(variable)
    is_parameter = name.id in syntax.parameters_in(home)
    is_assigned = any(
        isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
        for node in ast.walk(home)
    )
    nested = (ast.Lambda, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
    in_expression_scope = any(isinstance(up, nested) for up in tree.ancestors(name))
    return (home is tree.root or is_parameter or is_assigned) and not in_expression_scope
