"""`--keep-going`, with PyTorch on copied saves as the oracle."""

import pytest
import torch

import gradwatch
from processes import run_warm
from programs import case, case_names, gradients, run
from reporting import write_program

ERRORS = [name for name in case_names("*.py") if case(name).expect == "error"]
BEYOND_RESCUE = {"softmax_under_forward_mode"}
SLOW = {"compiled_region_weight_changed"}

SECOND_ORDER = """
g, = torch.autograd.grad(y.sum(), x, create_graph=True)
(g * g).sum().backward()
"""
RESCUED = {
    "an input whose history moves on": "h = x * 2\ny = h.sin()\nh.mul_(x)" + SECOND_ORDER,
    "a constant that gains a history": "c = torch.rand(4)\ny = x.sin() * c\nc.add_(x)"
    + SECOND_ORDER,
    "a view that is turned in place": """
h = (x * 2).view(2, 2)
y = h.sin() * torch.rand(2, 2)
with torch.no_grad():
    h.t_()"""
    + SECOND_ORDER,
    "one of several views": "h = x * 2\ny = h.chunk(2)[0].sin()\nh.mul_(3)" + SECOND_ORDER,
    "a history that moves after many writes": """
h = x * 2
y = h.sin()
for _ in range(20):
    h.detach().add_(1)
h.mul_(x)"""
    + SECOND_ORDER,
    "what a write to a view saved": "y = x * 1\ngate = x[2:].exp()\ny[:2].mul_(gate)\ngate += 1"
    + SECOND_ORDER,
    "an index that an assignment saved": """
y, index = x.repeat(2, 1), torch.tensor([0, 1])
y[1:, index] = 0
index += 2
(y * y).sum().backward()""",
    "a call that overwrites its own operand": "y = x.exp() + 1\ny[:2] *= y[2:]\ny *= y"
    + SECOND_ORDER,
    "a recurrence in one tensor": """
h = torch.ones(30, 4)
for t in range(1, 30):
    h[t] = (h[t - 1] * x).tanh()
h.sum().backward()""",
    "an expanded tensor": "c = torch.rand(1)\ny = x * c.expand(4)\nc += 1\ny.sum().backward()",
    "a conjugate": """
c = torch.rand(4, dtype=torch.cfloat)
y = (x * c * c.conj() * 1j + x * c.conj()).imag
c *= 2
y.sum().backward()""",
    "a write under inference mode": """
c = torch.rand(4)
y = x.sin() * c
with torch.inference_mode():
    c += 1"""
    + SECOND_ORDER,
    "a tensor that is saved for its shape": """
h = x * 1
y = h.gather(0, torch.tensor([1, 1]))
h += 1
y.sum().backward()""",
    "a custom backward that writes to a shared copy": """
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, c):
        ctx.save_for_backward(b, c)
        return a * b * c
    @staticmethod
    def backward(ctx, grad):
        b, c = ctx.saved_tensors
        return b.mul_(c).mul_(grad), None, None
b, c = torch.rand(4), torch.rand(4)
y = Product.apply(x, b, c) + Product.apply(x.sin(), b, c)
b += 1
c += 1
y.sum().backward()""",
    "a gradient that another pass adds to": """
x.sin().sum().backward()
along = (x * x.grad).sum()
x.cos().sum().backward()
along.backward()""",
    "a graph that is walked twice": """
y = x.exp()
y.data.add_(1)
z = y.sigmoid()
z += 1
for _ in range(2):
    z.sum().backward(retain_graph=True)""",
    "a silent write by NumPy": """
array = np.ones(4, dtype=np.float32)
y = x * torch.from_numpy(array)
array += 1
y.sum().backward()""",
    "a silent new storage": "c = torch.rand(4)\ny = x * c\nc.data = c + 1\ny.sum().backward()",
    "a new storage for a weight": "y = x.sin()\nx.data = x.data + 1\ny.sum().backward()",
    "a write under the user's hooks": """
with torch.autograd.graph.saved_tensors_hooks(*hooks):
    y = x.exp()
y += 1
y.sum().backward()""",
}
START = "x = torch.rand(4, requires_grad=True)\nhooks = torch.Tensor.detach, lambda t: t\n"


def with_copies(program):
    if isinstance(program, str):
        program = program.replace("torch.Tensor.detach", "lambda t: t.detach().clone()")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone):
        outcome = run(program, watched=False)
    assert outcome.error is None
    return gradients(outcome)


def check_rescued(program):
    right = with_copies(program)
    outcome = run(program, "--keep-going")
    assert outcome.error is None
    torch.testing.assert_close(gradients(outcome), right)
    assert outcome.alarms
    assert all(alarm["rescued"] for alarm in outcome.alarms)
    return outcome


@pytest.mark.parametrize("name", sorted({*ERRORS[::4]} - BEYOND_RESCUE - SLOW))
def test_case_runs_on_with_the_right_gradient_and_the_same_diagnosis(name):
    program = case(name)
    alarm = check_rescued(program).alarms[0]
    assert alarm["kind"] == "error"
    assert alarm["writes"][0]["site"]["line"] == program.marks["write"][0]


@pytest.mark.parametrize("name", RESCUED)
def test_backward_gets_the_values_that_were_saved(name):
    check_rescued(START + RESCUED[name].strip())


def test_one_run_lists_every_bug_and_what_it_took():
    outcome = check_rescued("""
        x = torch.rand(256, requires_grad=True)
        for _ in range(3):
            y = x.exp()
            y += 1
            y.sum().backward()
        z = x.tanh()
        z.data.mul_(2)
        z.sum().backward()
    """)
    (report,) = outcome.reports
    assert [(one["kind"], one["count"]) for one in outcome.alarms] == [("error", 3), ("silent", 1)]
    assert report["status"] == "error"
    assert "only got this far because of `--keep-going`" in report["notices"][0]
    assert "1 kB" in report["notices"][0]
    assert outcome.alarms[1]["gradient_error"] > 0


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_healthy_loop_copies_nothing(keep_going):
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(True), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    with gradwatch.watch(keep_going=keep_going) as watcher:
        for _ in range(3):
            net(torch.randn(4, 3)).sum().backward()
            optimizer.step()
            net[0].weight.data.clamp_(-0.1, 0.1)
    assert (watcher.report.status, watcher.report.notices) == ("clean", [])
    assert watcher._recording.most_bytes_copied == 0


@pytest.mark.parametrize("write", ["y += 1", "y[:2].mul_(c)\nc += 1"])
def test_without_a_copy_pytorchs_error_stands(write, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.gradwatch]\ncopy-budget-mb = 0")
    monkeypatch.chdir(tmp_path)
    start = "c = torch.rand(2)\ny = x.exp()" + " * 1" * ("c" in write)
    outcome = run(f"{START}{start}\n{write}\ny.sum().backward()", "--keep-going")
    assert "modified by an inplace operation" in str(outcome.error)
    (alarm,) = outcome.alarms
    assert "rescued" not in alarm
    assert alarm["writes"][0]["site"]["code"] == write.split("\n")[-1]
    assert "`copy-budget-mb`" in outcome.reports[0]["notices"][0]


def test_a_silent_error_that_cannot_be_rescued_stops_the_run():
    outcome = run(case("checkpoint_recomputes_with_new_mask"), "--keep-going")
    assert isinstance(outcome.error, gradwatch.StaleWriteError)
    assert [alarm["kind"] for alarm in outcome.alarms] == ["silent"]


def test_the_command_line_runs_on_and_obeys_the_scripts_own_project(tmp_path):
    source = """
        import torch
        x = torch.rand(2, requires_grad=True)
        y, z = x.exp(), x.tanh()
        y += 1
        z.data.mul_(2)
        (y + z).sum().backward()
        print("finished")
    """
    write_program(tmp_path, source, "project/train.py")
    (tmp_path / "project/pyproject.toml").write_text("[tool.gradwatch]\nignore = ['train.py']")
    options = "--keep-going", "--fail-on-silent"
    result = run_warm("-m", "gradwatch", *options, "project/train.py", cwd=tmp_path)
    told = " ".join(result.stderr.split())
    assert (result.returncode, result.stdout) == (3, "finished\n")
    assert "Rescued error: `y += 1`" in told
    assert "That line is marked as ignored." in told


def test_pytest_fails_a_rescued_test_at_its_end_and_passes_an_ignored_write(tmp_path):
    source = """
        import torch
        def test_two_bugs():
            x = torch.rand(2, requires_grad=True)
            y = x.exp()
            y += 1
            y.sum().backward()
            z = x.tanh()
            z *= 2
            z.sum().backward()
        def test_known():
            y = torch.rand(2, requires_grad=True).exp()
            y.data.mul_(2)  # gradwatch: ignore
            y.sum().backward()
    """
    write_program(tmp_path, source, "test_bugs.py")
    options = "-p", "gradwatch.hosts.pytest.plugin", "--gradwatch-keep-going"
    result = run_warm("-m", "pytest", *options, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 failed, 1 passed" in result.stdout
    assert all(f"Rescued error: `{write}`" in result.stdout for write in ("y += 1", "z *= 2"))


def test_a_copy_from_an_earlier_watch_is_used_and_counted():
    x = torch.rand(256, requires_grad=True)
    with gradwatch.watch(keep_going=True):
        y = x.exp()
        y += 1
    with gradwatch.watch(keep_going=True) as watcher:
        y.sum().backward()
    assert torch.equal(x.grad, x.exp())
    assert "kB at most" in watcher.report.notices[0]


def test_the_rescue_ends_with_the_watch():
    x = torch.rand(2, requires_grad=True)
    with gradwatch.watch(keep_going=True):
        y = x.exp()
        y += 1
        y.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="is at version 1; expected version 0"):
        y.sum().backward()


def test_each_tensor_that_a_custom_function_saved_is_rescued():
    outcome = check_rescued("""
        class Swish(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                y = h * h.sigmoid()
                ctx.save_for_backward(h, y)
                return y
            @staticmethod
            def backward(ctx, grad):
                h, y = ctx.saved_tensors
                return grad * (y + h.sigmoid() * (1 - y))
        x = torch.randn(8, requires_grad=True)
        h = x * 2
        y = Swish.apply(h)
        y += 1
        h.relu_()
        (y * h).sum().backward()
    """)
    assert len(outcome.alarms) == 2


def test_an_ignored_write_that_cannot_be_rescued_is_told():
    source = """
        from torch.utils.checkpoint import checkpoint
        layer, x = nn.Linear(2, 2), torch.rand(2, requires_grad=True)
        y = checkpoint(layer, x, use_reentrant=True)
        layer.weight.data.mul_(2)  # gradwatch: ignore
        y.sum().backward()
    """
    outcome = run(source, "--keep-going")
    assert not (outcome.error or outcome.alarms)
    assert "can still be wrong" in outcome.reports[0]["notices"][0]


def test_the_memory_of_an_earlier_watch_s_copies_is_not_counted():
    def spoiled(size):
        y = torch.rand(size, requires_grad=True).exp()
        y += 1
        return y

    with gradwatch.watch(keep_going=True):
        large = spoiled(1 << 18)
    with gradwatch.watch(keep_going=True) as small:
        spoiled(4).sum().backward()
    with gradwatch.watch(keep_going=True) as later:
        large.sum().backward()
    assert "took 16 B" in small.report.notices[0]
    assert "took 1 MB" in later.report.notices[0]


def test_a_write_to_what_one_node_saved_twice_is_one_finding():
    outcome = run(
        """
        x = torch.full((2,), 3.0, requires_grad=True)
        h = x * 1
        y = torch.addcmul(x, h, h.data.requires_grad_())
        h.detach().mul_(2)
        y.sum().backward()
        """,
        "--keep-going",
    )
    assert [finding["kind"] for finding in outcome.findings] == ["error"]
    assert gradients(outcome)["x"].tolist() == [4, 4]
