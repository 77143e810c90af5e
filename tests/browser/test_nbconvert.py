"""A notebook exported to HTML, where no extension runs."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

import shutil

from playwright.sync_api import expect

from browser.pages import make_notebook
from gradwatch.render.prose import plain

nbconvert = pytest.importorskip("nbconvert")


@pytest.mark.skipif(shutil.which("dot") is None, reason="the static picture needs Graphviz")
def test_the_page_shows_the_findings_and_the_picture(page, open_html, executed, reports):
    notebook = make_notebook([])
    notebook.cells = executed["residual_add_after_relu"]
    # Left to itself, the template loads these from the network.
    exporter = nbconvert.HTMLExporter(require_js_url="", mathjax_url="", mermaid_js_url="")
    open_html(exporter.from_notebook_node(notebook)[0])

    output = page.locator(".jp-RenderedHTML")
    expect(output).to_contain_text(plain(reports["residual_add_after_relu"]["headline"]))
    expect(output).to_contain_text("mixed += signal")
    expect(output.locator("img")).to_be_visible()
    assert output.locator("img").evaluate("picture => picture.naturalWidth") > 100
