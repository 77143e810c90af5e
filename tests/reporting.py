"""Real reports, and real processes, for the tests of the renderings and the hosts."""

import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import pytest

import gradwatch
from gradwatch.format.types import MIME_TYPE

CASES = Path(__file__).parent / "cases"
SAVED_REPORT = Path(__file__).parent / "fixtures" / "version1.gradwatch.json"
SAVED_NOTEBOOK = SAVED_REPORT.with_name("version1.ipynb")

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")

BROKEN = """\
import torch
x = torch.ones(3, requires_grad=True)
y = x.exp()
y += 1
y.sum().backward()
"""
HEALTHY = BROKEN.replace("x.exp()", "x * 2")
SILENT = BROKEN.replace("y += 1", "y.data.add_(1)")


def write_program(folder, source, name="train.py"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def watch_file(path, **options):
    with suppress(RuntimeError), gradwatch.watch(**options) as watcher:
        runpy.run_path(str(path), run_name="__main__")
    return watcher.report


def watch_source(folder, source, name="train.py", **options):
    return watch_file(write_program(folder, source, name), **options)


@cache
def case_report(name):
    return watch_file(CASES / f"{name}.py")


def first_release_reports():
    """The reports in a file and a notebook that the first release saved. Never regenerate them."""
    cells = json.loads(SAVED_NOTEBOOK.read_bytes())["cells"]
    bundles = [output.get("data", {}) for cell in cells for output in cell["outputs"]]
    in_outputs = [bundle[MIME_TYPE] for bundle in bundles if MIME_TYPE in bundle]
    return [json.loads(SAVED_REPORT.read_bytes()), *in_outputs]


def run_python(*arguments, cwd, **environment):
    """Run this interpreter on the gradwatch under test, with no colour or rank inherited."""
    inherited = {"NO_COLOR", "FORCE_COLOR", "PY_COLORS", "RANK", "WORLD_SIZE", "PYTEST_ADDOPTS"}
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    env |= {"PYTHONPATH": str(Path(gradwatch.__file__).parents[1]), "PYTHONIOENCODING": "utf-8"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=env | environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=170,
    )


class Markup(HTMLParser):
    """The text and the elements of some HTML or SVG."""

    def __init__(self, markup):
        super().__init__()
        self.text = ""
        self.elements = []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}


def gloo_on_loopback():
    """The environment for a job of several ranks on this machine."""
    loopback = {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}
    return {"OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": loopback.pop()} if loopback else {})}
