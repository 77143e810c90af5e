"""Imports point one way, between files and between folders, also under TYPE_CHECKING.

And a module reads what it imports, but does not change it.
"""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from inspect import ismodule
from pathlib import Path
from pkgutil import resolve_name

import pytest

import gradwatch

PACKAGE = Path(gradwatch.__file__).parent
RECORDER_LAYERS = [
    "torch",
    "calls",
    "silent",
    "saves",
    "recomputed",
    "cuts",
    "nans",
    "passes",
    "intercept",
]
MUTATORS = {"add", "append", "clear", "discard", "extend", "pop", "remove", "setdefault", "update"}


def imports_in(package):
    """Each module's path of names, with those of the modules that it imports anywhere in it."""
    files = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        files[parts[:-1] if parts[-1] == "__init__" else parts] = path
    graph = defaultdict(set)
    for module, path in files.items():
        for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for named in names_imported(statement, path.relative_to(package.parent).parts[:-1]):
                target = named if named in files else named[:-1]
                if target in files and target != module:
                    graph[module].add(target)
    return graph


def names_imported(statement, folder):
    if isinstance(statement, ast.Import):
        return [tuple(alias.name.split(".")) for alias in statement.names]
    if not isinstance(statement, ast.ImportFrom):
        return []
    start = folder[: len(folder) - statement.level + 1] if statement.level else ()
    source = start + tuple(statement.module.split(".") if statement.module else ())
    return [(*source, alias.name) for alias in statement.names]


def between_siblings(graph):
    """The same imports, as edges between the two files or folders where their paths part."""
    edges = defaultdict(set)
    for module, targets in graph.items():
        for target in targets:
            pairs = enumerate(zip(module, target, strict=False))
            if (fork := next((at for at, (a, b) in pairs if a != b), None)) is not None:
                edges[module[: fork + 1]].add(target[: fork + 1])
    return edges


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [".".join(module) for module in error.args[1]]
    return None


@pytest.fixture(scope="module")
def graph():
    return imports_in(PACKAGE)


def test_no_files_import_each_other(graph):
    assert len(graph) > 100
    assert cycle_in(graph) is None


def test_no_folders_import_each_other(graph):
    assert cycle_in(between_siblings(graph)) is None


def test_the_recorders_layers_import_only_earlier_ones(graph):
    for (*parent, layer), targets in between_siblings(graph).items():
        if parent == ["gradwatch", "record"] and layer in RECORDER_LAYERS:
            later = RECORDER_LAYERS[RECORDER_LAYERS.index(layer) :]
            assert not {target[-1] for target in targets} & set(later), layer


def test_a_hidden_cycle_is_found(tmp_path):
    sources = {
        "one/a.py": "if TYPE_CHECKING:\n    from pack.two.b import B",
        "one/c.py": "",
        "two/b.py": "def f():\n    from ..one import c",
    }
    for name, source in sources.items():
        (tmp_path / "pack" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pack" / name).write_text(source)
    graph = imports_in(tmp_path / "pack")
    assert cycle_in(graph) is None
    assert set(cycle_in(between_siblings(graph))) == {"pack.one", "pack.two"}
    (tmp_path / "pack/one/c.py").write_text("import pack.one.a")
    assert len(cycle_in(imports_in(tmp_path / "pack"))) == 4


def changes_to_imported_state(source):
    """Assignments to another module's variables, and changes to its collections."""
    tree = ast.parse(source)
    froms = (one for one in ast.walk(tree) if isinstance(one, ast.ImportFrom))
    own = [one for one in froms if one.module.startswith("gradwatch")]
    imported = {alias.asname or alias.name: one.module for one in own for alias in one.names}
    for node in ast.walk(tree):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if hasattr(node, "value") and (is_stored or getattr(node, "attr", None) in MUTATORS):
            first, *rest = ast.unparse(node.value).split(".")
            if first not in imported or not all(map(str.isidentifier, rest)):
                continue
            is_module = not rest and ismodule(resolve_name(f"{imported[first]}.{first}"))
            is_field = is_stored and isinstance(node, ast.Attribute) and not is_module
            is_function = is_module and not is_stored
            if not (is_field or is_function):
                yield ast.unparse(node)


def test_only_its_own_module_changes_a_variable_of_the_recorder():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.glob("record/**/*.py")}
    assert len(sources) > 100
    assert not [one for text in sources.values() for one in changes_to_imported_state(text)]


def test_a_change_from_outside_is_found():
    source = """
from gradwatch.record import watches
from gradwatch.record.calls.storages import known
watches.add(one)
watches.is_paused = True
watches.running.append(one)
del known[0]
"""
    found = {*changes_to_imported_state(source)}
    assert found == {"watches.is_paused", "watches.running.append", "known[0]"}
