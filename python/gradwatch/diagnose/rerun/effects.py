"""What the top-level statements of a cell or module do to its global names, going by their text."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from gradwatch.diagnose.source.edits import is_true, keyword
from gradwatch.diagnose.source.syntax import called_name, parameters_in

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_STORING_METHODS = ("append", "extend", "insert", "add_module", "register_")
_OPTIMIZING = re.compile(r"optim\.|scheduler\.|LR\(|parameters\(")
_SURGERY = re.compile(r"nn\.utils\.|prune\.|parametriz|(weight|spectral)_norm")
_GRAPHLESS_CALLS = ("item", "tolist", "numpy", "detach", "float", "int")


class Kind(Enum):
    IMPORT = auto()
    DEFINITION = auto()
    CONSTANT = auto()
    OTHER = auto()
    """What it binds is a new object at each run."""


@dataclass
class Effects:
    """What some code does to global names when it runs."""

    reads: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    """It may change their objects, as `opt.step()` and `net.load_state_dict(…)` do."""
    spoils: set[str] = field(default_factory=set)
    """It leaves something in their objects that a second run would meet, such as an old graph."""
    passes: dict[str, set[str]] = field(default_factory=dict)
    """What it hands to each function that it calls, or to the methods of each object."""
    changes_locals: bool = False
    """It changes objects that it may have been given."""


@dataclass(eq=False)
class TopStatement:
    kind: Kind
    text: str
    """Without comments or layout, to tell whether an edit changed it."""
    binds: set[str]
    effects: Effects = field(default_factory=Effects)
    when_called: Effects = field(default_factory=Effects)
    """Of a function's body, or of making an instance of a class."""
    when_used: Effects = field(default_factory=Effects)
    """Of a function's body, or of all the methods of a class."""
    keeps_state: bool = False
    """A class whose methods hand something on to their next call, on `self`."""
    makes_an_optimizer: bool = False
    """Or a schedule."""
    module: str = ""
    member: str | None = None
    """What it imports from `module`, if not the module itself."""


def statements(nodes: Iterable[ast.AST]) -> Iterator[TopStatement]:
    for node in _flattened(nodes):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _imports(node)
        else:
            yield _definition(node) if isinstance(node, _DEFINITIONS) else _simple(node)


def _flattened(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The simple statements in order, as though every branch ran and every loop ran once."""
    for node in nodes:
        has_block = isinstance(getattr(node, "body", getattr(node, "cases", None)), list)
        if isinstance(node, ast.For | ast.AsyncFor):
            yield ast.Tuple([node.target, node.iter], ast.Load())
            yield from _flattened(node.body + node.orelse)
        elif has_block and not isinstance(node, _DEFINITIONS):
            yield from _flattened(ast.iter_child_nodes(node))
        else:
            yield node


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[TopStatement]:
    for alias in node.names:
        binds = {alias.asname or alias.name.partition(".")[0]}
        statement = TopStatement(Kind.IMPORT, ast.dump(node), binds, module=alias.name)
        if isinstance(node, ast.ImportFrom):
            statement.module, statement.member = "." * node.level + (node.module or ""), alias.name
        yield statement


def _simple(node: ast.AST) -> TopStatement:
    private = _private_names(node)
    binds = _names(node, ast.Store) - private
    is_constant = isinstance(node, ast.Assign | ast.AnnAssign) and not any(
        isinstance(part, ast.Call | ast.List | ast.Dict | ast.Set | ast.comprehension)
        for part in ast.walk(node)
    )
    effects = _effects(node, private)
    kind = Kind.CONSTANT if is_constant and not effects.reads else Kind.OTHER
    found = TopStatement(kind, ast.dump(node), binds, effects)
    if isinstance(node, ast.Assign) and called_name(node.value)[:1].isupper():
        found.makes_an_optimizer = bool(_OPTIMIZING.search(ast.unparse(node.value)))
    return found


def _definition(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> TopStatement:
    header: list[ast.AST] = [*node.decorator_list]
    if isinstance(node, ast.ClassDef):
        methods = [part for part in node.body if isinstance(part, _FUNCTIONS)]
        header += [*node.bases, *node.keywords, *(p for p in node.body if p not in methods)]
        called = _constructing(methods)
    else:
        methods = called = [node]
    header += [method.args for method in methods]
    effects = Effects(reads={name for part in header for name in _names(part, ast.Load)})
    # As `@add_to_class(Net)` does.
    given = (one for call in node.decorator_list for one in getattr(call, "args", ()))
    effects.changes = {name for one in given for name in _root(one)}
    bodies = _of_bodies(called), _of_bodies(methods)
    keeps_state = any(_keeps_state(method) for method in methods if method not in called)
    return TopStatement(Kind.DEFINITION, ast.dump(node), {node.name}, effects, *bodies, keeps_state)


def _keeps_state(method: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether it stores into its instance, or sets an attribute there after reading it."""
    instance = {argument.arg for argument in method.args.args[:1]}
    read: set[str] = set()
    for statement in _flattened(method.body):
        nodes = list(ast.walk(statement))
        own = [n for n in nodes if isinstance(n, ast.Attribute) and _root(n) & instance]
        adds = isinstance(statement, ast.AugAssign) and not isinstance(
            statement.value, ast.Constant
        )
        read |= {node.attr for node in own if adds or isinstance(node.ctx, ast.Load)}
        if any(isinstance(node.ctx, ast.Store) and node.attr in read for node in own):
            return True
        if any(isinstance(node, ast.Call) and _spoiled_by(node) & instance for node in nodes):
            return True
    return False


def _constructing(
    methods: list[ast.FunctionDef | ast.AsyncFunctionDef],
) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    """The methods that may run before there is an instance to keep."""
    found = [one for one in methods if one.name in _CONSTRUCTORS or one.decorator_list]
    for method in found:
        named = {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute)}
        found += [one for one in methods if one.name in named and one not in found]
    return found


def _of_bodies(functions: Iterable[ast.AST]) -> Effects:
    total = Effects()
    for function in functions:
        declared = {n for at in ast.walk(function) if isinstance(at, ast.Global) for n in at.names}
        stored = _names(function, ast.Store)
        effects = _effects(function, (stored | _private_names(function)) - declared)
        total.reads |= effects.reads
        total.changes |= effects.changes
        total.spoils |= effects.spoils | (declared & stored)
        total.changes_locals |= effects.changes_locals
    return total


def _effects(tree: ast.AST, local: set[str]) -> Effects:
    reads, calls = _names(tree, ast.Load), set()
    changes: set[str] = set()
    spoils: set[str] = set()
    passes: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.AugAssign(target=target):
                reads |= _root(target)
                spoils |= _root(target)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                spoils |= _root(node)
            case ast.Expr(ast.Call(ast.Attribute(receiver))):
                changes |= _root(receiver)  # with its result unused, what else would it be for?
            case ast.Call(function, arguments, keywords):
                values = (*arguments, *(keyword.value for keyword in keywords))
                given = {name for value in values for name in _root(value)}
                for name in _root(function):
                    passes.setdefault(name, set()).update(given - local)
                if isinstance(function, ast.Name):
                    calls.add(function.id)
                spoils |= _spoiled_by(node) | (_consumed_by(node) - local)
                changes |= _changed_by(node)
                if called_name(node) == "backward":  # it fills the `.grad` of what it came from
                    changes |= _names(function, ast.Load)
    changes |= spoils
    return Effects(
        reads - local, calls - local, changes - local, spoils - local, passes, bool(changes & local)
    )


def _changed_by(call: ast.Call) -> set[str]:
    """Those that also return something, or that are given the model."""
    if called_name(call).startswith(("load_state", "fit", "train")):
        return _root(call.func)
    is_surgery = call.args and _SURGERY.search(ast.unparse(call.func))
    return _root(call.args[0]) if is_surgery else set()


def _spoiled_by(call: ast.Call) -> set[str]:
    name = called_name(call)
    if name.endswith("_") and not name.endswith("__"):
        # `x.mul_(2)`, or `nn.init.zeros_(x)`
        is_function = isinstance(call.func, ast.Name) or "init" in ast.unparse(call.func).split(".")
        return _root(call.args[0] if is_function and call.args else call.func)
    stores = name.startswith(_STORING_METHODS) and not all(
        isinstance(value, ast.Call) and called_name(value) in _GRAPHLESS_CALLS
        for value in call.args
    )
    return _root(call.func) if stores or name == "backward" else set()


def _consumed_by(call: ast.Call) -> set[str]:
    """A second run would not find there what this takes out."""
    takes = called_name(call) == "pop" and len(call.args) < 2
    return _root(call.func) if takes or is_true(keyword(call, "inplace")) else set()


def _root(node: ast.AST) -> set[str]:
    """The name that a chain such as `net.layers[0].weight` starts from. `net(x)` is new."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            break
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _names(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _private_names(tree: ast.AST) -> set[str]:
    """Parameters, and the variables of comprehensions."""
    loops = (node.target for node in ast.walk(tree) if isinstance(node, ast.comprehension))
    return parameters_in(tree).union(*(_names(target, ast.Store) for target in loops))
