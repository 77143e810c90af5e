"""Fixes for a graph that is carried from one step, stage or cell into the next."""

import ast
import re
from collections.abc import Iterable, Iterator

from gradwatch.diagnose.carriers import collected_in, is_appended, loop_states
from gradwatch.diagnose.causes import feeds_another_model
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.edits import Edit
from gradwatch.diagnose.source.syntax import Tree, is_store, names_in
from gradwatch.diagnose.story import Story
from gradwatch.trace import graphs
from gradwatch.trace.model import Call, Module, Node, Trouble


def can_detach(story: Story) -> bool:
    """Whether the loss still trains something once the old graph is cut off."""
    new = [node for node in story.graph if not story.is_old(node)]
    leaves = [source.leaf for node in new for source in node.inputs if source.leaf]
    return any(leaf.parameter or leaf.writes for leaf in leaves)


def is_collected(story: Story) -> bool:
    """The old graph comes from a running sum, or a list of terms, that was never started anew."""
    made = [old for old, new in story.handovers if new]
    return (
        bool(made)
        and all(collected_in(story, old) for old in made)
        and not feeds_another_model(story)
    )


def is_updated_next(story: Story) -> bool:
    """The optimizer or helper that made the write is named again right after this backward."""
    writing = story.write.call if story.write else None
    match story.syntax.at(story.sites.beside(writing, story.backward_site)):
        case tree, ast.Call(callee):
            name = re.escape(tree.text(callee).removesuffix(".step"))
            return re.search(rf"\b{name}\b(?!\.zero_grad)", story.text_after_backward) is not None
    return False


def has_new_term(story: Story) -> bool:
    """A line that made an old term has run again for this loss."""
    lines = {story.sites.of(old.call) for old, _ in story.handovers}
    return any(story.sites.of(node.call) in lines for node in story.graph if not story.is_old(node))


def is_taken_one_by_one(story: Story) -> bool:
    """The loss is one item of a list that was filled before the first step."""
    users = (new.inputs if new else [old] for old, new in story.handovers)
    items = {node for inputs in users for node in inputs if not node.leaf and story.is_old(node)}
    return (
        len(items) == 1 and is_appended(story, items.pop()) and story.trouble is not Trouble.FREED
    )


def step_came_between(story: Story) -> bool:
    step = story.incident.backward.last_step if story.incident.backward else None
    return step is not None and step.time > story.turning_point


def was_trained_between(story: Story) -> bool:
    """Some weight behind the old result was updated after the earlier backward."""
    return any(call.time > story.turning_point for call in _updates_behind(story))


def _updates_behind(story: Story) -> Iterator[Call]:
    behind = graphs.reachable(old for old, _ in story.handovers)
    return filter(None, (story.last_update(node.leaf) for node in behind if node.leaf))


def is_old_output(story: Story) -> bool:
    """The old part of the graph came from a module that the new part calls again."""
    old = graphs.reachable(node for node, _ in story.handovers)
    return not _weighted_modules(old).isdisjoint(
        _weighted_modules(node for node in story.graph if not story.is_old(node))
    )


def _weighted_modules(nodes: Iterable[Node]) -> set[Module]:
    weighted = (node.call for node in nodes if any(source.leaf for source in node.inputs))
    return {call.scope.module for call in weighted if call and call.scope}


def is_still_trained(story: Story) -> bool:
    """The weights behind a result made once are updated by the very loop that reuses it."""
    loop = _top_statement(story, story.backward_call)
    old = [node for node, _ in story.handovers]
    if loop is None or any(_is_made_each_step(story, node.call) for node in old):
        return False
    return any(_top_statement(story, call) == loop for call in _updates_behind(story))


def _is_made_each_step(story: Story, call: Call | None) -> bool:
    """It was made within the innermost loop around the backward."""
    if not (call and story.backward_call):
        return False
    places = filter(None, map(story.syntax.at, story.sites.user_stack(story.backward_call)))
    loop = next((loops[0] for tree, node in places if (loops := tree.loops(node))), None)
    made = filter(None, map(story.syntax.at, story.sites.user_stack(call)))
    return loop is not None and any(loop in tree.ancestors(node) for tree, node in made)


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
    states = [loop_states(story, old, new) for old, new in story.handovers]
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
            pairs = zip(story.handovers, here, strict=True)
            lines = {
                _detaching_line(story, old.call, new.call, state.statement, names)
                for (old, new), state in pairs
                if old.call and new and new.call and state
            }
            if None in lines or not lines or hasattr(backward, "body"):
                return None
            return edits.insert_after(tree, backward, sorted(filter(None, lines)))
    return None


def _detaching_line(
    story: Story, made: Call, used: Call, state: ast.Assign, names: list[str]
) -> str | None:
    """None unless the way in which the state was used shows its type."""
    found = story.syntax.of(used)
    if found is None:
        return None
    tree, user = found
    tensors = (a for address in made.results for a in story.syntax.arguments_on(used, address))
    passed, is_pair = next(tensors, None), False
    if passed is None and used.op in ("lstm", "lstm_cell") and isinstance(user, ast.Call):
        passed, is_pair = next(iter(user.args[1:]), None), True
    if isinstance(passed, ast.Tuple):
        parts = [text for text in map(tree.text, passed.elts) if not text.endswith(".detach()")]
        line = f"{', '.join(parts)} = {', '.join(f'{part}.detach()' for part in parts)}"
        return line if tree.statement(user) is state and set() < set(parts) <= set(names) else None
    name = _state_name(story, used, passed, state, names) if passed else None
    if name is None:
        return None
    return (
        f"{name} = tuple(part.detach() for part in {name})"
        if is_pair
        else f"{name} = {name}.detach()"
    )


def _state_name(
    story: Story, used: Call, passed: ast.expr, state: ast.Assign, names: list[str]
) -> str | None:
    """The loop's name for what was passed: the same name, or an argument handed straight on."""
    frames = list(filter(None, map(story.syntax.at, story.sites.user_stack(used))))
    tree = frames[0][0]
    home = tree.function(passed)
    if home is tree.function(state) and state in tree.parents:
        return tree.text(passed) if tree.text(passed) in names else None
    called_by_loop = len(frames) > 1 and frames[1][0].statement(frames[1][1]) is state
    if not (called_by_loop and isinstance(passed, ast.Name) and len(names) == 1):
        return None
    is_parameter = any(isinstance(n, ast.arg) and n.arg == passed.id for n in ast.walk(home))
    stores = (n for n in ast.walk(home) if isinstance(n, ast.Name) and is_store(n))
    is_rebound = any(n.id == passed.id and n.lineno < tree.statement(passed).lineno for n in stores)
    arguments = getattr(frames[1][1], "args", ())
    is_whole = any(frames[1][0].text(argument) == names[0] for argument in arguments)
    return names[0] if is_parameter and is_whole and not is_rebound else None


def _detach_before_use(story: Story) -> Edit | None:
    """Detach a global that an earlier stage left, before the statement that trains on it."""
    names = [old.variable or "" for old, _ in story.handovers]
    users = [_top_statement(story, new.call) for _, new in story.handovers if new]
    makers = [_top_statement(story, old.call) for old, _ in story.handovers]
    if not (users and users[0] and all(name.isidentifier() for name in names)):
        return None
    tree, statement = users[0]
    mentioned = names_in(statement)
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
    here = story.backward_site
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
