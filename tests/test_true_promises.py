"""What a fix says of itself holds, also where a line serves several tensors or draws noise."""

import pytest
import torch

from programs import parse, run
from trainings import apply, train

SETUP = """
body, head, judge = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), nn.Linear(4, 1), {}
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
x = torch.randn(6, 4)
"""


def with_setup(source, judge="nn.Linear(4, 1)"):
    return parse(SETUP.format(judge) + source)


def diagnosed(*parts):
    program = with_setup(*parts)
    outcome = run(program)
    return program, outcome, outcome.alarms[0]["fixes"]


ADVERSARY = """
other = torch.optim.SGD(judge.parameters(), 0.2)
for _ in range(3):
    features = body(x)
    verdict = judge(features).square().mean()
    opt.zero_grad()
    (head(features).square().mean() - verdict).backward(retain_graph=True)
    opt.step()
    other.zero_grad()
    verdict.backward()
    other.step()
"""
NOISY = [f"nn.Sequential({one}, nn.Linear(4, 1))" for one in ("nn.Dropout()", "nn.BatchNorm1d(4)")]


@pytest.mark.parametrize("judge", NOISY)
def test_a_network_with_noise_or_statistics_is_not_run_twice_if_it_need_not_be(judge):
    program, outcome, _ = diagnosed(ADVERSARY, judge)
    mended = apply(program, outcome)
    assert train(mended).is_like(train(program, copying=True))
    layer = run(mended, watched=False).namespace["judge"][0]
    assert getattr(layer, "num_batches_tracked", 3) == 3


@pytest.mark.parametrize("judge", NOISY)
def test_a_second_pass_with_other_noise_is_not_called_exact(judge):
    source = ADVERSARY.replace("verdict.backward()", "finish(verdict)")
    helper = "def finish(loss):\n    torch.autograd.backward(loss, None, False, False)\n"
    _, _, (fix, *_) = diagnosed(helper + source, judge)
    assert "forward pass of its own" in fix["title"]
    assert "its own noise" in fix["effect"]


def test_a_derivative_in_a_residual_keeps_its_graph():
    source = """
points, times = (torch.rand(6, 2, requires_grad=True) for _ in range(2))
for _ in range(2):
    u = head(body(torch.cat([points, times], 1)))
    by_time = torch.autograd.grad(u.sum(), times{0})[0]
    by_place = torch.autograd.grad(u.sum(), points, create_graph=True)[0]
    opt.zero_grad()
    (by_time + u * by_place - 1).square().mean().backward()
    opt.step()
"""
    program, outcome, _ = diagnosed(source.format(""))
    expert = with_setup(source.format(", create_graph=True"))
    assert train(apply(program, outcome)).is_like(train(expert))


def test_gradients_that_are_only_looked_at_need_no_graph():
    source = "y = body(x).sum()\nfor_one = torch.autograd.grad(y, body[0].weight)\n"
    _, _, fixes = diagnosed(source + "torch.autograd.grad(y, body[0].bias)")
    assert ["retain_graph" in fix["title"] for fix in fixes] == [True]


def test_a_helper_that_writes_to_two_results_keeps_the_result_of_both():
    program, outcome, fixes = diagnosed("""
def sharpen(scores):
    scores = scores.detach()
    scores /= 0.1
    return scores.softmax(1)
a, b = body(x).tanh(), body(-x).tanh()
(sharpen(a) * b.log_softmax(1) + sharpen(b) * a.log_softmax(1)).sum().backward()
opt.step()
""")
    promised = [at for at, fix in enumerate(fixes) if fix["keeps_result"]]
    assert promised
    for at in promised:
        assert train(apply(program, outcome, at)).is_like(train(program, copying=True))


def test_a_detached_tensor_that_was_taken_for_a_copy_can_become_one():
    source = """
def in_pixels(boxes):
    boxes[:, :2] *= 32
    return boxes
guess = body(x).sigmoid()
shown = in_pixels(guess.detach(){})
guess.square().mean().backward()
opt.step()
"""
    program, outcome, fixes = diagnosed(source.format(""))
    assert "gets the values from before the call" in fixes[0]["effect"]
    expert = with_setup(source.format(".clone()"))
    assert train(apply(program, outcome)).is_like(train(expert))


def test_a_weight_that_a_forward_pass_clamps_is_clamped_for_good():
    program, outcome, _ = diagnosed("""
class Positive(nn.Linear):
    def forward(self, values):
        self.weight.clamp_(min=0)
        return F.linear(values, self.weight)
layer = Positive(4, 8)
layer(x).sum().backward()
""")
    weight = run(apply(program, outcome, -1), watched=False).namespace["layer"].weight
    assert weight.min() == 0
    assert torch.count_nonzero(weight.grad) == weight.numel()


def test_a_clamp_within_an_expression_takes_nothing_else_under_no_grad():
    _, _, fixes = diagnosed("""
class Gate(nn.Linear):
    def forward(self, values):
        return values * self.bias.clamp_(0, 1)
Gate(4, 4)(body(x)).sum().backward()
""")
    assert fixes
    assert not any("no_grad" in fix["title"] for fix in fixes)


@pytest.mark.parametrize(
    ("term", "first"),
    [("by_one", "create"), ("by_one.detach()", "retain"), ("body(x + by_one)", "retain")],
)
def test_a_gradient_gets_a_graph_only_as_a_term_of_the_loss(term, first):
    _, _, fixes = diagnosed(f"""
out = body(x.requires_grad_())
by_one = torch.autograd.grad(out.sum(), x)[0]
by_other = torch.autograd.grad(out.square().sum(), x)[0]
loss = {term}.square().sum()
loss.backward()
""")
    assert f"{first}_graph" in fixes[0]["title"]


def test_gradients_that_balance_two_losses_stay_constants():
    _, _, fixes = diagnosed("""
out = body(x)
first, second = out.sum(), out.square().sum()
one = torch.autograd.grad(first, body[0].weight)[0]
two = torch.autograd.grad(second, body[0].weight, retain_graph=True)[0]
(first + one.norm() / two.norm() * second).backward()
""")
    assert "retain_graph" in fixes[0]["title"]


def test_an_old_result_that_a_loop_of_steps_compares_with_is_not_computed_again():
    _, _, fixes = diagnosed("""
other = torch.optim.SGD(judge.parameters(), 0.2)
before = body(x)
score = judge(before).mean()
score.backward(retain_graph=True)
other.step()
for _ in range(3):
    opt.zero_grad()
    ((body(x) - before).square().mean() - score).backward(retain_graph=True)
    opt.step()
""")
    assert fixes
    assert not any("before = " in edit["new"] for fix in fixes for edit in fix["edits"])


def test_a_line_that_both_saves_and_writes_is_not_moved_after_itself():
    _, _, fixes = diagnosed("""
def scaled(values):
    head.bias.data.fill_(values.max())
    return body(values) * head.bias
loss = (scaled(x) + scaled(2 * x)).sum()
opt.zero_grad()
loss.backward()
""")
    assert fixes
    assert not any("Move the forward pass" in fix["title"] for fix in fixes)


def test_an_inner_step_under_no_grad_is_said_to_learn_nothing():
    _, _, (advice, edit) = diagnosed("""
slopes = torch.autograd.grad(body(x).square().sum(), body.parameters(), create_graph=True)
for weight, slope in zip(body.parameters(), slopes):
    weight -= 0.1 * slope
""")
    assert (advice["edits"], "meta-learning" in edit["effect"]) == ([], True)


def test_two_losses_are_said_to_share_the_result_that_both_use():
    _, outcome, _ = diagnosed("""
features = body(x)
task, pull = head(features).sum(), features.square().mean()
pull.backward()
task.backward()
""")
    (finding,) = outcome.alarms
    assert "the graph of `features`" in finding["headline"]
    assert "features = body(x)" in finding["places"][0]["site"]["code"]


def test_a_loop_of_steps_gets_all_of_its_forward_pass():
    source = """
other = torch.optim.SGD(judge.parameters(), 0.2)
features = body(x)
gap = judge(features).square().mean()
(-gap).backward(retain_graph=True)
other.step()
for _ in range(3):
    opt.zero_grad()
    {}gap.backward(retain_graph=True)
    opt.step()
"""
    program, outcome, _ = diagnosed(source.format(""))
    again = "gap = judge(body(x)).square().mean(); "
    expert = with_setup(source.format(again))
    assert train(apply(program, outcome)).is_like(train(expert))


def test_an_object_that_owns_a_plain_trained_leaf_is_not_built_again():
    _, _, fixes = diagnosed("""
class Agent:
    def __init__(self):
        self.log_heat = torch.zeros(1, requires_grad=True)
        self.heat = self.log_heat.exp()
        self.opt = torch.optim.SGD([self.log_heat], 0.1)
    def update(self):
        self.opt.zero_grad()
        (self.heat * 2).sum().backward()
        self.opt.step()
agent = Agent()
for _ in range(3):
    agent.update()
""")
    assert fixes
    assert not any("Agent()" in edit["new"] for fix in fixes for edit in fix["edits"])


def test_no_copy_is_promised_the_same_result_where_its_expression_also_writes():
    outcome = run("""
        ops = [nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Identity()]
        s = nn.Linear(4, 4)(torch.randn(3, 4))
        sum(op(s) for op in ops).sum().backward()
    """)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes
    assert not any(fix["keeps_result"] for fix in fixes)
