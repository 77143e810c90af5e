"""Apply in a real JupyterLab and Notebook 7: the edit, its undo, and the way to the all-clear."""

import copy
import json

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

import jupyterlab
import nbformat
from playwright.sync_api import expect

from browser.locators import button
from browser.pages import NotebookPage, make_notebook, wait_for_graph
from browser.programs import LOAD, case_cells
from gradwatch.format.types import MIME_TYPE

MODEL = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        y = self.layer(x).relu()
        y += x
        return y
"""
FIXED_MODEL = MODEL.replace("y += x", "y = y + x")
DATA = "import torch\nrows = torch.randn(4, 3)"
BUILD = "net = Net()\nopt = torch.optim.SGD(net.parameters(), lr=0.1)"
TRAIN = "%%gradwatch\nopt.zero_grad()\nnet(rows).sum().backward()\nopt.step()"
HELPER = "a = 1\nb = 2\nc = 3\n"


@pytest.fixture
def page(app_page):
    return app_page


def run_counts(notebook):
    return notebook.evaluate("return [...panel.model.cells].map(cell => cell.executionCount)")


def edited_lines(editor):
    return editor.locator(".cm-line[data-place='edited']")


def expect_all_clear(notebook, index):
    expect(notebook.cell(index).locator(".gradwatch")).to_have_attribute("data-status", "clean")


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_a_model_in_a_file_is_repaired(page, server, app):
    path = server.root / f"model_{app}.py"
    path.write_text(MODEL, newline="\r\n")
    cells = [LOAD, f"from {path.stem} import Net", DATA, BUILD, TRAIN]
    notebook = NotebookPage(page, server, make_notebook(cells), app)
    notebook.run(*range(5))
    viewer = notebook.viewer(4)
    button(viewer, "Apply to file").first.click()
    expect(viewer.locator(".gw-edited")).to_contain_text(f"{path.name}, line 11")
    assert path.read_bytes() == FIXED_MODEL.replace("\n", "\r\n").encode()
    expect(viewer.locator(".gw-applied li")).to_have_text(
        [
            f"Reload {path.name}, which was edited",
            "Run In [2], which imports Net",
            "Run In [4], which builds net and opt anew",
            "Run In [5], to check the fix",
        ]
    )
    if app == "lab":
        expect(edited_lines(page.locator(".jp-FileEditor"))).to_have_text("y = y + x")

    page.keyboard.press("ControlOrMeta+z")
    expect(viewer.locator(".gw-applied")).to_have_count(0)
    assert path.read_bytes() == MODEL.replace("\n", "\r\n").encode()
    page.keyboard.press("ControlOrMeta+Shift+z")
    button(viewer, "Run again").click()
    expect_all_clear(notebook, 4)
    assert run_counts(notebook) == [1, 6, 3, 7, 8]


def test_a_class_in_another_cell_and_a_gan_are_repaired(page, server):
    (gan,) = case_cells("discriminator_steps_before_generator")
    notebook = NotebookPage(page, server, make_notebook([DATA, MODEL, BUILD, LOAD, TRAIN, gan]))
    notebook.run(*range(5))
    viewer = notebook.viewer(4)
    editor = notebook.cell(4).locator(".cm-content")
    editor.press("ControlOrMeta+End")
    editor.press("#")
    apply = button(viewer, "Apply to cell").first
    apply.click()
    expect(viewer.locator(".gw-edited")).to_contain_text("In [2], line 11")
    page.keyboard.press("ControlOrMeta+z")
    expect(viewer.locator(".gw-applied")).to_have_count(0)
    assert (notebook.source(1), notebook.source(4)) == (MODEL, TRAIN + "#")

    notebook.activate(2)
    notebook.command("notebook:delete-cell")  # the one that builds the model
    button(notebook.viewer(3), "Apply to cell").first.click()
    expect(button(notebook.viewer(3), "Restart and run to here")).to_be_visible()
    button(notebook.viewer(3), "Undo").click()
    notebook.command("notebook:undo-cell-action")

    apply.click()
    viewer.locator(".gw-edited .gw-link").click()
    expect(edited_lines(notebook.cell(1))).to_have_text("y = y + x")
    expect(edited_lines(notebook.cell(1))).to_be_in_viewport()
    notebook.activate(4)
    button(viewer, "Run again").click()
    expect_all_clear(notebook, 4)
    assert run_counts(notebook) == [1, 6, 7, 4, 8, None]

    notebook.run(5)
    viewer = notebook.viewer(5)
    expect(viewer).to_have_attribute("data-status", "error")
    button(viewer, "Apply to cell").first.click()
    expect(viewer.locator(".gw-applied li")).to_have_text(["Run In [9], to check the fix"])
    assert "judge(made)" in notebook.source(5).partition("judge_opt.step()")[2]
    expect(edited_lines(notebook.cell(5)).last).to_have_text("made_score = judge(made).mean()")
    expect(edited_lines(notebook.cell(5)).filter(has_text="step()")).to_have_count(0)
    button(viewer, "Run again").click()
    expect_all_clear(notebook, 5)


def test_edits_in_several_places_are_one_step(page, server, executed):
    """The fix is written here, as a report that has no plan of what to run again."""
    path = server.root / "several.py"
    path.write_text(HELPER)
    stored = make_notebook([])
    stored.cells = copy.deepcopy(executed["cells_exp_output_edited_later"])
    for cell in stored.cells[:-1]:
        cell.outputs = []
    report = stored.cells[-1].outputs[0].data[MIME_TYPE]
    original = [cell.source for cell in stored.cells]
    forward, write = ([s.get("text") for s in report["sources"]].index(t) for t in original[1:3])
    file = len(report["sources"])
    report["sources"].append({"kind": "file", "label": path.name, "path": str(path)})
    edits = [
        {"source": write, "line": 2, "old": "doubled.zero_()", "new": ""},
        {"source": forward, "line": 3, "old": "doubled = 2 * rates", "new": "doubled = rates"},
        {"source": file, "line": 1, "old": "a = 1", "new": "a = 1\nnew = 0"},
        {"source": file, "line": 3, "old": "c = 3", "new": "c = 4"},
    ]
    fix = {"title": "Edit", "effect": "", "keeps_result": True, "edits": edits}
    report["findings"][0]["fixes"] = [fix]
    before = [original[1], original[2], HELPER]
    after = [
        original[1].replace("2 * rates", "rates"),
        original[2].replace("doubled.zero_()\n", ""),
        "a = 1\nnew = 0\nb = 2\nc = 4\n",
    ]
    notebook = NotebookPage(page, server, stored)
    viewer, editor = notebook.viewer(3), page.locator(".jp-FileEditor .cm-content")
    apply, outcome = button(viewer, "Apply all edits"), viewer.locator(".gw-fix [role=status]")

    def texts():
        return [notebook.source(1), notebook.source(2), path.read_text()]

    path.write_text(HELPER.replace("3", "5"))
    apply.click()
    expect(outcome).to_have_text(
        "Not applied: several.py has changed. Run it again for a fresh report."
    )
    assert texts()[:2] == before[:2]

    path.write_text(HELPER)  # behind the back of the editor, which is open by now
    apply.click()
    expect(outcome.locator(".gw-link")).to_have_text(
        [
            f"{report['sources'][source]['label']}, line {line}"
            for source, line in [(write, 2), (forward, 3), (file, 2), (file, 4)]
        ]
    )
    assert texts() == after
    expect(button(viewer, "Restart and run to here")).to_be_visible()

    with page.expect_response(lambda r: r.request.method == "PUT" and path.name in r.url):
        notebook.cell(2).locator(".cm-content").press("ControlOrMeta+z")
    expect(outcome).to_be_empty()
    assert texts() == before

    editor.press("ControlOrMeta+End")
    editor.press("#")
    apply.click()
    expect(outcome).to_contain_text("several.py has unsaved changes")
    assert texts() == before

    editor.press("Backspace")
    apply.click()
    button(viewer, "Undo").click()
    expect(outcome).to_be_empty()
    assert texts() == before


def test_only_the_cell_under_the_report_is_edited(page, server, executed):
    stored = make_notebook([])
    stored.cells = copy.deepcopy(executed["tiny"])
    (cell,) = stored.cells
    report = next(o.data[MIME_TYPE] for o in cell.outputs if MIME_TYPE in o.get("data", {}))
    report["sources"][0]["cell_id"] = cell.id
    notebook = NotebookPage(page, server, stored)
    notebook.activate(0)
    notebook.command("notebook:duplicate-below")
    button(notebook.viewer(1), "Apply to cell").first.click()
    expect(edited_lines(notebook.cell(1))).to_have_text("y = y + 10")
    assert notebook.source(0) == cell.source

    (server.root / "copy.gradwatch.json").write_text(json.dumps(report))
    notebook.command("docmanager:open", path="copy.gradwatch.json")
    viewer = wait_for_graph(page.locator(".jp-MimeDocument .gradwatch"))
    button(viewer, "Apply to cell").first.click()
    expect(viewer.locator(".gw-refusal")).to_contain_text("this report is not in a notebook")
    assert notebook.source(0) == cell.source


def test_after_a_restart_no_cell_is_run_and_the_report_stays(page, server):
    notebook = NotebookPage(page, server, make_notebook([DATA, MODEL, BUILD, LOAD, TRAIN]))
    notebook.run(*range(5))
    viewer = notebook.viewer(4)
    button(viewer, "Apply to cell").first.click()
    notebook.evaluate("await panel.sessionContext.restartKernel()")
    button(viewer, "Run again").click()
    expect(viewer.locator(".gw-refusal")).to_contain_text("this kernel has not run In [5]")
    expect(button(viewer, "Restart and run to here")).to_be_visible()
    assert run_counts(notebook) == [1, 2, 3, 4, 5]


def test_a_restart_from_another_view_keeps_to_the_reports_notebook_and_cell(page, server):
    notebook = NotebookPage(page, server, make_notebook([LOAD, DATA, MODEL, BUILD, TRAIN, "1"]))
    notebook.run(*range(5))
    notebook.viewer(4)
    notebook.command("notebook:create-output-view")
    viewer = wait_for_graph(page.locator(".jp-LinkedOutputView .gradwatch"))
    button(viewer, "Apply to cell").first.click()
    notebook.evaluate("await panel.sessionContext.restartKernel()")
    button(viewer, "Run again").click()
    other = NotebookPage(page, server, make_notebook(["2"]))
    other.evaluate(
        "jupyterapp.shell.add(panel, 'main', { mode: 'tab-after', ref: argument })",
        notebook.evaluate("return panel.id"),
    )
    other.activate(0)
    button(viewer, "Restart and run to here").click()
    expect(page.locator(".jp-Dialog")).to_contain_text(notebook.name)
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(viewer).to_have_attribute("data-status", "clean")
    assert (run_counts(notebook)[-1], run_counts(other)) == (None, [None])


def test_the_cell_that_ran_is_edited_and_not_a_copy_of_it(page, server):
    cells = make_notebook([MODEL, MODEL, DATA, MODEL, BUILD, LOAD, TRAIN])
    cells.cells[0] = nbformat.v4.new_raw_cell(MODEL)
    notebook = NotebookPage(page, server, cells)
    notebook.run(*range(2, 7))
    viewer = notebook.viewer(6)
    button(viewer, "Apply to cell").first.click()
    expect(viewer.locator(".gw-edited")).to_be_visible()
    assert [notebook.source(index) for index in (0, 1, 3)] == [MODEL, MODEL, FIXED_MODEL]

    notebook.activate(3)
    notebook.command("notebook:move-cell-up")
    notebook.activate(6)
    button(viewer, "Undo").click()
    expect(viewer.locator(".gw-applied")).to_have_count(0)
    assert notebook.source(2) == MODEL


def test_half_of_a_split_cell_is_not_run_for_the_whole(page, server):
    notebook = NotebookPage(page, server, make_notebook([LOAD, DATA, MODEL, BUILD, TRAIN]))
    notebook.run(*range(5))
    notebook.viewer(4)
    notebook.activate(3)
    notebook.evaluate("panel.content.activeCell.editor.setCursorPosition({ line: 1, column: 0 })")
    notebook.command("notebook:split-cell-at-cursor")
    notebook.activate(5)
    viewer = notebook.viewer(5)
    button(viewer, "Apply to cell").first.click()
    if not jupyterlab.__version__.startswith("4.1."):  # which gives both halves new ids
        button(viewer, "Run again").click()
        expect(viewer.locator(".gw-refusal")).to_contain_text("In [4] has been split")
    button(viewer, "Restart and run to here").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect_all_clear(notebook, 5)


TWINS = """\
def chain(x):
    y = x * 2
    y += 1
    y = y.exp()
    y += 1
    return y
"""


def test_a_line_is_never_taken_for_its_twin(page, server):
    path = server.root / "twins.py"
    path.write_text(TWINS)
    train = "%%gradwatch\nchain(rows.requires_grad_()).sum().backward()"
    cells = [LOAD, "from twins import chain", DATA, train]
    notebook = NotebookPage(page, server, make_notebook(cells))
    notebook.run(*range(4))
    viewer = notebook.viewer(3)
    apply = button(viewer, "Apply to file").first
    path.write_text(f"\n\n{TWINS}")
    apply.click()
    expect(viewer.locator(".gw-refusal")).to_contain_text("twins.py has changed")
    assert path.read_text() == f"\n\n{TWINS}"

    path.write_text(TWINS)
    apply.click()
    expect(viewer.locator(".gw-edited")).to_contain_text("twins.py, line 5")
    viewer.locator(".gw-places .gw-link", has_text="line 5").first.click()
    cursor = "window.jupyterapp.shell.currentWidget.content.editor?.getCursorPosition().line === 4"
    page.wait_for_function(cursor)


def test_a_file_in_a_hidden_folder_is_said_not_to_be_served(page, server):
    path = server.root / ".private" / "hidden_model.py"
    path.parent.mkdir()
    path.write_text(MODEL)
    imports = "import runpy\nNet = runpy.run_path('.private/hidden_model.py')['Net']"
    notebook = NotebookPage(page, server, make_notebook([LOAD, imports, DATA, BUILD, TRAIN]))
    notebook.run(*range(5))
    viewer = notebook.viewer(4)
    button(viewer, "Apply to file").first.click()
    expect(viewer.locator(".gw-refusal")).to_contain_text("not among the files that Jupyter serves")
    assert path.read_text() == MODEL


def test_a_loaded_report_is_not_applied_to_the_cell_that_loaded_it(page, server, reports):
    report = copy.deepcopy(reports["tiny"])
    report["sources"][0]["label"] = "In [2]"
    (server.root / "loaded.json").write_text(json.dumps(report))
    loading = "import gradwatch\ngradwatch.load('loaded.json')"
    notebook = NotebookPage(page, server, make_notebook([LOAD, loading]))
    notebook.run(0, 1)
    viewer = notebook.viewer(1)
    button(viewer, "Apply to cell").first.click()
    expect(viewer.locator(".gw-refusal")).to_contain_text("In [2] was not found")
    assert notebook.source(1) == loading


def test_a_cell_with_windows_line_ends_is_repaired(page, server):
    cell = "%%gradwatch\r\ny = rows.requires_grad_().exp()\r\ny += 1\r\ny.sum().backward()"
    notebook = NotebookPage(page, server, make_notebook([LOAD, DATA, cell]))
    notebook.run(*range(3))
    button(notebook.viewer(2), "Apply to cell").first.click()
    button(notebook.viewer(2), "Run again").click()
    expect_all_clear(notebook, 2)
    assert notebook.source(2).splitlines() == cell.replace("y += 1", "y = y + 1").splitlines()


def test_a_lost_gradient_neither_hides_a_crash_nor_speaks_of_a_write(page, server):
    cell = (
        "%%gradwatch\ntrunk, head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)\n"
        "head(trunk(rows).detach()).sum().backward()\n"
        "torch.optim.SGD([*trunk.parameters(), *head.parameters()]).step()\nprnt()"
    )
    notebook = NotebookPage(page, server, make_notebook([LOAD, DATA, cell]))
    notebook.run(*range(3))
    viewer = notebook.viewer(2)
    expect(viewer.locator(".gw-notice").first).to_contain_text("The code stopped with NameError")
    expect(viewer.locator(".gw-box[aria-label^=detach]")).to_have_attribute(
        "aria-label", "detach (no node), cuts the graph, Cut"
    )
