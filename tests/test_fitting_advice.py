"""Programs that have a cause's symptom, and need other words or another edit than most."""

import pytest
import torch

from programs import gradients, parse, run
from trainings import apply

NET = "net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))\nx = torch.randn(5, 3)\n"


def alarm_of(source):
    return run(NET + source).alarms[0]


def assert_mended_as(broken, meant):
    program = parse(NET + broken)
    got, right = (run(one, watched=False) for one in (apply(program, run(program)), NET + meant))
    assert got.error is None
    torch.testing.assert_close(gradients(got), gradients(right))


@pytest.mark.parametrize("term", ["net(x * 0).square().sum()", "net[0].weight.square().sum()"])
def test_a_penalty_gets_its_graph_though_the_weights_are_used_again(term):
    source = (
        "u = net(x.requires_grad_()).sum()\n(slope,) = torch.autograd.grad(u, x{})\n"
        f"other = {term}\n(u + slope.square().sum() + other).backward()"
    )
    assert_mended_as(source.format(""), source.format(", create_graph=True"))


@pytest.mark.parametrize(
    "use",
    [
        "slope.norm() * net(x).sum()",
        "[net][len(x) * 0](x + slope / slope.norm()).sum()",
        "(slope.norm() * (net(x) - torch.ones(5, 1)) ** 2).mean()",
        "((net(x) - slope[:, :1]) ** 2).mean()",
    ],
)
def test_a_gradient_that_weighs_or_perturbs_gets_no_graph(use):
    start = "u = net(x.requires_grad_()).sum()\n(slope,) = torch.autograd.grad(u, x)\n"
    (fix,) = alarm_of(f"{start}(u + {use}).backward()")["fixes"]
    assert "retain_graph" in fix["title"]


def test_a_detached_tensor_that_the_output_was_computed_from_is_marked():
    source = (
        "start = net[0](x)\nh = start.detach(){}\nu = net[1:](h).sum() + start.sum()\n"
        "torch.autograd.grad(u, h)"
    )
    assert_mended_as(source.format(""), source.format(".requires_grad_()"))


def test_losses_that_are_added_keep_their_brackets():
    first = "u = net(x).exp()\n(u.sum() if len(x) else u.max()).backward({})\nu.mean().backward()"
    assert_mended_as(first.format(""), first.format("retain_graph=True"))


WRITES = ["net[2].weight.copy_(maker(x[0]))", "net[2].weight[0] = maker(x[0])"]
TRAINING = """\
maker = nn.Linear(3, 4)
optimizer = torch.optim.SGD(maker.parameters(), 0.1)
{}
for turn in range(2):
    {}
    net(x).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("write", WRITES)
def test_values_that_a_trained_network_makes_in_each_turn_keep_their_graph(write):
    assert "To learn through" in alarm_of(TRAINING.format("", write))["fixes"][0]["title"]
    assert "no_grad" in alarm_of(TRAINING.format(write, "pass"))["fixes"][0]["title"]


SWISH = """\
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.h = h
        return h * h.sigmoid()
    @staticmethod
    def backward(ctx, grad):
        gate = ctx.h.sigmoid()
        return grad * gate * (1 + ctx.h * (1 - gate))
h = net[0](x.requires_grad_())
{}
(slope,) = torch.autograd.grad(net[2](h).sum(), x, create_graph=True)
slope.square().sum().backward()
"""


def test_a_copy_for_ctx_keeps_the_second_derivative():
    assert_mended_as(SWISH.format("h += Swish.apply(h)"), SWISH.format("h = h + F.silu(h)"))


@pytest.mark.parametrize(
    "source",
    [
        "w = torch.ones(3, requires_grad=True) * torch.arange(3)\ntorch.optim.SGD([w])",
        "w = torch.ones(2, requires_grad=True) * torch.tensor([0.0, 1])\ntorch.optim.SGD([w])",
        "w = torch.ones(2, 3, 3, requires_grad=True) * torch.eye(3)\ntorch.optim.SGD([w])",
        "scale = torch.zeros(1, requires_grad=True).exp()\n"
        "for turn in range(2): (net(x) / scale).sum().backward()",
    ],
)
def test_a_mask_or_a_constraint_is_not_left_behind_a_new_leaf(source):
    first = alarm_of(source)["fixes"][0]
    assert first["edits"] == [] and "in each step" in first["title"]


def test_values_of_another_shape_get_a_new_optimizer():
    (fix,) = alarm_of(
        "optimizer = torch.optim.SGD([x.requires_grad_()], 0.1)\nfor turn in range(2):\n"
        "    x.square().sum().backward()\n    optimizer.step()\n    x = x.detach().repeat(2, 1)"
    )["fixes"]
    assert "new optimizer" in fix["title"]


@pytest.mark.parametrize(
    "source",
    [
        "loss.backward()\nfor w in net.state_dict().values(): w.grad.norm()",
        "loss.backward()\nfor w in net.parameters(): w.data -= w.data.grad",
        "loss.backward()\nx = x.detach()\nx.grad.abs()",
        "torch.autograd.grad(loss, [*net.state_dict().values()])",
        "x = x.detach()\ntorch.autograd.grad(loss, x)",
        "x = x.detach()\ntorch.autograd.grad(loss.sum(), x)",
    ],
)
def test_a_detached_alias_is_told_from_a_frozen_tensor(source):
    alarm = alarm_of("loss = net(x.requires_grad_()).sum()\n" + source)
    assert "detached alias" in alarm["headline"]
    assert ["before it is detached" in fix["title"] for fix in alarm["fixes"]] == [True]


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("h = net[0](x)\nloss = net[2](h).sum()\nh.detach_()\nloss.backward()", "x.detach()"),
        ("out = torch.zeros(5, 1)\nfor row in out: row += net(x[0])\nout.sum()", "base[i] += x"),
        (
            "import random\nrandom.seed(0)\ndef block(h):\n"
            "    return h.tanh() if random.random() < 0.8 else net(h).tanh()\n"
            "from torch.utils.checkpoint import checkpoint\n"
            "checkpoint(block, x.requires_grad_(), use_reentrant=False).sum().backward()",
            "default generator",
        ),
        (
            "drop = nn.Dropout()\ndef block(h):\n"
            "    return drop(net(h)).tanh() if len(h) else np.random.rand()\n"
            "from torch.utils.checkpoint import checkpoint\n"
            "out = checkpoint(block, x.requires_grad_(), use_reentrant=False)\n"
            "drop.eval()\nout.sum().backward()",
            "only after backward",
        ),
    ],
)
def test_the_first_advice_is_for_what_the_program_does(source, advice):
    assert advice in alarm_of(source)["fixes"][0]["title"]


@pytest.mark.parametrize(
    ("forward", "write", "reason"),
    [
        ("F.linear(net[0](x), bank := torch.ones(2, 4))", "bank += 1", "needs the weight"),
        ("net[2](net[2].weight)", "net[2].weight.detach().add_(1)", "keeps"),
        ("net(x) / (count := torch.tensor(2))", "count += 1", "gradient of `div`"),
        ("(norm := nn.BatchNorm1d(1))(net(x))", "norm.running_var += 1", "does not use it"),
    ],
)
def test_the_reason_for_a_save_is_true(forward, write, reason):
    told = alarm_of(f"y = {forward}\n{write}\ny.sum().backward()")["explanation"][0]
    assert reason in told and ("needs the weight" in told) == (reason == "needs the weight")


def test_a_view_that_is_both_saved_and_written_has_no_other_route():
    alarm = alarm_of("h = net[0](x).view(-1, 4)\nh += net[2](h)\nh.sum().backward()")
    assert alarm["cause"] == "activation_overwritten"


def test_each_inference_mode_around_the_line_is_edited():
    source = (
        "@torch.{0}()\ndef table(): return x.cos()\nwith torch.{0}():\n    kept = table()\n"
        "net(kept).sum().backward()"
    )
    assert_mended_as(source.format("inference_mode"), source.format("no_grad"))
