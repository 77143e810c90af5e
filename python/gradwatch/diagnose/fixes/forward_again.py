"""Scoring again after the step, and keeping an earlier loss out of a graph that is not its own."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from gradwatch.diagnose.evidence import losses, references, rivals, schedule
from gradwatch.diagnose.evidence.activations import Activation, Statement
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.evidence.training import weights_under
from gradwatch.diagnose.evidence.values import nodes_in
from gradwatch.diagnose.fixes import detaching, retention
from gradwatch.diagnose.fixes.fix import Fix, label, offer
from gradwatch.diagnose.fixes.ranking import in_some_function
from gradwatch.diagnose.fixes.repeating import (
    Repetition,
    repetition,
    statements_of,
)
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.patch import Patch, UnsureError, as_kind, known, require
from gradwatch.trace.model import IncidentKind, Node
from gradwatch.wording import code, listing


@in_some_function
def score_again(story: Story, activation: Activation) -> Fix:
    training = story.training
    is_in_loop = story.is_repeated and story.kind is IncidentKind.FREED
    rebuilt = training.to_renew if is_in_loop else training.outdated
    more = _soon_outdated(story, activation) - rebuilt
    require(not references.have_new_twins(story, more))
    rebuilt = (rebuilt | more) - training.snapshots
    require(not (story.is_repeated and training.repeats_within(activation)))
    again = repetition(story, activation, statements_of(activation, rebuilt))
    require(again.update not in again.statements)  # the write would come along
    # A loop that steps, with the new forward pass outside it, would fail in its second turn.
    for loop in activation.loops:
        stepped = (event for event in activation.events_inside(loop) if event.is_step)
        is_spoiled = any(event.may_touch(weights_under(rebuilt)) for event in stepped)
        require(again.is_inside(loop) or not is_spoiled)
    old = (node for node in training.running if story.is_old(node) and not node.leaf)
    kept = {node for node in old if activation.statement_of(node.call) not in again.statements}
    require(not any(map(training.is_stale, kept)))
    shared = {node for node in kept if node.last_pass or again.loop}
    patch, names = Patch(), list[str]()
    if any(node.saves or training.is_freed(node) for node in shared):
        with suppress(UnsureError):
            require(not again.loop)
            patch, names = _spare(story, activation, kept, again)
            shared = set()
    patch = retention.retain_freed(story, again.apply(patch), shared)
    if all(map(again.is_inside, activation.loops)):
        patch = retention.drop_needless(story, patch, shared)
    is_moved = len(again.moved) == len(again.statements)
    return offer(
        story,
        "recompute" if again.loop else "forward_later" if is_moved else "forward_again",
        patch,
        effect="forward_again_spared" if names else None,
        spared=listing(list(map(code, names))),
        update=label(story, again.update),
        results=story.results_among(rebuilt),
    )


def _soon_outdated(story: Story, activation: Activation) -> set[Node]:
    """Old results that a loop around the backward would use again, once it has stepped them."""
    found: set[Node] = set()
    for loop in activation.loops:
        stepped = schedule.weights_in(e for e in activation.events_inside(loop) if e.is_step)
        leaves = (node for node in story.training.running if node.leaf in (stepped or ()))
        made = {node: activation.statement_of(node.call) for node in story.leading_to(leaves)}
        found |= {n for n, at in made.items() if at and not (n.leaf or at.is_inside(loop))}
    return found


@in_some_function
def spare_from_earlier_loss(story: Story, activation: Activation) -> Fix:
    """The earlier backward freed a graph that it had no use for."""
    training = story.training
    require(not training.outdated)
    patch, names = _spare(story, activation, set(filter(story.is_old, training.doomed)), None)
    return offer(story, "detach_earlier", patch, carriers=listing(list(map(code, names))))


def _spare(
    story: Story, activation: Activation, kept: set[Node], again: Repetition | None
) -> tuple[Patch, list[str]]:
    """Detach the kept graph in the earlier losses, none of which may be meant to train it."""
    training, patch, names = story.training, Patch(), list[str]()
    require(not _reads_their_grad(activation, kept))
    behind = weights_under(kept)
    own = set(activation.feeding_running) - set(again.statements if again else ())
    earlier = {known(activation.statement_of(run.call)) for run in story.passes_since_save}
    handed_on = losses.feeding_callers(story, activation)
    for statement in earlier:
        require(statement.index < activation.running.index and statement.tree is activation.tree)
        for backward in schedule.of_kind(statement.events, Act.BACKWARD, Act.GRAD):
            later = training.events_after(activation, statement, backward)
            trained = schedule.weights_in(schedule.next_steps(later))
            require(backward.act is Act.BACKWARD and trained and trained.isdisjoint(behind))
            is_rival = rivals.is_judged_by(training, backward, known(trained))
            require(is_rival or not training.uses_grads(later, behind))
        for part in activation.feeding(statement):
            if part not in own:
                require(part is statement or not losses.passes_in(part))
                for place, reference in _uses(activation, part, kept):
                    require(part not in handed_on)
                    require(_serves_earlier_losses_only(activation, part, earlier, again))
                    detaching.detach(patch, place, [reference])
                    names.append(place.tree.text(reference))
            else:  # the graph must not have passed through a variable that has moved on
                require(_is_visible(activation, part, statement))
    require(names)
    return patch, list(dict.fromkeys(names))


def _reads_their_grad(activation: Activation, nodes: set[Node]) -> bool:
    """As after `retain_grad()`, when one network hands its gradient on to another."""
    parts = (part for statement in activation.statements for part in statement.walk())
    owners = (one.value for one in parts if isinstance(one, ast.Attribute) and one.attr == "grad")
    return any(nodes_in(activation.bindings.evaluate(owner)) & nodes for owner in owners)


def _serves_earlier_losses_only(
    activation: Activation, part: Statement, earlier: set[Statement], again: Repetition | None
) -> bool:
    """Any other loss that uses its result, in another branch perhaps, gets the repeated one."""
    others = (s for s in activation.statements if losses.passes_in(s) and s not in earlier)
    users = (s for s in others if s is not activation.running and part in activation.feeding(s))
    return all(
        again and part in again.statements and all(map(again.is_before, again.readers_for(user)))
        for user in users
    )


def _is_visible(activation: Activation, part: Statement, reader: Statement) -> bool:
    later = activation.statements[reader.index : activation.running.index]
    return not any(flow.overlap(s.access.changes, part.access.binds) for s in later)


def _uses(
    activation: Activation, statement: Statement, kept: set[Node]
) -> Iterator[tuple[Statement, ast.expr]]:
    """Each way by which the statement reaches the kept graph, also in a method that it calls."""
    found = [reference for reference, _ in detaching.mentions(statement, kept)]
    yield from ((statement, reference) for reference in found)
    written = flow.access(statement.parts).reads
    for reference, value in statement.references():
        is_whole = not isinstance(statement.tree.parents[reference], ast.Attribute | ast.Subscript)
        require(reference in found or not (is_whole and nodes_in(value) & kept))
    hidden = [
        p
        for p in statement.access.reads - written
        if nodes_in(activation.bindings.nearest(p)) & kept
    ]
    if hidden:
        yield from _uses_in_method(statement, kept)


def _uses_in_method(statement: Statement, kept: set[Node]) -> Iterator[tuple[Statement, ast.expr]]:
    """Only the method that runs the earlier backward is that loss's own."""
    backward: Event = known(next(iter(schedule.of_kind(statement.events, Act.BACKWARD)), None))
    method = backward.tree.function(backward.node)
    require(
        isinstance(method, ast.FunctionDef)
        and method is not statement.tree.function(statement.node)
    )
    body = (
        Statement(backward.tree, node, 0, backward.bindings, False)
        for node in as_kind(method, ast.FunctionDef).body
    )
    found = [(part, reference) for part in body for reference, _ in detaching.mentions(part, kept)]
    require(found)
    yield from found
