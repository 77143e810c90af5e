"""The source of the custom Function that kept the tensor."""

import ast

from gradwatch.diagnose.evidence.story import Story
from gradwatch.diagnose.source import syntax
from gradwatch.diagnose.source.patch import known, only, require
from gradwatch.trace.sources import cell_files


def methods(story: Story) -> tuple[syntax.Tree, ast.FunctionDef, ast.FunctionDef]:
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


def saved_parameter(story: Story, forward: ast.FunctionDef) -> str:
    save = known(story.save)
    passed = zip(forward.args.args[1:], known(save.call).arguments, strict=False)
    return only([parameter.arg for parameter, address in passed if address == save.address])


def require_values_alone(story: Story, backward: ast.FunctionDef) -> None:
    """A copy made in `forward` has no graph for a second derivative, and a `.grad` of its own."""
    require(not known(story.incident.backward).run.create_graph)
    attributes = [node for node in ast.walk(backward) if isinstance(node, ast.Attribute)]
    grads = {syntax.last_name(node.value) for node in attributes if node.attr == "grad"}
    require(grads <= {"autograd", "nn"} and not any(map(syntax.is_store, attributes)))
