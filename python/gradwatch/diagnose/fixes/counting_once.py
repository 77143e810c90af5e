"""Keeping the earlier backward from adding a gradient that the failing one is to add."""

import ast

from gradwatch.diagnose.evidence import recounts, rivals, schedule
from gradwatch.diagnose.evidence.recounts import TwoPasses
from gradwatch.diagnose.evidence.schedule import Act, Event
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention, weights
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source import edits, syntax
from gradwatch.diagnose.source.patch import Patch, as_kind, known, only, require
from gradwatch.wording import code, listing

_COPIES = ("CloneBackward0", "ToCopyBackward0")


def cut_between_stages(story: Story) -> Fix:
    """The copy that the later stage was given becomes a leaf."""
    copy = known(only(recounts.handed_back(story)))
    require(copy.name in _COPIES and copy.inputs == story.roots)
    # Another loss could be meant to go on through the copy.
    require(not schedule.of_kind(story.training.in_this_turn, Act.BACKWARD))
    require(syntax.is_direct(known(copy.call)))
    tree, made = known(story.syntax.of(copy.call))
    # A helper may be given other tensors too, such as labels.
    given = syntax.own_parameters(tree.function(made))
    require(not any(getattr(part, "id", None) in given for part in _operands(made)))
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
    names = dict.fromkeys(_name_of_input(story, two, read) for read in two.gradient_reads)
    patch = retention.retain(story, Patch(), story.turning_call)
    edits.set_keyword(patch, tree, call, "inputs", f"[{', '.join(names)}]")
    return offer(story, "first_for_inputs", patch, inputs=listing([*map(code, names)]))


def each_for_its_own(story: Story) -> Fix:
    """Each of two losses goes to the weights of one optimizer."""
    here, training = story.activations[0], story.training
    require(known(recounts.adding_up(story)).here is here and training.can_be_limited)
    patch = retention.retain(story, Patch(), story.turning_call)
    calls = story.turning_call, story.backward_call
    for call, owned in zip(calls, known(rivals.owners(story)), strict=True):
        tree, node = retention.engine_call(story, call)
        require(tree.function(node) is here.home)
        edits.set_keyword(patch, tree, node, "inputs", weights.list_of(here, owned))
    return offer(story, "each_for_its_own", patch)


def drop_first(story: Story) -> Fix:
    """The earlier backward gives only what the failing one is to give again."""
    two, training = known(recounts.with_a_term(story)), story.training
    tree, call = retention.engine_call(story, story.turning_call)
    require(schedule.of_kind(training.steps, Act.STEP) and not training.outdated)
    require(two.are_beside and not known(story.incident.backward).run.has_inputs)
    # A network with an optimizer of its own, such as an adversary, learns from the first alone.
    require(sum(not owned.isdisjoint(training.reached) for owned in training.optimizers) == 1)
    require(not recounts.may_use_first_gradients(story, two))
    return offer(story, "drop_first", Patch().remove(tree, [tree.statement(call)]))


def _operands(copy: ast.AST) -> list[ast.expr]:
    call = as_kind(copy, ast.Call)
    return [as_kind(call.func, ast.Attribute).value, *call.args[:1]]


def _name_of_input(story: Story, two: TwoPasses, read: Event) -> str:
    """As the function that runs the earlier backward knows it."""
    tensor, training = known(recounts.tensor_of(read)), story.training
    require(tensor.leaf in training.reached or tensor.node in training.running)
    require(not training.is_in_an_optimizer(tensor.leaf))
    paths = (path for path, value in two.first.bindings.everything() if value is tensor)
    return "".join(known(next(paths, None)))
