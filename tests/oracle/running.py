"""Running a program watched and then traced, in IPython cells or as the body of a function."""

import runpy
import textwrap
import warnings
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO

import torch

import gradwatch
import programs
from oracle.comparing import Comparison
from oracle.generator import WARM_UP
from oracle.tracing import Truth


def _names(reports):
    tensors = {tensor["name"] for report in reports for tensor in report["tensors"]}
    leaves = [node for report in reports for node in report["nodes"] if node.get("leaf")]
    return tensors | {leaf["label"] for leaf in leaves if "label" in leaf}


def in_cells(program, folder=None):
    """The comparison of each cell's report."""
    reports = programs.run(program, "--values").reports
    shell, comparisons = programs.shell(), []
    shell.reset()
    exec(programs.PRELUDE, shell.user_ns)
    torch.manual_seed(0)
    truth = Truth(lambda name: name.startswith("<ipython-input"), _names(reports))
    for lines, report in zip(filter(any, program.cells), reports, strict=False):
        since = truth.now
        with _quietly(), truth.tracing():
            shell.run_cell("\n".join(["# plain", *lines]), store_history=True)
        comparisons.append(Comparison(report, truth, since))
    return comparisons


def in_a_function(program, folder, late=False):
    body = "\n".join(line for cell in program.cells for line in cell)
    path = folder / f"program_{len(list(folder.iterdir()))}.py"
    path.write_text(f"{programs.PRELUDE}def main():\n{textwrap.indent(body, '    ')}\n")
    main = runpy.run_path(str(path))["main"]

    def run(context, first=""):
        torch.manual_seed(0)
        with _quietly(), suppress(RuntimeError), context:
            exec(first, {})
            main()

    watcher = gradwatch.watch(values=not late)
    run(watcher, WARM_UP * late)
    report = watcher.report.to_dict()
    truth = Truth(lambda name: name == str(path), _names([report]))
    run(truth.tracing())
    return [Comparison(report, truth, 0)]


def late_in_a_function(program, folder):
    """With no values to keep, which would make gradwatch record every call in full."""
    return in_a_function(program, folder, late=True)


@contextmanager
def _quietly():
    with redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"):
        yield
