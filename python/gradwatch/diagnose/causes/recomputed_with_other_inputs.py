"""A variable or attribute was bound to something else before backward ran its reader again."""

import ast
from collections.abc import Iterable
from types import CodeType

from gradwatch.diagnose.causes.recomputed import Recomputed
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.source import syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import Tree
from gradwatch.trace.differences import Differs
from gradwatch.trace.frames import all_frames
from gradwatch.wording import code, listing


class RecomputedWithOtherInputs(Recomputed):
    name = "recomputed_with_other_inputs"

    def applies(self) -> bool:
        return self.story.incident.difference is not None

    def rewrites(self) -> Iterable[Rewrite]:
        if self.difference.kind is Differs.COUNT:
            return [advice("unpack_the_list")]
        state = "state_as_argument" if self.difference.is_checkpoint else "state_on_ctx"
        ways = [advice(state), advice("backward_before_the_switch")]
        return [
            _bind_loop_variables,
            *self.random_draws(),
            *(ways[::-1] if self._is_switched else ways),
        ]

    @property
    def _is_switched(self) -> bool:
        """A hook or a module's mode is no value that could be passed in."""
        found = self.difference
        is_unpaired = found.kind in (Differs.MISSING, Differs.EXTRA)
        return is_unpaired or found.first_text.startswith("training=")


def _bind_loop_variables(story: Story) -> Fix:
    """A closure made in a loop looks the loop's variables up when it runs, and finds the last."""
    found = known(story.incident.difference)
    tree, start = known(story.syntax.of(found.start))
    function = _function_given_to(tree, as_kind(start, ast.Call))
    call = known(found.call)
    codes = (code for code, _ in all_frames(call.frames, call.scope))
    ran = next((one for one in codes if _is_code_of(story, one, tree, function)), None)
    loops, inner = tree.loops(function), set(ast.walk(function))
    changing = {
        node.id
        for node in ast.walk(known(loops[-1] if loops else None))
        if isinstance(node, ast.Name) and syntax.is_store(node) and node not in inner
    }
    own = (*known(ran).co_varnames, *known(ran).co_cellvars)
    late = sorted(syntax.names_in(function) & changing - set(own))
    # It is called at once, so each of them has the value that the forward pass is to use.
    require(late and not any(isinstance(node, ast.Global | ast.Nonlocal) for node in inner))
    require(function.lineno >= max(_first_binding(tree, loops[-1], name) for name in late))
    require(not any(_is_bound_between(tree, name, function, start) for name in late))
    parameters = function.args
    require(not (parameters.kwarg or parameters.kwonlyargs or parameters.defaults))
    last = known(parameters.vararg or (parameters.args[-1] if parameters.args else None))
    end = syntax.end_of(last)
    patch = Patch().splice(tree, end, end, "".join(f", {name}={name}" for name in late))
    names = listing([code(name) for name in late])
    return offer(story, "bind_loop_variables", patch, keeps_result=True, names=names)


def _function_given_to(tree: Tree, call: ast.Call) -> ast.Lambda | ast.FunctionDef:
    given = known(call.args[0] if call.args else None)
    if isinstance(given, ast.Lambda):
        return given
    name, block = as_kind(given, ast.Name).id, tree.block(tree.statement(call))
    return only([one for one in block if isinstance(one, ast.FunctionDef) and one.name == name])


def _is_code_of(
    story: Story, ran: CodeType, tree: Tree, function: ast.Lambda | ast.FunctionDef
) -> bool:
    is_here = ran.co_filename == tree.source.filename
    name = getattr(function, "name", "<lambda>")
    return is_here and ran.co_name == name and story.sites.start(ran)[1] == function.lineno


def _stores(root: ast.AST, name: str) -> list[int]:
    named = (node for node in ast.walk(root) if isinstance(node, ast.Name) and node.id == name)
    return [node.lineno for node in named if syntax.is_store(node)]


def _first_binding(tree: Tree, loop: ast.AST, name: str) -> int:
    return min(_stores(tree.function(loop), name))


def _is_bound_between(
    tree: Tree, name: str, function: syntax.Located, call: syntax.Located
) -> bool:
    lines = _stores(tree.function(call), name)
    return any(function.lineno < line < tree.statement(call).lineno for line in lines)
