"""Weights that only follow others, and were given a graph by an update with gradients on."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.fixes import retention, unrecorded
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source.patch import Patch, known, only, require
from gradwatch.diagnose.source.syntax import Tree
from gradwatch.trace import graphs
from gradwatch.trace.model import Node


def update_without_graph(story: Story) -> Fix:
    tree, statement = _update(story)
    require(isinstance(statement, ast.Expr | ast.AugAssign))
    patch = retention.drop_needless(
        story, unrecorded.under_no_grad(story, Patch(), tree, statement)
    )
    return offer(story, "average_without_graph", patch)


def update_without_graph_by_hand(story: Story) -> Fix:
    _update(story)
    return offer(story, "average_without_graph")


def _update(story: Story) -> tuple[Tree, ast.stmt]:
    """The one statement that made all of the old graph, from weights alone."""
    carriers = story.training.carriers
    places = {_place(story, node) for node in graphs.reachable(carriers) if not node.leaf}
    written = {address for node in carriers for address in known(node.call).arguments[:1]}
    saved = (save.memory for node in story.graph for save in node.saves)
    followers = {memory for memory in saved if memory.parameter and memory.address in written}
    require(followers and not any(map(story.training.is_in_an_optimizer, followers)))
    require(all(map(_follows_a_twin, carriers)))
    update = only([*places])
    others = (node for node in story.graph if _place(story, node) != update)
    # A weight that the loss has no other way to is meant to learn through the update.
    require(weights_under(carriers) <= {one.leaf for node in others for one in node.inputs})
    return known(update)


def _place(story: Story, node: Node) -> tuple[Tree, ast.stmt] | None:
    found = story.syntax.of(node.call)
    return (found[0], found[0].statement(found[1])) if found else None


def _follows_a_twin(carrier: Node) -> bool:
    """Unlike a weight that is computed from several, and learns through that."""
    leaves = [node for node in graphs.reachable([carrier]) if node.leaf]
    return [leaf.shape for leaf in leaves] == [carrier.shape] and leaves[0].is_parameter
