"""Giving a graph to a gradient that is a term of the loss."""

import ast
from dataclasses import replace

from gradwatch.diagnose.evidence import penalties, recounts, schedule
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source import edits, flow
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.diagnose.source.syntax import last_name
from gradwatch.wording import code, paragraph, say


def with_a_graph(story: Story) -> Fix:
    """By `autograd.grad`. A `.grad` that has a graph holds its own tensor, and is never freed."""
    two, reads = known(recounts.two_passes(story)), penalties.reads_of_grad(story)
    tree, call = retention.engine_call(story, story.turning_call)
    loss, statement = as_kind(call.func, ast.Attribute).value, tree.statement(call)
    require(two.are_beside and not (call.args or call.keywords))
    own = {node for one in two.statements for node in one.walk()}
    require(reads == two.gradient_reads and all(read.node in own for read in reads))
    path = known(only({flow.path_of(known(read.subject)) for read in reads}))
    require(not any(flow.overlap([path], one.access.changes) for one in two.statements))
    tensor = known(two.here.bindings.at(path))
    require(tensor is recounts.tensor_of(reads[0]))
    # A `with` block is a statement of its own, which feeds nothing.
    for one in (one for one in two.statements if one.is_header or one in two.here.feeding_running):
        require(not any(f".{name}" in one.reach.by_name for name in penalties.CUTTING))

    name = two.here.unused_name(f"{last_name(reads[0].subject) or 'input'}_grad")
    grad = f"{known(story.name_for_torch(tree))}.autograd.grad"
    line = f"({name},) = {grad}({tree.text(loss)}, {''.join(path)}, create_graph=True)"
    patch = Patch()
    for read in reads:
        patch.replace(tree, read.node, name)
    if recounts.with_a_term(story):
        require(not schedule.of_kind(two.between, Act.CLEAR))
        patch.replace(tree, statement, line)
    else:  # what it leaves after the clearing may be meant for other weights
        require(flow.path_of(loss) and not recounts.adding_up(story))
        retention.retain(story, patch.insert_before(tree, statement, [line]), story.turning_call)
    return offer(story, "penalty", patch, gradient=code(tree.text(reads[0].node)))


def also_for_refused_call(story: Story, fix: Fix) -> Fix:
    """And for the others in its loss, or the error would go and leave terms that train nothing."""
    call = story.backward_call or story.incident.refused
    way = penalties.way_into_a_loss(story, call) if call and call.op == "grad" else []
    others = *way[1:], *penalties.gradients_beside(story, way)
    later = schedule.of_kind((event for one in others for event in one.events), Act.GRAD)
    places = [retention.engine_call(story, call)] if way else []
    places += ((one.tree, as_kind(one.node, ast.Call)) for one in later)
    patch = Patch()
    for tree, node in places:
        if not edits.keyword(node, "create_graph"):
            retention.create_graph(patch, tree, node)
    if not patch:
        return fix
    effect, patch = paragraph([fix.effect, say("effect.graph_for_a_term")]), fix.patch.merged(patch)
    return replace(fix, effect=effect, patch=patch, edits=patch.edits())
