"""The sample programs' cells with their outputs, from one real kernel."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from nbclient import NotebookClient

from browser import programs
from browser.pages import make_notebook
from gradwatch.format.packing import unpack
from gradwatch.format.types import MIME_TYPE


class OnDemand(dict):
    def __init__(self, make):
        self._make = make

    def __missing__(self, name):
        return self.setdefault(name, self._make(name))


@contextmanager
def sample_runner(environment):
    """Yields a function that runs one of `programs.SAMPLES`, or a case, and returns its cells."""
    client = NotebookClient(make_notebook([]), allow_errors=True, timeout=120)

    def execute(sources):
        cells = make_notebook(sources).cells
        for cell in cells:
            client.nb.cells.append(cell)
            client.execute_cell(cell, len(client.nb.cells) - 1)
        return cells

    def run(name):
        sources = programs.SAMPLES.get(name) or programs.case_cells(name)
        return thread.submit(execute, ["%reset -f", *sources]).result()[1:]

    # In a thread, since Playwright's event loop shuts out any other.
    with ThreadPoolExecutor(1) as thread:
        kernel = ExitStack()
        thread.submit(kernel.enter_context, client.setup_kernel(env=environment)).result()
        try:
            thread.submit(execute, [programs.LOAD]).result()
            yield run
        finally:
            thread.submit(kernel.close).result()


def last_report(cells):
    bundles = (output.get("data", {}) for output in cells[-1].outputs)
    return next(unpack(bundle[MIME_TYPE]) for bundle in bundles if MIME_TYPE in bundle)
