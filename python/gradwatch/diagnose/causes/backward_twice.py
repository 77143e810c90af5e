"""Trying to backward through the graph a second time."""

import ast
from collections.abc import Iterable
from contextlib import suppress

from gradwatch.diagnose.causes.cause import Cause
from gradwatch.diagnose.causes.old_graph import dropped_detach, mixed_losses
from gradwatch.diagnose.evidence import penalties, recounts, rivals
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import (
    counting_once,
    gradient_penalty,
    keeping_graph,
    merging,
    retention,
    strategies,
)
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import first_of, when
from gradwatch.diagnose.source import edits
from gradwatch.diagnose.source.patch import Patch, UnsureError, as_kind, known, require
from gradwatch.trace.model import IncidentKind


class BackwardTwice(Cause):
    name = "backward_twice"

    def applies(self) -> bool:
        return self.story.kind is IncidentKind.FREED

    def headline_key(self) -> str:
        return "freed"

    def rewrites(self) -> Iterable[Rewrite]:
        story = self.story
        if self._is_freed_by_grad and not story.training.outdated:
            keys = ["create_graph", "retain_graph"] if _is_in_a_loss(story) else ["retain_graph"]
            return [first_of(_keep_for_grad(key), advice(key)) for key in keys]
        if story.is_freed_by_inner_pass:
            return [keeping_graph.in_inner_pass, advice("retain_first")]
        if recounts.handed_back(story):
            return [counting_once.cut_between_stages, advice("cut_between_stages")]
        if self._has_penalty:
            return [gradient_penalty.with_a_graph, advice("penalty_by_hand")]
        if rivals.owners(story):
            return [counting_once.each_for_its_own, advice("each_for_its_own"), _add_the_losses]
        return [
            counting_once.first_for_inputs_only,
            counting_once.drop_first,
            _add_the_losses,
            merging.backward_after_loop,
            keeping_graph.in_loop,
            when(lambda story: story.training.cut_off, keeping_graph.until_step),
            *strategies.FOR_AN_OLD_GRAPH,
            keeping_graph.until_step,
            keeping_graph.in_earlier_pass,
            *strategies.OLD_GRAPH_ADVICE,
        ]

    @property
    def _is_freed_by_grad(self) -> bool:
        """`autograd.grad` freed the graph, in this very step or for another row of a Jacobian."""
        story = self.story
        by_grad = story.turning_call is not None and story.turning_call.op == "grad"
        needed_by_grad = story.backward_call is not None and story.backward_call.op == "grad"
        return by_grad and (needed_by_grad or not story.is_repeated)

    @property
    def _has_penalty(self) -> bool:
        return not self.story.training.outdated and bool(penalties.reads_of_grad(self.story))

    def remarks(self) -> list[str]:
        return mixed_losses(self.story)

    def warnings(self) -> list[tuple[str, str]]:
        if recounts.handed_back(self.story):
            return [self.warning("retain_graph_twice")]
        if self._has_penalty:
            return [self.warning("retain_graph_penalty")]
        is_right = self._is_freed_by_grad or keeping_graph.only_takes_gradients(self.story)
        is_right = is_right or self.story.is_freed_by_inner_pass
        with suppress(UnsureError):
            keep = first_of(keeping_graph.until_step, keeping_graph.in_earlier_pass)
            is_right = is_right or bool(keep(self.story))
        hint = [] if is_right else [self.warning("retain_graph_hint")]
        return [*dropped_detach(self), *hint]


def _is_in_a_loss(story: Story) -> bool:
    """Whether the gradient that `autograd.grad` gave is to be trained through."""
    failed = story.incident.backward
    if failed and failed.run.call.op == "backward":
        # A loss that went on from the old graph with no new forward pass took that gradient in.
        goes_on = any(new for _, new in story.handovers) and not story.has_new_forward
        return goes_on or penalties.is_a_term(story, story.turning_call)
    # Gradients for weights mostly serve to balance losses, and are meant as constants.
    is_for_weights = failed and any(node.is_parameter for node in failed.inputs)
    if not is_for_weights and penalties.way_into_a_loss(story, story.turning_call):
        return True
    return bool(failed and failed.run.create_graph)


def _keep_for_grad(key: str) -> Rewrite:
    def rewrite(story: Story) -> Fix:
        tree, call = retention.engine_call(story, story.turning_call)
        patch = edits.set_keyword(Patch(), tree, call, key, "True")
        if edits.keyword(call, retention.RETAIN):
            edits.set_keyword(patch, tree, call, retention.RETAIN, "True")
        return offer(story, key, patch)

    return rewrite


def _is_arithmetic(loss: ast.expr) -> bool:
    return isinstance(loss, ast.BinOp | ast.UnaryOp)


def _add_the_losses(story: Story) -> Fix:
    """Two bare calls of backward that follow each other."""
    tree, first = retention.engine_call(story, story.turning_call)
    _, second = retention.engine_call(story, story.backward_call)
    statements = [as_kind(tree.parents.get(call), ast.Expr) for call in (first, second)]
    block = tree.block(statements[0])
    require(block[block.index(statements[0]) :][:2] == statements and not story.is_repeated)
    require(not any(call.args or call.keywords for call in (first, second)))
    require(not recounts.with_a_term(story))
    require(not known(recounts.two_passes(story)).gradient_reads)
    given = (as_kind(call.func, ast.Attribute).value for call in (first, second))
    losses = [tree.text(one) if _is_arithmetic(one) else edits.operand(tree, one) for one in given]
    patch = Patch().remove(tree, [statements[0]])
    patch.replace(tree, second, f"({' + '.join(losses)}).backward()")
    return offer(story, "one_backward", patch)
