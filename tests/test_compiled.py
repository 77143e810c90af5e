"""Errors inside `torch.compile`, the notice that its inside went unseen, and `--eager`."""

import pytest
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import CleanupManager

import gradwatch
import programs
from processes import run_warm
from reporting import write_program

GATE = """
    # expect: error
    # node: SigmoidBackward0
    def gate(x):
        h = x.sigmoid()  # @saved
        h *= 2  # @write
        return h
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 1)
        def forward(self, x):
            x = self.first(x.view(x.shape[0], -1))
            BEFORE
            return self.last(gate(x))
    torch.compile(Net(), ARGUMENTS)(torch.randn(2, 3)).sum().backward()
"""
SILENT = """
    # expect: silent
    @torch.compile(backend="aot_eager", fullgraph=True)
    def gate(x):
        h = x.sigmoid()  # @saved
        h.data.mul_(2)  # @write
        return h.sum()
    w = torch.ones(3, requires_grad=True)
    gate(w).backward()  # @backward
"""


def gated(before="", arguments="backend='aot_eager'"):
    return GATE.replace("BEFORE", before).replace("ARGUMENTS", arguments)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
    yield
    # Or it would look, at exit, for its names in a namespace that the shell has emptied.
    CleanupManager.instance.clear()


@pytest.mark.parametrize(
    "source",
    [
        gated(arguments="backend='aot_eager', dynamic=True"),
        gated("print('a graph break')"),
        gated("with torch.autocast('cpu'): y = self.first(x); x.add_(y)"),
        gated("x = torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False)"),
    ],
    ids=["dynamic shapes", "after a graph break", "harmless under autocast", "after a checkpoint"],
)
def test_an_error_that_the_compiler_meets_has_its_lines(source):
    assert programs.check(source, plain_too=False)["cause"] == "activation_overwritten"


def test_a_compiled_model_under_a_checkpoint_is_not_run_again_by_looking_at_it():
    outcome = programs.run_unchanged("""
        net = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend="eager")
        for _ in range(2):
            x = torch.ones(3, 4, requires_grad=True)
            torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False).sum().backward()
    """)
    assert (outcome.error, outcome.findings) == (None, [])


def test_the_compiler_is_not_given_the_code_that_traces_lines(monkeypatch):
    traced, trace = [], InstructionTranslator.run
    monkeypatch.setattr(
        InstructionTranslator, "run", lambda self: traced.append(self.f_code.co_name) or trace(self)
    )
    source = """
        # expect: silent
        wave = torch.compile(lambda w, x: (w * x).sin(), backend="aot_eager")
        w, array = torch.ones(3, requires_grad=True), np.ones(3, "f")
        early = w * torch.from_numpy(array)
        y = wave(w, torch.from_numpy(array))
        array += 1  # @write
        (y + early).sum().backward()
    """
    programs.check(source)  # the plain run starts the compiler's thread, which would cost the line
    assert set(traced) == {"<lambda>"}


def test_it_has_its_lines_and_its_edit_under_a_default_device_too():
    with torch.device("cpu"):
        finding = programs.check(gated(), plain_too=False)
    assert finding["fixes"][0]["edits"]


def test_finding_the_lines_changes_nothing_and_the_edit_repairs_it():
    program = programs.parse(gated())
    outcome = programs.run_unchanged(program)
    (report,) = outcome.reports
    assert any("never ran" in notice for notice in report["notices"])
    edits = outcome.alarms[0]["fixes"][0]["edits"]
    assert programs.run(programs.edited(program, edits, report)).error is None


def test_a_write_after_a_graph_break_is_placed_in_the_function_as_written():
    programs.check(
        """
        # expect: error
        def step(x):
            print("a graph break")
            h = x.exp()  # @saved
            h.add_(1)  # @write
            return h.sum()
        torch.compile(step, backend="aot_eager")(torch.ones(3, requires_grad=True))
        """,
        plain_too=False,
    )


def test_no_edit_is_offered_where_the_caller_may_count_on_the_write():
    finding = programs.check(
        """
        # expect: error
        def step(x):
            h = x.exp()  # @saved
            kept = h[0]
            h.add_(1)  # @write
            return h.sum(), kept
        torch.compile(step, backend="aot_eager")(torch.ones(3, requires_grad=True))
        """,
        plain_too=False,
    )
    assert finding["cause"] == "compiled_region"
    assert not any(fix["edits"] for fix in finding["fixes"])


def test_a_refused_write_has_its_line():
    source = """
        # expect: related
        def step(w):
            w += 1  # @write
            return w.sum()
        torch.compile(step, backend="aot_eager")(torch.ones(3, requires_grad=True))
    """
    assert programs.check(source, plain_too=False)["cause"] == "leaf_written"


@pytest.mark.parametrize(
    "source",
    [
        gated(arguments="backend='eager'"),
        gated().replace(
            "gate(x))", "torch.utils.checkpoint.checkpoint(gate, x, use_reentrant=False))"
        ),
    ],
    ids=["raised by the real backward", "in a subgraph"],
)
def test_where_the_line_is_unknown_eager_is_suggested(source):
    outcome = programs.run(source)
    (finding,) = outcome.alarms
    assert (finding["kind"], finding["cause"]) == ("error", "compiled_region")
    assert "--eager" in finding["fixes"][0]["title"]


def test_a_region_that_went_unseen_is_told():
    (report,) = programs.run(SILENT).reports
    assert "unseen" in report["headline"]
    assert report["caution"]
    (notice,) = report["notices"]
    assert "line 8" in notice and "--eager" in notice


@pytest.mark.parametrize("source", [SILENT, gated()], ids=["silent", "error"])
def test_eager_sees_inside(source):
    programs.check(source, "--eager", plain_too=False)
    assert gradwatch.last().notices == []


def test_eager_leaves_pytorchs_control_flow_working():
    x = torch.zeros(3, requires_grad=True)
    with gradwatch.watch(eager=True):
        torch.cond(x.sum() == 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_eager_ends_with_its_watch():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    with gradwatch.watch():
        with gradwatch.watch(eager=True):
            double(torch.ones(1))
        assert graphs == []
        double(torch.ones(1))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "command",
    [("gradwatch", "--eager", "--fail-on-silent"), ("pytest", "--gradwatch-eager")],
    ids=lambda command: command[0],
)
def test_eager_on_the_command_line(tmp_path, command):
    source = """
        import torch
        @torch.compile
        def test_gate():
            h = torch.ones(3, requires_grad=True).sigmoid()
            h.data.mul_(2)
            h.sum().backward()
        if __name__ == "__main__":
            test_gate()
    """
    write_program(tmp_path, source, "test_gate.py")
    done = run_warm("-m", *command, "test_gate.py", cwd=tmp_path)
    assert done.returncode != 0
    assert "│ h.data.mul_(2)" in done.stdout + done.stderr


def test_a_watch_that_stopped_inside_compiled_code_does_not_hide_the_next_ones():
    first = gradwatch.watch()
    stop = torch.compiler.disable(lambda: first.stop())
    stopping = torch.compile(lambda x: (x.sin(), stop()), backend="eager")
    first.start()
    stopping(torch.ones(2))
    doubling = torch.compile(lambda x: x.sin() * 2, backend="eager")
    with gradwatch.watch() as second:
        doubling(torch.ones(2, requires_grad=True)).sum().backward()
    assert "ran unseen" in second.report.headline
