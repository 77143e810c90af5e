"""A report quotes the code that ran, whatever has happened to its file since."""

import ast
import importlib
import json
import linecache
import runpy
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import gradwatch
from gradwatch.trace.bytecode import Listing
from processes import run_warm
from reporting import BROKEN, write_program

MODEL = """\
import torch
from torch import nn


class Twin(nn.Module):
    def forward(self, x):
        y = torch.exp(x)
        y += 2
        return y


class Net(nn.Module):
    def forward(self, x):
        # The gate.
        y = torch.exp(x)
        y += 1
        return y


def loss_of(net):
    return net(torch.ones(2, requires_grad=True)).sum()
"""
REWRITTEN = MODEL.replace("# The gate.", "z = x.cos()\n        z += 1")
NAME = "edited_model"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write_program(tmp_path, MODEL, f"{NAME}.py")
    sys.modules.pop(NAME, None)


def watched(model, net=None):
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        model.loss_of(net or model.Net()).backward()
    return watcher


def story(report):
    """The write's line and text, whether its file has an edit, and the notices."""
    finding = report.findings[0]
    site = finding.writes[0].site
    edits = [edit for fix in finding.fixes for edit in fix.edits if edit.source == site.source]
    return site.line, site.code.strip(), bool(edits), " ".join(report.notices)


def test_an_old_text_that_was_never_seen_is_not_quoted(file):
    model = importlib.import_module(NAME)
    file.write_text(REWRITTEN)
    report = watched(model).report
    _, code, has_edit, notice = story(report)
    assert (code, has_edit) == ("", False)
    assert "z += 1" not in json.dumps(report.to_dict())
    assert f"importlib.reload({NAME})" in notice
    assert "cannot be shown" in notice


@pytest.mark.parametrize("seen_by", ["a watch", "a traceback"])
@pytest.mark.parametrize("text", [REWRITTEN, "def broken(", ""], ids=["edit", "typo", "emptied"])
def test_an_old_text_that_was_seen_is_quoted_but_not_edited(file, seen_by, text):
    model = importlib.import_module(NAME)
    watched(model) if seen_by == "a watch" else linecache.getlines(str(file))
    file.write_text(text)
    line, code, has_edit, notice = story(watched(model).report)
    assert (line, code, has_edit) == (16, "y += 1", False)
    assert f"importlib.reload({NAME})" in notice


def test_after_a_reload_only_an_old_object_runs_the_old_text(file):
    model = importlib.import_module(NAME)
    old = model.Net()
    linecache.getlines(str(file))
    file.write_text(REWRITTEN)
    importlib.reload(model)
    assert story(watched(model).report) == (17, "y += 1", True, "")
    line, code, has_edit, notice = story(watched(model, old).report)
    assert (line, code, has_edit, "from before" in notice) == (16, "y += 1", False, True)


def test_comments_and_layout_only_move_the_lines(file):
    model = importlib.import_module(NAME)
    file.write_text("# One.\n# Two.\n" + MODEL.replace("exp(x)", "exp(\n            x\n        )"))
    assert story(watched(model).report) == (22, "y += 1", True, "")


@pytest.mark.parametrize(
    "body",
    [
        "y = f(x, dim=1)\n    if y:\n        g()\n        h()",
        "y = f(x, axis=1)\n    if y:\n        g()\n    h()",
        "y = f(x, dim=1.0)\n    if y:\n        g()\n    h()",
        "y = f(x, dim=1)\n    if y:\n        g()",
    ],
    ids=["indent", "keyword", "type", "shorter"],
)
def test_the_smallest_change_makes_another_text(body):
    ran = "def step(x):\n    y = f(x, dim=1)\n    if y:\n        g()\n    h()\n"
    code = compile(ran, "", "exec").co_consts[0]
    assert Listing(ran).place(code, "step")
    assert not Listing(f"def step(x):\n    {body}\n").place(code, "step")


def test_a_change_to_another_function_is_noticed(file):
    model = importlib.import_module(NAME)
    file.write_text(MODEL.replace("y += 2", "y += 3"))
    line, code, has_edit, notice = story(watched(model).report)
    assert (line, code, has_edit, "has changed" in notice) == (16, "y += 1", False, True)


@pytest.mark.parametrize("reloads", [False, True])
def test_a_file_may_change_between_the_watch_and_its_report(file, reloads):
    model = importlib.import_module(NAME)
    watcher = watched(model)
    file.write_text(REWRITTEN)
    if reloads:
        importlib.reload(model)
    line, code, has_edit, notice = story(watcher.report)
    assert (line, code, has_edit, "older version" in notice) == (16, "y += 1", False, True)


def test_so_may_a_script(tmp_path):
    script = write_program(tmp_path, BROKEN)
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        runpy.run_path(str(script))
    script.write_text("z = 0\n" + BROKEN)
    line, code, has_edit, notice = story(watcher.report)
    assert (line, code, has_edit, "Run the file again" in notice) == (4, "y += 1", False, True)


def test_an_edited_script_of_an_earlier_watch_gets_no_notice(tmp_path):
    earlier = write_program(tmp_path, BROKEN)
    with suppress(RuntimeError), gradwatch.watch():
        runpy.run_path(str(earlier))
    earlier.write_text("z = 0\n" + BROKEN)
    (later := tmp_path / "later.py").write_text("y += 1\ny.sum().backward()\n")
    unwatched = torch.ones(2, requires_grad=True).exp()
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        runpy.run_path(str(later), {"y": unwatched})
    assert watcher.report.status == "error"
    assert not any("has changed" in notice for notice in watcher.report.notices)


def test_a_module_may_be_imported_and_edited_within_a_long_run(file):
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        model = importlib.import_module(NAME)
        torch.ones(1, requires_grad=True).sum().backward()
        file.write_text(REWRITTEN)
        model.loss_of(model.Net()).backward()
    assert story(watcher.report)[:3] == (16, "y += 1", False)


def test_a_compiled_function_is_not_taken_for_an_old_one(tmp_path):
    source = """
    import torch
    @torch.compile(backend="eager")
    def step(x):
        y = x.exp()
        print(end="")
        y += 1
        y.sum().backward()
    step(torch.ones(2, requires_grad=True))
    """
    path = write_program(tmp_path, source)
    with pytest.raises(RuntimeError) as raised, gradwatch.watch() as watcher:
        runpy.run_path(str(path))
    # Older compilers lose the line themselves, so the traceback says which to expect.
    line = [entry.lineno + 1 for entry in raised.traceback if entry.path == path][-1]
    assert watcher.report.findings[0].backward.site.line == line
    assert not any("has changed" in notice for notice in watcher.report.notices)


def with_asserts(x):
    """pytest rewrites this function."""
    assert x.exp().sum() > 0, f"{x} is too small"
    y = x.exp()
    assert (
        y.shape == x.shape  # over two lines
        and not y.is_leaf
    )
    y += 1
    return y


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("", "", True),
        ("y += 1\n    return y", "y += 2\n    return y", False),
        ("    y += 1\n    return y", "\n    return y", False),
        ("y = x.exp()\n    assert (", "y = x\n    assert (", False),
        ("x.exp().sum() > 0", "x.cos().sum() > 0", False),
    ],
)
def test_rewritten_asserts_fit_their_own_text_and_no_other(old, new, fits):
    assert "@pytest_ar" in with_asserts.__code__.co_names
    listing = Listing(Path(__file__).read_text(encoding="utf-8").replace(old, new))
    assert bool(listing.place(with_asserts.__code__, "with_asserts")) == fits


@pytest.mark.parametrize("module", [torch.optim.lr_scheduler, torch.nn.modules.rnn])
def test_methods_compiled_alone_and_reformatted_are_found_in_their_file(module):
    """That is what `%autoreload` does to a method that has changed."""
    text = Path(module.__file__).read_text(encoding="utf-8")
    listing, found = Listing(text), []
    for owner in (node for node in ast.parse(text).body if isinstance(node, ast.ClassDef)):
        for method in owner.body:
            if isinstance(method, ast.FunctionDef) and not method.decorator_list:
                alone = "class Other:\n" + textwrap.indent(ast.unparse(method), "    ")
                code = compile(alone, "", "exec")
                for name in ("Other", method.name):
                    code = next(c for c in code.co_consts if getattr(c, "co_name", "") == name)
                placement = listing.place(code, f"{owner.name}.{method.name}")
                found.append(placement and placement.first_line == method.lineno)
                lines = [span[0] for span in placement.spans.values()]
                assert method.lineno <= min(lines) <= max(lines) <= method.end_lineno
    assert len(found) > 20
    assert all(found)


SESSION = """
import json, os, pathlib, sys, time
from IPython.core.interactiveshell import InteractiveShell
import gradwatch

shell = InteractiveShell.instance()
for number, (text, cell) in enumerate(json.loads(sys.argv[1])):
    if text:
        pathlib.Path("model.py").write_text(text)
        os.utime("model.py", (time.time() + 2 * number,) * 2)
    shell.run_cell(cell, store_history=True)
    if cell.startswith("%%gradwatch"):
        gradwatch.last().save(f"{number}.json")
"""


def test_the_debugging_loop_in_a_shell(tmp_path):
    watch = "%%gradwatch\nmodel.loss_of(net).backward()"
    # Its method is then the same as the other class's.
    twinned, longer = MODEL.replace("y += 1", "y += 2"), "SIZE = 3\n" + REWRITTEN
    cells = [
        (MODEL, "%load_ext gradwatch\nimport importlib, model\nnet = model.Net()"),
        (None, watch),
        (REWRITTEN, watch),
        (None, "importlib.reload(model); net = model.Net()"),
        (None, watch),
        (None, "%load_ext autoreload\n%autoreload 2"),
        (twinned, watch),
        (REWRITTEN, watch),
        (longer, watch),
    ]
    session = write_program(tmp_path, SESSION, "session.py")
    result = run_warm(session, json.dumps(cells), cwd=tmp_path, IPYTHONDIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    stories = {int(path.stem): story(gradwatch.load(path)) for path in tmp_path.glob("*.json")}
    *outdated, notice = stories.pop(2)
    assert (outdated, "importlib.reload(model)" in notice) == ([16, "y += 1", False], True)
    assert stories == {
        1: (16, "y += 1", True, ""),
        4: (17, "y += 1", True, ""),
        6: (16, "y += 2", True, ""),
        7: (17, "y += 1", True, ""),
        8: (18, "y += 1", True, ""),
    }
