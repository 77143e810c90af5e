"""A write that the loss was never meant to see is kept out of it, and any other is kept in."""

import pytest

from programs import parse, run
from trainings import apply, repaired, train

LOOP = """
    def shift(image):
        image *= 0.5
        image += 0.5
        return image
    def hits(scores):
        scores[scores >= 0] = 1
        return (scores == torch.ones(3, 4)).sum().item()
    def prune(scores):
        scores[scores < 0] = 0
        return (scores == 0).sum().item()
    def silence(scores, quiet):
        scores.masked_fill_(quiet, 0)
        return quiet.sum()
    def damp(scores):
        scores *= 0.5
        return scores.sum()
    shift_ = shift
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        out, target = net(torch.randn(3, 4)), 0
        {}
        opt.zero_grad()
        (out - target).square().mean().backward()
        opt.step()
    """


@pytest.mark.parametrize(
    "use",
    [
        "preview = shift(out)",
        "preview = shift(out.detach())",
        "with torch.no_grad(): preview = shift(out)",
        "count = hits(out)",
        "count = hits(out.detach())",
    ],
)
def test_a_helper_that_writes_for_its_own_result_gets_a_copy(use):
    broken = parse(LOOP.format(use))
    outcome = run(broken)
    assert train(apply(broken, outcome)).is_like(train(parse(LOOP.format(""))))
    assert "uses the same memory" in outcome.alarms[0]["fixes"][1]["effect"]


def test_a_preview_that_is_scaled_through_data_gets_a_copy():
    broken = parse(LOOP.format("preview = out.data.mul_(0.5).add_(0.5); preview.mean()"))
    assert train(apply(broken, run(broken))).is_like(train(parse(LOOP.format(""))))


@pytest.mark.parametrize(
    "write", ["target[:, 0] = 1", "target[1][2] = 1", "target.clamp_(min=0).add_(1)"]
)
def test_a_detached_target_that_was_taken_for_a_copy_becomes_one(write):
    broken = parse(LOOP.format(f"target = out.detach(); {write}"))
    outcome = run(broken)
    meant = parse(LOOP.format(f"target = out.detach().clone(); {write}"))
    assert train(apply(broken, outcome)).is_like(train(meant))
    assert not outcome.alarms[0]["fixes"][0]["keeps_result"]


@pytest.mark.parametrize(
    "use",
    [
        "shift(out)",
        "same = shift_(out)",
        "out = shift(out)",
        "count = silence(out, out < 0)",
        "target = damp(out)",
        "count = prune(out)",
        "values = out.detach(); values.round_(); values.mean()",
        "values = out.detach(); values.mul_(2); values.div_(values.abs().max())",
    ],
)
def test_a_write_that_is_made_for_the_loss_is_kept(use):
    broken = parse(LOOP.format(use))
    assert train(repaired(broken)).is_like(train(broken, copying=True))


def test_edits_that_are_made_at_once_still_name_the_lines_that_see_the_write():
    source = """
        def advance(state, push):
            state += push
            return state.square().sum()
        policy, state, total = nn.Linear(2, 2), torch.ones(2), 0
        for _ in range(3):
            push = policy(state)
            total = total + advance(state, push)
            total = total + state.abs().sum()
        total.backward()
        """
    first = run(parse(source)).alarms[0]["fixes"][0]
    assert "edits" in first["title"] and "uses the same memory" in first["effect"]
