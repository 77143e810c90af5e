"""What a user can do about a write that a library makes or times, without editing the library."""

from collections.abc import Iterator
from contextlib import suppress

from gradwatch.diagnose.evidence import libraries
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes.fix import Fix, offer
from gradwatch.diagnose.fixes.ranking import MOST_FIXES, first_of
from gradwatch.diagnose.picture.tables import short_path
from gradwatch.diagnose.source.patch import UnsureError, known, require
from gradwatch.trace.frames import library_frame
from gradwatch.trace.model import Call, Scope
from gradwatch.wording import code, say

_AFTER_THE_STEP = {
    "lightning": "on_train_batch_end",
    "pytorch_lightning": "on_train_batch_end",
    "transformers": "on_step_end",
}


def from_outside(story: Story, usual: list[Fix]) -> list[Fix]:
    """The usual advice takes every line for the user's to change, so it gives way. Edits stay."""
    found = []
    ways = first_of(_switch_module_off, _pass_a_copy, _return_a_copy, _copy_output, _copy_input)
    for rewrite in (ways, _use_a_later_hook, _report_upstream):
        with suppress(UnsureError):
            found.append(rewrite(story))
    if found and not any(fix.edits for fix in usual):
        return found
    return (usual + found)[:MOST_FIXES]


def _package(story: Story) -> str:
    return libraries.package_of(known(libraries.writing_line(story)))


def _overwriting_call(story: Story) -> Call:
    """Only there does a copy help: an update of the weights is meant to reach them."""
    require(libraries.writing_line(story) and story.saving_call)
    require(not (story.is_weight or story.is_related or story.passes_since_save))
    return known(story.write).call


def _scopes(call: Call | None) -> Iterator[Scope]:
    scope = call.scope if call else None
    while scope:
        yield scope
        scope = scope.parent


def _switch_module_off(story: Story) -> Fix:
    module = known(story.namer.inplace_module(_overwriting_call(story)))
    return offer(story, "outside_inplace", module=code(story.namer.module(module)))


def _pass_a_copy(story: Story) -> Fix:
    """The user's code made the tensor, and then called the library."""
    call, origin = _overwriting_call(story), known(known(story.save).memory.origin)
    require(not any(libraries.runs_within(made, call) for made in (origin, story.saving_call)))
    callee = code(known(story.namer.expression(call)))
    return offer(story, "outside_argument", callee=callee, package=code(_package(story)))


def _return_a_copy(story: Story) -> Fix:
    """The library called the user's function, which saved the tensor, and wrote to it later."""
    call = _overwriting_call(story)
    function, _ = known(libraries.callback_of(story, story.saving_call, call))
    origin, _ = known(libraries.callback_of(story, known(story.save).memory.origin, call))
    require(origin.is_beside(function))
    name, package = code(function.function), code(_package(story))
    return offer(story, "outside_return", function=name, package=package)


def _copy_output(story: Story) -> Fix:
    """One of `torch.nn`'s layers saved the result that it returned."""
    call, save = _overwriting_call(story), known(story.save)
    saving = known(save.call)
    scope = known(saving.scope)
    require(scope.module.builtin and scope.latest == saving.time and scope not in _scopes(call))
    require(list(saving.results) == [save.address])
    return offer(story, "outside_output_hook", module=code(story.namer.module(scope.module)))


def _copy_input(story: Story) -> Fix:
    """The tensor came into a module as an argument, and only one of the two events is inside."""
    call, address = _overwriting_call(story), known(story.save).address
    writing, saving = list(_scopes(call)), list(_scopes(story.saving_call))
    parting = (one for one in (*saving, *writing) if (one in saving) != (one in writing))
    scope = known(next((one for one in parting if address in one.arguments), None))
    index = scope.arguments.index(address)
    before = f"*args[:{index}], " if index else ""
    hook = f"lambda module, args: ({before}args[{index}].clone(), *args[{index + 1}:])"
    module, added = story.namer.module(scope.module), f"register_forward_pre_hook({hook})"
    return offer(story, "outside_input_hook", module=code(module), hook=code(added))


def _use_a_later_hook(story: Story) -> Fix:
    """The library runs the loop, and calls the user's writing code between forward and backward."""
    write, backward = known(story.write), known(story.backward_call)
    require(story.is_weight and story.is_write_seen and not story.passes_since_save)
    require(library_frame(backward))
    function, caller = known(libraries.callback_of(story, write.call, backward))
    forward = libraries.callback_of(story, story.saving_call, backward)
    require(not (forward and forward[0].is_beside(function)))
    package = libraries.package_of(caller)
    hook = _AFTER_THE_STEP.get(package)
    later = say("library.hook_named", hook=code(hook)) if hook else say("library.hook_unnamed")
    name = code(function.function)
    return offer(story, "outside_callback", function=name, package=code(package), later=later)


def _report_upstream(story: Story) -> Fix:
    """No line of the user's is nearer to the save, or to the write, than the one call."""
    site, write = known(libraries.writing_line(story)), known(story.write)
    saving = known(story.saving_call)
    require(library_frame(saving) and libraries.runs_within(saving, write.call))
    require(not libraries.callback_of(story, saving, write.call))
    require(not (story.is_weight and story.passes_since_save))  # the user may hold the old graph
    where = code(f"{short_path(site.source.filename)}:{site.line}")
    package, option = code(_package(story)), code(f"--own {_package(story)}")
    return offer(story, "outside_upstream", package=package, where=where, option=option)
