"""The extension in a real JupyterLab and Notebook 7, with a real kernel.

A notebook takes seconds to open and run, so each test follows a user through several actions.
"""

import json
import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

import nbformat
from playwright.sync_api import expect

from browser.locators import SAVED, WRITER, button, details, expect_in_sight
from browser.pages import (
    NotebookPage,
    clear_lab,
    make_notebook,
    open_in_lab,
    set_theme,
    wait_for_graph,
)
from browser.programs import LOAD, TINY, case_cells, line_number

(RESIDUAL,) = case_cells("residual_add_after_relu")
HELPER = """\
def activate(x):
    y = x.exp()
    y += 1
    return y
"""


in_both_apps = pytest.mark.parametrize("app", ["lab", "notebook"])


@pytest.fixture
def page(app_page):
    return app_page


def run_notebook(page, server, *sources, app="lab"):
    notebook = NotebookPage(page, server, make_notebook([LOAD, *sources]), app)
    notebook.run(*range(len(sources) + 1))
    return notebook


def marked_line(editor, number):
    return editor.locator(f".cm-line[data-place='{number}']")


def badge(editor, number):
    return editor.locator(f".cm-editor .gw-number[data-place='{number}']")


def test_run_click_and_reopen_untrusted_with_no_kernel(page, server):
    notebook = run_notebook(page, server, RESIDUAL)
    viewer = notebook.viewer(1)
    expect(viewer.locator(SAVED)).to_contain_text("ReluBackward0")
    expect(viewer.locator(WRITER)).to_contain_text("AddBackward0")
    viewer.locator(SAVED).click()
    expect(details(viewer)).to_contain_text("float32 [2, 3, 8]")

    notebook.command("docmanager:save")
    assert notebook.path.stat().st_size < 100_000
    saved = nbformat.read(notebook.path, 4)
    # Changing it voids the signature, and a kernel that doesn't exist can't start.
    saved.metadata = {"kernelspec": {"name": "absent", "display_name": "Absent"}}
    clear_lab(page)
    reopened = NotebookPage(page, server, saved)
    page.locator(".jp-Dialog .jp-mod-reject").click()  # it offers to select a kernel
    viewer = reopened.viewer(1)
    assert reopened.evaluate("return panel.model.cells.get(1).trusted") is False
    assert reopened.evaluate("return panel.sessionContext.session") is None
    viewer.locator(WRITER).click()
    expect(details(viewer)).to_contain_text("v0 → v1")

    set_theme(page, "dark")
    expect(viewer).to_have_css("color-scheme", "dark")
    expect(viewer).to_have_css("background-color", "rgb(17, 17, 17)")


@in_both_apps
def test_apply_a_fix_undo_it_and_get_the_all_clear(page, server, app):
    notebook = run_notebook(page, server, RESIDUAL, app=app)
    viewer = notebook.viewer(1)
    viewer.locator(SAVED).click()
    # In a notebook's command mode, these keys would delete the cell or make it Markdown.
    for key in ["d", "d", "m", "ArrowRight"]:
        page.keyboard.press(key)
    expect(viewer.locator(".gw-step")).to_contain_text("Step 1 of")
    button(viewer, "Show all").press("Enter")
    expect(viewer.locator(".gw-places")).to_be_visible()

    apply, editor = button(viewer, "Apply to cell").first, notebook.cell(1).locator(".cm-content")
    fixed = RESIDUAL.replace("mixed += signal", "mixed = mixed + signal")
    apply.dblclick()
    expect(button(viewer, "Applied")).to_be_visible()
    expect(viewer.locator(".gw-refusal")).to_have_count(0)
    assert notebook.source(1) == fixed
    assert notebook.evaluate("return panel.model.cells.get(1).executionCount") == 2

    editor.press("ControlOrMeta+z")
    assert notebook.source(1) == RESIDUAL
    expect(viewer.locator(".gw-applied")).to_have_count(0)

    editor.press("ControlOrMeta+End")
    editor.press("#")
    apply.click()
    expect(viewer.get_by_text("Not applied: In [2] has changed.")).to_be_visible()
    assert notebook.source(1) == RESIDUAL + "#"

    editor.press("Backspace")
    apply.click()
    button(viewer, "Run again").click()
    expect(notebook.viewer(1)).to_have_attribute("data-status", "clean")
    expect(page.locator(".cm-editor .gw-number")).to_have_count(0)


@in_both_apps
def test_sites_are_marked_and_jumped_to_across_cells(page, server, app):
    cells = case_cells("cells_exp_output_edited_later")
    notebook = run_notebook(page, server, *cells, app=app)
    viewer = notebook.viewer(4)
    write = "shown = growth.clamp_(max=2.0)"
    notebook.evaluate("panel.content.widgets[3].inputHidden = true")
    viewer.locator(".gw-places > [data-place='2'] .gw-link").click()
    expect(notebook.cell(3).locator(".cm-content")).to_be_focused()
    assert notebook.cursor() == [3, line_number(cells[2], write)]
    expect(marked_line(notebook.cell(3), 2)).to_contain_text(write)

    page.keyboard.press("Enter")  # the line moves down, and its mark with it
    expect(marked_line(notebook.cell(3), 2)).to_contain_text(write)
    page.keyboard.type("_")
    expect(marked_line(notebook.cell(3), 2)).to_have_count(0)

    notebook.activate(4)
    badge(notebook.cell(4), 3).click()
    expect(viewer.locator(SAVED)).to_have_attribute("aria-pressed", "true")

    viewer.get_by_role("tab", name="Source").click()
    for code in ["growth = doubled.exp()", "rates = torch.randn(5, requires_grad=True)"]:
        notebook.activate(4)
        viewer.locator(".gw-line", has_text=code).dblclick()
        expect(notebook.cell(2).locator(".cm-content")).to_be_focused()
        assert notebook.cursor() == [2, line_number(cells[1], code)]

    expect(marked_line(notebook.cell(2), 1)).to_contain_text("growth = doubled.exp()")
    notebook.run(2)
    expect(marked_line(notebook.cell(2), 1)).to_have_count(0)


def test_a_mark_never_becomes_text_on_a_slow_machine(page, server, executed):
    stored = make_notebook([])
    stored.cells = executed["tiny"]
    notebook = NotebookPage(page, server, stored)
    cell = notebook.cell(0)
    expect(cell.locator(".cm-editor .gw-number")).to_have_text(["1", "2", "3"])
    for number in (1, 2, 3):
        line, mark = marked_line(cell, number).bounding_box(), badge(cell, number).bounding_box()
        assert line["y"] < mark["y"] + mark["height"] / 2 < line["y"] + line["height"]
    assert cell.locator(".cm-content").text_content() == TINY.replace("\n", "")

    devtools = page.context.new_cdp_session(page)
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 10})
    marked_line(cell, 1).click(click_count=3, position={"x": 30, "y": 8})
    page.keyboard.type("y = x * 3\n")
    expect(badge(cell, 1)).to_have_count(0)
    assert notebook.source(0) == TINY.replace("y = doubled.exp()", "y = x * 3")
    devtools.send("Emulation.setCPUThrottlingRate", {"rate": 1})


def test_two_places_are_numbered_from_one_in_report_graph_and_editor(page, server, executed):
    stored = make_notebook([])
    stored.cells = executed["not_finite"]
    notebook = NotebookPage(page, server, stored)
    viewer, cell = notebook.viewer(0), notebook.cell(0)
    expect(viewer.locator(".gw-places .gw-number")).to_have_text(["1", "2"])
    expect(viewer.locator(f"{WRITER} .gw-badge")).to_have_text("1")
    expect(cell.locator(".cm-editor .gw-number")).to_have_text(["1", "2"])
    expect(marked_line(cell, 2)).to_have_text("root = x.sqrt()")  # in the colour of a write


def test_a_long_notebook_that_ran_without_cell_ids_is_linked_by_text(page, server, executed):
    *earlier, last = executed["cells_exp_output_edited_later"]
    stored = make_notebook([f"filler = {number}" for number in range(60)])
    stored.cells = [*earlier, *stored.cells, last]
    notebook = NotebookPage(page, server, stored)
    notebook.activate(63)
    viewer = notebook.viewer(63)
    expect_in_sight(viewer.locator(SAVED))
    button(viewer, "Apply to cell").first.click()
    expect(button(viewer, "Applied")).to_be_visible()
    assert [notebook.source(index) for index in range(3)] != [cell.source for cell in earlier]

    viewer.locator(".gw-places > [data-place='2'] .gw-link").click()
    expect(notebook.cell(2).locator(".cm-content")).to_be_focused()
    expect(notebook.cell(2).locator(".cm-line", has_text="shown =")).to_be_in_viewport()


@in_both_apps
def test_a_site_in_a_file_opens_its_editor(page, server, app):
    module = f"layers_{app}_层"
    (server.root / f"{module}.py").write_text(HELPER)
    cell = (
        f"%%gradwatch\nimport torch\nfrom {module} import activate\n"
        "activate(torch.ones(2, requires_grad=True)).sum().backward()"
    )
    viewer = run_notebook(page, server, cell, app=app).viewer(1)
    link = viewer.locator(".gw-places > [data-place='2'] .gw-link")
    if app == "lab":
        link.click()
    else:
        with page.context.expect_page() as tab:
            link.click()
        page = tab.value
    editor = page.locator(".jp-FileEditor")
    expect(marked_line(editor, 1)).to_contain_text("y = x.exp()")
    expect(marked_line(editor, 2)).to_contain_text("y += 1")
    page.wait_for_function(
        "window.jupyterapp.shell.currentWidget.content.editor.getCursorPosition().line === 2"
    )


@in_both_apps
def test_the_button_and_the_palette_toggle_watching(page, server, app):
    plain_cell = TINY.partition("\n")[2]
    commented = "# a comment\n%%gradwatch --quiet\npass"
    notebook = NotebookPage(page, server, make_notebook([plain_cell, commented]), app)
    toggle = page.locator(".jp-NotebookPanel-toolbar [data-command='gradwatch:toggle-cell']")
    notebook.activate(0)
    toggle.click()
    expect(notebook.cell(1).locator(".cm-line").first).to_have_text("%%gradwatch")
    assert (notebook.source(0), notebook.cursor()[0]) == (LOAD, 1)
    notebook.run(1)  # without running the new cell
    expect(notebook.viewer(1).locator(SAVED)).to_contain_text("ExpBackward0")

    if app == "lab":
        notebook.evaluate("void window.jupyterapp.commands.execute('notebook:restart-run-all')")
        page.locator(".jp-Dialog .jp-mod-accept").click()
        expect(notebook.cell(1).locator(".jp-InputPrompt")).to_have_text("[2]:")
        expect(notebook.viewer(1).locator(SAVED)).to_contain_text("ExpBackward0")

    notebook.activate(2)
    toggle.click()
    expect(notebook.cell(2).locator(".cm-line")).to_have_text(
        ["%%gradwatch --quiet", "# a comment", "pass"]
    )
    assert notebook.evaluate("return panel.model.cells.length") == 3

    notebook.activate(1)
    notebook.command("apputils:activate-command-palette")
    page.locator(".lm-CommandPalette-input").fill("gradwatch")
    page.locator(".lm-CommandPalette-item", has_text="Toggle gradwatch").click()
    expect(notebook.cell(1).locator(".cm-line").first).to_have_text("import torch")
    assert notebook.source(1) == plain_cell


def test_report_files_open_from_the_file_browser(page, server, reports):
    text = json.dumps(reports["physics_loss_after_step"])
    (server.root / "files").mkdir()
    (server.root / "files/run.gradwatch.json").write_text(text, encoding="utf-8-sig")
    (server.root / "files/cut.gradwatch.json").write_text(text[:900])
    open_in_lab(page, server, "files")
    listing = page.locator(".jp-DirListing-item")
    listing.filter(has_text="run.gradwatch.json").dblclick()
    viewer = wait_for_graph(page.locator(".jp-MimeDocument .gradwatch"))
    expect_in_sight(viewer.locator(WRITER))
    viewer.locator(".gw-places .gw-link").first.click()
    expect(viewer.get_by_role("alert")).to_contain_text("Can’t open")

    listing.filter(has_text="cut.gradwatch.json").dblclick()
    expect(page.locator(".gw-failure")).to_contain_text("cut short")


@pytest.mark.parametrize("app", ["notebook"])
def test_a_report_file_opens_in_notebook_7(page, server, reports):
    (server.root / "tiny.gradwatch.json").write_text(json.dumps(reports["tiny"]))
    page.goto(f"{server.url}tree?token={server.token}")
    with page.context.expect_page() as tab:
        page.locator(".jp-DirListing-item", has_text="tiny.gradwatch.json").dblclick()
    expect_in_sight(wait_for_graph(tab.value.locator(".gradwatch")).locator(SAVED))


def test_the_widget_fills_a_box_that_it_is_put_in(page, server):
    pytest.importorskip("ipywidgets", "8")  # the boxes of 7 need an older widget manager
    boxed = "import gradwatch, ipywidgets\nipywidgets.HBox([gradwatch.last().widget()])"
    notebook = NotebookPage(page, server, make_notebook([LOAD, TINY, boxed]))
    notebook.run(0, 1, 2)
    alone, in_box = (notebook.viewer(index).bounding_box()["width"] for index in (1, 2))
    assert in_box > 0.9 * alone


def test_the_widget_shares_selection_and_step_with_python(page, server):
    cells = [
        LOAD,
        TINY.replace("--values", "--view widget"),
        "import gradwatch\nwidget = gradwatch.last().widget()\nwidget",
        "print(widget.selection, widget.step)",
        "widget.selection = {'kind': 'operation', 'id': 0}\nwidget.step = 0",
    ]
    notebook = NotebookPage(page, server, make_notebook(cells))
    notebook.run(0, 1)
    expect(notebook.viewer(1).locator(SAVED)).to_contain_text("ExpBackward0")
    notebook.run(2)
    viewer = notebook.viewer(2)
    node = viewer.locator(SAVED).get_attribute("data-node")
    viewer.locator(SAVED).click()
    button(viewer, "Previous step").click()
    steps = int(re.search(r"of (\d+)", viewer.locator(".gw-step").inner_text())[1])
    notebook.run(3)
    printed = notebook.cell(3).locator(".jp-OutputArea-output")
    expect(printed).to_have_text(f"{{'kind': 'node', 'id': {node}}} {steps - 1}")

    notebook.run(4)
    notebook.activate(2)
    expect(viewer.locator(".gw-step")).to_contain_text("Step 1 of")
    expect(details(viewer)).to_contain_text("add_")

    notebook.command("docmanager:save")
    page.reload()
    expect(notebook.viewer(1).locator(SAVED)).to_contain_text("ExpBackward0")
