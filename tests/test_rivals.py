"""Losses that are each meant for one network are kept apart, and those that cooperate are not."""

import pytest

from programs import parse, run
from trainings import repaired, train

MODELS = """\
maker = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
judge = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
for_maker = torch.optim.SGD(maker.parameters(), 0.1)
for_judge = torch.optim.SGD(judge.parameters(), 0.1)
x, real = torch.randn(4, 3), torch.randn(4, 3)
for _ in range(3):
    for_maker.zero_grad()
    for_judge.zero_grad()
    fake = maker(x)
"""
STEPS = "for_maker.step()", "for_judge.step()"
SCORES = "score = judge(fake)", "own = -score.mean()", "telling = score.mean() - judge(real).mean()"
EACH_ALONE = (
    *SCORES,
    "own.backward(retain_graph=True, inputs=[*maker.parameters()])",
    "telling.backward(inputs=[*judge.parameters()])",
    *STEPS,
)
IN_TURN = (
    "telling = judge({}).mean() - judge(real).mean()",
    "telling.backward()",
    "for_judge.step()",
    "own = -judge(fake).mean()",
    "own.backward()",
    "for_maker.step()",
)
POLICY = (
    "advantage = 1 - judge(x)",
    "acting = -(fake.log_softmax(1)[:, :1] * {}).mean()",
    "valuing = advantage.square().mean()",
)


def loop(*lines, filled=""):
    return parse(MODELS + "".join(f"    {line.format(filled)}\n" for line in lines))


APART = {
    "the maker's first": (
        loop(*SCORES, "own.backward()", "telling.backward()", *STEPS),
        loop(*EACH_ALONE),
    ),
    "the judge's first": (
        loop(*SCORES, "telling.backward()", "own.backward()", *STEPS),
        loop(*EACH_ALONE),
    ),
    "in turn, with one clearing": (
        loop(*IN_TURN, filled="fake"),
        loop(*IN_TURN, filled="fake.detach()"),
    ),
    "an actor and its critic": (
        loop(*POLICY, "acting.backward()", "valuing.backward()", *STEPS, filled="advantage"),
        loop(*POLICY, "(acting + valuing).backward()", *STEPS, filled="advantage.detach()"),
    ),
}


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("name", APART)
def test_each_network_learns_from_its_own_loss(name):
    broken, meant = APART[name]
    assert train(repaired(broken)).is_like(train(meant))


@pytest.mark.parametrize(
    "second",
    [
        "fake.square().mean()",
        "score.abs().mean()",
        "(score * fake.log_softmax(1)).mean()",
        "score.abs().mean() + judge[0].weight.square().sum()",
    ],
)
def test_losses_that_cooperate_are_added(second):
    lines = "score = judge(fake)", "first = score.square().mean()", f"second = {second}"
    broken = loop(*lines, "first.backward()", "second.backward()", *STEPS)
    meant = loop(*lines, "(first + second).backward()", *STEPS)
    assert train(repaired(broken)).is_like(train(meant))


def test_a_network_that_steps_first_and_judges_no_samples_is_not_cut_off():
    lines = (
        "judge(fake).square().mean().backward({})",
        "for_judge.step()",
        "judge(fake).sum().backward()",
    )
    broken, meant = (loop(*lines, STEPS[0], filled=one) for one in ("", "retain_graph=True"))
    assert train(repaired(broken)).is_like(train(meant))


@pytest.mark.parametrize(
    "body",
    [
        ["total = judge(state).sum() + penalty", "total.backward()"],
        ["total += judge(state).sum()", "total.backward()", "if row[0] > 9: total = 0"],
        ["total += judge(state).sum()", "total.backward()", "clip(maker.parameters(), 1)"],
    ],
)
def test_backward_stays_in_a_loop_that_does_more_than_add_up(body):
    start = "state, total, penalty, clip = fake, 0, fake.square().sum(), nn.utils.clip_grad_norm_"
    inner = (f"    {line}" for line in ("state = maker(state + row)", *body))
    fixes = run(loop(start, "for row in real:", *inner, *STEPS)).alarms[0]["fixes"]
    assert not any("after the loop" in fix["title"] for fix in fixes)


def test_backward_on_a_running_total_goes_after_the_loop_over_the_sequence():
    lines = (
        "state, total = fake, 0",
        "for row in real:",
        "    state = maker(state + row)",
        "    total += judge(state).sum()",
    )
    broken, meant = (loop(*lines, f"{indent}total.backward()", *STEPS) for indent in ("    ", ""))
    assert train(repaired(broken)).is_like(train(meant))


def test_a_total_over_separate_batches_is_still_started_afresh():
    lines = (
        "total = 0",
        "for row in real:",
        "    total += judge(maker(row)).sum()",
        "    total.backward()",
    )
    assert "afresh" in run(loop(*lines, *STEPS)).alarms[0]["fixes"][0]["title"]
