"""Drives Chromium, and a notebook in it, as a user would."""

import shutil
import uuid
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

from used_kernel import FORGET

# Generous, because a busy machine may take this long to import torch in a kernel.
TIMEOUT_MS = 60_000
VIEWPORT = {"width": 1400, "height": 1000}
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


@contextmanager
def chromium():
    """The Chromium on PATH, or else the one that `playwright install chromium` fetched."""
    names = ["chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


def new_context(browser, width=VIEWPORT["width"], height=VIEWPORT["height"], **options):
    viewport = {"width": width, "height": height}
    context = browser.new_context(viewport=viewport, reduced_motion="reduce", **options)
    context.set_default_timeout(TIMEOUT_MS)
    return context


def make_notebook(sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL})


def wait_for_graph(viewer):
    expect(viewer.locator("svg.gw-graph[aria-busy=false] .gw-box").first).to_be_attached()
    return viewer


class NotebookPage:
    """A notebook open in JupyterLab (`lab`) or in Notebook 7 (`notebook`)."""

    def __init__(self, page, server, notebook, app="lab", name=None):
        self.page = page
        self.name = name or f"{uuid.uuid4().hex[:8]}.ipynb"
        self.path = server.root / self.name
        nbformat.write(notebook, self.path)
        has_kernel = notebook.metadata.kernelspec.name == KERNEL["name"]
        is_used = has_kernel and server.lend_kernel(self.name)
        if app == "lab":
            open_in_lab(page, server, self.name)
        else:
            page.goto(f"{server.url}notebooks/{self.name}?token={server.token}")
        expect(page.locator(".jp-Notebook .jp-Cell .cm-content").first).to_be_visible()
        if is_used:
            self.run_silently(FORGET)

    def run_silently(self, code):
        reply = self.evaluate(
            """await panel.sessionContext.ready;
            const { kernel } = panel.sessionContext.session;
            return (await kernel.requestExecute({ code: argument, silent: true }).done).content;""",
            code,
        )
        assert reply["status"] == "ok", reply

    def evaluate(self, body, argument=None):
        """Runs JavaScript with the notebook's `panel` and `argument` in scope."""
        script = f"""async ([name, argument]) => {{
            const widgets = [...window.jupyterapp.shell.widgets('main')];
            const panel = widgets.find(widget => widget.context?.path === name);
            {body}
        }}"""
        return self.page.evaluate(script, [self.name, argument])

    def cell(self, index):
        return self.page.locator(f".jp-Notebook .jp-Cell[data-windowed-list-index='{index}']")

    def viewer(self, index):
        return wait_for_graph(self.cell(index).locator(".gradwatch"))

    def activate(self, index):
        self.evaluate(
            """await panel.sessionContext.ready;
            window.jupyterapp.shell.activateById(panel.id);
            panel.content.activeCellIndex = argument;
            await panel.content.scrollToItem(argument);""",
            index,
        )

    def run(self, *indexes):
        for index in indexes:
            self.activate(index)
            self.command("notebook:run-cell")

    def command(self, name, **arguments):
        script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def source(self, index):
        return self.evaluate("return panel.model.cells.get(argument).sharedModel.source", index)

    def cursor(self):
        """The active cell, and the line of its cursor as the editor numbers it."""
        return self.evaluate(
            """const { activeCell, activeCellIndex } = panel.content;
            return [activeCellIndex, activeCell.editor.getCursorPosition().line + 1];"""
        )


def open_in_lab(page, server, name):
    if page.url.startswith(f"{server.url}lab"):
        page.evaluate(
            "path => jupyterapp.commands.execute('filebrowser:open-path', { path }).then(() => {})",
            name,
        )
        return
    workspace = uuid.uuid4().hex
    page.goto(f"{server.url}lab/workspaces/{workspace}/tree/{name}?token={server.token}")
    page.wait_for_function("window.jupyterapp !== undefined")
    page.evaluate("async () => { await window.jupyterapp.restored }")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)


def clear_lab(page):
    """Closes every document unsaved, and undoes a change of size or theme."""
    page.evaluate("() => [...jupyterapp.shell.widgets('main')].forEach(widget => widget.dispose())")
    page.set_viewport_size(VIEWPORT)
    set_theme(page, "light")


def set_theme(page, theme):
    page.emulate_media(color_scheme=theme)
    page.evaluate(  # JupyterLab 4.1 looks at the browser's theme only when its settings change
        """async () => {
            const toggle = () => window.jupyterapp.commands.execute('apputils:adaptive-theme');
            if (window.jupyterapp.version.startsWith('4.1.')) await toggle().then(toggle);
        }"""
    )
    is_light = str(theme == "light").lower()
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", is_light)
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
