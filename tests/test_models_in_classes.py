"""Trainers and layers that keep their parts in objects, as public repositories do."""

import pytest

from programs import parse, run
from trainings import apply, repaired, train

STAGES = """\
class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = nn.Linear(4, 4), nn.Linear(4, 1)
        self.maker_opt = torch.optim.SGD(self.maker.parameters(), 0.1)
        self.judge_opt = torch.optim.SGD(self.judge.parameters(), 0.1)
    def process(self, x):
        self.maker_opt.zero_grad()
        self.judge_opt.zero_grad()
        made = self.maker(x)
        return made, -self.judge(made).mean(), self.judge(made.detach()).mean()
    def learn(self, maker_loss, judge_loss):
        judge_loss.backward()
        self.judge_opt.step()
        maker_loss.backward(retain_graph=True)
        self.maker_opt.step()
outline, colour = Gan(), Gan()
is_joint = False
for _ in range(3):
    x = torch.randn(8, 4)
    if not is_joint:
        _, maker_loss, judge_loss = colour.process(x)
        colour.learn(maker_loss, judge_loss)
    else:
        edges, edge_loss, edge_judge_loss = outline.process(x)
        _, maker_loss, judge_loss = colour.process(edges)
        colour.learn(maker_loss, judge_loss)
        {last}
"""


@pytest.mark.parametrize("last", ["outline.learn(edge_loss, edge_judge_loss)", "pass"])
def test_inputs_is_not_given_to_a_backward_that_trains_more_in_another_stage(last):
    fixes = run(parse(STAGES.format(last=last))).alarms[0]["fixes"]
    has_inputs = any("inputs=" in edit["new"] for fix in fixes for edit in fix["edits"])
    assert has_inputs == (last == "pass")


def test_inputs_names_the_weights_as_the_step_does():
    program = parse("""\
class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = nn.Linear(4, 4), nn.Linear(4, 1)
        self.maker_opt = torch.optim.SGD(self.maker.parameters(), 0.1)
        self.judge_opt = torch.optim.SGD(self.judge.parameters(), 0.1)
    def forward(self, x):
        made = self.maker(x)
        return self.judge(made.detach()).mean(), -self.judge(made).mean()
trainer = Trainer()
unwrapped = getattr(trainer, "module", trainer)
judge_loss, maker_loss = trainer(torch.randn(8, 4))
judge_loss.backward()
unwrapped.judge_opt.step()
maker_loss.backward()
unwrapped.maker_opt.step()
""")
    new = "".join(edit["new"] for fix in run(program).alarms[0]["fixes"] for edit in fix["edits"])
    assert "inputs=list(unwrapped.maker.parameters())" in new


BLEND = """\
class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4))
        self.detect, self.out = nn.Linear(4, 1), nn.Linear(4, 9)
        {at_first}
    def forward(self, ids):
        {each_time}
        words = self.embed(ids)
        share = self.detect(words).sigmoid()
        return self.out(share * self.blank + (1 - share) * words)
model = Masked()
opt = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    opt.zero_grad()
    model(torch.arange(5)).square().mean().backward(retain_graph=True)
    opt.step()
"""


def test_an_old_result_that_is_blended_in_is_not_taken_for_a_target():
    making = "self.blank = self.embed(torch.tensor([1]))"
    broken = parse(BLEND.format(at_first=making, each_time=""))
    meant = parse(BLEND.format(at_first="", each_time=making))
    assert train(repaired(broken)).is_like(train(meant))


def test_an_old_policy_stays_a_reference_before_a_learned_factor():
    (fix,) = run("""\
policy, beta = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), nn.Parameter(torch.ones(()))
opt, x = torch.optim.SGD([*policy.parameters(), beta], 0.1), torch.randn(8, 4)
old = policy(x)
for _ in range(2):
    F.logsigmoid(beta * (policy(x) - old)).mean().backward(retain_graph=True)
    opt.step()
""").alarms[0]["fixes"]
    assert fix["title"].startswith("Detach `old` where it is computed")
    assert fix["edits"] == []


MEMORY = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 4), nn.Linear(4, 1)
        self.register_buffer("memory", torch.zeros(6, 4))
    def forward(self, rows, message):
        result = self.head(self.memory[rows])
        self.memory[rows] = self.cell(message, self.memory[rows])
        return result
net = Net()
opt = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(4):
    opt.zero_grad()
    net([0, 1], torch.randn(2, 4)).square().mean().backward()
    opt.step()
"""


def test_a_state_that_is_updated_after_it_is_read_is_to_be_updated_a_step_later():
    (fix,) = run(parse(MEMORY)).alarms[0]["fixes"]
    assert fix["title"].startswith("Update `self.memory` at the start of the next step")
    detached = train(parse(MEMORY + "    net.memory.detach_()\n"))
    assert (detached.error, len(detached.learners)) == (None, 2)  # the head's, and not the cell's


def test_an_old_result_is_named_as_the_loop_knows_it_and_not_as_a_layer_does():
    program = parse("""\
class Net(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        return self[1](x)
def fit(maker, judge):
    opt = torch.optim.SGD(maker.parameters(), 0.1)
    fake = maker(torch.ones(4))
    for _ in range(2):
        judge(fake).backward(retain_graph=True)
        opt.step()
fit(Net(nn.Linear(4, 4), nn.Linear(4, 4)), Net(nn.Linear(4, 4), nn.Linear(4, 1)))
""")
    outcome = run(program)
    assert outcome.alarms[0]["headline"].startswith("`fake` still carries")
    assert not run(apply(program, outcome)).alarms


def test_a_state_is_named_by_the_layer_that_keeps_it_and_not_by_a_passing_dict():
    (finding,) = run("""\
def integrate(x, state):
    state["charge"] = (state["charge"] + x).relu()
    return state
class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("charge", torch.zeros(4))
    def forward(self, x):
        self.charge = integrate(x, dict(self.named_buffers()))["charge"]
        return self.charge
net = nn.Sequential(nn.Linear(4, 4), Neuron())
for _ in range(2):
    net(torch.ones(4)).sum().backward()
""").alarms
    assert "`net[1].charge`" in finding["headline"]


def test_a_penalty_that_starts_late_leaves_no_gap_in_the_record():
    (report,) = run("""\
net, labels = nn.Linear(4, 2), torch.arange(4) % 2
def penalty(scores):
    scale = torch.ones((), requires_grad=True)
    loss = F.cross_entropy(scores * scale, labels)
    return torch.autograd.grad(loss, scale, create_graph=True)[0].square()
for _ in range(80):
    F.cross_entropy(net(torch.randn(4, 4)), labels).backward()
sum(penalty(net(torch.randn(4, 4))) for _ in range(3)).backward()
""").reports
    assert report["status"] == "clean"


BANK = """\
class Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bank):
        ctx.bank = bank
        {keep}
        return x @ bank.t()
    @staticmethod
    def backward(ctx, gradient):
        result = gradient @ {read}
        for row in range(2):
            ctx.bank[row] = 0.5 * ctx.bank[row] + 1
        return result, None
class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(5, 3))
    def forward(self, x):
        return Score.apply(x, self.bank).sum()
memory = Memory()
source, target = (torch.ones(2, 3, requires_grad=True) for _ in range(2))
(memory(source) + memory(target)).backward()
"""


@pytest.mark.parametrize(
    ("keep", "read"), [("", "ctx.bank"), ("ctx.save_for_backward(bank)", "ctx.saved_tensors[0]")]
)
def test_a_bank_that_backward_updates_is_read_from_a_copy_and_still_updated(keep, read):
    (finding,) = run(BANK.format(keep=keep, read=read)).alarms
    assert finding["fixes"][0]["title"].endswith("go on writing to the original")
    assert "target" not in finding.get("weights", [])  # its backward reads before any write
    followed = run(BANK.format(keep="ctx.seen = bank.clone()", read="ctx.seen"))
    assert not followed.alarms
    assert followed.namespace["memory"].bank.any()
    assert not followed.namespace["source"].grad.any()


def test_a_layer_whose_flag_is_a_variable_gets_no_edit_of_another_layer():
    (fix,) = run("""\
def block():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
def head(in_place=True):
    return nn.Sequential(nn.Sigmoid(), nn.ReLU(in_place), nn.Linear(4, 1))
nn.Sequential(block(), head())(torch.ones(4)).backward()
""").alarms[0]["fixes"]
    assert not fix["edits"]


def test_a_line_that_has_met_a_save_is_not_ruled_out_as_meeting_none():
    findings = run("""\
class Normed(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.w = nn.Parameter(torch.randn(rows, 4))
        self.u, self.v = (nn.Parameter(torch.randn(n), requires_grad=False) for n in (rows, 4))
    def forward(self, x):
        self.v.data = F.normalize(self.w.data.t() @ self.u.data, dim=0)
        self.u.data = F.normalize(self.w.data @ self.v.data, dim=0)
        return F.linear(x, self.w / self.u.dot(self.w.mv(self.v)))
net = nn.Sequential(Normed(4), Normed(1))
(net(torch.randn(4)) - net(torch.randn(4))).backward()
""").alarms
    assert len(findings) == 2
    assert "nothing had saved" not in str(findings)


def test_a_bank_that_is_read_as_numbers_still_raises_the_alarm():
    outcome = run(BANK.format(keep="", read="torch.tensor(ctx.bank.tolist())"))
    assert outcome.namespace["source"].grad.any()  # the bank held only zeros in its forward pass
    assert [finding["cause"] for finding in outcome.alarms] == ["kept_on_ctx"]


SEARCH = """\
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.alphas = nn.Parameter(torch.randn(2))
        self.shares = self.alphas.softmax(0)
    def forward(self, x):
        return sum(share * op(x) for share, op in zip(self.shares, self.ops))
class Architect:
    def __init__(self, model):
        self.model, self.opt = model, torch.optim.SGD([model.alphas], 0.1)
    def step(self, x):
        self.opt.zero_grad()
        self.model(x).square().mean().backward()
        self.opt.step()
model = Cell()
architect, opt = Architect(model), torch.optim.SGD(model.ops.parameters(), 0.2)
for _ in range(3):
    architect.step(torch.randn(8, 4))
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
"""


def test_a_result_that_another_loss_learns_from_through_forward_is_not_detached():
    made = "self.shares = self.alphas.softmax(0)"
    meant = SEARCH.replace(made, "").replace("self.shares", "self.alphas.softmax(0)")
    assert train(repaired(parse(SEARCH))).is_like(train(parse(meant)))
