"""Imports point one way, between files and between folders, also under TYPE_CHECKING."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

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
