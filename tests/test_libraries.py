"""Bugs within installed packages: whose code is whose, the lines shown, and the advice."""

import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import pytest
import torch

import gradwatch
from gradwatch.hosts.cli.options import parse
from gradwatch.render.html import to_html
from gradwatch.trace import installed
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.recording import Options
from gradwatch.watcher import Watcher
from reporting import BROKEN, Markup, watch_source, write_program

LIBRARY = """
import torch
from torch import nn

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(2, 2), nn.Sigmoid()
    def forward(self, x):
        gate = self.gate(self.layer(x))
        gate += 1
        return gate

class Doubling(nn.Module):
    def forward(self, scale, x):
        x *= scale
        return x

class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.times = nn.Linear(2, 2), Doubling()
    def forward(self, x):
        return self.times(2, self.layer(x).exp())

class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
    def forward(self, x):
        first, second = self.layer(x).exp(), self.layer(x).tanh()
        first += 1
        second -= 1
        return first + second

class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = 0
    def forward(self, x, gives_level=False):
        self.level = (self.level + x).tanh()
        return self.level if gives_level else self.level * 2

class Memory:
    last = 0
    def recall(self, x):
        self.last = (self.last + x).tanh()
        return self.last * 2

def advance(x, level):
    return (x + level).tanh()

def rectified():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ReLU(inplace=True))

def normalise(scores):
    scores /= 2
    return scores

def fit(model, compute_loss=lambda model: model(torch.ones(1, 2)).sum(), before_backward=None):
    loss = compute_loss(model)
    loss /= 4
    if before_backward:
        before_backward(model)
    loss.backward()
"""
START = "import torch, tinyfit\nfrom torch import nn\ntorch.manual_seed(0)\n"


@pytest.fixture
def watched(tmp_path, monkeypatch):
    folder = write_program(tmp_path, LIBRARY, "lib/site-packages/tinyfit/__init__.py").parents[1]
    monkeypatch.syspath_prepend(folder)

    def run(source, own=()):
        path, names = write_program(tmp_path, START + source), {}
        with suppress(RuntimeError), Watcher(Options(), namespace=names, own=own) as watcher:
            exec(compile(path.read_text(), path, "exec"), names)
        return watcher.report

    yield run
    sys.modules.pop("tinyfit", None)


def titles(report):
    return [fix.title for fix in report.findings[0].fixes]


def test_each_place_shows_the_librarys_line_beside_the_users(watched):
    report = watched("model = nn.Sequential(tinyfit.Gated())\ntinyfit.fit(model)")
    [finding] = report.alarms
    assert finding.headline.startswith("`gate += 1` in `tinyfit` overwrote")
    assert {place.site.code for place in finding.places} == {"tinyfit.fit(model)"}
    lines = [place.library for place in finding.places]
    assert [(line.site.code.strip(), line.get("module")) for line in lines] == [
        ("gate = self.gate(self.layer(x))", "model.0.gate"),
        ("gate += 1", "model.0"),
        ("loss.backward()", None),
    ]
    assert [quote.role for quote in finding.places[1].quotes] == ["site", "library"]
    for text in (str(report), Markup(to_html(report.to_dict(), max_picture_bytes=0)).text):
        assert "tinyfit/__init__.py:11" in text
        assert "inside tinyfit, in module model.0" in text
    assert titles(report)[-1] == "Report `tinyfit/__init__.py:11` to the authors of `tinyfit`"


def test_two_bugs_within_one_call_are_two_findings(watched):
    report = watched("tinyfit.fit(tinyfit.Twice())")
    lines = {finding.places[1].library.site.code.strip() for finding in report.findings}
    assert lines == {"first += 1", "second -= 1"}


@pytest.mark.parametrize(
    ("model", "path", "plain"),
    [
        ("Gated()", "model.gate", "torch.sigmoid(y) + 1"),
        ("Chain()", "model.times", "y.exp() * 2"),
        ("rectified()", "model.2", "y.tanh().relu()"),
    ],
)
def test_following_the_advice_on_a_module_gives_the_right_gradient(watched, model, path, plain):
    build = f"model = tinyfit.{model}\n"
    named, remedy = sorted(
        re.findall("`(.+?)`", titles(watched(build + "tinyfit.fit(model)"))[0]),
        key=lambda text: text != path,
    )
    assert named == path
    names = {}
    exec(f"{START}{build}model.get_submodule({path[6:]!r}).{remedy}\ntinyfit.fit(model)", names)
    layer = next(names["model"].children())
    loss = eval(plain, {"torch": torch, "y": layer(torch.ones(1, 2))}).sum() / 4
    torch.testing.assert_close(layer.weight.grad, *torch.autograd.grad(loss, layer.weight))


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (
            "y = torch.ones(2, requires_grad=True).exp()\ntinyfit.normalise(y).sum().backward()",
            "Give `tinyfit.normalise(y)` a copy of `y`",
        ),
        (
            "def my_loss(model):\n    return model(torch.ones(2)).sum().exp()\n"
            "tinyfit.fit(nn.Linear(2, 2), my_loss)",
            "Have your `my_loss` hand on a copy",
        ),
        (
            "def clip(model):\n    model[1].weight.data.clamp_(-0.01, 0.01)\n"
            "tinyfit.fit(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), before_backward=clip)",
            "Move the write from your `clip` to a hook or callback",
        ),
    ],
)
def test_the_users_part_in_the_bug_gets_advice_and_no_blame_goes_upstream(watched, source, advice):
    offered = titles(watched(source))
    assert any(title.startswith(advice) for title in offered), offered
    assert not any("authors" in title for title in offered)


def test_a_package_counts_as_ones_own_by_option_or_setting(watched, tmp_path, monkeypatch):
    source = "tinyfit.fit(tinyfit.Gated())"
    by_option = watched(source, own=parse(["--own", "tinyfit", "train.py"]).own)
    assert watched(source).findings[0].writes[0].site.code == source
    write_program(tmp_path, '[tool.gradwatch]\nown = ["tinyfit"]', "pyproject.toml")
    monkeypatch.chdir(tmp_path)
    for report in (by_option, watched(source)):
        [finding] = report.alarms
        assert finding.writes[0].site.code.strip() == "gate += 1"
        assert finding.fixes[0].edits[0].new.strip() == "gate = gate + 1"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("my-lib", "as you import it"), ("no_such_lib", "is installed"), ("torch.nn", "PyTorch")],
)
def test_a_bad_name_for_ones_own_package_is_refused(name, complaint):
    with pytest.raises(gradwatch.GradwatchError, match=f"`{name}` cannot count.*{complaint}"):
        gradwatch.watch(own=name)


@pytest.mark.parametrize("name", ["site-packages-notes.py", "dist-packages/train.py"])
def test_a_name_does_not_make_a_file_installed(tmp_path, name):
    assert watch_source(tmp_path, BROKEN, name).findings[0].fixes[0].edits


def test_launchers_and_a_linked_standard_library_are_not_the_users(tmp_path, monkeypatch):
    scripts = Path(sysconfig.get_path("scripts"))
    assert not is_users_file(str(scripts / "gradwatch"))
    assert is_users_file(str(scripts / "train.py"))
    # As under Homebrew, whose prefix is a link to the folder that the library loads from.
    real = write_program(tmp_path, "", "Cellar/lib/runpy.py")
    (tmp_path / "opt").symlink_to(tmp_path / "Cellar")
    monkeypatch.setattr(installed.os, "__file__", str(tmp_path / "opt/lib/os.py"))
    assert not is_users_file(str(real))
    assert is_users_file(str(tmp_path / "Cellar/library/train.py"))


@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize(
    ("forward", "carrier", "is_inside"),
    [
        ("out = neuron(net(x))", "`neuron.level`", True),
        ("out = neuron(net(x), gives_level=True)", "`neuron.level`", True),
        ("out = memory.recall(net(x))", "result that `memory.recall(net(x))` kept", True),
        ("out = tinyfit.advance(net(x), level); level = out", "`level`", False),
        ("out = level = tinyfit.advance(net(x), level)", "`level`", False),
    ],
)
def test_a_state_that_a_library_keeps_is_not_put_down_to_its_result(
    watched, forward, carrier, is_inside, retain
):
    report = watched(f"""
net, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(1, 2)
neuron, memory, level = tinyfit.Neuron(), tinyfit.Memory(), 0
opt = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(2):
    {forward}
    out.sum().backward(retain_graph={retain})
    opt.step()
""")
    assert carrier in report.findings[0].headline
    assert titles(report)[0].startswith("Clear") == is_inside


def test_a_module_that_a_library_wrote_to_a_temporary_file_is_not_the_users(tmp_path, monkeypatch):
    generated, module = str(tmp_path / "Conv_propagate_x1_k9qz0.py"), ModuleType("Conv_propagate")
    module.__file__ = generated
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert not is_users_file(generated)
    assert is_users_file(str(tmp_path / "Conv_propagate_baseline.py"))
