"""A tensor that each step is meant to start from, and that a step writes to by another name."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradwatch.diagnose.evidence import side_effects
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.rounds import Holder
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Path
from gradwatch.diagnose.source.patch import known, only, require
from gradwatch.diagnose.source.syntax import (
    Tree,
    called_name,
    last_name,
    names_in,
    parameters_in,
)
from gradwatch.trace.model import BLANK_OPS, Call
from gradwatch.trace.variables import TensorValue


class Start(NamedTuple):
    path: Path
    value: TensorValue
    user: Statement
    """The one statement of the loop that reads it."""

    @property
    def text(self) -> str:
        return "".join(self.path)

    def uses(self) -> list[tuple[Tree, ast.expr]]:
        """The expressions that read it by its own name."""
        found = dict.fromkeys(self._uses_in(self.user.tree, self.user.parts, self.user.bindings))
        for _, call, bindings in self.user.bound_calls():
            if callee := bindings.callee(call):
                inner = self._uses_in(callee.tree, [callee.definition], callee.bindings)
                own = callee.bindings.own
                found.update({use: None for use in inner if getattr(use[1], "id", "") not in own})
        return [*found]

    def _uses_in(
        self, tree: Tree, parts: list[ast.AST], bindings: Bindings
    ) -> Iterator[tuple[Tree, ast.expr]]:
        for node in (n for part in parts for n in ast.walk(part) if isinstance(n, ast.expr)):
            is_named = flow.name_of(flow.path_of(node) or ("",)) == flow.name_of(self.path)
            if is_named and bindings.evaluate(node) is self.value:
                yield tree, node


def written_by(story: Story, call: Call | None) -> Start | None:
    """It is from before the training loop, which only hands it down to that in-place call."""
    here = next((one for one in story.activations if one.loops), None)
    place = story.syntax.of(call)
    if not (here and call and place):
        return None
    if call.op == "__setitem__" and not _spoils_an_input(story, call):
        return None
    turn = here.inside(here.loops[0])
    # A state that is cut from its graph in place is meant to go on.
    if any(called_name(inner) == "detach_" for one in turn for _, inner in one.calls()):
        return None
    match [*_lasting(story, here, turn, call)]:
        case [(path, value, [user])]:
            start = Start(path, value, user)
            target = _target_of(place[1])
            is_own_name = any(use is target for _, use in start.uses()) or (
                not isinstance(target, ast.Name) and last_name(target) == flow.name_of(path)
            )
            return None if is_own_name else start
    return None


def _spoils_an_input(story: Story, write: Call | None) -> bool:
    """A model or a solver assigns to a fixed part of it. A bank gets another part each time."""
    found = story.syntax.of(write)
    if not (write and found):
        return False
    tree, part = found[0], getattr(found[1], "target", found[1])
    if not isinstance(part, ast.Subscript) or names_in(part.slice):
        return False
    is_solving = isinstance(tree.statement(part), ast.AugAssign) and bool(tree.loops(part))
    return _is_to_models_input(write) or (is_solving and side_effects.is_returned(story, write))


def _is_to_models_input(write: Call | None) -> bool:
    """The first argument of the outermost module, as opposed to a state that comes after it."""
    scope = write.scope if write else None
    while scope and scope.parent:
        scope = scope.parent
    given = scope.arguments[:1] if scope and scope.module.weights else ()
    return bool(write and any(given) and given == write.arguments[:1])


def may_be_data(holder: Holder) -> bool:
    """A model assigns to it as its input, and unlike a memory it did not begin blank."""
    maker = holder.value.maker if isinstance(holder.value, TensorValue) else None
    is_blank = maker is not None and maker.op in BLANK_OPS
    writes = (old.call for old in holder.carriers if old.call and old.call.op == "__setitem__")
    return not is_blank and any(map(_is_to_models_input, writes))


def _lasting(
    story: Story, here: Activation, turn: list[Statement], call: Call
) -> Iterator[tuple[Path, TensorValue, list[Statement]]]:
    """Each holder of the written tensor that is never given another, with what reads it."""
    bound = {path for one in turn for path in one.access.binds}
    read = {path[0] for one in turn for path in one.access.reads if path}
    for path, value in here.bindings.everything(read):
        if isinstance(value, TensorValue) and not flow.is_within(path, bound):
            is_written = any(story.is_same_route(call, one) for one in value.writers)
            users = [s for s in turn if any(flow.is_within(r, [path]) for r in s.access.reads)]
            if is_written and users:
                yield path, value, users


def _target_of(write: ast.AST) -> ast.AST | None:
    match write:
        case ast.AugAssign(target):
            return target
        case ast.Call(ast.Attribute(target)):
            return _target_of(target) or target  # through a chain of in-place methods
    return None


def is_taken_for_a_copy(story: Story, start: Start, call: Call | None) -> bool:
    """As in `x = x0`, and then `x += step` again and again. Other writes may be meant to last."""
    match story.syntax.of(call):
        case tree, ast.AugAssign(target):
            assignments = (node for node in tree.parents if isinstance(node, ast.Assign))
            given = (n.value for n in assignments if tree.text(target) in map(tree.text, n.targets))
            own = {flow.name_of(start.path), *parameters_in(tree.function(target))}
            new = {node.call for node in story.graph if not story.is_old(node)}
            is_unrolled = sum(story.is_same_route(call, other) for other in new) > 1
            is_reset = is_unrolled or isinstance(target, ast.Attribute)
            if is_reset and any(last_name(one) in own for one in given):
                return True
    return _spoils_an_input(story, call)


def behind_the_carriers(story: Story) -> Start:
    require(story.is_repeated)
    return known(only([*{written_by(story, old.call) for old in story.training.carriers}]))
