"""The size of a silent error, the findings that are only notes, and those that share a fix."""

import textwrap

import pytest
import torch

import gradwatch
from gradwatch.record.silent import line_tracer
from programs import check, gradients, run, run_unchanged

START = "x = torch.rand(4, requires_grad=True)\n"
SQUARE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, power, h):
        {keep}
        return h * h
    @staticmethod
    def backward(ctx, grad):
        {effect}
        return None, 2 * {kept} * grad
h = x * 1
y = Square.apply(2, h)
h.data.add_(1)
"""
SAVED = {"keep": "ctx.save_for_backward(h)", "kept": "ctx.saved_tensors[0]"}
# In each, the wrong node hands its gradient straight to `x`.
MEASURED = {
    "a part of the saved tensor": "y = x.exp()\ny.data[1] = 9",
    "a transposed weight": "w = torch.rand(3, 4)\ny = F.linear(x[None], w)\nw.data.mul_(1.01)",
    "a view in a larger memory": "c = torch.rand(9)\ny = x * c[1::2]\nc.data[:4] = 0",
    "an expanded tensor": "c = torch.rand(1)\ny = x * c.expand(4)\nc.data += 1",
    "an index": "i = torch.tensor([0, 0, 1])\ny = x.index_select(0, i)\ni.data[0] = 3",
    "a product": "y = x.prod()\ny.data.add_(1)",
    "two saves of one node": "c = torch.rand(4)\ny = x ** c\nc.data += 1\nx.data += 1",
    "a new storage": "c = torch.rand(4)\ny = x * c\nc.data = c * 2",
    "a write to a view": "c, y = torch.rand(2), x * 1\ny[:2].mul_(c)\nc.data.zero_()",
    "a vanishing gradient": "h = x.exp()\ny = h * 1e-30\nh.data.mul_(2)",
    "beside a far larger gradient": "g = torch.full((4,), 1e-7, requires_grad=True)\n"
    "y = x * g\ng.data.mul_(2)",
    "a broadcast operand": "c = torch.randn(50, 4)\ny = x * c\nc.data += 0.05",
    "a custom Function": SQUARE.format(effect="", **SAVED),
    "a tensor kept on ctx": SQUARE.format(keep="ctx.h = h", effect="", kept="ctx.h"),
    "the user's hooks": """
def unpack(tensor):
    print("unpacked")
    return tensor
with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
    y = x.exp()
y += 1""",
}


def true_error(source):
    got = gradients(run(source, watched=False))["x"].double()
    unwritten = "\n".join(line for line in source.split("\n") if not is_write(line))
    right = gradients(run(unwritten, watched=False))["x"].double()
    return float((got - right).norm() / right.norm())


def is_write(line):
    return ".data" in line or "+= 1" in line


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.gradwatch]\n{text}")


@pytest.mark.parametrize("name", MEASURED)
def test_gradient_error_is_the_true_one(name):
    source = f"{START}{MEASURED[name]}\ny.sum().backward()"
    expected, alarms = true_error(source), run_unchanged(source).alarms
    assert alarms
    for alarm in alarms:
        assert alarm["gradient_error"] == pytest.approx(expected, rel=1e-3)
        assert alarm["weights"] == ["x"]
        assert "%" in alarm["headline"]


@pytest.mark.parametrize("effect", ["print('ran')", "torch.rand(1)", "x.data.add_(1)"])
def test_a_backward_with_an_effect_is_not_run_twice(effect):
    source = f"{START}{SQUARE.format(effect=effect, **SAVED)}\ny.sum().backward()"
    (alarm,) = run_unchanged(source).alarms
    assert "gradient_error" not in alarm
    assert "The size of the error is unknown." in alarm["effect"]


NUMPY = """
    x, array = torch.rand(4, requires_grad=True), np.ones(4, dtype=np.float32)
    for _ in range({steps}):
        array[:] = 1
        y = x * torch.from_numpy(array)
        array *= 3  {comment}
        y.sum().backward()
"""


def test_a_write_by_numpy_is_measured_under_deep_or_when_it_comes_again():
    (alarm,) = run(NUMPY.format(steps=1, comment="")).alarms
    assert "gradient_error" not in alarm
    assert "`--deep`" in " ".join(alarm["effect"])
    for steps, options in [(1, "--deep"), (2, "")]:
        (alarm,) = run(NUMPY.format(steps=steps, comment=""), options).alarms
        assert alarm["gradient_error"] == pytest.approx(2)


def test_past_the_budget_the_size_is_unknown(settings):
    settings("copy-budget-mb = 0.001")
    source = "y = torch.rand({}, requires_grad=True).exp()\ny.data += 1\ny.sum().backward()"
    assert "gradient_error" in run(source.format(200)).alarms[0]
    (alarm,) = run(source.format(300)).alarms
    assert "gradient_error" not in alarm
    assert "`copy-budget-mb`" in " ".join(alarm["effect"])


LOOP = """
    x = torch.rand(4, requires_grad=True)
    for factor in {factors}:
        y = x.exp()
        y.data.mul_(factor)  {comment}
        y.sum().backward()
"""


def test_a_long_run_has_its_worst_and_latest_error():
    outcome = run(LOOP.format(factors=[1 + 1e-7, 1.01, 1.5, 1.1], comment=""))
    (alarm,) = outcome.findings
    assert alarm["gradient_error"] == pytest.approx(0.5)
    assert alarm["latest_gradient_error"] == pytest.approx(0.1)
    assert alarm["summary"].startswith("worst 50%, latest 10% · in 4 backward passes")
    report = gradwatch.last()
    for shown in (" ".join(str(report).split()), report._repr_mimebundle_()["text/html"]):
        assert "50% at worst, and 10% the last time. It reaches" in shown


def test_weights_are_only_said_to_be_reached_if_each_error_was_measured():
    (alarm,) = run("""
        rows, layer = np.ones((2, 3), "f"), nn.Linear(3, 1)
        for step in range(3):
            loss = layer(torch.from_numpy(rows)).square().sum()
            rows += 1
            loss.backward()
    """).alarms
    told = " ".join(alarm["effect"])
    assert "Some of the errors have no size" in told
    assert "It reaches" not in told


SCALED = """
    x = torch.rand(4, dtype=torch.float16, requires_grad=True)
    for scale in {scales}:
        c = torch.ones_like(x)
        y = x * c
        c.data.mul_(1.25)
        y.backward(torch.full_like(y, scale))
"""


def test_the_overflows_of_a_scaled_gradient_do_not_count_as_sizes(settings):
    (alarm,) = run(SCALED.format(scales="[torch.inf]")).alarms
    assert "gradient_error" not in alarm
    assert "already NaN or infinite" in " ".join(alarm["effect"])
    source = SCALED.format(scales="[torch.inf, 60000, 1]")
    (alarm,) = run(source).alarms
    assert alarm["gradient_error"] == pytest.approx(0.25, rel=1e-2)
    assert "no size" not in " ".join(alarm["effect"])
    settings("tolerance = 0.3")
    assert [note["excuse"] for note in run(source).findings] == ["tolerated"]


def test_a_pass_counts_once_where_only_some_of_its_writes_have_a_line(monkeypatch):
    monkeypatch.setattr(line_tracer, "BUDGET", 1 << 20)
    (alarm,) = run("""
        x, array = torch.rand(4, requires_grad=True), np.ones(4, dtype=np.float32)
        for _ in range(2):
            loss = 0
            for _ in range(20):
                loss = loss + x * torch.from_numpy(array)
                array += 1
            loss.sum().backward()
    """).alarms
    assert "in 2 backward passes" in alarm["summary"]


def test_only_the_weights_behind_the_wrong_edge_are_named():
    (alarm,) = run("""
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        y = net(torch.rand(3, 2))
        net[1].weight.data += 1
        y.sum().backward()
    """).alarms
    assert sorted(alarm["weights"]) == ["net.0.bias", "net.0.weight"]


def test_a_write_that_was_undone_is_not_blamed_for_a_later_one():
    finding = check("""
        # expect: silent
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        y, backup = net(torch.rand(3, 2)), net[1].weight.data.clone()
        net[1].weight.data.zero_()
        net[1].weight.data.copy_(backup)
        net[1].weight.data.mul_(2)  # @write
        y.sum().backward()
    """)
    assert len(finding["writes"]) == 1


def test_an_ignored_line_is_not_blamed_for_the_alarm_of_another():
    finding = run(f"""{START}y = x.exp()
y.data.mul_(0.999)  # gradwatch: ignore
y.data.neg_()
y.sum().backward()""").alarms[0]
    assert finding["headline"].startswith("`y.data.neg_()`")


def test_rounding_stays_a_note_in_a_gradient_whose_terms_cancel():
    (note,) = run("""
        gain, h = torch.ones(1, requires_grad=True), torch.randn(500)
        h -= h.mean() - 1e-4
        y = h * gain
        h.data.mul_(0.7).div_(0.7)
        y.sum().backward()
    """).findings
    assert (note["excuse"], note["gradient_error"] > 1e-6) == ("rounding", True)


def test_an_error_with_no_finite_size_is_an_alarm():
    (alarm,) = run(LOOP.format(factors="[torch.nan]", comment="")).alarms
    assert "gradient_error" not in alarm
    assert "beyond measure" in alarm["headline"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_rounding_is_a_quiet_note(dtype):
    outcome = run(f"""
        layer, delta = nn.Linear(16, 16).to(torch.{dtype}), torch.randn(16, 16) / 10
        y = layer(torch.randn(4, 16, dtype=torch.{dtype}, requires_grad=True))
        layer.weight.data += delta.to(y.dtype) / 3
        layer.weight.data -= delta.to(y.dtype) / 3
        y.square().sum().backward()
    """)
    (note,) = outcome.findings
    assert (note["kind"], note["quiet"], note["excuse"]) == ("latent", True, "rounding")
    assert outcome.reports[0]["status"] == "clean"


@pytest.mark.parametrize(("factor", "excuse"), [(1.001, "tolerated"), (3, None)])
def test_a_tolerance_holds_for_a_gradient_with_infinities_too(settings, factor, excuse):
    settings("tolerance = 0.02")
    (finding,) = run(f"""
        x, scale = torch.tensor([-1.0, 2.0], requires_grad=True), torch.ones(2)
        h = x.relu() * scale
        scale.data.mul_({factor})
        h.sqrt().sum().backward()
    """).findings
    assert finding.get("excuse") == excuse


def test_a_tolerance_holds_until_one_error_passes_it(settings):
    settings("tolerance = 0.02")
    (note,) = run(LOOP.format(factors=[1.01, 1.001], comment="")).findings
    assert (note["kind"], note["excuse"]) == ("latent", "tolerated")
    (write,) = (one for one in gradwatch.last().to_dict()["operations"] if one["op"] == "mul_")
    assert write["verdict"].startswith("backward read the changed values")
    (alarm,) = run(LOOP.format(factors=[1.01, 1.03, 1.01], comment="")).findings
    assert (alarm["kind"], alarm["count"]) == ("silent", 3)


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        (LOOP.format(factors=[2], comment="# gradwatch: ignore (meant)"), ["latent"]),
        (LOOP.format(factors=[2], comment="; '# gradwatch: ignore'"), ["silent"]),
        (LOOP.format(factors=[2], comment="# gradwatch: ignore\n        y.data += 1"), ["silent"]),
        (NUMPY.format(steps=60, comment="# gradwatch: ignore"), ["latent"]),
        (f"{START}y = x.exp()\ny += 1  # gradwatch: ignore\ny.sum().backward()", ["error"]),
    ],
)
def test_a_comment_excuses_its_own_silent_write_only(source, kinds):
    assert [finding["kind"] for finding in run(source).findings] == kinds


AFTER_MANY = """
# expect: silent
x, scale = torch.rand(4, requires_grad=True), torch.rand(4)
y = (x * scale).sin()  # @saved
for _ in range(30):
    {many}
{last}  # @write
y.sum().backward()
"""


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("last", ["scale.data += 1", "scale.numpy()[0] += 1"])
def test_many_writes_that_change_nothing_are_not_blamed_for_a_later_one(last):
    check(AFTER_MANY.format(many="scale.data.clamp_(0, 1)", last=last))


@pytest.mark.parametrize("last", ["scale.data += 1", "scale.data = scale.data + 1"])
def test_many_ignored_writes_do_not_excuse_another_line(last):
    source = AFTER_MANY.format(many="scale.data.mul_(1.1)  # gradwatch: ignore", last=last)
    (alarm,) = run(source).alarms
    assert alarm["writes"][-1]["site"]["code"] == last


MODULE = """class Average:
    def update(self, y):
        y.data.mul_(2)
"""


@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        *((p, "clean") for p in ("lib", "lib/", "./lib/ema.py", "ema.py", "lib/*.py", "ema.py:3")),
        *((f"lib/ema.py:{name}", "clean") for name in ("update", "Average", "Average.update")),
        *(("ema.py:2-3", "clean"), ("ema.py:3-9", "clean"), ("ema.py:1-2", "silent")),
        *((p, "silent") for p in ("ema.py:2", "ma.py", "ema.py:other", "tmp", "test_harm.py")),
    ],
)
def test_ignore_names_files_lines_and_functions(pattern, status, settings, tmp_path):
    settings(f"ignore = ['{pattern}']")
    (path := tmp_path / "lib/ema.py").parent.mkdir()
    path.write_text(MODULE)
    exec(compile(MODULE, str(path), "exec"), names := {})
    with gradwatch.watch() as watcher:
        y = torch.rand(2, requires_grad=True).exp()
        names["Average"]().update(y)
        y.sum().backward()
    assert (watcher.report.status, watcher.alarmed) == (status, status == "silent")


def test_findings_with_one_fix_are_told_once():
    outcome = run("""
        a, b = nn.Linear(2, 2), nn.Linear(2, 2)
        h = a(torch.rand(3, 2, requires_grad=True))
        loss = b(h).sum()
        for p in [*a.parameters(), *b.parameters()]:
            p.data.clamp_(-0.01, 0.01)
        loss.backward()
    """)
    (alarm,) = outcome.findings
    assert (alarm["count"], alarm["saved"]["site"]["line"]) == (2, 4)
    assert [other["saved"]["line"] for other in alarm["mended_too"]] == [3]
    assert "The same fix mends `a.weight` (saved on line 3)." in alarm["effect"]


def test_findings_with_other_fixes_stay_apart():
    source = f"{START}y = x.exp()\nz = x.tanh()\ny += 1\nz += 1\n(y + z).sum().backward()"
    assert len(run(source).findings) == 2


MASKED = """
from torch.utils.checkpoint import checkpoint
x, bias = torch.rand(4, requires_grad=True), torch.tensor([0.1, 0.2, 0.3, -1e9])
y = checkpoint(lambda h: (h + bias).softmax(0), x, use_reentrant=False)
{}
y[0].backward()
"""


@pytest.mark.parametrize(
    ("write", "excuse"),
    [
        ("bias[0] += 2", None),
        ("bias += torch.tensor([2, 0, 0, 64])", None),
        ("bias[:3] *= 1 + 2e-7", "rounding"),
    ],
)
def test_a_mask_s_huge_entries_do_not_make_a_change_pass_for_rounding(write, excuse):
    (finding,) = run(MASKED.format(write)).findings
    assert finding.get("excuse") == excuse


PRODUCT = """
w, x = {}, torch.rand(4, requires_grad=True)
y = w @ x
{}
zeros = torch.zeros(4, requires_grad=True)
(g,) = torch.autograd.grad(y, x, zeros, create_graph={})
"""


@pytest.mark.parametrize("builds_graph", [True, False])
@pytest.mark.parametrize(
    ("weight", "write"),
    [("torch.eye(4)", "w.data.mul_(2)"), ("torch.from_numpy(a := np.eye(4, dtype='f'))", "a *= 2")],
)
def test_zeros_hide_no_stale_read_from_a_second_derivative(weight, write, builds_graph):
    outcome = run_unchanged(PRODUCT.format(weight, write, builds_graph))
    assert len(outcome.alarms) == builds_graph
    assert not any("gradient_error" in alarm for alarm in outcome.alarms)
    if builds_graph:
        (slope,) = torch.autograd.grad(outcome.namespace["g"].sum(), outcome.namespace["zeros"])
        assert slope.tolist() == [2] * 4


def test_only_the_whole_word_ignores_a_line():
    source = "y = x.exp()\ny.data.mul_(2)  # gradwatch: ignore-next-line\ny.sum().backward()"
    assert run(START + source).alarms


def test_zeros_that_stay_zero_in_a_second_derivative_are_no_alarm():
    source = """
        scale = torch.ones(4)
        y = x * scale
        scale.data.mul_(2)
        (g,) = torch.autograd.grad((y - 9).relu().square().sum(), x, create_graph=True)
        g.square().sum().backward()
    """
    (report,) = run_unchanged(START + textwrap.dedent(source)).reports
    assert report["status"] == "clean"


def test_a_change_to_an_8_bit_float_is_found():
    source = MASKED.replace("-1e9])", "1]).to(torch.float8_e4m3fn)").replace(
        "+ bias", "+ bias.float()"
    )
    assert run(source.format("bias.data.copy_(torch.ones(4))")).alarms


def test_weights_that_are_not_named_are_still_counted():
    (finding,) = run("""
        net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
        h = torch.randn(2, 3)
        for _ in range(9):
            h = h + torch.ones(3, requires_grad=True)
        h = net(h).tanh()
        h.data.mul_(0.5)
        h.sum().backward()
    """).alarms
    assert "and 12 more" in " ".join(finding["effect"])


def test_a_write_to_a_part_is_not_said_to_reach_every_weight():
    (finding,) = run("""
        left, right, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(2, 3)
        h = torch.cat([left(x), right(x)], 1).tanh()
        h.data[:, :3].mul_(0.5)
        h.sum().backward()
    """).alarms
    assert "It can reach" in " ".join(finding["effect"])
