"""`w + 1` saves nothing, so it raises no error. A repair must not leave it with its old value."""

from textwrap import indent

import pytest
import torch

from programs import parse, run
from trainings import apply

SHIFT, SCALE = "self.w + 1", "self.w.exp()"
BOTH = f"self.shift = {SHIFT}\nself.scale = {SCALE}"
UPDATES = {
    "optimizer": "opt.step()",
    "every other turn": "if turn % 2: opt.step()",
    "in place": "with torch.no_grad(): m.w -= 0.1 * m.w.grad",
    "new data": "slope = m.w.grad\nm.w.data = m.w.data - 0.1 * slope",
}


def model(setup="", methods="", forward="", before="", loss="m(x)", update="opt.step()"):
    return parse(f"""
from functools import cached_property
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))
{indent(setup, " " * 8)}
{indent(methods, " " * 4)}
    def forward(self, x):
{indent(forward, " " * 8)}
        return x * self.shift * self.scale
m, x = Model(), torch.rand(2)
opt = torch.optim.SGD(m.parameters(), lr=0.1)
{before}
for turn in range(4):
    m.zero_grad()
    ({loss}).sum().backward()
{indent(update, " " * 4)}""")


def weight_after(program):
    outcome = run(program, watched=False)
    assert outcome.error is None
    return outcome.namespace["m"].w.detach().clone()


def check_every_fix(program, expert):
    outcome = run(program)
    assert outcome.alarms[0]["fixes"]
    for index in range(len(outcome.alarms[0]["fixes"])):
        fixed = apply(program, outcome, index)
        torch.testing.assert_close(weight_after(fixed), weight_after(expert))


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize(
    "second, loss",
    [
        ("scale = m.w.exp()", "x * shift * scale"),
        ("factor = shift * m.w.exp()", "x * factor"),
    ],
    ids=["beside the freed one", "under it"],
)
def test_results_from_before_the_loop_are_all_computed_again(second, loss, update):
    program = model(before=f"shift = m.w + 1\n{second}", loss=loss, update=update)
    check_every_fix(program, model(forward=BOTH, update=update))


def property_of(name, value):
    return f"@cached_property\ndef {name}(self): return {value}\n"


UNSET = "self.shift = self.scale = None"
KEPT = {
    "attributes": {"setup": BOTH},
    "an attribute made from another": {
        "setup": f"self.shift = {SHIFT}\nself.half = self.shift - 1\nself.scale = self.half.exp()"
    },
    "an attribute made by way of a local variable": {
        "setup": f"up = {SHIFT}\nself.shift = up * 1\nself.scale = (up - 1).exp()"
    },
    "an attribute that a method makes": {
        "setup": f"self.shift = {SHIFT}\nself.scale = self.make()",
        "methods": f"def make(self):\n    scale = {SCALE}\n    return scale",
    },
    "attributes that are also read without gradients": {
        "setup": BOTH,
        "methods": "@torch.no_grad()\ndef size(self): return self.scale.norm()",
        "forward": "self.scale.shape, self.size()",
    },
    "attributes that only the loop reads": {
        "setup": BOTH,
        "before": "del Model.forward",
        "loss": "x * m.shift * m.scale",
    },
    "decorators": {"methods": property_of("shift", SHIFT) + property_of("scale", SCALE)},
    "one test": {"setup": UNSET, "forward": f"if self.scale is None:\n{indent(BOTH, '    ')}"},
    "two tests": {
        "setup": UNSET,
        "forward": f"if self.shift is None: self.shift = {SHIFT}\n"
        f"if self.scale is None: self.scale = {SCALE}",
    },
}


@pytest.mark.parametrize("parts", KEPT.values(), ids=KEPT)
def test_results_that_a_layer_keeps_are_all_computed_again(parts):
    check_every_fix(model(**parts), model(forward=BOTH))


@pytest.mark.parametrize(
    "parts",
    [
        {"setup": BOTH, "methods": "def reset(self): self.scale = 1"},
        {"setup": BOTH, "methods": "def mask(self): self.scale[0] = 0"},
        {"setup": f"self.shift = 1\nself.scale = {SCALE} * torch.rand(2)"},
        {"setup": f"self.shift = rate = 2\nself.scale = {SCALE} * rate"},
        {"setup": f"self.shift = 1\nself.scale = {SCALE} * nn.Linear(2, 2)(self.w)"},
        {
            "setup": "self.shift = 1\nself.scale = self.make()",
            "methods": f"def make(self):\n    self.shift += 1\n    return {SCALE}",
        },
    ],
    ids=["assigned", "written", "random", "local", "new layer", "side effect"],
)
def test_an_attribute_that_could_not_be_a_property_gets_advice(parts):
    (fix,) = run(model(**parts)).alarms[0]["fixes"]
    assert not fix["edits"]


def test_a_cache_is_not_detached_because_its_weight_is_also_used_directly():
    cached = f"self.shift = {SHIFT}\nif self.scale is None: self.scale = {SCALE}"
    fixes = run(model(UNSET, forward=cached)).alarms[0]["fixes"]
    assert fixes
    assert not any("detach()" in edit["new"] for fix in fixes for edit in fix["edits"])


def test_advice_names_the_result_that_raised_no_error():
    program = model(f"self.shift = {SHIFT}", before="scale = m.w.exp()", loss="m.shift * scale")
    (fix,) = run(program).alarms[0]["fixes"]
    assert fix["title"].startswith("Compute `scale` and `m.shift` again")


@pytest.mark.parametrize(
    "update",
    [
        "w = (w - 0.1 * w.grad).detach().requires_grad_()",
        "w.detach().numpy()[:] -= 0.1 * w.grad.numpy()",
    ],
)
def test_no_graph_is_retained_for_a_loop_whose_update_no_write_shows(update):
    source = f"""
w = torch.ones(2, requires_grad=True)
scale = w.exp()
for _ in range(3):
    scale.sum().backward()
    {update}"""
    (fix,) = run(source).alarms[0]["fixes"]
    assert fix["title"].startswith("Compute `scale` again")


def test_a_copy_that_the_weight_is_measured_against_stays_before_the_loop():
    source = """
net = nn.Linear(2, 2)
opt = torch.optim.SGD(net.parameters(), 0.1)
start = net.weight.clone()
out = net(torch.ones(2))
for _ in range(3):
    opt.zero_grad()
    distance = (net.weight - start).square().sum()
    (out.square().sum() + distance).backward()
    opt.step()"""
    program = parse(source)
    after = run(apply(program, run(program)))
    assert not after.alarms
    assert after.namespace["distance"] > 0


def test_no_graph_is_retained_while_a_loop_steps_the_weights_behind_it():
    source = """
net, choice = nn.Linear(2, 2), nn.Parameter(torch.zeros(2))
net_opt, choice_opt = torch.optim.SGD(net.parameters()), torch.optim.SGD([choice])
mix = choice.softmax(0)
for batch in torch.randn(3, 2):
    choice_opt.zero_grad()
    (net(batch) * mix).sum().backward()
    choice_opt.step()
    net_opt.zero_grad()
    (net(-batch) * mix).sum().backward()
    net_opt.step()"""
    edits = [edit for fix in run(source).alarms[0]["fixes"] for edit in fix["edits"]]
    assert edits
    assert not any("retain_graph" in edit["new"] for edit in edits)


MATRIX = """
a, b = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
opt = torch.optim.SGD([a, b], lr=0.1)
m = {first}
for _ in range(3):
    {filling}
    opt.zero_grad()
    (m - 1).square().sum().backward()
    opt.step()"""


@pytest.mark.parametrize("part", ["a.cos()", "a.cos() * b"])
@pytest.mark.parametrize("other", ["b.sin()", "b.sin() * a"])
def test_a_tensor_that_was_partly_filled_before_the_loop_is_not_detached(part, other):
    source = MATRIX.format(first=f"torch.zeros(2)\nm[0] = {part}", filling=f"m[1] = {other}")
    (fix,) = run(source).alarms[0]["fixes"]
    assert fix["title"].startswith("Compute `m` again")


@pytest.mark.parametrize("first", ["a.repeat(2)", "torch.ones(2)\nm[0] = a\nm = m * 2"])
def test_a_state_whose_parts_are_all_renewed_is_detached(first):
    filling = "for at in range(2): m[at] = m[at].clone().sin() * b"
    source = MATRIX.format(first=first, filling=filling)
    assert run(source).alarms[0]["fixes"][0]["title"].startswith("Detach `m`")
