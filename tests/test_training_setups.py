"""A GradScaler, an optimizer that steps within backward, and writes to all of a model's weights."""

import pytest

from programs import parse, run, run_unchanged
from trainings import repaired, train

SETUP = """\
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer, x = torch.optim.SGD(net.parameters(), 0.01), torch.randn(8, 4)
scaler, half = torch.amp.GradScaler("cpu", 2.0**20), torch.autocast("cpu", torch.float16)
"""
IN_BACKWARD = """\
own = {weight: torch.optim.SGD([weight], 0.1) for weight in net.parameters()}
def step(weight):
    own[weight].step()
    own[weight].zero_grad()
for weight in own:
    weight.register_post_accumulate_grad_hook(step)
"""
SCALED_STEP = "scaler.step(optimizer)", "scaler.update()"


def loop(*lines, turns=4, setup=""):
    body = "".join(f"    {line}\n" for line in ("optimizer.zero_grad()", *lines))
    return parse(f"{SETUP}{setup}for turn in range({turns}):\n{body}")


OVERFLOWING = {
    "a gradient penalty": (
        "with half: loss = net(x).square().mean()",
        "grads = torch.autograd.grad(scaler.scale(loss), [*net.parameters()], create_graph=True)",
        "norm = sum((grad / scaler.get_scale()).square().sum() for grad in grads).sqrt()",
        "scaler.scale(loss + norm).backward()",
    ),
    "a backward in two parts": (
        "with half: h = net[:2](x)",
        "with half: loss = net[2](cut := h.detach().requires_grad_()).square().mean()",
        "scaler.scale(loss * 100).backward()",
        "h.backward(cut.grad)",
    ),
    "a penalty with a backward of its own": (
        "with half: out = net(point := x.clone().requires_grad_())",
        "(slope,) = torch.autograd.grad(scaler.scale(out.sum()), point, create_graph=True)",
        "with half: loss = net(x).square().mean()",
        "scaler.scale(loss).backward()",
        "scaler.scale((slope / scaler.get_scale()).square().mean()).backward()",
    ),
    "two scaled terms, of which one has no weight": (
        "with half: loss, idle = net(x).square().mean(), net(x).abs().mean()",
        "(0 * scaler.scale(idle) + scaler.scale(loss * 100)).backward()",
    ),
    "clipping": (
        "with half: loss = net(x).square().mean()",
        "scaler.scale(loss * 100).backward()",
        "nn.utils.clip_grad_norm_(net.parameters(), 1.0)",
    ),
}


@pytest.mark.parametrize("lines", OVERFLOWING.values(), ids=OVERFLOWING)
def test_what_is_made_from_an_expected_overflow_is_expected_too(lines):
    outcome = run_unchanged(loop(*lines, *SCALED_STEP), "--nan")
    assert outcome.namespace["scaler"].get_scale() < 2**20 and outcome.findings == []
    (alarm,) = run(loop(*lines, "optimizer.step()"), "--nan").alarms
    assert alarm["writes"][0]["site"]["code"].strip() == "optimizer.step()"


def test_an_overflow_that_is_kept_for_later_steps_is_an_alarm():
    program = loop(
        "with half: loss = net(x).square().mean()",
        "scaler.scale(loss + (importance * net[0].weight.square()).sum()).backward()",
        "importance = importance + net[0].weight.grad.square()  # @write",
        *SCALED_STEP,
        setup="importance = torch.zeros(8, 4)\n",
    )
    (alarm,) = run(program, "--nan").alarms
    assert alarm["writes"][0]["site"]["line"] == program.marks["write"][0]
    assert "only when it is finite" in alarm["fixes"][0]["title"]


@pytest.mark.parametrize("new_scale", ["", "2.0**20"])
def test_so_is_one_in_a_loop_that_never_calls_backward(new_scale):
    program = loop(
        "with half: loss = net(x).square().mean() * balance",
        "grads = torch.autograd.grad(scaler.scale(loss * 100), [*net.parameters()])",
        "balance = 0.9 * balance + 0.1 * grads[0].norm()  # @write",
        "for weight, grad in zip(net.parameters(), grads): weight.grad = grad",
        f"scaler.step(optimizer); scaler.update({new_scale})",
        setup="balance = torch.ones(())\n",
    )
    (alarm,) = run(program, "--nan").alarms
    assert alarm["writes"][0]["site"]["line"] == program.marks["write"][0]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_so_is_one_that_goes_into_running_statistics(mode):
    program = loop(
        "with half: loss = net(point := x.clone().requires_grad_()).square().mean()",
        "(slope,) = torch.autograd.grad(scaler.scale(loss * 100), point)",
        "with half: loss = net(norm(x + slope / slope.norm())).square().mean()",
        "scaler.scale(loss).backward()",
        *SCALED_STEP,
        setup=f"norm = nn.BatchNorm1d(4).{mode}()\n",
    )
    outcome = run(program, "--nan")
    is_ruined = bool(outcome.namespace["norm"].running_mean.isnan().any())
    assert bool(outcome.alarms) == is_ruined == (mode == "train")


def test_a_masked_weight_is_no_sign_that_its_hook_has_stepped():
    source = """
        weight = nn.Parameter(torch.tensor([0, 1, -torch.inf]))
        def mend(own): own.grad.nan_to_num_(0, 0, 0)
        weight.register_post_accumulate_grad_hook(mend)
        weight.softmax(0).sqrt().sum().backward()
    """
    assert run(source, "--nan").findings == []


def test_the_gradients_that_hooks_clear_are_freed_as_they_go():
    noting = """\
from torch.multiprocessing.reductions import StorageWeakRef
seen, alive = [], []
for weight in net.parameters():
    weight.register_hook(lambda grad: seen.append(StorageWeakRef(grad.untyped_storage())))
    weight.register_post_accumulate_grad_hook(
        lambda _: alive.append(sum(not one.expired() for one in seen))
    )
"""
    program = loop("net(x).sum().backward()", "print(alive)", turns=2, setup=IN_BACKWARD + noting)
    assert run_unchanged(program, "--nan").namespace["alive"]


def test_a_hook_that_mends_the_gradient_raises_no_alarm():
    mending = (
        "def mend(weight): weight.grad.nan_to_num_(0, 0, 0)\n"
        "for weight in net.parameters(): weight.register_post_accumulate_grad_hook(mend)\n"
    )
    program = loop("h = net(x)", "(h - h.min()).sqrt().sum().backward()", setup=mending)
    assert run(program, "--nan").findings == []


def test_a_nan_that_no_scale_cures_is_an_alarm():
    program = loop(
        "left, _, right = torch.linalg.svd(net[0].weight[:4] * 0 + torch.eye(4))",
        "scaler.scale((x @ left @ right).exp().sum()).backward()",
        *SCALED_STEP,
        turns=35,
    )
    (alarm,) = run(program, "--nan").alarms
    assert "LinalgSvdBackward0" in alarm["headline"]


def test_a_nan_is_found_though_a_hook_clears_the_gradient():
    program = loop(
        "h = net(x)", "(h - h.min()).sqrt().sum().backward()", turns=1, setup=IN_BACKWARD
    )
    (alarm,) = run_unchanged(program, "--nan").alarms
    assert "SqrtBackward0" in alarm["headline"]


def test_no_write_is_moved_past_a_backward_that_steps():
    program = loop(
        "loss = teacher(net[:2](x)).square().mean()",
        "with torch.no_grad(): teacher.weight.lerp_(net[2].weight + net[0].bias, 0.5)",
        "loss.backward()",
        setup=IN_BACKWARD + "teacher = nn.Linear(8, 1).requires_grad_(False)\n",
    )
    titles = [fix["title"] for fix in run(program).alarms[0]["fixes"]]
    assert titles and not any(title.endswith("after backward") for title in titles)


def test_unscaling_is_not_moved_past_a_backward():
    program = loop(
        "scaler.scale(net(x).square().mean()).backward()",
        "penalty = (net[0].weight.grad * net[0].weight).sum() / scaler.get_scale()",
        "scaler.unscale_(optimizer)",
        "penalty.backward()",
        *SCALED_STEP,
    )
    assert train(repaired(program)).is_like(train(program, copying=True))
    assert not any("Move `scaler" in fix["title"] for fix in run(program).alarms[0]["fixes"])


CUT = "net[1:](net[0](x).detach()).square().mean()"
CLAMPING = "for weight in net.parameters(): weight.data.clamp_(-5, 5)"


@pytest.mark.parametrize("write", [CLAMPING, "net.load_state_dict(net.state_dict())"])
def test_a_write_to_every_weight_is_no_update_of_those_behind_a_cut(write):
    lines = f"{CUT}.backward()", "optimizer.step()"
    (note,) = run(loop(*lines, write)).findings
    assert note["cause"] == "cut_by_detach"
    own_update = "for weight in net[0].parameters(): weight.data.mul_(0.9)"
    assert run(loop(*lines, own_update, write)).findings == []


def test_a_helper_that_loads_a_model_may_also_update_its_follower():
    helper = "def fade(model):\n    for weight in model.parameters(): weight.data.mul_(0.9)\n"
    lines = f"{CUT}.backward()", "optimizer.step()", "fade(net[2])", "fade(net[0])"
    assert run(loop(*lines, setup=helper)).findings == []


def test_the_cut_is_named_when_a_scaler_finds_no_gradient():
    program = loop(
        f"scaler.scale({CUT}).backward()",
        "scaler.step(first)",
        setup="first = torch.optim.SGD(net[0].parameters(), 0.1)\n",
    )
    outcome = run(program)
    assert "No inf checks" in str(outcome.error)
    assert [finding["cause"] for finding in outcome.findings] == ["cut_by_detach"]


def test_a_small_error_does_not_speak_for_a_larger_one_without_a_size():
    (alarm,) = run("""
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        for factor, shift in [(1.001, 0), (3, 2)]:
            scale = torch.ones(2)
            h = (x - torch.tensor([shift, 0])).relu() * scale
            scale.data.mul_(factor)
            h.sqrt().sum().backward()
    """).alarms
    assert "Where it could be measured, the gradient is off by up to 0.1%" in alarm["headline"]
