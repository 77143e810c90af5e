"""What `gradwatch --fix` accepts: right fixes hold, and harmful ones do not."""

import pytest

import gradwatch
from gradwatch.hosts.cli.repair import search
from gradwatch.hosts.cli.repair.candidates import candidates
from repairing import Project

GAN = """
maker, judge = nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
maker_opt, judge_opt = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
for step in range(4):
    fake = maker(torch.randn(5, 2))
    score = judge(fake).mean()
    judge_opt.zero_grad()
    (score - judge(torch.randn(5, 3)).mean()).backward(retain_graph=True)
    judge_opt.step()
    maker_opt.zero_grad()
    (-score).backward()
    maker_opt.step()
"""
SCORE_AGAIN = ("(-score).backward()", "(-judge(fake).mean()).backward()")
CARRIED = """
cell, first = nn.GRUCell(3, 5), nn.Parameter(torch.randn(2, 5))
opt = torch.optim.SGD([first, *cell.parameters()], lr=0.1)
memory = first
for batch in torch.randn(4, 2, 3):
    memory = cell(batch, memory)
    opt.zero_grad()
    memory.square().mean().backward(retain_graph=True)
    opt.step()
"""
META = """
net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 3))
inner, outer = (torch.optim.SGD(net.parameters(), lr=rate) for rate in (0.1, 0.01))
for home, away in torch.randn(3, 2, 5, 4):
    with torch.autocast("cpu", enabled=LOW):
        home_loss, away_loss = net(home).square().mean(), net(away).square().mean()
    inner.zero_grad()
    away_loss.backward()
    inner.step()
    outer.zero_grad()
    (net(away).square().mean() + home_loss).backward()
    outer.step()
"""
GRADIENT_FIRST = [
    (
        "inner.zero_grad()",
        "kept = torch.autograd.grad(home_loss, [*net.parameters()], None, True)"
        "\n    inner.zero_grad()",
    ),
    (
        " + home_loss).backward()",
        ").backward()\n    for w, g in zip(net.parameters(), kept): w.grad += g",
    ),
]
TOTAL = """
actor, critic = (nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)) for _ in range(2))
actor_opt, critic_opt = (torch.optim.Adam(net.parameters()) for net in (actor, critic))
for x in torch.randn(3, 5, 3):
    total = actor(x).square().mean() + critic(x).square().mean()
    critic_opt.zero_grad()
    total.backward(retain_graph=True)
    critic_opt.step()
    actor_opt.zero_grad()
    total.backward()
    actor_opt.step()
"""
STAGES = """
def pretrain(rows):
    encode = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    opt = torch.optim.Adam(encode.parameters())
    for _ in range(3):
        codes = encode(rows)
        opt.zero_grad()
        (codes - rows).square().mean().backward(retain_graph=True)
        opt.step()
    return codes
pretrain(pretrain(torch.rand(6, 4)))
"""
TARGET = """
net, target, x = nn.Linear(3, 1), nn.Linear(3, 1), torch.randn(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
wanted = target(x)
for _ in range(3):
    opt.zero_grad()
    (net(x) - wanted).square().mean().backward()
    opt.step()
"""
BY_HAND = """
x, truth = torch.randn(8, 3), torch.randn(3, requires_grad=True)
weight, bias = torch.randn(3, requires_grad=True), torch.zeros((), requires_grad=True)
wanted = x @ truth
for step in range(4):
    (x @ weight + bias - wanted).square().mean().backward()
    with torch.no_grad():
        for one in (weight, bias):
            if one.grad is not None:
                one -= 0.1 * one.grad
            one.grad = None
"""
NO_UPDATE = """
a, b = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
y = a.exp()
y += b
y.sum().backward()
"""
ONLY_GRAD = NO_UPDATE.replace("y.sum().backward()", "torch.autograd.grad(y.sum(), [a, b])")
SILENT = NO_UPDATE.replace("y += b", "y.data.mul_(2)")
LATE = """
body, head = nn.Linear(3, 3), nn.Linear(3, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(10**9):
    hidden = body(torch.randn(4, 3)).tanh()
    if step >= 230:
        hidden *= 2
    opt.zero_grad()
    head(hidden).square().mean().backward()
    opt.step()
"""
CLOSURE = """
weight = torch.randn(3, requires_grad=True)
opt = torch.optim.LBFGS([weight], lr=0.1, max_iter=1)
def closure():
    opt.zero_grad()
    y = weight.sigmoid()
    y += 1
    loss = y.square().sum()
    loss.backward()
    return loss
opt.step(closure)
"""
REFUSED = """
picture, head = nn.Linear(3, 3), nn.Linear(3, 1)
opt = torch.optim.SGD([*picture.parameters(), *head.parameters()], lr=0.1)
tokens = torch.randn(2, 3).requires_grad_()
tokens += picture(torch.randn(2, 3))
head(tokens).sum().backward()
opt.step()
"""

RIGHT = {
    "score again": (
        GAN,
        False,
        [
            SCORE_AGAIN,
            ("retain_graph=True", ""),
            ("score = judge(fake)", "score = judge(fake.detach())"),
        ],
    ),
    "move a backward": (
        GAN,
        True,
        [
            (
                "judge_opt.step()",
                "maker_opt.zero_grad()\n    (-score).backward(inputs=[*maker.parameters()])"
                "\n    judge_opt.step()",
            ),
            ("maker_opt.zero_grad()\n    (-score).backward()", ""),
        ],
    ),
    "detach a state whose start is learned": (
        CARRIED,
        False,
        [("opt.step()", "opt.step()\n    memory = memory.detach()"), ("retain_graph=True", "")],
    ),
    "gradient first": (f"LOW = False{META}", True, GRADIENT_FIRST),
    "gradient first, in bfloat16": (f"LOW = True{META}", True, GRADIENT_FIRST),
    "one backward": (
        TOTAL,
        True,
        [
            ("total.backward(retain_graph=True)", "actor_opt.zero_grad()\n    total.backward()"),
            ("actor_opt.zero_grad()\n    total.backward()", ""),
        ],
    ),
    "detach a finished stage": (STAGES, False, [("return codes", "return codes.detach()")]),
    "detach a target network": (TARGET, False, [("target(x)", "target(x).detach()")]),
    "detach a target, with no optimizer": (BY_HAND, False, [("x @ truth", "(x @ truth).detach()")]),
    "no update": (NO_UPDATE, True, [("y += b", "y = y + b")]),
    "autograd.grad": (ONLY_GRAD, True, [("y += b", "y = y + b")]),
    "silent": (SILENT, True, [("a.exp()", "a.exp().clone()")]),
    "late": (LATE, True, [("hidden *= 2", "hidden = hidden * 2")]),
    "closure": (CLOSURE, True, [("y += 1", "y = y + 1")]),
    "refused write": (REFUSED, True, [("tokens += ", "tokens = tokens + ")]),
}
STARVES, CHANGES, DIFFERS = "takes the gradient away", "had worked", "should keep the result"
HARMFUL = {
    "starve the generator": (
        GAN,
        False,
        [(SCORE_AGAIN[0], "(-judge(fake.detach()).mean()).backward()")],
        STARVES,
    ),
    "drop its step": (GAN, False, [SCORE_AGAIN, ("maker_opt.step()", "")], STARVES),
    "mix the losses": (
        GAN,
        False,
        [("judge_opt.step()", ""), ("maker_opt.step()", "judge_opt.step(); maker_opt.step()")],
        CHANGES,
    ),
    "promise what it does not keep": (GAN, True, [SCORE_AGAIN], DIFFERS),
    "hide the write": (NO_UPDATE, False, [("y += b", "y.data += b")], "Silent"),
    "change nothing": (
        GAN,
        False,
        [("(-score).backward()", "(0 - score).backward(\n    )")],
        "still there",
    ),
    "stop the loop": (CARRIED, False, [("opt.step()", "opt.step(); break")], STARVES),
    "cut the first step too": (
        CARRIED,
        False,
        [("batch, memory)", "batch, memory.detach())")],
        CHANGES,
    ),
    "drop a term": (
        f"LOW = False{META}",
        True,
        [("+ home_loss)", "+ home_loss.detach())")],
        DIFFERS,
    ),
    "starve a weight by hand": (
        BY_HAND,
        False,
        [("x @ truth", "(x @ truth).detach()"), ("+ bias", "+ (bias.detach() if step else bias)")],
        STARVES,
    ),
    "starve a leaf": (NO_UPDATE, False, [("y += b", "y = y.detach() + b")], STARVES),
    "change a leaf's gradient": (NO_UPDATE, True, [("y += b", "y = 1.01 * y + b")], DIFFERS),
    "change what autograd.grad gives": (ONLY_GRAD, True, [("y += b", "y = y - b")], DIFFERS),
    "change a silent result": (SILENT, True, [("y.data.mul_(2)", "y = y * 2")], DIFFERS),
    "starve a layer late": (
        LATE,
        False,
        [("hidden *= 2", "hidden = hidden.detach() * 2")],
        STARVES,
    ),
    "change the closure": (CLOSURE, True, [("y += 1", "y = y + 2")], DIFFERS),
    "write under no_grad": (
        REFUSED,
        False,
        [("tokens += ", "with torch.no_grad(): tokens += ")],
        "No gradient reaches `Linear.weight` [3, 3]",
    ),
    "raise": (NO_UPDATE, False, [("y += b", "y = y + c")], "fails with `NameError"),
    "not compile": (NO_UPDATE, False, [("y += b", "y = (")], "fails with `SyntaxError"),
}


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_fix_holds(project, name):
    source, keeps_result, changes = RIGHT[name]
    project.write(source)
    project.offer(project.candidate(*changes, keeps_result=keeps_result))
    outcome = project.fix()
    assert outcome.status == 0, outcome.printed
    assert all(new in outcome.text for _, new in changes)
    assert outcome.says("the earliest and the latest were compared") == (source is LATE)
    is_compared = keeps_result and source is not REFUSED
    assert outcome.says("are those of a run with a copy") == is_compared


@pytest.mark.parametrize("name", HARMFUL)
def test_a_harmful_fix_is_not_written(project, name):
    source, keeps_result, changes, reason = HARMFUL[name]
    project.write(source)
    project.offer(project.candidate(*changes, keeps_result=keeps_result))
    outcome = project.fix()
    assert (outcome.status, outcome.untouched) == (1, True), outcome.printed
    assert outcome.says(reason), outcome.printed


def test_the_best_fix_that_holds_is_the_one_written(project):
    project.write(NO_UPDATE)
    news = ("y = y.detach() + b", "y = y + b", "y = b + y")
    project.offer(*(project.candidate(("y += b", new)) for new in news))
    outcome = project.fix()
    assert [new in outcome.text for new in news] == [False, True, False]


def test_an_edit_that_ranks_below_advice_must_keep_the_result(project, monkeypatch):
    def after_advice(report):
        data = report.to_dict()
        fix = data["findings"][0]["fixes"][0] | {"keeps_result": False}
        fix["edits"] = [fix["edits"][0] | {"line": 6, "old": "y += b", "new": "y = y - b"}]
        data["findings"][0]["fixes"] = [fix | {"edits": []}, fix]
        return candidates(gradwatch.Report(data))

    monkeypatch.setattr(search, "candidates", after_advice)
    project.write(NO_UPDATE)
    outcome = project.fix()
    assert (outcome.status, outcome.says(DIFFERS)) == (1, True), outcome.printed


def test_a_lesser_fix_does_not_settle_what_the_best_one_leaves_to_the_user(project):
    ppo = """
    actor, critic = nn.Linear(3, 1), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    opts = [torch.optim.SGD(net.parameters(), 0.1) for net in (actor, critic)]
    state, following = torch.randn(2, 5, 3)
    target = 1 + 0.9 * critic(following)
    advantage = target - critic(state)
    for _ in range(3):
        actor_loss = (actor(state) * advantage).mean()
        critic_loss = nn.functional.mse_loss(critic(state), target)
        opts[0].zero_grad()
        actor_loss.backward(retain_graph=True)
        opts[0].step()
        opts[1].zero_grad()
        critic_loss.backward(retain_graph=True)
        opts[1].step()
    """
    project.write(ppo)
    outcome = project.fix()
    assert (outcome.status, outcome.untouched) == (1, True), outcome.printed
    assert outcome.says("Detach `target` where it is computed")


def test_a_repaired_program_whose_gradients_are_all_zero_is_told_so(project):
    project.write("""
    net = nn.Linear(3, 1)
    opt = torch.optim.SGD(net.parameters(), 0.1)
    chances = net(torch.randn(4, 3)).sigmoid()
    chances[chances >= 0.5] = 1
    chances[chances < 0.5] = 0
    chances.sum().backward()
    opt.step()
    """)
    assert project.fix().says("no weight got a gradient other than 0")


def test_an_unseeded_program_gets_the_same_numbers_in_every_run(project):
    noise = """
    import random, time, numpy as np
    scale = random.random() + np.random.rand() + np.random.default_rng().random()
    scale += random.Random().random() + torch.rand(()).item()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(time.time_ns() % 2**32)
    scale += random.random() + np.random.rand() + torch.rand(()).item()
    random.seed(), np.random.seed(), torch.seed()
    scale += random.random() + np.random.rand()
    """
    project.write(noise.replace("\n    ", "\n") + NO_UPDATE.replace("y.sum()", "(scale * y.sum())"))
    outcome = project.fix()
    assert (outcome.status, outcome.says("are those of a run with a copy")) == (0, True)


def test_a_program_that_does_not_repeat_is_told_so_and_no_fix_is_blamed(project):
    counter = "with open('runs', 'a') as file: file.write('.'); scale = file.tell()"
    project.write(counter + NO_UPDATE.replace("y.sum()", "(scale * y.sum())"))
    outcome = project.fix()
    assert (outcome.status, outcome.untouched, outcome.says("Rejected")) == (2, True, False)
    assert outcome.says("gave different gradients")
