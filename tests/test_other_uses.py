"""An edit changes every use of its line, and also those that the failing pass did not make."""

import pytest
import torch

from programs import parse, run
from reporting import watch_source
from trainings import apply

SETUP = "net, x = nn.Linear(4, 4), torch.randn(3, 4)\n"

# Each leaves in `seen` what the edit must not change.
SAME_RESULT = {
    "a module that is passed on": """
class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
    def forward(self, h):
        return self.activation(h) + h
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)
        self.block = Block(self.act)
    def forward(self, h):
        h = torch.tanh(self.block(h) - 0.2)
        h = self.act(h)
        return h
seen = Model()(net(x))
seen.sum().backward()
""",
    "a module that a lambda hands out": """
relu = nn.ReLU(inplace=True)
pick = lambda: relu
def block(h):
    out = torch.tanh(pick()(h) + h - 0.2)
    out = relu(out)
    return out
seen = block(net(x))
seen.sum().backward()
""",
    "an inner call that returns its argument": """
relu, drop = nn.ReLU(inplace=True), nn.Dropout().eval()
def block(h):
    out = torch.tanh(net(relu(drop(h))) + h)
    out = relu(out)
    return out
seen = block(x)
seen.sum().backward()
""",
    "a result that the caller reads after backward": """
def chances():
    p = net(x).sigmoid()
    loss = p.mean()
    plain = p.detach()
    plain[:, 0] = 0
    return p, loss
out, loss = chances()
loss.backward()
seen = out + 0
""",
    "a comparison in place": """
def votes():
    p = net(x).sigmoid()
    loss = p.mean()
    p.gt_(0.4)
    return loss + (p + p).sum()
seen = votes()
seen.backward()
""",
    "an op that autocast would cast": """
def mix():
    h = torch.tanh(x * net.bias)
    h.addmm_(x, torch.eye(4))
    return h
with torch.autocast("cpu"):
    seen = mix()
seen.sum().backward()
""",
    "a helper that is also called for its write": """
def block_first(scores):
    scores[:, 0] = 0
    return scores
block_first(net(x).softmax(1)).square().sum().backward()
seen = torch.ones(3, 4)
block_first(seen)
""",
    "a slice in another branch": """
seen = torch.zeros(8, 4)
def step(is_cached):
    if is_cached:
        h = seen[: len(x)]
    else:
        h = net(x).tanh()
    h += x
    return h
step(False).sum().backward()
step(True)
""",
    "a product that starts as a number": """
def returns():
    total, discount = 0, 1.0
    for _ in range(3):
        total = total + discount * net(x)
        discount *= net(x).sigmoid()
    return total.sum()
seen = returns()
seen.backward()
""",
    "a state that starts as None": """
cell = nn.GRUCell(4, 4)
def unroll():
    h, total = None, 0
    for _ in range(3):
        new = cell(x, h)
        total = total + new.sum()
        if h is None:
            h = torch.zeros(3, 4)
        h[:2] = new[:2].detach()
    return total
seen = unroll()
seen.backward()
""",
}


@pytest.mark.parametrize("source", SAME_RESULT.values(), ids=SAME_RESULT)
def test_the_first_edit_gives_what_the_program_would_with_copied_saves(source):
    program = parse(SETUP + source)
    mended = run(apply(program, run(program)), watched=False)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone):
        meant = run(program, watched=False)
    assert mended.error is None
    torch.testing.assert_close(mended.namespace["seen"], meant.namespace["seen"])


NO_PROMISE = {
    "an average that would pass the step": """
teacher, opt = nn.Linear(4, 4).requires_grad_(False), torch.optim.SGD(net.parameters(), 0.5)
def optimize(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
@torch.no_grad()
def follow():
    for own, other in zip(teacher.parameters(), net.parameters()):
        own.lerp_(other, 0.5)
loss = teacher(net(x)).square().mean()
follow()
optimize(loss)
""",
    "a count that is read beside backward": """
@torch.no_grad()
def clip():
    return net.weight.clamp_(-0.2, 0.2).numel()
loss = net(net(x)).sum()
count = clip()
if loss.isfinite():
    loss.backward()
    print(count)
""",
    "a layer that the caller chooses": """
def block(first):
    return nn.Sequential(first(), nn.ReLU(True), nn.Linear(4, 4))
skip, top = block(nn.Identity), block(nn.Tanh)
h = net(x)
top(skip(h) + h).sum().backward()
""",
}


@pytest.mark.parametrize("source", NO_PROMISE.values(), ids=NO_PROMISE)
def test_an_edit_that_changes_the_result_does_not_promise_to_keep_it(source):
    fixes = run(parse(SETUP + source)).alarms[0]["fixes"]
    assert not fixes[0]["keeps_result"]
    assert not any("after backward" in fix["title"] for fix in fixes)


@pytest.mark.parametrize(
    "source",
    [
        "def value(s):\n    with torch.no_grad():\n        v = net(s)\n    return v\n"
        "goal = value(x + 1)\nguess = value(x)\n",
        "def value(s):\n    return torch.tensor(net(s))\ngoal = value(x + 1)\nguess = value(x)\n",
        "with torch.no_grad():\n    guess, goal = net(x), net(x + 1)\n",
    ],
)
def test_a_cut_that_also_serves_the_target_is_not_taken_out(source):
    (alarm,) = run(parse(f"{SETUP}{source}F.mse_loss(guess, goal).backward()\n")).alarms
    assert [fix["edits"] for fix in alarm["fixes"]] == [[]]


@pytest.mark.parametrize("imports", ["from torch import nn", "import torch as th; nn = th.nn"])
def test_an_edit_uses_no_name_for_torch_that_the_file_lacks(tmp_path, imports):
    source = f"{imports}\nlayer = nn.Linear(3, 3)\nlayer.bias.fill_(0.5)\n"
    for edit in watch_source(tmp_path, source).alarms[0].fixes[0].edits:
        source = source.replace(edit.old, edit.new)
    exec(source, names := {})
    assert names["layer"].bias.tolist() == [0.5] * 3


@pytest.mark.parametrize(
    "cell",
    [
        "layer.bias.fill_(0.5)",
        "x = th.ones(3, requires_grad=True)\ny = layer(x).exp().sum()\ny.backward()\n"
        "loss = y + x.grad.square().sum()\nloss.backward()",
    ],
)
def test_an_edit_calls_torch_what_the_notebook_does(cell):
    program = parse(f"import torch as th\ndel torch\nlayer = nn.Linear(3, 3)\n# %%\n{cell}\n")
    assert run(apply(program, run(program)), watched=False).error is None


VALIDATED = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.links, self.table, self.voltage = nn.Parameter(torch.randn(4, 4)), None, 0.0
    def forward(self, h):
        {}
model = Model()
opt, seen = torch.optim.SGD([*net.parameters(), model.links], 0.1), []
for epoch in range(3):
    opt.zero_grad()
    sum(model(x) for _ in range(2)).sum().backward()
    opt.step()
    seen.append(model.links.grad)
    if epoch:
        with torch.no_grad():
            model(x + 5)
"""


@pytest.mark.parametrize(
    ("forward", "reset"),
    [
        (
            "if self.table is None:\n            self.table = self.links.softmax(1)\n"
            "        return net(h @ self.table)",
            "model.table = None",
        ),
        (
            "self.voltage = 0.9 * self.voltage + h @ self.links\n"
            "        return self.voltage.sigmoid()",
            "model.voltage = 0.0",
        ),
    ],
)
def test_what_validation_leaves_in_a_model_is_not_trained_with(forward, reset):
    source = SETUP + VALIDATED.format(forward)
    expert = source.replace("    opt.zero_grad()", f"    {reset}\n    opt.zero_grad()")
    mended = apply(program := parse(source), run(program))
    got, meant = (run(one, watched=False).namespace["seen"] for one in (mended, parse(expert)))
    torch.testing.assert_close(got, meant)


def test_a_sum_that_is_divided_by_the_steps_so_far_is_not_restarted_alone():
    (alarm, *_) = run(parse(SETUP + """
opt, total = torch.optim.SGD(net.parameters(), 0.1), 0
for step in range(3):
    total += net(x).square().mean()
    opt.zero_grad()
    (total / (step + 1)).backward()
    opt.step()
""")).alarms  # fmt: skip
    assert alarm["fixes"][0]["edits"] == []


def test_a_history_of_a_weight_keeps_its_values_once_that_is_written_in_place():
    program = parse("""
w = torch.ones(3, requires_grad=True)
opt, seen = torch.optim.SGD([w], 0.25), []
for _ in range(3):
    opt.zero_grad()
    w.square().sum().backward()
    opt.step()
    w = w * 0.5
    seen.append(w.detach().numpy())
""")
    seen = run(apply(program, run(program)), watched=False).namespace["seen"]
    assert [one[0] for one in seen] == [0.25, 0.25**2, 0.25**3]


def test_a_helper_that_copies_a_tensor_still_takes_an_array():
    program = parse(SETUP + """
def as_tensor(values):
    return torch.tensor(values)
array = x.numpy()
as_tensor(net(as_tensor(array))).mean().backward()
""")  # fmt: skip
    mended = run(apply(program, run(program)), watched=False)
    assert mended.error is None
    assert mended.namespace["net"].weight.grad.any()
