"""Results that outlive their turn are targets, terms or a state, and each has its own repair."""

import pytest

from programs import parse, run
from trainings import apply, train

SETUP = """
import random
from collections import deque
random.seed(0)
net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
def descend(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
REPLAY = """
memory = {memory}
for _ in range(20):
    state, following = torch.randn(2, 3)
    memory.append((state, 1 + 0.9 * net(following).max()))
    if len(memory) >= 4:
        batch = {batch}
        descend({loss})
"""
LOSSES = [
    "F.mse_loss(net(torch.stack([s for s, _ in batch]))[:, 0], torch.stack([t for _, t in batch]))",
    "sum((net(s)[0] - t).square() for s, t in batch)",
]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("batch", ["memory", "random.sample(list(memory), 3)"])
@pytest.mark.parametrize("memory", ["[]", "deque(maxlen=9)"])
def test_a_replay_buffer_is_neither_emptied_nor_detached_too_late(memory, batch, loss):
    (fix,) = run(SETUP + REPLAY.format(memory=memory, batch=batch, loss=loss)).alarms[0]["fixes"]
    assert fix["edits"] == []
    assert fix["title"].endswith("before they go into `memory`")


@pytest.mark.parametrize(
    "learning",
    [
        "for score in scores:\n    descend(-score)",
        "for start in (0, 2):\n    descend(torch.stack(scores[start : start + 2]).mean())",
    ],
)
def test_stored_results_that_wait_for_their_step_get_both_ways_out(learning):
    storing = "scores = [net(state).log_softmax(0)[0] for state in torch.randn(4, 3)]\n"
    (fix,) = run(SETUP + storing + learning).alarms[0]["fixes"]
    assert fix["title"] == "Use all the stored results in one loss, or store the inputs instead"


@pytest.mark.parametrize(("data", "advice"), [("x", "Detach"), ("torch.randn(8, 3)", "Compute")])
def test_a_result_that_is_renewed_now_and_then_is_a_target_on_the_same_data(data, advice):
    (fix,) = run(f"""{SETUP}
x = torch.randn(8, 3)
for turn in range(6):
    if turn % 3 == 0:
        old = net(x).log_softmax(1)
    descend((net({data}).log_softmax(1) - old).exp().mean())
""").alarms[0]["fixes"]
    assert fix["title"].startswith(f"{advice} `old`")


ROLLOUTS = {
    "set against a value from the same net": """
values = []
for _ in range(3):
    for state in torch.randn(4, 3):
        values.append(net(state)[0])
    descend((net(torch.randn(3))[0] - torch.stack(values)).square().mean())
    {clear}""",
    "zipped with a list that is emptied": """
values, rewards = [], []
for length in {lengths}:
    for state in torch.randn(length, 3):
        values.append(net(state)[0])
        rewards.append(random.random())
    descend(sum(value * reward for value, reward in zip(values, rewards)))
    del rewards[:]
    {clear}""",
    "less a bonus from the same passes": """
values = []
for length in {lengths}:
    scores = [net(state) for state in torch.randn(length, 3)]
    for score in scores:
        values.append(score[0])
    descend(sum(values) - 0.01 * torch.stack(scores).square().sum())
    {clear}""",
}


@pytest.mark.parametrize("rollout", ROLLOUTS.values(), ids=ROLLOUTS)
@pytest.mark.parametrize("lengths", [(4, 4, 4), (3, 5, 4), (5, 3, 4)])
def test_a_rollout_holds_no_targets(rollout, lengths):
    program, expert = (
        parse(SETUP + rollout.format(clear=one, lengths=lengths)) for one in ("", "values.clear()")
    )
    outcome = run(program)
    assert "targets" not in outcome.alarms[0]["fixes"][0]["title"]
    if "lengths" in rollout:
        assert train(apply(program, outcome)).is_like(train(expert))


@pytest.mark.parametrize("drawn", ["torch.randn(4, 3)", "batches.pop()"])
def test_a_result_that_is_handed_on_is_not_computed_from_another_batch(drawn):
    fixes = run(f"""{SETUP}
batches = list(torch.randn(9, 4, 3))
def sample():
    return {drawn}
before = net(sample())
for _ in range(4):
    now = net(sample())
    descend((now - 1).square().mean() + (now - before).square().mean())
    before = now
""").alarms[0]["fixes"]
    assert not any("sample()" in edit["new"] for fix in fixes for edit in fix["edits"])


DECODER = """
encoder, cell = nn.Linear(3, 3), nn.GRUCell(3, 3)
opt, h = torch.optim.SGD([*encoder.parameters(), *cell.parameters()], lr=0.1), torch.zeros(2, 3)
for source, *tokens in torch.randn(3, 4, 2, 3):
    context = 0
    {start}
    opt.zero_grad()
    total = 0
    for token in tokens:
        h = cell(token + context, h)
        {each}
    {after}
    opt.step()
"""
EACH_TOKEN = {"each": "F.mse_loss(h, token).backward()", "after": ""}


@pytest.mark.parametrize(
    "start",
    ["h = encoder(source); h = h.tanh()", "h, context = torch.zeros(2, 3), encoder(source).tanh()"],
)
def test_a_backward_for_each_token_keeps_the_graph_back_to_the_encoder(start):
    program = parse(DECODER.format(start=start, **EACH_TOKEN))
    summed = {"each": "total = total + F.mse_loss(h, token)", "after": "total.backward()"}
    outcome = run(program)
    assert train(apply(program, outcome)).is_like(
        train(parse(DECODER.format(start=start, **summed)))
    )
    assert not any("retain_graph" in one["remedy"] for one in outcome.alarms[0]["warnings"])


@pytest.mark.parametrize("start", ["pass", "h = h + encoder(source)"])
def test_a_graph_that_would_outlive_the_step_is_not_kept(start):
    fixes = run(DECODER.format(start=start, **EACH_TOKEN)).alarms[0]["fixes"]
    assert fixes
    assert not any("retain_graph" in fix["title"] for fix in fixes)


def test_a_value_that_does_not_recur_is_not_said_to_be_truncated():
    fix = run(f"""{SETUP}
first = None
for batch in torch.randn(4, 5, 3):
    losses = net(batch).square().mean(0)
    if first is None:
        first = losses
    descend((losses / first).sum())
""").alarms[0]["fixes"][0]
    assert fix["title"].startswith("Detach `first`")
    assert "truncated" not in fix["effect"]


def test_a_gradient_that_is_handed_on_by_hand_is_not_cut_off():
    program = parse(f"""{SETUP}
server = nn.Linear(2, 1)
far = torch.optim.SGD(server.parameters(), lr=0.2)
for batch in torch.randn(3, 4, 3):
    sent = net(batch)
    sent.retain_grad()
    far.zero_grad()
    server(sent).square().mean().backward()
    far.step()
    opt.zero_grad()
    sent.backward(sent.grad)
    opt.step()
""")
    assert train(apply(program, run(program))).error is None
