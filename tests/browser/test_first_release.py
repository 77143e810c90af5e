"""What the first release saved opens whole, with no Python to bring it up to date."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

import nbformat
from playwright.sync_api import expect

from browser.locators import SAVED, TENSOR, WRITER, button, details
from browser.pages import NotebookPage
from gradwatch.render.prose import plain
from reporting import SAVED_NOTEBOOK, first_release_reports


def expect_whole(viewer, report):
    for finding in report["findings"]:
        expect(viewer.get_by_role("heading")).to_have_text(plain(finding["headline"]))
        for part in (*finding["places"], *finding["writes"]):
            if site := part["site"]:
                expect(viewer.locator(".gw-places")).to_contain_text(site["code"].strip())
        for rank, fix in enumerate(finding["fixes"]):
            for line in [line for edit in fix["edits"] for line in edit["new"].splitlines()]:
                expect(viewer.locator(".gw-fix").nth(rank)).to_contain_text(line.strip())
        if finding["node"]["id"] is not None:
            expect(viewer.locator(SAVED)).to_have_attribute("data-node", str(finding["node"]["id"]))
        expect(viewer.locator(WRITER)).to_have_count(1)
        expect(viewer.locator(TENSOR)).to_contain_text(report["tensors"][finding["tensor"]]["name"])
        if len(report["findings"]) > 1:
            button(viewer, "Next finding").click()
    expect(viewer.locator(".gw-lane").first).to_be_attached()
    expect(viewer.locator(".gw-step")).to_contain_text(f"{len(report['steps'])} step")


def test_a_saved_file(view):
    report = first_release_reports()[0]
    viewer = view(report)
    expect_whole(viewer, report)
    expect(viewer.locator("[data-node]", has_text="conv.weight").first).to_be_attached()
    expect(viewer.locator("[data-node]", has_text="AccumulateGrad")).to_have_count(0)
    viewer.locator(SAVED).click()
    expect(details(viewer)).to_contain_text("net.1")


def test_a_saved_notebook_with_no_kernel(app_page, server):
    page = app_page
    saved = nbformat.read(SAVED_NOTEBOOK, 4)
    saved.metadata.kernelspec.update(name="absent", language="absent")
    saved.metadata.language_info.name = "absent"
    page.set_viewport_size({"width": 1400, "height": 6000})
    notebook = NotebookPage(page, server, saved)
    page.get_by_role("dialog").get_by_role("button", name="No Kernel").click()
    for cell, report in enumerate(first_release_reports()[1:], 1):
        expect_whole(notebook.viewer(cell), report)
    assert notebook.evaluate("return panel.sessionContext.session") is None
    assert "annotated" not in notebook.evaluate("return panel.model.toString()")
