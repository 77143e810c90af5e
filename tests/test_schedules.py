"""Steps and clearings that happen only sometimes, or by a way that the source does not show."""

import pytest

from programs import parse, run
from trainings import apply, repaired, train

MODELS = """\
trunk = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5))
left, right, x = nn.Linear(5, 1), nn.Linear(5, 2), torch.randn(8, 4)
def sgd(model): return torch.optim.SGD(model.parameters(), 0.1)
for_trunk, for_left, for_right = sgd(trunk), sgd(left), sgd(right)
named = {"trunk": for_trunk, "left": for_left}
class Scheduled:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
def clear(with_trunk=False):
    for_left.zero_grad(); for_right.zero_grad()
    if with_trunk:
        for_trunk.zero_grad()
def step(*names):
    for name in names: named[name].step()
wrapped = Scheduled(for_trunk)
def finish(turn, with_trunk=False):
    for_left.zero_grad()
    if turn >= 0: with_trunk = True
    if with_trunk: for_trunk.step()
class Closer:
    def close(self, with_trunk=False):
        if with_trunk: for_trunk.step()
close = Closer().close
for turn in range(3):
"""


def loop(*lines):
    return parse(MODELS + "".join(f"    {line}\n" for line in lines))


def two_heads(before=(), between=(), after=("for_trunk.step()",), first="backward()"):
    return loop(
        *before,
        "clear(with_trunk=True)",
        "z = trunk(x)",
        "one = left(z).square().mean()",
        f"one.{first}",
        "for_left.step()",
        *between,
        "two = right(z).square().mean()",
        "two.backward()",
        "for_right.step()",
        *after,
    )


BOTH_LOSSES_TRAIN_THE_TRUNK = {
    "a guard clears it": {"between": ["if one.isnan():", "    for_trunk.zero_grad(); continue"]},
    "a handler clears it": {
        "between": ["try: x.sum()", "except MemoryError: for_trunk.zero_grad()"]
    },
    "a helper clears it on request": {"between": ["clear()"]},
    "it is cleared or stepped": {
        "after": ["if turn > 5: for_trunk.zero_grad()", "else: for_trunk.step()"]
    },
    "a wrapper steps it": {"after": ["wrapped.step()"]},
    "it steps by name, and in sight as well": {
        "before": ["for_trunk.zero_grad()", "trunk(x).mean().backward()", "for_trunk.step()"],
        "after": ["step('trunk')"],
    },
}


@pytest.mark.parametrize("name", BOTH_LOSSES_TRAIN_THE_TRUNK)
def test_no_edit_takes_a_loss_from_the_trunk(name):
    parts = BOTH_LOSSES_TRAIN_THE_TRUNK[name]
    program, meant = two_heads(**parts), two_heads(**parts, first="backward(retain_graph=True)")
    outcome, right = run(program), train(meant)
    for index in range(len(outcome.alarms[0]["fixes"])):
        assert train(apply(program, outcome, index)).is_like(right)


@pytest.mark.parametrize(
    "clearing",
    [
        ["if turn >= 0: for_trunk.zero_grad()"],
        ["if for_trunk is not None: for_trunk.zero_grad()"],
        ["if turn: for_trunk.zero_grad()", "else: trunk.zero_grad()"],
        ["clear(with_trunk=True)"],
    ],
)
def test_a_clearing_that_is_sure_to_come_before_the_step_counts(clearing):
    (alarm,) = run(two_heads(between=clearing, after=["if turn >= 0: for_trunk.step()"])).alarms
    assert "left(z.detach())" in alarm["fixes"][0]["edits"][0]["new"]


@pytest.mark.parametrize("call", ["finish(turn)", "close(True)"])
def test_a_step_under_a_flag_that_only_seems_off_keeps_its_gradient(call):
    between = ["for_trunk.step()", "for_trunk.zero_grad()"]
    program, meant = (
        two_heads(between=lines, after=[call], first="backward(retain_graph=True)")
        for lines in (between, [*between, "z = trunk(x)"])
    )
    assert train(repaired(program)).is_like(train(meant))


def test_the_optimizer_of_a_later_phase_keeps_its_gradient():
    program = loop(
        "if turn == 0: joint = torch.optim.SGD([*trunk.parameters(), *right.parameters()], 0.2)",
        "optimizer = joint if turn else for_right",
        "z = trunk(x)",
        "clear(with_trunk=True)",
        "left(z).square().mean().backward()",
        "for_left.step(); for_trunk.step()",
        "optimizer.zero_grad()",
        "right(z).square().mean().backward()",
        "optimizer.step()",
    )
    *_, of_joint = train(repaired(program)).steps.values()
    assert [[bool(grad.any()) for grad in step] for step in of_joint] == [[True] * 6] * 2


def test_another_optimizers_step_is_not_dropped_as_a_second_one():
    program = loop(
        "if turn == 0: slow = torch.optim.Adam(trunk.parameters(), 1e-5)",
        "z = trunk(x)",
        "for_trunk.zero_grad()",
        "z.square().mean().backward(retain_graph=True)",
        "for_trunk.step()",
        "slow.zero_grad()",
        "z.abs().mean().backward()",
        "slow.step()",
    )
    assert [len(steps) for steps in train(repaired(program)).steps.values()] == [3, 3]
    assert not any(fix["title"].startswith("Step once") for fix in run(program).alarms[0]["fixes"])


@pytest.mark.parametrize(
    "helper",
    [
        "for layer in model.modules(): layer.train(on)",
        "if on: model.train()\n    else: model.eval()",
    ],
)
def test_a_forward_pass_is_not_moved_across_a_helper_that_switches_the_mode(helper):
    program = parse(
        f"def set_mode(model, on):\n    {helper}\n"
        + """\
maker = nn.Linear(4, 5)
judge = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, momentum=0), nn.Linear(3, 1))
for_maker, for_judge = (torch.optim.SGD(one.parameters(), 0.1) for one in (maker, judge))
for turn in range(2):
    fake = maker(torch.randn(8, 4))
    set_mode(judge, False)
    fooling = judge(fake).exp().mean()
    set_mode(judge, True)
    for_judge.zero_grad()
    judge(fake.detach()).exp().mean().backward()
    for_judge.step()
    for_maker.zero_grad()
    fooling.backward()
    for_maker.step()
"""
    )
    assert train(repaired(program)).is_like(train(program, copying=True))


@pytest.mark.parametrize(
    ("start", "adding", "loss", "emptying"),
    [
        ("[]", "self.kept.append(score)", "sum(self.kept)", "self.kept = []"),
        ("[]", "self.kept.append(score)", "sum(self.kept)", "del self.kept[:]"),
        ("[]", "self.kept.append(score)", "sum(self.kept)", "self.kept.clear()"),
        ("0", "self.kept = self.kept + score", "self.kept", "self.kept = 0"),
    ],
)
def test_an_agents_state_is_detached_and_not_what_it_empties(start, adding, loss, emptying):
    program = parse(f"""
        cell, actor = nn.GRUCell(3, 4), nn.Linear(4, 2)
        optimizer = torch.optim.SGD([*cell.parameters(), *actor.parameters()], 0.1)
        class Agent:
            def __init__(self):
                self.state, self.kept = torch.zeros(2, 4), {start}
            def act(self, seen):
                self.state = cell(seen, self.state)
                score = actor(self.state).log_softmax(1)[0, 0]
                {adding}
            def learn(self):
                optimizer.zero_grad()
                {loss}.backward()
                optimizer.step()
                {emptying}
        agent = Agent()
        for episode in range(3):
            for seen in torch.randn(3, 2, 3):
                agent.act(seen)
            agent.learn()
    """)
    training = train(apply(program, run(program)))
    assert training.error is None and len(training.learners) == 6


UNFIT_FOR_AN_EARLY_GRADIENT = {
    "a hook": ("trunk[0].weight.register_hook(lambda grad: grad / 10)", "trunk(x)"),
    "a variable named sum": ("sum = 0", "trunk(x)"),
    "complex weights": (
        "trunk[2].to(torch.cfloat)",
        "trunk[2](trunk[0](x).cfloat()).abs()",
    ),
    "a reentrant checkpoint": (
        "from torch.utils.checkpoint import checkpoint",
        "trunk[2](checkpoint(trunk[1], trunk[0](x), use_reentrant=True))",
    ),
}


@pytest.mark.parametrize("name", UNFIT_FOR_AN_EARLY_GRADIENT)
def test_no_gradient_is_taken_early_where_that_would_go_wrong(name):
    setup, forward = UNFIT_FOR_AN_EARLY_GRADIENT[name]
    program = loop(
        f"if turn == 0: {setup}",
        f"old = {forward}.square().mean()",
        "for_trunk.zero_grad()",
        "old.backward(retain_graph=True)",
        "for_trunk.step()",
        f"loss = {forward}.mean() + old",
        "for_trunk.zero_grad()",
        "loss.backward()",
        "for_trunk.step()",
    )
    edits = [edit["new"] for fix in run(program).alarms[0]["fixes"] for edit in fix["edits"]]
    assert edits and not any("autograd.grad" in new or "inputs=" in new for new in edits)


def test_a_module_that_a_parent_calls_too_keeps_its_write():
    program = parse("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.act = nn.Linear(4, 4), nn.LeakyReLU(0.2, inplace=True)
            def forward(self, x):
                y = self.layer(x).tanh()
                return self.act(y)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.block = nn.Linear(4, 4), Block()
            def forward(self, x):
                skip = self.stem(x)
                return self.block(self.block.act(skip)) + skip
        net = Net()
        net(torch.randn(8, 4)).square().mean().backward()
    """)
    assert train(repaired(program)).is_like(train(program, copying=True))


def test_an_unknown_step_after_the_loop_gets_nothing_that_each_turn_clears():
    source = """
        maker, judge = nn.Linear(3, 3), nn.Linear(3, 1)
        for_maker, for_judge = (torch.optim.SGD(one.parameters(), 0.1) for one in (maker, judge))
        schedules = [torch.optim.lr_scheduler.StepLR(one, 1) for one in (for_maker, for_judge)]
        for turn in range(3):
            for_maker.zero_grad()
            fake = maker(torch.randn(4, 3)).tanh()
            judge(fake).exp().mean().backward()
            for_maker.step()
            for_judge.zero_grad()
            judge(fake{}).square().mean().backward()
            for_judge.step()
        for index in range(len(schedules)):
            schedules[index].step()
    """
    assert train(repaired(parse(source.format("")))).is_like(train(source.format(".detach()")))
