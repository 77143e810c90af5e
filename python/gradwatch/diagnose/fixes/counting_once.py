"""Keeping the earlier backward from adding a gradient that the failing one is to add."""

import ast

from gradwatch.diagnose.evidence import recounts, schedule
from gradwatch.diagnose.evidence.schedule import Act
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.wording import code, listing

_COPIES = ("CloneBackward0", "ToCopyBackward0")


def cut_between_stages(story: Story) -> Fix:
    """The copy that the later stage was given becomes a leaf."""
    copy = known(only({one.node for one in recounts.handed_back(story)}))
    require(copy.name in _COPIES and copy.inputs == story.roots)
    # Another loss could be meant to go on through the copy.
    require(not schedule.of_kind(story.training.in_this_turn, Act.BACKWARD))
    require(syntax.is_direct(known(copy.call)))
    tree, made = known(story.syntax.of(copy.call))
    is_marked = getattr(tree.parents[made], "attr", None) == "requires_grad_"
    methods = "detach" if is_marked else "detach().requires_grad_"
    patch = edits.call_method(Patch(), tree, [as_kind(made, ast.expr)], methods)
    return offer(story, "cut_between_stages", patch)


def first_for_inputs_only(story: Story) -> Fix:
    """The earlier backward is there for the gradient of an input, as in adversarial training."""
    two, training = known(recounts.with_a_term(story)), story.training
    tree, call = retention.engine_call(story, story.turning_call)
    require(schedule.of_kind(training.steps, Act.STEP) and two.gradient_reads)
    require(not training.outdated)
    names: dict[str, None] = {}
    for read in two.gradient_reads:
        leaf, holder = known(recounts.tensor_of(read)).leaf, known(read.subject)
        require(leaf in training.reached and not training.is_in_an_optimizer(leaf))
        require(read.tree.function(read.node) is tree.function(call) and flow.path_of(holder))
        require(two.first.bindings.evaluate(holder) is read.bindings.evaluate(holder))
        names[tree.text(holder)] = None
    patch = retention.retain(story, Patch(), story.turning_call)
    edits.set_keyword(patch, tree, call, "inputs", f"[{', '.join(names)}]")
    return offer(story, "first_for_inputs", patch, inputs=listing([*map(code, names)]))
