"""A result that one turn leaves for the next is cut off only if nothing is to learn from it."""

import textwrap

import pytest

from programs import parse, run
from trainings import repaired, train

SETUP = """\
body, head = (nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(2))
opts = [torch.optim.SGD(net.parameters(), 0.1) for net in (body, head)]
"""
IN_TURNS = """
    class Game:
        def loss(self, turn):
            if turn == 0:
                made = body(torch.randn(4, 3))
                self.score, self.spare = head(made), head(made.detach())
                return -self.score.mean()
            return self.{kept}.square().mean() - head(torch.randn(4, 3)).mean()
    game = Game()
    for _ in range(3):
        for turn, opt in enumerate(opts):
            loss = game.loss(turn)
            opt.zero_grad()
            loss.backward({retain})
            opt.step()
    """
OBSERVING = """
    opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
    state = body(torch.randn(3))
    for _ in range(3):
        value = head(state).sum()
        seen = torch.randn(3)
        state = body({given})
        opt.zero_grad()
        (value * head(state).sum().item()).backward()
        opt.step()
        {again}
    """


def program(source, **gaps):
    return parse(SETUP + textwrap.dedent(source).format(**gaps))


def fixes_of(made):
    return run(made).alarms[0]["fixes"]


def test_a_result_that_is_left_for_the_other_optimizer_keeps_its_gradient():
    broken = program(IN_TURNS, kept="score", retain="retain_graph=True")
    assert train(repaired(broken)).is_like(train(program(IN_TURNS, kept="spare", retain="")))


def test_nor_is_it_detached_once_its_graph_has_been_freed():
    (fix,) = fixes_of(program(IN_TURNS, kept="score", retain=""))
    assert (fix["title"].startswith("Compute `self.score` again"), fix["edits"]) == (True, [])


def test_a_state_that_is_encoded_before_the_step_is_encoded_again_after_it():
    right = train(program(OBSERVING, given="seen", again="state = body(seen)"))
    assert train(repaired(program(OBSERVING, given="seen", again=""))).is_like(right)


def test_it_is_not_encoded_again_from_new_noise():
    fixes = fixes_of(program(OBSERVING, given="torch.randn(3)", again=""))
    assert not any(fix["edits"] for fix in fixes)


def test_a_write_is_not_moved_within_a_loop_that_uses_the_old_graph_again():
    source = """
        old = body(torch.ones(3)).exp()
        for _ in range(3):
            body.load_state_dict(head.state_dict())
            opts[1].zero_grad()
            (head(torch.ones(3)).exp() / old).sum().backward(retain_graph=True)
            opts[1].step()
        """
    assert fixes_of(program(source))[0]["title"] == "Detach `old`"


@pytest.mark.parametrize(
    ("stepped", "dropping", "advice"),
    [("head", "del opts", "Detach"), ("head", "", "Compute"), ("body", "del opts", "Compute")],
)
def test_the_advice_to_detach_is_for_weights_that_nothing_trains(stepped, dropping, advice):
    source = """
        {dropping}
        def fit(held, opt):
            for step in range(3):
                opt.zero_grad()
                loss = head(held[step % 2]).sum()
                torch.autograd.backward([loss], [None])
                opt.step()
        fit(body(torch.ones(2, 3)).exp(), torch.optim.SGD({stepped}.parameters(), 0.1))
        """
    (fix,) = fixes_of(program(source, stepped=stepped, dropping=dropping))
    assert fix["title"].startswith(f"{advice} `held`")


def test_a_cache_under_any_condition_is_not_taken_for_a_state():
    source = """
        class Mixer:
            kept, training = None, True
            def __call__(self, x):
                if self.training and self.kept is not None:
                    table = self.kept
                else:
                    table = self.kept = body[0].weight.softmax(1)
                return x @ table
        mix = Mixer()
        for _ in range(3):
            opts[0].zero_grad()
            (mix(torch.ones(3)).square().sum() + body[0].weight.sum()).backward()
            opts[0].step()
        """
    assert not any("Detach" in fix["title"] for fix in fixes_of(program(source)))


def test_a_state_that_only_some_turns_renew_is_still_detached():
    source = """
        slow = torch.zeros(3)
        for step in range(4):
            if step % 2 == 0:
                slow = body(slow)
            opts[0].zero_grad()
            body(slow).sum().backward()
            opts[0].step()
        """
    assert fixes_of(program(source))[0]["title"] == "Detach `slow` at the end of each step"


STATEFUL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(3, 4)
            self.reset()
        def reset(self):
            self.h = torch.zeros(2, 4)
        def forward(self, rows):
            for row in rows:
                self.h = self.cell(row, self.h)
            return self.h
    def train_epoch(net, opt):
        {}
        for chunk in torch.randn(3, 5, 2, 3):
            opt.zero_grad()
            net(chunk).square().mean().backward()
            opt.step()
            {}
    net = Net()
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in range(2):
        train_epoch(net, opt)
    """


@pytest.mark.parametrize(
    "start, meant", [("net.reset()", "net.h = net.h.detach()"), ("pass", "net.reset()")]
)
def test_a_state_that_each_epoch_resets_goes_on_within_it(start, meant):
    mended = repaired(parse(STATEFUL.format(start, "pass")))
    assert train(mended).is_like(train(parse(STATEFUL.format(start, meant))))


def test_a_sweep_that_makes_a_new_model_is_no_epoch():
    sweep = "    for seed in range(2):\n        net = Net()\n"
    source = STATEFUL.format("net.reset()", "pass").partition("    net = Net()")[0] + sweep
    outcome = run(source + "        train_epoch(net, torch.optim.SGD(net.parameters(), 0.1))")
    assert outcome.alarms[0]["fixes"][0]["title"].startswith("Reset")
