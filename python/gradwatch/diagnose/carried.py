"""Fixes for a graph that is carried from one step, stage or cell into the next."""

import ast

from gradwatch.diagnose import edits
from gradwatch.diagnose.causes import feeds_another_model
from gradwatch.diagnose.edits import Edit
from gradwatch.diagnose.story import Story
from gradwatch.diagnose.syntax import Tree
from gradwatch.trace import graphs
from gradwatch.trace.model import Call


def can_detach(story: Story) -> bool:
    """Whether the loss still trains something once the old graph is cut off."""
    new = [node for node in story.graph if not story.is_old(node)]
    leaves = [source.leaf for node in new for source in node.inputs if source.leaf]
    return any(leaf.parameter or leaf.writes for leaf in leaves)


def is_collected(story: Story) -> bool:
    """The old graph comes from a running sum, or a list of terms, that was never started anew."""
    made = [old for old, new in story.handovers if new]
    return bool(made) and all(map(story.collected_in, made)) and not feeds_another_model(story)


def step_came_between(story: Story) -> bool:
    step = story.incident.backward.last_step if story.incident.backward else None
    return step is not None and step.time > story.turning_point


def was_trained_between(story: Story) -> bool:
    """Some weight behind the old result was updated after the earlier backward."""
    behind = graphs.reachable(old for old, _ in story.handovers)
    writes = (node.leaf.writes for node in behind if node.leaf)
    return any(found and found[-1].call.time > story.turning_point for found in writes)


def shares_weights(story: Story) -> bool:
    """The new part of the graph reaches weights that lie behind the old part too."""
    behind = {node.leaf for node in graphs.reachable(old for old, _ in story.handovers)}
    new = (node for node in story.graph if not story.is_old(node))
    return any(source.leaf and source.leaf in behind for node in new for source in node.inputs)


def is_still_trained(story: Story) -> bool:
    """The weights behind a result made once are updated by the very loop that reuses it."""
    loop = _top_statement(story, story.backward_call)
    old = [node for node, _ in story.handovers]
    if loop is None or any(_top_statement(story, node.call) == loop for node in old):
        return False
    writes = (node.leaf.writes for node in graphs.reachable(old) if node.leaf)
    return any(found and _top_statement(story, found[-1].call) == loop for found in writes)


def _top_statement(story: Story, call: Call | None) -> tuple[Tree, ast.stmt] | None:
    """The statement of the cell or script, outside any loop, during which the call was made."""
    stack = story.sites.user_stack(call) if call else []
    found = story.syntax.at(stack[-1]) if stack else None
    if found is None:
        return None
    tree, node = found
    loops = tree.loops(node)
    return tree, loops[-1] if loops else tree.statement(node)


def detach_edit(story: Story) -> Edit | None:
    return _detach_in_loop(story) or _detach_before_use(story) or _detach_where_made(story)


def _detach_in_loop(story: Story) -> Edit | None:
    """Detach a recurrent state at the end of the block that runs backward."""
    if not (story.handovers and story.backward_call):
        return None
    states = [story.loop_states(old, new) for old, new in story.handovers]
    for site in story.sites.user_stack(story.backward_call):
        found = story.syntax.at(site)
        if found is None:
            continue
        tree, backward = found[0], found[0].statement(found[1])
        loops = tree.loops(backward)
        here = [
            next((state for state in options if loops[0] in tree.ancestors(state.statement)), None)
            for options in (states if loops else ())
        ]
        if here and all(here):
            names = list(dict.fromkeys(name for state in here if state for name in state.names))
            lines = _detaching_lines(story, names)
            block = next(b for b in _blocks(tree.parents[backward]) if backward in b)
            leaves = isinstance(block[-1], ast.Break | ast.Continue | ast.Return)
            return edits.insert_after(tree, block[-1], lines) if lines and not leaves else None
    return None


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    return [getattr(node, part, []) for part in ("body", "orelse", "finalbody")]


def _detaching_lines(story: Story, names: list[str]) -> list[str]:
    old = {node for node, _ in story.handovers}
    ops = {node.call.op for node in old if node.call}
    if len(names) == 1 and ops <= {"lstm", "lstm_cell"}:
        return [f"{names[0]} = tuple(part.detach() for part in {names[0]})"]
    if len(old) > len(names):  # some name holds several tensors, in a form that is not known
        return []
    return [f"{name} = {name}.detach()" for name in names]


def _detach_before_use(story: Story) -> Edit | None:
    """Detach a global that an earlier stage left, before the statement that trains on it."""
    names = [old.variable or "" for old, _ in story.handovers]
    users = [_top_statement(story, new.call) for _, new in story.handovers if new]
    makers = [_top_statement(story, old.call) for old, _ in story.handovers]
    if not (users and users[0] and all(name.isidentifier() for name in names)):
        return None
    tree, statement = users[0]
    mentioned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if len(set(users)) > 1 or users[0] in makers or not mentioned.issuperset(names):
        return None
    if tree.function(statement) is not tree.root or users[0] != _top_statement(
        story, story.backward_call
    ):
        return None
    return edits.insert_before(
        tree, statement, [f"{n} = {n}.detach()" for n in dict.fromkeys(names)]
    )


def _detach_where_made(story: Story) -> Edit | None:
    """Detach a result that was made once, before the loop, and that only this loop has walked."""
    old = {node for node, _ in story.handovers}
    call = next(iter(old)).call if len(old) == 1 else None
    found = story.syntax.value_of(call)
    if not (call and found and len(call.results) == 1 and isinstance(found[1], ast.expr)):
        return None
    here = story.sites.of(story.backward_call)
    earlier = story.incident.backward.earlier if story.incident.backward else []
    others = (run for run in earlier if run.call.time > call.time)
    if any(story.sites.of(run.call) is not here for run in others):
        return None
    if _top_statement(story, call) == _top_statement(story, story.backward_call):
        return None
    tree, value = found[0], found[1]
    is_assigned = tree.assigned(value) and tree.function(value) is tree.root
    return (
        edits.replace(tree, [(value, f"{edits.operand(tree, value)}.detach()")])
        if is_assigned
        else None
    )
