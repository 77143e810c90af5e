"""A result of one training loop is still in use in the next, which steps the weights behind it."""

import pytest

from programs import parse, run
from trainings import repaired, train

IN_TURNS = """\
class Trainer:
    def __init__(self):
        self.maker = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        self.judge = nn.Linear(3, 1)
        self.maker_opt = torch.optim.SGD(self.maker.parameters(), 0.1)
        self.judge_opt = torch.optim.SGD(self.judge.parameters(), 0.1)
    def learn(self, real):
        noise, total = torch.randn(4, 3), 0
        for turn in range(3):
            {making}
            self.judge_opt.zero_grad()
            (self.judge(fake.detach()).mean() - self.judge(real).mean()).backward()
            self.judge_opt.step()
            {afterwards}
        for _ in range(3):
            self.maker_opt.zero_grad()
            {again}
            loss = total - self.judge(fake).mean()
            loss.backward({retain})
            self.maker_opt.step()
trainer = Trainer()
for _ in range(2):
    trainer.learn(torch.randn(4, 3))
"""
FORWARD = ["change = self.maker(noise)", "fake = real + change.clamp(-1, 1)"]


def program(making=FORWARD, afterwards=(), again=(), retain="retain_graph=True"):
    gaps = {"making": making, "afterwards": afterwards, "again": again}
    lines = {gap: f"\n{' ' * 12}".join(own) for gap, own in gaps.items()}
    return parse(IN_TURNS.format(**lines, retain=retain))


@pytest.mark.parametrize("retain", ["retain_graph=True", ""])
@pytest.mark.parametrize("making", [FORWARD, ["noise = torch.randn(4, 3)", *FORWARD]])
def test_the_forward_pass_of_the_last_turn_runs_again_for_each_step(making, retain):
    meant = train(program(making, again=FORWARD, retain=""))
    assert train(repaired(program(making, retain=retain))).is_like(meant)


NOT_AS_THE_LAST_TURN_LEFT_IT = {
    "first_turn_only": {"making": ["if turn == 0:", "    fake = self.maker(noise)"]},
    "left_early": {"making": ["noise = noise + 1", "if turn == 2:", "    break", *FORWARD]},
    "input_drawn_anew": {"afterwards": ["noise = torch.randn(4, 3)"]},
    "sum_of_all_turns": {"afterwards": ["total = total + fake.norm()"]},
    "fed_to_the_next_turn": {"making": ["fake = noise = self.maker(noise)"]},
}


@pytest.mark.parametrize("name", NOT_AS_THE_LAST_TURN_LEFT_IT)
def test_lines_that_would_compute_something_else_are_not_copied(name):
    (fix,) = run(program(**NOT_AS_THE_LAST_TURN_LEFT_IT[name])).alarms[0]["fixes"]
    assert (fix["title"].startswith("Compute "), fix["edits"]) == (True, [])


def test_a_loop_may_be_left_below_its_forward_pass():
    leaving = ["if turn == 1:", "    break"]
    meant = train(program(afterwards=leaving, again=FORWARD, retain=""))
    assert train(repaired(program(afterwards=leaving))).is_like(meant)
