"""An in-place op on a leaf that requires grad, or on a view of one."""

import ast
from collections.abc import Iterable
from functools import partial

from gradwatch.diagnose.causes.refusal import RefusedWrite, put_under_no_grad, write_under_no_grad
from gradwatch.diagnose.evidence import leaves, readers
from gradwatch.diagnose.evidence.readers import Reader
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import out_of_place
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import when
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import is_after
from gradwatch.trace.model import BLANK_OPS, IncidentKind
from gradwatch.wording import code, say


class LeafWritten(RefusedWrite):
    name = "leaf_written"
    remedies = ("data_leaf",)
    advice_for_readers = "new_name"

    def applies(self) -> bool:
        return self.story.kind in (IncidentKind.LEAF, IncidentKind.LEAF_VIEW)

    def headline_key(self) -> str:
        return self.story.kind.value if self.story.write else "bare"

    def explanation(self) -> list[str]:
        text = super().explanation()
        words = self.story.words
        # In `w[0] = 1` the view has no name.
        if self._is_to_a_named_view and words["view"] != words["tensor"]:
            text.insert(1, say("explain.view_of_leaf", **words))
        return text

    @property
    def _is_to_a_named_view(self) -> bool:
        save = self.story.save
        return self.story.kind is IncidentKind.LEAF_VIEW and bool(save and save.chain)

    def awaiting(self) -> list[Reader]:
        """Other code that reads the leaf itself is taken to want it as it was."""
        return [one for one in self.readers if readers.is_left_for(self.story, one)]

    def rewrites(self) -> Iterable[Rewrite]:
        if not leaves.sets_a_weight(self.story):
            return super().rewrites()
        if _may_be_learned_through(self.story):
            plain_step = partial(put_under_no_grad, effect="no_grad_learns_nothing")
            return [advice("functional_update"), plain_step]
        if self.story.write and self.story.write.call.scope:
            return [partial(put_under_no_grad, effect="no_grad_average"), advice("new_name")]
        return [write_under_no_grad]

    def rewrites_of_own_write(self) -> Iterable[Rewrite]:
        # A copy of a view would leave the write out of the base, which may be used later.
        is_leaf_itself = self.story.kind is IncidentKind.LEAF or leaves.is_argument(self.story)
        is_part = leaves.has_second_name(self.story) or self._is_expanded
        is_part_alone = is_part and not self._is_whole_read_later()
        own = [out_of_place.to_new_tensor] if is_leaf_itself or is_part_alone else []
        constraint = when(leaves.constrains_a_weight, put_under_no_grad)
        return [_drop_requires_grad, *own, _copy_the_leaf, advice("new_name"), constraint]

    @property
    def _is_expanded(self) -> bool:
        """Its values are then not meant to reach the leaf, which has no room for them."""
        return any(call.op.startswith("expand") for call in known(self.story.save).chain)

    def _is_whole_read_later(self) -> bool:
        return any(one.activation is self.story.activations[0] for one in self.readers)


def _may_be_learned_through(story: Story) -> bool:
    """Under `no_grad`, a learned rate or a meta-learner would silently lose its gradient."""
    target = story.write.target if story.write else None
    is_arithmetic = target and target.same_out_of_place and target.from_other_shapes
    return bool(is_arithmetic) or leaves.passes_on_trained_values(story)


def _drop_requires_grad(story: Story) -> Fix:
    """A blank tensor that is filled with results gets its graph from them."""
    write = known(story.write)
    made, target = known(write.memory.origin), known(write.target)
    require(target.operands_need_grad and syntax.is_direct(made))
    # A gradient that is taken with respect to it needs the flag.
    require(not (target.through_a_gradient and target.from_itself))
    tree, node = known(story.syntax.of(made))
    call = as_kind(node, ast.Call)
    literals = (
        n.value for argument in call.args for n in ast.walk(argument) if isinstance(n, ast.Constant)
    )
    is_zero = made.op == "tensor" and not syntax.names_in(call.args[0]) and not any(literals)
    require((made.op in BLANK_OPS or is_zero) and not leaves.is_optimized(story))
    require(edits.is_true(edits.keyword(call, "requires_grad")))
    return offer(
        story, "drop_requires_grad", edits.drop_keyword(Patch(), tree, call, "requires_grad")
    )


def _copy_the_leaf(story: Story) -> Fix:
    """The forward pass goes on with a copy, from before the view is made."""
    write = known(story.write)
    view = known(next(iter(known(write.target).chain), None))
    require(syntax.is_direct(view) and not known(write.target).parameter)
    require(not leaves.is_optimized(story))
    tree, made = known(story.syntax.of(view))
    name = as_kind(
        known(next(iter(arguments_on(story.syntax, view, write.memory.address)), None)), ast.Name
    )
    statement, home = tree.statement(made), tree.function(made)
    bound = [
        n
        for n in ast.walk(home)
        if isinstance(n, ast.Assign) and tree.text(n.targets[0]) == name.id
    ]
    last = known(max(bound, key=syntax.start_of, default=None))
    value = last.value
    is_sure = len(bound) == 1 or not {statement, *tree.ancestors(made)}.isdisjoint(tree.below(last))
    require(isinstance(value, ast.Call) and is_after(statement, last) and is_sure)
    patch = edits.call_method(Patch(), tree, [value], "clone")
    return offer(story, "copy_leaf", patch, name=code(name.id))
