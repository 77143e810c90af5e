"""The edit that builds a module with `inplace=False`, and whether it keeps the result."""

import ast
from collections.abc import Iterator

from gradwatch.diagnose.evidence import aliasing
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.escapes import name_escapes
from gradwatch.diagnose.source.patch import Patch, known, require
from gradwatch.diagnose.source.syntax import Located, Tree
from gradwatch.trace.model import Module, Write
from gradwatch.trace.sources import cell_files

_PASS_INPUT_ON = ("Identity", "Flatten", "Unflatten", "Dropout")
_KEEPING = (ast.Assign, ast.Return, ast.Lambda, ast.keyword, ast.List, ast.Tuple, ast.Dict)
_TAKE_ONLY_THE_FLAG = ("ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Hardswish", "Hardsigmoid")


def switch_off(story: Story, module: Module, tree: Tree, call: Located) -> Patch:
    """Not if it is unclear where it was built, or if it is called for its write alone."""
    built_in, built = known(_construction(story, module))
    # In a recomputation, the user's nearest expression may be the call of backward.
    uses = [] if syntax.called_name(call) == "backward" else _uses(tree, call)
    require(not any(isinstance(tree.parents[use], ast.Expr) for use in uses))
    return Patch().replace(built_in, known(edits.inplace_flag(built)), "False")


def keeps_result(story: Story, write: Write, tree: Tree, call: Located) -> bool:
    """Whether no call of the module has an input that other code reads afterwards."""
    scopes, origin = syntax.library_scopes(write.call), write.memory.origin
    if len(scopes) > 1:
        made_within = origin is not None and scopes[1] in syntax.library_scopes(origin)
        if scopes[1].module.class_name != "Sequential" or not (origin and made_within):
            return False
        built = _construction(story, scopes[0].module)
        return bool(built and _follows_a_layer(*built)) and not aliasing.passed_hooks(origin)
    inputs = arguments_on(story.syntax, write.call, write.memory.address)
    if not (inputs and aliasing.is_private(story, write, tree, inputs[0])):
        return False
    uses = _uses(tree, call)
    fresh = aliasing.fresh_calls(story, write) | set(uses)
    return not _is_handed_on(tree, call) and all(_owns_its_input(tree, use, fresh) for use in uses)


def _is_handed_on(tree: Tree, call: Located) -> bool:
    """Other code may then call it by another name."""
    mentions = tree.mentions(tree.root, tree.text(call.func)) if isinstance(call, ast.Call) else []
    uses = ((one, tree.parents[one]) for one in mentions if not syntax.is_store(one))
    return any(isinstance(up, _KEEPING) or one in getattr(up, "args", ()) for one, up in uses)


def _uses(tree: Tree, call: Located) -> list[ast.Call]:
    """Also by a longer or a shorter way, as a parent's `self.encoder.act` is its `self.act`."""

    def ends(call: ast.Call) -> object:
        path = flow.path_of(call.func)
        return (path[0], *"".join(path).split(".")[-1:]) if path else tree.text(call.func)

    callee = ends(call) if isinstance(call, ast.Call) else None
    return [node for node in tree.parents if isinstance(node, ast.Call) and ends(node) == callee]


def _owns_its_input(tree: Tree, call: ast.Call, fresh: set[ast.AST]) -> bool:
    if not (call.args and aliasing.only_result_is_used(tree, call, call.args[0])):
        return False
    name, home = call.args[0], tree.function(call)
    if not isinstance(name, ast.Name):
        # An inner call may return its very argument, as a dropout does in evaluation.
        while isinstance(name, ast.Call) and name not in fresh and name.args:
            name = name.args[0]
        return not (isinstance(name, ast.Name) and aliasing.is_used_later(tree, call, name))
    stores = (n for n in ast.walk(home) if isinstance(n, ast.Name) and syntax.is_store(n))
    is_made_here = any(
        store.id == name.id and syntax.is_after(tree.statement(call), store) for store in stores
    )
    return is_made_here and not name_escapes(tree, home, name, fresh)


def _follows_a_layer(tree: Tree, built: ast.Call) -> bool:
    """Whether every module that this call builds gets an input that only its sequence holds."""
    if tree.assigned(built):
        return False  # it may be used in other places too
    if tree.function(built) is tree.root and not tree.loops(built):
        return True
    holder = tree.parents[built]
    items = getattr(holder, "args", None) or getattr(holder, "elts", [])
    before = items[items.index(built) - 1] if built in items[1:] else None
    if not isinstance(before, ast.Call):
        return False
    is_chosen = tree.text(before.func) in syntax.own_parameters(tree.function(built))
    return not (is_chosen or tree.text(before.func).endswith(_PASS_INPUT_ON))


def _construction(story: Story, module: Module) -> tuple[Tree, ast.Call] | None:
    """The user's call that built this module, if only one call fits."""
    candidates = list(_constructions_in_text(story, module))
    fits = [_fits(*candidate, module) for candidate in candidates]
    found = [candidate for candidate, fit in zip(candidates, fits, strict=True) if fit]
    if not found and story.write and syntax.is_torch_alone(story.write.call):
        found = [c for c, fit in zip(candidates, fits, strict=True) if fit is None]
    # A cell that ran several times is there several times, and its last text counts.
    places = {(tree.text(tree.statement(call)), call.col_offset) for tree, call in found}
    same_cell = len({tree for tree, _ in found}) == len(found)
    return found[-1] if len(places) == 1 and same_cell else None


def _constructions_in_text(story: Story, module: Module) -> Iterator[tuple[Tree, ast.Call]]:
    stack = story.sites.user_stack(story.write.call) if story.write else []
    files = [site.source.filename for site in stack if not site.source.cell]
    files = list(dict.fromkeys([*files, *cell_files()]))
    for tree in (story.syntax.tree(story.sites.source(filename)) for filename in files):
        for node in tree.parents:
            if isinstance(node, ast.Call) and _builds(tree, node, module):
                yield tree, node


def _builds(tree: Tree, call: ast.Call, module: Module) -> bool:
    """Also with a variable for its flag, which no edit can change."""
    named = tree.text(call.func).rpartition(".")[2] == module.class_name
    flags = [one.value for one in call.keywords if one.arg in ("inplace", None)]
    flags += call.args if module.class_name in _TAKE_ONLY_THE_FLAG else []
    may_be_set = any(not isinstance(flag, ast.Constant) for flag in flags)
    return named and (may_be_set or edits.inplace_flag(call) is not None)


def _fits(tree: Tree, call: ast.Call, module: Module) -> bool | None:
    """Whether the call's result goes where the module is. None if the text does not show where."""
    target, parent = tree.assigned(call), tree.parents[call]
    if isinstance(target, ast.Name):
        return target.id == module.variable or None
    if isinstance(target, ast.Attribute) and module.parent:
        classes = [up.name for up in tree.ancestors(call) if isinstance(up, ast.ClassDef)]
        in_its_class = not classes or module.parent.class_name in classes
        return target.attr == module.attribute and (in_its_class or None)
    if isinstance(parent, ast.Call) and tree.text(parent.func).endswith("Sequential"):
        unpacks = any(isinstance(argument, ast.Starred) for argument in parent.args)
        return None if unpacks else str(parent.args.index(call)) == module.attribute
    return None
