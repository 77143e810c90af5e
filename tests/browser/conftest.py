import importlib.util
import os
from unittest import mock

import pytest

# The tests skip themselves where these are missing, but this file is imported first.
if all(importlib.util.find_spec(name) for name in ("playwright", "jupyterlab", "nbclient")):
    from nbclient import NotebookClient

    from browser import pages, programs
    from browser.server import isolated_environment, jupyter_server
    from gradwatch.format.packing import unpack
    from gradwatch.format.types import MIME_TYPE
    from gradwatch.render.page import to_page


# Playwright's event loop shuts out any other: it starts after `executed` has run its kernel, and
# must not outlive these tests.
@pytest.fixture(scope="package")
def browser(executed):
    with pages.chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def running_server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture
def server(running_server):
    yield running_server
    running_server.stop_kernels()


@pytest.fixture
def page(browser):
    context = pages.new_context(browser)
    yield context.new_page()
    context.close()


@pytest.fixture(scope="session")
def executed(tmp_path_factory):
    """The sample programs' cells with their outputs, by name, from one real kernel."""
    cases = [*programs.FOUNDING, *programs.OTHER_CASES]
    samples = {name: programs.case_cells(name) for name in cases} | {
        "tiny": [programs.TINY],
        "retained_graph": [programs.RETAINED_GRAPH],
        "two_writes": [programs.TWO_WRITES],
        "minibatches": [programs.MINIBATCHES],
        "two_bugs": [programs.TWO_BUGS],
        "awkward_text": [programs.AWKWARD_TEXT],
        "deep_model": [programs.DEEP_MODEL],
        "long_loop": [programs.LONG_LOOP],
        "two_layers_at_fault": [programs.TWO_LAYERS_AT_FAULT],
        "late_write": [programs.LATE_WRITE],
        "shape_error": [programs.SHAPE_ERROR],
    }
    notebook = pages.make_notebook([programs.LOAD])
    cells = {name: pages.make_notebook(sources).cells for name, sources in samples.items()}
    for sample in cells.values():
        notebook.cells += [*pages.make_notebook(["%reset -f"]).cells, *sample]
    with mock.patch.dict(os.environ, isolated_environment(tmp_path_factory.mktemp("kernel"))):
        NotebookClient(notebook, allow_errors=True, timeout=120).execute()
    return cells


@pytest.fixture(scope="session")
def reports(executed):
    """The report of each sample's last cell."""
    return {
        name: next(
            unpack(output.data[MIME_TYPE])
            for output in cells[-1].outputs
            if MIME_TYPE in output.get("data", {})
        )
        for name, cells in executed.items()
    }


@pytest.fixture
def open_html(page, tmp_path):
    """Opens a file with the network off, and fails the test if the page's scripts raise."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.context.set_offline(True)

    def open_html(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())

    yield open_html
    assert errors == []


@pytest.fixture
def view(page, open_html, reports):
    """Opens a report, or the named sample's, as a standalone page, and returns its viewer."""

    def view(sample):
        open_html(to_page(reports[sample] if isinstance(sample, str) else sample))
        return pages.wait_for_graph(page.locator(".gradwatch"))

    return view
