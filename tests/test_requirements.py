"""pyproject.toml declares all that the package imports, and fits beside Colab's packages."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = {one.name: one for one in map(Requirement, PROJECT["dependencies"])}
ON_COLAB = """
annotated-types==0.8.0 anywidget==0.9.21 graphviz==0.21 ipython==7.34.0 ipywidgets==7.7.1
jupyter-core==5.9.1 numpy==2.1.3 psutil==5.9.5 pydantic==2.13.4 pydantic-core==2.46.4
torch==2.11.0 traitlets==5.7.1 typing-extensions==4.16.0 wcwidth==0.8.2 xxhash==4.0.1
"""
"""From pip-freeze.txt in googlecolab/backend-info, August 2026."""


def imported_packages():
    for path in (ROOT / "python/gradwatch").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    outside = set(imported_packages()) - sys.stdlib_module_names - {"gradwatch"}
    providers = packages_distributions()
    needed = {canonicalize_name(providers.get(name, [name])[0]) for name in outside}
    assert needed - REQUIRED.keys() == {"pytest"}  # only pytest loads the plugin


def test_installing_on_colab_replaces_nothing():
    pins = dict(pin.split("==") for pin in ON_COLAB.split())
    assert [name for name, pin in pins.items() if pin not in REQUIRED[name].specifier] == []
