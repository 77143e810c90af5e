"""Putting the saved tensor out of the write's reach. All other code still sees the write."""

import ast
from dataclasses import replace

from gradwatch.diagnose.evidence import aliasing, kept_values, side_effects, starts
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import retention
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.source import constants, edits, syntax
from gradwatch.diagnose.source.arguments import arguments_on
from gradwatch.diagnose.source.patch import Patch, as_kind, known, require
from gradwatch.diagnose.source.syntax import Tree
from gradwatch.trace.model import Call, KeptAs, Save
from gradwatch.trace.sources import Site
from gradwatch.wording import code, listing, say, shorten


def copy_at_the_save(story: Story) -> Fix:
    save, call = known(story.save), known(story.saving_call)
    tree, expression = known(story.syntax.of(call))
    require(save.kept_as is not KeptAs.REREAD and not kept_values.list_of_one_tensor(story))
    if save.is_result:
        require(story.syntax.value_of(call) and len(call.results) == 1)
        inputs = arguments_on(story.syntax, call, save.memory.address)
        is_temporary = bool(inputs) and isinstance(inputs[0], ast.Call | ast.BinOp)
        require(save.memory.address not in call.arguments or is_temporary)
        require(not aliasing.passed_hooks(call))
        # The line may have several such calls, each with a result that was written.
        alike = (known(story.syntax.of(known(one.save).call))[1] for one in story.incident.also)
        key = "copy_result"
        copied = [as_kind(one, ast.expr) for one in dict.fromkeys((expression, *alike))]
    else:
        require(not _written_within(story, save, call))
        key, copied = "copy_when_saved", _saved_arguments(story)
    name = listing(list(dict.fromkeys(code(shorten(tree.text(node))) for node in copied)))
    reader = _line_that_sees_the_write(story)
    fix = offer(
        story, key, _cloning(tree, copied), keeps_result=True, effect="keeps_copy", name=name
    )
    caveat = say("effect.write_is_kept", reader=story.line_words(reader))
    return replace(fix, caveats=(caveat,)) if reader else fix


def _line_that_sees_the_write(story: Story) -> Site | None:
    """By another name, and so perhaps by mistake."""
    side_effect, own = side_effects.of(story), story.site_of_write(story.write)
    site = story.sites.of(side_effect.reader if side_effect else aliasing.any_other_reader(story))
    return None if site and own and (site.source, site.line) == (own.source, own.line) else site


def copy_the_argument(story: Story) -> Fix:
    tree, call, argument, reader, _ = known(side_effects.of(story))
    return offer(
        story,
        "copy_argument",
        edits.call_method(Patch(), tree, [argument], "clone"),
        callee=code(shorten(tree.text(call.func))),
        name=code(shorten(tree.text(argument))),
        reader=story.line_words(story.sites.of(reader)),
    )


def _cloning(tree: Tree, copied: list[ast.expr]) -> Patch:
    patch = Patch()
    for one in copied:
        if constant := constants.constant_in(tree, one):
            require(constant.value is None)
            if constants.may_be_left_out(tree, one):
                patch.surround(tree, one, f"None if {tree.text(one)} is None else ", "")
    return edits.call_method(patch, tree, copied, "clone")


def copy_the_start(story: Story) -> Fix:
    """The old graph came with a tensor that the last step was only meant to start from."""
    start, carriers = starts.behind_the_carriers(story), story.training.carriers
    require(all(starts.is_taken_for_a_copy(story, start, old.call) for old in carriers))
    patch = Patch()
    match start.uses():
        case [(tree, use)]:
            edits.call_method(patch, tree, [use], "clone")
            patch = retention.drop_needless(story, patch)
    return offer(story, "copy_start", patch, start=code(start.text))


def copy_or_detach_by_hand(story: Story) -> Fix:
    """Nothing shows whether it is a start or a state."""
    return offer(story, "start_or_state", start=code(starts.behind_the_carriers(story).text))


def _saved_arguments(story: Story) -> list[ast.expr]:
    """Each expression on the saving line that passed a spoiled tensor."""
    found: dict[ast.expr, None] = {}
    for incident in (story.incident, *story.incident.also):
        save = known(incident.save)
        arguments = arguments_on(story.syntax, known(save.call), save.address)
        arguments = arguments or _view_taken_in_call(story, save)
        require(arguments and not syntax.is_store(arguments[0]))
        found.update(dict.fromkeys(arguments))
    tree, _ = known(story.syntax.of(story.saving_call))
    # An in-place call that is copied as a whole would still have saved the tensor within it.
    require(not any(up in found for one in found for up in tree.ancestors(one)))
    return list(found)


def _view_taken_in_call(story: Story, save: Save) -> list[ast.expr]:
    """As `c[t]` is in `cell(x, (h[t], c[t]))`, where no position tells which argument it was."""
    tree, call = known(story.syntax.of(save.call))
    _, view = known(story.syntax.value_of(save.chain[-1] if save.chain else None))
    require(call in tree.ancestors(view))
    return [as_kind(view, ast.expr)]


def _written_within(story: Story, save: Save, call: Call) -> bool:
    """The expression that saved the tensor also writes it, and a copy would hide that write."""
    scopes, site = set(syntax.library_scopes(call)), story.sites.of(call)
    for write in (*story.incident.writes, *(save.memory.writes or ())):
        is_there = site in story.sites.user_stack(write.call)
        if write.call is call or is_there or scopes & set(syntax.library_scopes(write.call)):
            return True
    return False
