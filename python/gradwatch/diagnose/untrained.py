"""A stale branch that leads only to weights which the failing loss is not meant to train.

That is a generator under a discriminator's loss, a critic under an actor's, or a target network.
"""

import ast
import re
from typing import NamedTuple

from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.edits import Edit
from gradwatch.diagnose.source.syntax import Located, Tree, is_reference
from gradwatch.diagnose.story import Story
from gradwatch.trace import graphs
from gradwatch.trace.model import Node

_STEP = re.compile(r"([\w.]+)\.step\(([\w.]*)")
"""The optimizer is the argument for a `GradScaler`."""
_ZERO_GRAD = re.compile(r"([\w.]+)\.zero_grad\(")


class Cut(NamedTuple):
    """The tensors to detach, so that backward never enters the branch."""

    names: list[str]
    edit: Edit | None


def find_cut(story: Story) -> Cut | None:
    backward = story.incident.backward
    leaves = {node for node in story.graph if backward and node.leaf in backward.trained}
    training = graphs.leading_to(story.graph, leaves) if leaves else set()
    if not training or story.node is None or story.node in training:
        return None
    branch = story.above - training
    edges = [
        (n, user) for user in story.graph if user in training for n in user.inputs if n in branch
    ]
    if not (edges and _is_updated_elsewhere(story, [source for source, _ in edges])):
        return None
    names = [story.namer.nearest_label(n, lambda at: branch & {*at.inputs}) for n, _ in edges]
    if None in names:
        return None
    uses = [(name, user) for name, (_, user) in zip(names, edges, strict=True) if name]
    return Cut(sorted({name for name, _ in uses}), _detach_at(story, uses))


def _is_updated_elsewhere(story: Story, tops: list[Node]) -> bool:
    """Each weight of the branch has a writer of its own, which does not follow this backward."""
    end = story.backward_site
    weights = [node.leaf for node in graphs.reachable(tops) if node.leaf]
    since = story.saving_call.time if story.saving_call else 0
    writes = list(filter(None, map(story.last_update, weights)))
    if end is None or len(writes) < len(weights) or any(call.time < since for call in writes):
        return False
    until_next = story.text_after_backward
    writers = {story.namer.expression(call) or "" for call in writes}
    if any(writer.partition("…")[0] in until_next for writer in writers):
        return False
    # A step in a helper, or in a loop over optimizers, could be anyone's.
    stepped = {name for call in _STEP.findall(until_next) for name in call}
    return not stepped.isdisjoint(_ZERO_GRAD.findall(end.source.compiled))


def _detach_at(story: Story, uses: list[tuple[str, Node]]) -> Edit | None:
    """Edit only this loss's own expressions: another loss may need the variable's graph."""
    end = story.backward_site
    changes: dict[ast.expr, str] = {}
    tree: Tree | None = None
    if any(node.call and node.call.op == "grad" for node in story.graph):
        return None  # a gradient penalty needs its input to require grad
    for name, user in uses:
        found = story.syntax.at(story.sites.beside(user.call, end))
        if found is None or (user.last_pass and user.last_pass.call is not story.backward_call):
            return None
        tree, expression = found
        if _branches(story.syntax.at(end)) - _branches(found):
            return None  # the other branch may take it for another loss
        mentions = [n for n in ast.walk(expression) if is_reference(n) and tree.text(n) == name]
        if not mentions or (
            isinstance(expression, ast.AugAssign) and expression.target in mentions
        ):
            return None
        changes.update(dict.fromkeys(mentions, f"{name}.detach()"))
    return edits.replace(tree, list(changes.items())) if tree else None


def _branches(place: tuple[Tree, Located] | None) -> set[ast.AST]:
    around = place[0].ancestors(place[1]) if place else ()
    return {node for node in around if isinstance(node, ast.If | ast.Match)}
