"""Real reports, for the tests of the renderings and the hosts."""

import json
import runpy
import shutil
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
