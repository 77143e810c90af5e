"""The old graph is that of a network which the failing loss does not train."""

import pytest

from programs import parse, run
from test_step_fixes import SETUP, variant_of
from trainings import apply, train

HEAD = "side, head = mlp(), mlp()\nopt = sgd(head)\n"
STEP = "opt.zero_grad(); loss.backward(); opt.step()"
STATES = {
    "moving average": "loss = (head(x) - state).square().sum(); state = state / 2 + side(x)",
    "recurrent": "state = side(state + x); loss = head(state).square().sum()",
}


@pytest.mark.parametrize("name", STATES)
def test_no_fix_leaves_a_graph_that_grows_with_each_step(name):
    source = f"""{HEAD}
state = torch.zeros(4, 2)
for _ in range(4):
    {STATES[name]}
    {STEP}
+    state = state.detach()"""
    program = variant_of(source, "-")
    outcome, expert = run(program), train(variant_of(source, "+"))
    assert outcome.alarms[0]["fixes"]
    for index in range(len(outcome.alarms[0]["fixes"])):
        fixed = apply(program, outcome, index)
        assert train(fixed).is_like(expert)
        assert run(fixed, watched=False).namespace["state"].grad_fn is None


@pytest.mark.parametrize(
    "features",
    [
        "features = [side(batch) for batch in x.split(2)]",
        "features = []\nfor batch in x.split(2):\n    one = side(batch)\n    features.append(one)",
        "features = torch.utils.data.DataLoader(side(x), batch_size=2)",
    ],
)
def test_features_that_a_loop_takes_in_turn_are_all_detached(features):
    source = f"""{HEAD}{features}
for _ in range(2):
    for one in features:
-        loss = head(one).square().sum()
+        loss = head(one.detach()).square().sum()
        {STEP}"""
    program = variant_of(source, "-")
    assert train(apply(program, run(program))).is_like(train(variant_of(source, "+")))


def test_a_result_that_came_through_a_loader_has_the_name_of_its_batch():
    source = f"""{HEAD}
def encoded():
    return torch.utils.data.TensorDataset(side(x), x)
for features, wanted in torch.utils.data.DataLoader(encoded(), batch_size=2):
    loss = (head(features) - wanted).square().sum()
    {STEP}"""
    assert "`features`" in run(SETUP + source).alarms[0]["headline"]


def test_a_helper_that_serves_three_losses_is_repaired_exactly_and_keeps_its_graphs():
    program = parse(f"""{SETUP}
world, actor, value = nn.GRUCell(2, 2), mlp(), mlp(2, 1)
opts = [sgd(world), sgd(actor), sgd(value)]
def learn(opt, loss):
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()
for _ in range(2):
    start = world(x)
    learn(opts[0], (start - x).square().mean())
    state, values = start, []
    for _ in range(2):
        state = world(actor(state), state)
        values.append(value(state))
    gain = torch.stack(values).mean()
    learn(opts[1], -gain)
    learn(opts[2], (value(state) - gain).square().mean())""")
    outcome = run(program)
    assert train(apply(program, outcome)).is_like(train(program, copying=True))
    for index in range(len(outcome.alarms[0]["fixes"])):
        assert train(apply(program, outcome, index)).error is None
