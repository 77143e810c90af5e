"""A custom Function kept a tensor as an attribute of `ctx`, which PyTorch does not check."""

import ast
from collections.abc import Iterable

from gradwatch.diagnose.causes.uncounted import Uncounted
from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.fixes import postponing, strategies
from gradwatch.diagnose.fixes.fix import Fix, Rewrite, advice, offer
from gradwatch.diagnose.fixes.ranking import first_of
from gradwatch.diagnose.source import edits, flow, syntax
from gradwatch.diagnose.source.patch import Patch, UnsureError, as_kind, known, only, require
from gradwatch.trace.model import KeptAs
from gradwatch.trace.sources import cell_files
from gradwatch.wording import code

_DISPLAYS = (ast.Tuple, ast.List, ast.Dict)


class KeptOnCtx(Uncounted):
    name = "kept_on_ctx"

    def applies(self) -> bool:
        return self.is_unchecked and self.story.kept_as is KeptAs.STASHED

    def rewrites(self) -> Iterable[Rewrite]:
        by_hand = advice("save_for_backward_by_hand")
        write = self.story.write
        if (
            write
            and write.call.in_backward
            and not syntax.passes_through(write.call, "checkpoint.py")
        ):
            # Its own backward may be the writer.
            return [advice("read_a_copy_by_hand") if self.story.is_update_by_backward else by_hand]
        return [first_of(_save_for_backward, _keep_a_copy), *strategies.for_an_overwrite(by_hand)]


def _save_for_backward(story: Story) -> Fix:
    """That alone would only bring up PyTorch's error, so the write is mended with it."""
    tree, forward, backward = _methods(story)
    attribute = known(story.save).slot.removeprefix("ctx.")
    kept, needed = ((method.args.args[0].arg, f".{attribute}") for method in (forward, backward))
    stores = [n for n in ast.walk(forward) if flow.path_of(n) == kept]
    statement = as_kind(tree.parents[only(stores)], ast.Assign)
    reads = [n for n in ast.walk(backward) if flow.path_of(n) == needed]
    calls = (n for n in ast.walk(forward) if isinstance(n, ast.Attribute))
    require(statement in forward.body and all(n.attr != "save_for_backward" for n in calls))
    require(reads and not any(map(syntax.is_store, reads)) and attribute.isidentifier())

    require(
        isinstance(statement.value, ast.Name)
        and not any(map(_is_taken_apart, (tree.parents[r] for r in reads)))
    )

    saved = edits.operand(tree, statement.value)
    try:
        patch = first_of(*strategies.SURE_AT_THE_WRITE, postponing.write_after_backward)(
            story
        ).patch
    except UnsureError:
        _require_values_alone(story, backward)
        patch, saved = Patch(), f"{saved}.clone()"
    patch.replace(tree, statement, f"{kept[0]}.save_for_backward({saved})")
    first = next(s for s in backward.body if any(n in reads for n in ast.walk(s)))
    match first:
        case ast.Assign([ast.Name(name)], value) if reads == [value]:
            patch.replace(tree, first, f"({name},) = {needed[0]}.saved_tensors")
        case _:
            name = attribute if attribute not in syntax.names_in(backward) else f"saved_{attribute}"
            patch.insert_before(tree, first, [f"({name},) = {needed[0]}.saved_tensors"])
            for read in reads:
                patch.replace(tree, as_kind(read, ast.expr), name)
    return offer(story, "save_for_backward", patch, keeps_result=True)


def _require_values_alone(story: Story, backward: ast.FunctionDef) -> None:
    """A copy made in `forward` has no graph for a second derivative, and a `.grad` of its own."""
    require(not known(story.incident.backward).run.create_graph)
    attributes = [node for node in ast.walk(backward) if isinstance(node, ast.Attribute)]
    grads = {syntax.last_name(node.value) for node in attributes if node.attr == "grad"}
    require(grads <= {"autograd", "nn"} and not any(map(syntax.is_store, attributes)))


def _is_taken_apart(use: ast.AST) -> bool:
    """Then it may be a collection of tensors."""
    is_unpacked = isinstance(use, ast.Assign) and isinstance(use.targets[0], ast.Tuple)
    return is_unpacked or isinstance(use, ast.Subscript | ast.For | ast.Starred)


def _keep_a_copy(story: Story) -> Fix:
    """For an argument of `forward` that goes into a collection on `ctx`."""
    (tree, forward, backward), save = _methods(story), known(story.save)
    _require_values_alone(story, backward)
    context, *parameters = (parameter.arg for parameter in forward.args.args)
    passed = zip(parameters, known(save.call).arguments, strict=False)
    name = only([parameter for parameter, address in passed if address == save.address])
    stores = (n for n in forward.body if isinstance(n, ast.Assign))
    values = [
        n.value for n in stores if flow.is_within(flow.holder_of(n.targets[0]) or (), [(context,)])
    ]
    held = (
        n for value in values for n in ast.iter_child_nodes(value) if isinstance(value, _DISPLAYS)
    )
    kept = only([n for n in held if isinstance(n, ast.Name) and n.id == name])
    patch = edits.call_method(Patch(), tree, [kept], "clone")
    return offer(
        story, "copy_when_saved", patch, keeps_result=True, effect="keeps_copy", name=code(name)
    )


def _methods(story: Story) -> tuple[syntax.Tree, ast.FunctionDef, ast.FunctionDef]:
    """The `forward` and `backward` of the Function, if its class stands where it is used."""
    name = known(story.saving_call).op.removesuffix(".apply")
    trees = [
        known(story.syntax.of(story.saving_call))[0],
        *map(story.syntax.tree_of, cell_files()[::-1]),
    ]
    classes = ((t, n) for t in trees for n in t.root.body if isinstance(n, ast.ClassDef))
    tree, found = known(next(((t, n) for t, n in classes if n.name == name), None))
    methods = {n.name: n for n in found.body if isinstance(n, ast.FunctionDef) and n.args.args}
    return tree, known(methods.get("forward")), known(methods.get("backward"))
