"""A cut is taken out only where nothing else needs it, and the one that is meant is not blamed."""

import pytest
import torch

from programs import parse, run
from trainings import apply

MODELS = """\
maker, judge, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(4, 3)
for_maker, for_judge = (torch.optim.SGD(one.parameters(), 0.1) for one in (maker, judge))
for_both = torch.optim.SGD([*maker.parameters(), *judge.parameters()], 0.1)
state = torch.zeros(4, 3)
def features():
    return maker(x).detach()
for turn in range(3):
    for_both.zero_grad()
"""
JUDGING = "(judge(fake.detach()).exp().mean() - judge(x).mean()).backward()"


def loop(*lines, after=""):
    return parse(MODELS + "".join(f"    {line}\n" for line in lines) + after)


def learning(*lines, after=""):
    return loop(*lines, "loss.backward()", "for_both.step()", after=after)


NEEDED = {
    "by the judge's loss, where the maker's is never run": loop(
        "fake = maker(x)",
        JUDGING,
        "for_judge.step()",
        "own = -judge(fake).mean()",
        "for_maker.step()",
    ),
    "by the judge's loss, where the maker's is never run and the steps are together": loop(
        "fake = maker(x)", JUDGING, "for_judge.step()", "for_maker.step()"
    ),
    "by the judge's loss on one batch of both kinds": loop(
        "both = torch.cat([x, maker(x).detach()])",
        "(judge(both).flatten() * torch.arange(-3.5, 4)).sum().backward()",
        "for_maker.step()",
        "for_judge.step()",
    ),
    "by the judge's loss, where the maker's has the wrong input": loop(
        "fake = maker(x)",
        JUDGING,
        "for_judge.step()",
        "judge(x).mean().backward()",
        "for_maker.step()",
    ),
    "by the judge's loss, where both passes come before both steps": loop(
        "fake = maker(x)",
        JUDGING,
        "(-judge(fake.data)).mean().backward()",
        "for_judge.step()",
        "for_maker.step()",
    ),
    "by NumPy, after a cast": learning(
        "h = maker(x).detach()", "loss = judge(h).sum()", after="h.float().numpy()"
    ),
    "by a reconstruction's target": learning(
        "h = maker(x).detach()", "loss = F.mse_loss(judge(h) * x, h)"
    ),
    "by the judge's second loss, where the maker's is never run": loop(
        "fake = maker(x)",
        "judge(x).sum().backward()",
        JUDGING,
        "for_judge.step()",
        "for_maker.step()",
    ),
    "by a target that is also read under no_grad": learning(
        "now, later = features(), None",
        "later = features()",
        "with torch.no_grad(): goal = judge(later)",
        "loss = F.mse_loss(judge(now), goal) + F.mse_loss(judge(now) * x, later)",
    ),
    "by two losses": loop(
        "judge(features()).mean().backward()",
        "for_judge.step()",
        "(-judge(features())).mean().backward()",
        "for_maker.step()",
    ),
    "by a target": learning(
        "one, other = [maker(view).detach() for view in (x, -x)]",
        "loss = F.mse_loss(judge(one), other[:, :1])",
    ),
    "by a target, with no graph at all": learning(
        "values = maker(x).detach()",
        "goal = 1 + 0.9 * values[1:]",
        "loss = F.mse_loss(values[:-1], goal)",
    ),
    "by the next turn": learning(
        "state = maker(x + state)", "state = state.detach()", "loss = judge(state).sum()"
    ),
    "by the next turn, with no graph at all": learning(
        "state = maker(x + state).detach()", "loss = state.sum()"
    ),
    "by an average": learning(
        "h = maker(x).detach()", "loss = judge(h + state).sum()", "state = 0.9 * state + 0.1 * h"
    ),
    "by NumPy in another caller": learning(
        "loss = judge(features()).sum()", after="features().numpy()"
    ),
    "by a copy of the model": learning(
        "judge.seen = maker(x).detach()",
        "loss = judge(judge.seen).sum()",
        after="import copy\ncopy.deepcopy(judge)",
    ),
    "for a leaf's gradient": learning(
        "h = torch.tensor(maker(x), requires_grad=True)",
        "loss = judge(h).sum()",
        after="h.grad.norm()",
    ),
    "as one of two": learning(
        "h = maker(x)",
        "left = h[:, :1].detach()",
        "right = h[:, 1:].detach()",
        "loss = judge(torch.cat([left, right], 1)).sum()",
    ),
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_cut_that_is_needed_stays(name):
    (finding,) = run(NEEDED[name]).findings
    assert [fix["edits"] for fix in finding["fixes"]] == [[]]


FOOLING = "(-judge(fake.detach())).mean().backward()  # @write"
MISTAKEN = {
    "the maker's loss comes last": (
        "fake = maker(x)",
        JUDGING,
        "for_judge.step()",
        FOOLING,
        "for_maker.step()",
    ),
    "a number is read between two steps": (
        "fake = maker(x)",
        FOOLING,
        "for_judge.step()",
        "seen = x.sum().item()",
        "if turn >= 0: for_maker.step()",
    ),
    "two optimizers step together": (
        "fake = maker(x)",
        FOOLING,
        "for_judge.step()",
        "for_maker.step()",
    ),
}


@pytest.mark.parametrize("lines", MISTAKEN.values(), ids=MISTAKEN)
def test_the_cut_in_the_makers_own_loss_is_taken_out(lines):
    program = loop(*lines)
    meant = loop(*(line.replace(FOOLING, "(-judge(fake)).mean().backward()") for line in lines))
    got, right = (run(one, watched=False) for one in (apply(program, run(program)), meant))
    torch.testing.assert_close(got.namespace["maker"].weight, right.namespace["maker"].weight)


def test_a_decoder_that_runs_several_times_is_no_judge():
    program = loop(
        "h = maker(x).detach()",
        "for _ in range(3): h = judge(h) * x",
        "(h.sum() + judge.weight.square().sum()).backward()",
        "for_judge.step()",
        "for_maker.step()",
    )
    assert run(apply(program, run(program))).namespace["maker"].weight.grad is not None


def test_a_layer_that_takes_two_cut_views_is_no_judge():
    program = loop(
        "first = maker(x).detach()",
        "second = maker(-x).detach()",
        "(judge(first) * judge(second)).sum().backward()",
        "for_judge.step()",
        "for_maker.step()",
    )
    (finding,) = run(program).findings
    assert finding["fixes"][0]["title"].startswith("Give the loss the tensor from before")


def test_a_log_of_numbers_does_not_stand_in_the_way_of_the_edit():
    program = learning("h = features()", "loss = judge(h).sum()", "[].append(h.detach())")
    assert run(apply(program, run(program))).findings == []


def blamed(program):
    (finding,) = run(program).findings
    return finding["writes"][0]["site"]["line"]


def test_all_the_values_are_blamed_before_a_statistic_of_them():
    program = learning(
        "h = maker(x)",
        "centre = h.mean(0).detach()",
        "values = torch.tensor(h.tolist())  # @write",
        "loss = judge(-centre + values).sum()",
    )
    assert blamed(program) == program.marks["write"][0]


@pytest.mark.parametrize(
    ("outer", "inner", "named"),
    [
        ("turn >= 0", "(off := torch.no_grad)()", "`maker(x)`"),
        ("True", "torch.set_grad_enabled(turn < 0)", "`torch.set_grad_enabled(turn < 0)`"),
        ("turn < 0", "torch.autocast('cpu', enabled=False)", "`torch.set_grad_enabled(turn < 0)`"),
    ],
)
def test_only_a_switch_that_was_off_is_blamed(outer, inner, named):
    program = learning(
        f"with torch.set_grad_enabled({outer}):",
        f"    with {inner}:",
        "        h = maker(x)",
        "loss = judge(h).sum()",
    )
    (finding,) = run(program).findings
    assert f"because {named}" in finding["headline"]


@pytest.mark.parametrize(
    "loss",
    [
        "(guess[0, 0] - goal.max()) ** 2",
        "-(goal.softmax(1) * (guess.softmax(1) + 1e-8).log()).sum()",
        "-(goal.softmax(1) * guess.log_softmax(1)).sum(1)[x[:, 0] > 0].mean()",
        "(guess - goal).square().mean() + judge.bias.sum()",
        "-(guess / guess.norm() * goal).sum()",
        "torch.dist(guess, goal)",
        "F.mse_loss(guess, goal) - (goal.softmax(1) * guess.log_softmax(1)).sum()",
        "F.pairwise_distance(guess, goal).mean()",
    ],
)
def test_a_teacher_gets_no_note(loss):
    program = learning(
        "with torch.no_grad():", "    goal = maker(x)", "guess = judge(x) * x", f"loss = {loss}"
    )
    assert run(program).findings == []


def test_a_frozen_judge_of_both_sides_gets_its_gradients_back():
    program = learning(
        "judge.requires_grad_(False)",
        "made = maker(x)",
        "with torch.no_grad():",
        "    got, goal = judge(made), judge(x)",
        "loss = F.l1_loss(got, goal)",
    )
    assert run(apply(program, run(program))).findings == []


@pytest.mark.parametrize(
    "lines",
    [
        (
            "h = maker(x).detach()",
            "scores = judge(h)",
            "loss = (scores - scores.mean()).exp().sum()",
        ),
        ("h = maker(x).detach()", "loss = h.view(h.size(1), h.size(0)).sum()"),
        (
            "for h in [x, x]:",
            "    h = maker(h).detach()",
            "    judge(h).sum().backward()",
            "loss = judge(x).sum()",
        ),
        (
            "h = maker(x).detach()",
            "loss = F.cross_entropy(-torch.cdist(h, judge.weight), x[:, :1])",
        ),
    ],
)
def test_a_cut_that_nothing_needs_is_taken_out(lines):
    program = learning(*lines)
    mended = run(apply(program, run(program)), watched=False)
    assert mended.error is None and mended.namespace["maker"].weight.grad is not None


def test_a_narrow_cut_is_blamed_before_a_probe_that_comes_later():
    program = learning(
        "h = maker(x)",
        "column = h[:, :1].data  # @write",
        "loss = (column * judge.bias).sum() + judge(h.detach()).sum()",
    )
    assert blamed(program) == program.marks["write"][0]


def test_two_blocks_in_a_row_are_both_taken_out():
    lines = ["hidden = maker(x)", "loss = judge(hidden).mean()"]
    program = learning(
        *(part for line in lines for part in ("with torch.no_grad():", f"    {line}"))
    )
    assert apply(program, run(program)).cells == learning(*lines).cells


HEADS = """
    heads, gain = [nn.Linear(3, 1) for _ in range(3)], torch.ones(3, requires_grad=True)
    opt = torch.optim.SGD([gain, *nn.ModuleList(heads).parameters()], 0.1)
    for _ in range(3):
        losses = [head(torch.randn(4, 3)).square().mean() for head in heads]
        opt.zero_grad()
        (gain * {}).sum().backward()
        opt.step()
    """


def test_each_loss_that_a_constructor_turns_into_a_number_counts():
    (finding,) = run(HEADS.format("torch.Tensor(losses)")).findings
    assert len(finding["leaves"]) == 6


def test_a_loss_that_is_only_logged_beside_one_that_is_used_does_not():
    assert not run(HEADS.format("losses[-1] / [one.item() for one in losses][-1]")).findings


def test_a_list_of_losses_in_a_variable_is_stacked():
    (finding,) = run(HEADS.format("torch.tensor(losses)")).findings
    assert "torch.stack(losses)" in finding["fixes"][0]["edits"][0]["new"]


def test_a_target_with_no_graph_is_not_said_to_cut_another_way():
    source = """
        net, judge = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
        made = net(torch.randn(4, 3))
        with torch.no_grad():
            own = judge(made)
            wanted = judge(torch.randn(4, 3))
        (own - wanted).abs().mean().backward()
        """
    assert "another way" not in " ".join(run(source).alarms[0]["explanation"])
