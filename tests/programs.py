"""Running marked programs (see cases/README.md) in IPython, plain and watched."""

import gc
import re
import textwrap
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

import gradwatch

CASES = Path(__file__).parent / "cases"
NEEDS_COUNTS = "backward_overwrites_incoming_gradient"
"""The case that builds for the CPU before 2.8 can only give a notice for."""
PRELUDE = "import numpy as np, torch, torch.nn.functional as F\nfrom torch import nn\n"
_MARKS = re.compile(r"\s+# ((?:@\w+ ?)+)$")
_PLAIN_CELL = "# %% plain"


@dataclass
class Program:
    cells: list[list[str]]
    expect: str | None = None
    node: str | None = None
    marks: dict = field(default_factory=dict)
    unwatched: frozenset = frozenset()
    options: str = ""


@dataclass
class Outcome:
    error: BaseException | None
    printed: str
    namespace: dict
    reports: list

    @property
    def findings(self):
        return [finding for report in self.reports for finding in report["findings"]]

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding["kind"] != "latent"]


def parse(source):
    """`# %%` starts a cell, and `# %% plain` one that is never watched."""
    source = re.sub(r'\A""".*?"""\n', "", textwrap.dedent(source), flags=re.DOTALL)
    header = dict(re.findall(r"^# (expect|node|options): (\S+)", source, re.MULTILINE))
    program = Program([[]], header.get("expect"), header.get("node"))
    program.options = header.get("options", "")
    for line in source.strip("\n").splitlines():
        if line.startswith("# %%"):
            program.cells.append([])
            if line == _PLAIN_CELL:
                program.unwatched |= {len(program.cells) - 1}
        elif not line.startswith(("# expect:", "# node:")):
            marked = _MARKS.search(line)
            code = line[: marked.start()] if marked else line
            program.cells[-1].append(code)
            for mark in marked[1].replace("@", "").split() if marked else ():
                program.marks[mark] = (len(program.cells[-1]) + 1, code)
    return program


def case(name):
    return parse((CASES / f"{name}.py").read_text(encoding="utf-8"))


def case_names(pattern="**/*.py"):
    return sorted(p.relative_to(CASES).with_suffix("").as_posix() for p in CASES.glob(pattern))


def shell():
    """Other tests end the process's one shell, so there may be a new one to set up."""
    # IPython formats each traceback for its history, which is slow in the other modes.
    settings = {"HistoryManager": {"enabled": False}, "InteractiveShell": {"xmode": "Minimal"}}
    return _set_up(InteractiveShell.instance(config=Config(settings)))


@cache
def _set_up(made):
    made.showtraceback = lambda *args, **kwargs: None
    made.extension_manager.load_extension("gradwatch")
    import_module("torch._dynamo")  # as the first optimizer would
    gc.freeze()  # resetting the shell collects garbage, which is slow over all of torch
    return made


def run(program, options="", watched=True):
    program = parse(program) if isinstance(program, str) else program
    ipython = shell()
    ipython.reset()
    gradwatch.trace.sources.cells.clear()
    getattr(ipython.compile, "_filename_map", {}).clear()
    exec(PRELUDE, ipython.user_ns)
    torch.manual_seed(0)
    outcome = Outcome(None, "", {}, [])
    for index, lines in enumerate(program.cells):
        watching = watched and index not in program.unwatched
        first = f"%%gradwatch --quiet {program.options} {options}" if watching else "# plain"
        if not any(lines):
            continue
        with capture_output() as output, warnings.catch_warnings(action="ignore"):
            result = ipython.run_cell("\n".join([first, *lines]), store_history=True)
        outcome.printed += output.stdout
        if watching:
            outcome.reports.append(gradwatch.last().to_dict())
        outcome.error = result.error_before_exec or result.error_in_exec
        if outcome.error:
            break
    torch.use_deterministic_algorithms(False)
    outcome.namespace = dict(ipython.user_ns)
    return outcome


def tensors(namespace):
    for name, value in sorted(namespace.items()):
        if name.startswith("_"):
            continue
        if isinstance(value, torch.nn.Module):
            yield from value.named_parameters(name)
            yield from value.named_buffers(name)
        elif isinstance(value, torch.Tensor):
            yield name, value


def gradients(outcome):
    leaves = ((name, t) for name, t in tensors(outcome.namespace) if t._base is None and t.is_leaf)
    return {name: t.grad.detach().clone() for name, t in leaves if t.grad is not None}


def fingerprint(outcome):
    """All that watching must leave as it is. Take it before the next run."""
    values = [(name, t._version, t.tolist()) for name, t in tensors(outcome.namespace)]
    grads = {name: grad.tolist() for name, grad in gradients(outcome).items()}
    random_state = torch.get_rng_state().tolist()
    return (
        repr(outcome.error),
        outcome.printed,
        repr(values),
        repr(grads),
        hash(tuple(random_state)),
    )


def run_unchanged(program, options=""):
    """Run it watched, having checked that this changes nothing."""
    plain = fingerprint(run(program, watched=False))
    outcome = run(program, options)
    assert fingerprint(outcome) == plain
    return outcome


def place(site):
    return site and (site["line"], site["code"])


def check(program, options="", window=False, plain_too=True):
    """Assert that the diagnosis is what the marks say, and return its headline finding."""
    program = parse(program) if isinstance(program, str) else program
    outcome = (run_unchanged if plain_too else run)(program, options)
    assert bool(outcome.error) == (program.expect in ("error", "related")), outcome.error
    if program.expect == "clean":
        assert [finding["headline"] for finding in outcome.alarms] == []
        return None
    assert outcome.alarms, "no finding"
    finding = outcome.alarms[0]
    assert {alarm["kind"] for alarm in outcome.alarms} == {program.expect}
    assert finding["node"]["name"] == (program.node or finding["node"]["name"])
    for role in ("saved", "backward"):
        if role in program.marks:
            assert place(finding[role]["site"]) == program.marks[role]
    write = finding["writes"][0]
    if window:
        first, last = (site["line"] for site in write["between"])
        assert write["site"] is None
        assert first <= program.marks["write"][0] <= last <= first + 3
    elif "write" in program.marks:
        assert place(write["site"]) == program.marks["write"]
    return finding


def edited(program, edits, report):
    """The program with a fix's edits applied to the cells that they name."""
    cells = [list(lines) for lines in program.cells]
    for edit in sorted(edits, key=lambda edit: -edit["line"]):
        shown = report["sources"][edit["source"]]["text"].split("\n")[1:]
        lines, old = cells[program.cells.index(shown)], edit["old"].split("\n")
        span = slice(edit["line"] - 2, edit["line"] - 2 + len(old))
        assert lines[span] == old
        lines[span] = edit["new"].splitlines()
    return replace(program, cells=cells)
