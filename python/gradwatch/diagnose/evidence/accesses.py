"""What code reads and changes, with all that the user's functions and layers in it do."""

import ast
from collections.abc import Mapping
from functools import partial

from gradwatch.diagnose.evidence.bindings import Bindings
from gradwatch.diagnose.evidence.values import descendants, has_role
from gradwatch.diagnose.source import flow
from gradwatch.diagnose.source.flow import Access, Path
from gradwatch.diagnose.source.syntax import is_store
from gradwatch.trace.variables import Instance, Role, Value


def of(bindings: Bindings, *nodes: ast.AST) -> Access:
    found = flow.access(nodes, partial(_within_call, bindings))
    for paths in (found.reads, found.binds, found.changes):
        paths |= {_behind_property(bindings, path) for path in paths}
    return found


def _within_call(bindings: Bindings, call: ast.Call) -> Access | None:
    root = bindings.evaluate(ast.Name((flow.holder_of(call.func) or ("",))[0]))
    if isinstance(root, Instance) and root.name.partition(".")[0] == "torch":
        return Access()  # `nn.utils.clip_grad_norm_` is no method that changes `nn.utils`
    if has_role(bindings.evaluate(getattr(call.func, "value", None)), Role.SCALER):
        return Access()  # its `update` is not a dict's, and leaves every loss as it is
    called, caller = bindings.evaluate(call.func), bindings.copy()
    is_model = has_role(called, Role.MODULE) and called not in bindings.covered
    layers = [*descendants([(flow.holder_of(call.func) or (), called)])] if is_model else []
    caller.covered = bindings.covered | {layer for _, layer in layers}
    found = Access()
    if callee := caller.callee(call):
        given = {name: flow.holder_of(value) for name, value in callee.passed.items()}
        found = _seen_from(given, callee.definition, callee.bindings)
    for path, layer in layers:  # whichever of them run, they may keep state
        found.then(_within_forward(caller, path, layer), is_certain=False)
    return found if callee or layers else None


def _within_forward(bindings: Bindings, path: Path, layer: Value) -> Access:
    forward = layer.attributes.get("forward") if isinstance(layer, Instance) else None
    if (method := bindings.method(layer, forward)) is None:
        return Access()
    own = method.definition.args.args[0].arg
    return _seen_from({own: path}, method.definition, method.bindings)


def _behind_property(bindings: Bindings, path: Path) -> Path:
    """`cell._state[0]` for `cell.state[0]`, if the property `state` returns `self._state`."""
    value = bindings.evaluate(ast.Name(path[0])) if path else None
    for at, part in enumerate(path[1:], 1):
        if getter := bindings.getter(value, part[1:]):
            own, *inner = (getter.result and flow.path_of(getter.result)) or ("",)
            is_own = own == getter.definition.args.args[0].arg
            return (*path[:at], *inner, *path[at + 1 :]) if is_own else path
        value = bindings.at(path[: at + 1]) if value else None
    return path


def _seen_from(
    given: Mapping[str, Path | None], definition: ast.FunctionDef, inner: Bindings
) -> Access:
    """A function's access in its caller's terms: to what it was given, and to outer variables."""
    for loop in (node for node in ast.walk(definition) if isinstance(node, ast.For)):
        inner.bind(loop.target, next(iter(inner.elements(loop.iter) or ()), None))
    rebound = {n.id for n in ast.walk(definition) if isinstance(n, ast.Name) and is_store(n)}
    kept = {name: path for name, path in given.items() if path and name not in rebound}

    def outward(paths: set[Path]) -> set[Path]:
        within = {(*kept[path[0]], *path[1:]) for path in paths if path and path[0] in kept}
        return within | {path for path in paths if path and path[0] not in inner.own}

    found = of(inner, *definition.body)
    return Access(outward(found.reads), outward(found.binds), outward(found.changes))
