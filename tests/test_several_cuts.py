"""An edit for a lost gradient gives the whole gradient that was meant, or there is none."""

import pytest

from programs import parse, run
from trainings import apply, train

MODELS = """\
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint
maker, judge, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(4, 3)
opt = torch.optim.SGD([*maker.parameters(), *judge.parameters()], 0.1)
total = 0
for turn in range(3):
    opt.zero_grad()
"""


def learning(*lines):
    steps = (*lines, "loss.backward()", "opt.step()")
    return parse(MODELS + "".join(f"    {line}\n" for line in steps))


TERMS = "first, second = maker(x).square().mean(), judge(x).abs().mean()"
ROWS = "losses = [judge(maker(row)).sum() for row in x]"
PDE = (
    "t, s = torch.rand(2, 3).unbind()",
    "u = judge(maker(t.requires_grad_() * s.requires_grad_()).tanh()).sum()",
)
MENDED = {
    "a weight and its bias": (
        ["loss = judge(F.linear(x, maker.weight.data, maker.bias.data)).sum()"],
        ["loss = judge(maker(x)).sum()"],
    ),
    "two checkpoints": (
        [
            "one = checkpoint(maker, x, use_reentrant=True)",
            "other = checkpoint(maker, x.exp(), use_reentrant=True)",
            "loss = judge(one * other).sum()",
        ],
        ["loss = judge(maker(x) * maker(x.exp())).sum()"],
    ),
    "each derivative of a residual": (
        [
            *PDE,
            "u_t = torch.autograd.grad(u, t, retain_graph=True)[0]",
            "u_s = torch.autograd.grad(u, s, retain_graph=True)[0]",
            "u_ss = torch.autograd.grad(u_s.sum(), s, retain_graph=True)[0]",
            "loss = (u_t + u * u_s - u_ss).square().sum()",
        ],
        [
            *PDE,
            "u_t, u_s = torch.autograd.grad(u, (t, s), create_graph=True)",
            "u_ss = torch.autograd.grad(u_s.sum(), s, create_graph=True)[0]",
            "loss = (u_t + u * u_s - u_ss).square().sum()",
        ],
    ),
    "two numbers in one sum": (
        [TERMS, "loss = torch.tensor(first.item() + float(second) / 2, requires_grad=True)"],
        [TERMS, "loss = first + second / 2"],
    ),
    "numbers on two lines": (
        [
            TERMS,
            "one = first.item()",
            "other = (second * 2).item()",
            "loss = torch.tensor(one + other)",
        ],
        [TERMS, "loss = first + second * 2"],
    ),
    "a number beside a tensor": (
        [TERMS, "loss = first + 0.1 * (second + 1).item()"],
        [TERMS, "loss = first + 0.1 * second"],
    ),
    "a running total": (
        [
            ROWS,
            "loss = 0",
            "for one in losses: loss += one.item()",
            "text = f'{loss:.2f}'",
            "loss = torch.tensor(loss, requires_grad=True)",
        ],
        [ROWS, "loss = sum(losses)"],
    ),
    "a list of numbers": (
        [
            ROWS,
            "numbers = []",
            "for one in losses: numbers.append(one.item())",
            "loss = torch.tensor(numbers, requires_grad=True).mean()",
        ],
        [ROWS, "loss = sum(losses) / 4"],
    ),
    "a mean of numbers": (
        [
            ROWS,
            "numbers = [one.item() for one in losses]",
            "loss = torch.tensor(sum(numbers) / len(numbers))",
        ],
        [ROWS, "loss = sum(losses) / 4"],
    ),
    "a copy of another dtype": (
        ["loss = judge(torch.tensor(maker(x).double(), dtype=torch.float32, device='cpu')).sum()"],
        ["loss = judge(maker(x)).sum()"],
    ),
    "a sample": (
        ["policy = Normal(maker(x), 1.0)", "loss = judge(policy.sample()).square().sum()"],
        ["loss = judge(Normal(maker(x), 1.0).rsample()).square().sum()"],
    ),
}


@pytest.mark.parametrize("name", MENDED)
def test_one_edit_gives_the_whole_gradient(name):
    broken, meant = (learning(*lines) for lines in MENDED[name])
    assert train(apply(broken, run(broken))).is_like(train(meant))


REWRAP = "loss = torch.tensor(loss, requires_grad=True)"
LEFT = {
    "two cuts before the same weights": [
        "h = maker(x)",
        "loss = judge(h.detach() * h.exp().detach()).sum()",
    ],
    "a prediction and its target": [
        "v, w = judge(x), judge(x + 1)",
        "loss = (w.detach() - v.detach()).square().sum()",
    ],
    "those as numbers": [
        "v, w = judge(x[0])[0], judge(x[1])[0]",
        "loss = (w.item() - v.item()) ** 2",
        REWRAP,
    ],
    "those as tensors of their own": [
        "v, w = judge(x[0])[0].item(), judge(x[1])[0].item()",
        "loss = F.mse_loss(torch.tensor(v), torch.tensor(w))",
    ],
    "a number that weighs another": [TERMS, "loss = torch.tensor(first.item() * second.item())"],
    "a list that may hold a plain number": [
        ROWS,
        "numbers = []",
        "for one in losses:",
        "    number = 0.0",
        "    if one < 9: number = one.item()",
        "    numbers.append(number)",
        "loss = torch.tensor(numbers).sum()",
    ],
    "a sample with gradients off": [
        "policy = Normal(maker(x), 1.0)",
        "with torch.no_grad(): drawn = policy.sample()",
        "loss = judge(drawn).sum()",
    ],
    "a policy and its baseline": [
        "weighted = maker(x).log_softmax(1).detach() * (1 - judge(x).detach())",
        "loss = weighted.sum() + torch.ones((), requires_grad=True)",
    ],
    "a total over all steps": [TERMS, "total += first.item()", "loss = second + total"],
    "a number that a function takes": [TERMS, "loss = max(first.item(), 0.1)", REWRAP],
    "a list with other numbers": [TERMS, "loss = second + torch.tensor([first.item(), 1.0]).sum()"],
    "an advantage": [
        "policy = Categorical(logits=maker(x))",
        "loss = -(policy.log_prob(policy.sample()) * (1 - judge(x)[:, 0].detach())).mean()",
    ],
    "a sample of classes": ["loss = judge(x[Categorical(logits=maker(x)).sample()]).sum()"],
}


@pytest.mark.parametrize("name", LEFT)
def test_a_cut_that_may_be_meant_or_is_not_alone_gets_advice(name):
    (finding,) = run(learning(*LEFT[name])).findings
    assert finding["fixes"] and not any(fix["edits"] for fix in finding["fixes"])


def test_a_number_that_a_helper_also_logs_gets_advice():
    lines = (
        "def scored(loss):",
        "    value = loss.item()",
        "    log.append(value)",
        "    return torch.tensor(value)",
    )
    (finding,) = run(learning("log = []", *lines, "loss = scored(judge(x).sum())")).findings
    assert finding["cause"] == "cut_by_number" and not finding["fixes"][0]["edits"]


def test_the_other_cut_on_the_line_is_named():
    (finding,) = run(learning(*LEFT["two cuts before the same weights"])).findings
    assert "`h.exp().detach()`" in " ".join(finding["explanation"])


@pytest.mark.parametrize(
    "modes, is_noted",
    [("maker.eval()", False), ("pass", True), ("maker.eval(), judge.eval()", True)],
)
def test_layers_that_are_set_aside_by_eval_and_no_grad_get_no_note(modes, is_noted):
    outcome = run(learning(modes, "with torch.no_grad(): h = maker(x)", "loss = judge(h).sum()"))
    assert bool(outcome.findings) == is_noted


def test_what_feeds_layers_that_are_set_aside_still_gets_its_note():
    lines = "h, fixed = maker(x), nn.Linear(3, 3).eval()", "with torch.no_grad(): h = fixed(h)"
    (finding,) = run(learning(*lines, "loss = judge(h).sum()")).findings
    assert finding["cause"] == "cut_by_no_grad"


def test_a_gradient_that_only_balances_the_terms_stays_a_constant():
    lines = MENDED["each derivative of a residual"][0][:-1]
    balance = "balance = 1 / torch.autograd.grad(u, judge.weight, retain_graph=True)[0].norm()"
    broken = learning(*lines, balance, "loss = balance * (u_t - u_ss).square().sum()")
    (edit,) = run(broken).findings[0]["fixes"][0]["edits"]
    assert edit["new"].count("create_graph") == 3


def test_a_codebook_that_is_replaced_by_its_moving_average_gets_no_note():
    program = learning(
        "z = maker(x)",
        "chosen = F.one_hot((z @ judge.weight.T).argmin(1), 1).float()",
        "q = chosen @ judge.weight",
        "judge.weight = nn.Parameter(0.9 * judge.weight + 0.1 * chosen.T @ z)",
        "loss = (z + (q - z).detach()).square().sum()",
    )
    assert not run(program).findings


def test_a_student_that_is_given_as_the_target_is_told_so():
    source = """
        student, teacher, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(4, 3)
        opt = torch.optim.SGD(student.parameters(), 0.1)
        for _ in range(3):
            F.mse_loss(teacher(x), student(x).detach()).backward()
            opt.step()
        """
    (finding,) = run(parse(source)).findings
    assert finding["cause"] == "cut_by_detach" and "target" in finding["fixes"][0]["title"]


def test_a_constructor_is_not_said_to_give_numbers():
    (finding,) = run(learning(ROWS, "loss = torch.FloatTensor(losses).sum()")).findings
    assert finding["cause"] == "cut_by_new_tensor"
