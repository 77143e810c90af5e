"""Steps and old graphs: the first fix trains as the expert's repair does, and no fix does harm."""

import re

import pytest

import programs
from gradwatch.record.torch.tensors import COUNTS_HOLDERS
from programs import NEEDS_COUNTS, case, parse, run
from trainings import apply, repaired, train

ADVICE_ONLY = {
    "adapter_switched_before_recompute",
    "distance_to_itself_rooted",
    "key_cache_grows_on_recompute",
    "loss_after_hard_choice",
    "random_slopes_under_checkpoint",
    "softmax_under_forward_mode",
}


@pytest.mark.parametrize("name", sorted({*programs.case_names("*.py")} - ADVICE_ONLY))
def test_case_is_repaired_and_no_other_fix_does_harm(name):
    if name == NEEDS_COUNTS and not COUNTS_HOLDERS:
        pytest.skip("this PyTorch cannot show that the gradient is shared")
    program = case(name)
    outcome, expert = run(program), train(case(f"fixed/{name}"))
    first = train(repaired(program, outcome))
    assert first.is_like(expert) or first.is_like(train(program, copying=True))
    for index, fix in list(enumerate(outcome.alarms[0]["fixes"]))[1:]:
        if fix["edits"]:
            other = train(repaired(program, outcome, index))
            assert other.learners >= expert.learners, fix["title"]
            if fix["keeps_result"] and program.expect == "error":
                assert other.is_like(train(program, copying=True)), fix["title"]


SETUP = """
def mlp(n_in=2, n_out=2):
    return nn.Sequential(nn.Linear(n_in, 3), nn.Tanh(), nn.Linear(3, n_out))
def sgd(*nets, lr=0.1):
    return torch.optim.SGD([p for net in nets for p in net.parameters()], lr=lr)
x = torch.randn(4, 2)
"""
GAN = "G, D = mlp(), mlp(2, 1)\ng_opt, d_opt = sgd(G), sgd(D)\n"
ONE = "net = mlp()\nopt = sgd(net)\n"
# Lines marked - are only in the broken program, and lines marked + only in the expert's repair.
REPAIRS = {
    "fake that was never detached": GAN
    + """
for _ in range(2):
    fake = G(x)
    d_opt.zero_grad()
-    (D(fake).mean() - D(x).mean()).backward()
+    (D(fake.detach()).mean() - D(x).mean()).backward()
    d_opt.step()
    g_opt.zero_grad()
    (-D(fake).mean()).backward()
    g_opt.step()""",
    "generator first, with optimizers in a dict": GAN
    + """
opts = {"g": g_opt, "d": d_opt}
for _ in range(2):
    fake = G(x)
    opts["g"].zero_grad()
-    D(fake).sum().backward(retain_graph=True)
+    D(fake).sum().backward()
    opts["g"].step()
-    loss = D(fake.tanh() - 1).square().sum()
+    loss = D(fake.detach().tanh() - 1).square().sum()
    opts["d"].zero_grad()
    loss.backward()
    opts["d"].step()""",
    "name that is used twice on the way": GAN
    + """
for _ in range(2):
    with torch.autocast("cpu", enabled=False):
        out = G(x)
        out = D(out)
        g_loss = -out.mean()
        d_loss = D(x).mean()
    d_opt.zero_grad()
    (d_loss + out.mean()).backward(retain_graph=True)
    d_opt.step()
    g_opt.zero_grad()
+    g_loss = -D(G(x)).mean()
    g_loss.backward()
    g_opt.step()""",
    "distribution that is built once from two results": """
mean, spread = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
opt = torch.optim.SGD([mean, spread], lr=0.1)
-loc = mean + 1
-scale = spread.exp()
-guess = torch.distributions.Normal(loc, scale)
for _ in range(3):
    opt.zero_grad()
+    guess = torch.distributions.Normal(mean + 1, spread.exp())
    (-guess.log_prob(x)).sum().backward()
    opt.step()""",
    "perturbation that is stepped by its own gradient": """
net, delta = mlp(), torch.zeros(4, 2, requires_grad=True)
-moved = (x + delta).tanh()
for _ in range(3):
+    moved = (x + delta).tanh()
    (slope,) = torch.autograd.grad(net(moved).sum(), delta)
    with torch.no_grad():
        delta += slope
net(x + delta).sum().backward()""",
    "multiplier that an earlier line of the loop reads too": ONE
    + """
raw = nn.Parameter(torch.ones(1))
raw_opt = torch.optim.SGD([raw], lr=0.5)
-factor = F.softplus(raw)
for _ in range(3):
+    factor = F.softplus(raw)
    with torch.no_grad():
        weight = factor * 2
    cost = net(x).square().mean()
    opt.zero_grad()
    (weight * cost).backward()
    opt.step()
    raw_opt.zero_grad()
    (-factor * cost.detach()).backward()
    raw_opt.step()""",
    "fake on self": GAN
    + """
class Model:
    def forward(self):
        self.fake = G(x)
    def backward_d(self):
-        (D(self.fake).mean() - D(x).mean()).backward()
+        (D(self.fake.detach()).mean() - D(x).mean()).backward()
    def backward_g(self):
        (-D(self.fake).mean()).backward()
    def optimize(self):
        self.forward()
        d_opt.zero_grad()
        self.backward_d()
        d_opt.step()
        g_opt.zero_grad()
        self.backward_g()
        g_opt.step()
model = Model()
model.optimize()
model.optimize()""",
    "trunk that both losses are meant to train": """
trunk, a, b = mlp(), mlp(), mlp()
opts = [sgd(net) for net in (trunk, a, b)]
h = trunk(x)
-a(h).sum().backward()
+a(h).sum().backward(retain_graph=True)
opts[1].step()
b(h).sum().backward()
opts[2].step()
opts[0].step()""",
    "two losses in a row": ONE
    + """
h = net(x)
one, two = h.sum(), h.square().sum()
-one.backward()
-two.backward()
+(one + two).backward()
opt.step()""",
    "step above backward": ONE
    + """
for _ in range(3):
    loss = net(x).square().sum()
+    loss.backward()
    opt.step()
    opt.zero_grad()
-    loss.backward()""",
    "step and schedule before the other backward": GAN
    + """
schedule = torch.optim.lr_scheduler.StepLR(d_opt, 1)
def losses():
    fake = G(x)
    return D(fake.detach()).mean() - D(x).mean(), -D(fake).mean()
def update(d_loss, g_loss):
    d_loss.backward()
+    g_loss.backward(inputs=list(G.parameters()))
    d_opt.step()
    schedule.step()
    d_opt.zero_grad()
-    g_loss.backward()
    g_opt.step()
    g_opt.zero_grad()
for _ in range(2):
    update(*losses())""",
    "LSTM state in a tuple": """
lstm, hidden = nn.LSTM(2, 2), None
opt = sgd(lstm)
for _ in range(3):
    out, hidden = lstm(x[:, None], hidden)
    out.sum().backward()
    opt.step()
+    hidden = tuple(part.detach() for part in hidden)""",
    "half of an LSTM state": """
lstm, h, c = nn.LSTM(2, 2), torch.zeros(1, 1, 2), torch.zeros(1, 1, 2)
opt = sgd(lstm)
for _ in range(3):
    out, (h, c) = lstm(x[:, None], (h.detach(), c))
    out.sum().backward()
    opt.step()
+    c = c.detach()""",
    "state in a dict, through a helper": """
cell, state = nn.GRUCell(2, 2), {"h": torch.zeros(4, 2), "steps": 0}
opt = sgd(cell)
def advance(state):
    out = cell(x, state["h"])
    out.sum().backward()
    opt.step()
    return {"h": out, "steps": state["steps"] + 1}
for _ in range(3):
    state = advance(state)
+    state["h"] = state["h"].detach()""",
    "state on self, with steps every other batch": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h = nn.GRUCell(2, 2), None
    def forward(self, x):
        self.h = self.cell(x, self.h)
        return self.h
net = Net()
opt = sgd(net)
for i in range(6):
    net(x).sum().backward(retain_graph=True)
    if i % 2:
        opt.step()
+        net.h = net.h.detach()
        opt.zero_grad()""",
    "state with a reset that nothing calls": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(2, 2)
        self.reset()
    def reset(self):
        self.h = torch.zeros(4, 2)
    def forward(self, x):
        self.h = self.cell(x, self.h)
        return self.h
net = Net()
opt = sgd(net)
for _ in range(3):
    sum(net(x).sum() for _ in range(3)).backward()
    opt.step()
+    net.reset()""",
    "moving average": ONE
    + """
centre = 0.0
for _ in range(3):
    h = net(x)
    (h - centre).square().sum().backward()
    opt.step()
-    centre = 0.9 * centre + 0.1 * h.mean()
+    centre = 0.9 * centre + 0.1 * h.mean().detach()""",
    "average that starts as the first value": ONE
    + """
baseline = None
for step in range(3):
    reward = net(x + step).sum()
    baseline = reward if baseline is None else 0.9 * baseline + 0.1 * reward
    (net(x).sum() * (reward - baseline)).backward(retain_graph=True)
    opt.step()
+    baseline = baseline.detach()""",
    "output that becomes the next step's": ONE
    + """
value = net(x)
for step in range(3):
    following = net(x + step)
    (following.detach() + 1 - value).square().sum().backward()
    opt.step()
-    value = following
+    value = net(x + step)""",
    "gradient that comes in two parts": GAN
    + """
opt = sgd(G, D)
for _ in range(2):
    opt.zero_grad(set_to_none=False)
    sent = G(x)
    received = sent.detach().requires_grad_()
    D(received).sum().backward()
-    opt.step()
    sent.backward(received.grad)
+    opt.step()""",
    "two critics that step before the actor": GAN
    + """
E = mlp(2, 1)
e_opt = sgd(E)
def descend(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
for _ in range(2):
-    loss = torch.min(D(G(x)), E(G(x))).sum() + D(G(x)).sum()
    descend(d_opt, D(x).square().sum())
    descend(e_opt, E(x).square().sum())
+    loss = torch.min(D(G(x)), E(G(x))).sum() + D(G(x)).sum()
    descend(g_opt, loss)""",
    "running sum beside a state": """
cell, h, total = nn.GRUCell(2, 2), None, 0
opt = sgd(cell)
for _ in range(3):
    for _ in range(2):
        h = cell(x, h)
        total += h.sum()
    total.backward(retain_graph=True)
    opt.step()
+    h, total = h.detach(), 0""",
    "lists that are filled side by side": ONE
    + """
scores, rewards = [], []
for episode in range(3):
    for step in range(2):
        scores.append(net(x).sum())
        rewards.append(episode - step)
    sum(score * reward for score, reward in zip(scores, rewards)).backward()
    opt.step()
+    scores, rewards = [], []""",
    "terms that wait for their own steps": ONE
    + """
terms = [net(row).sum() for row in x]
for term in terms:
    (2 * term).backward()
-    opt.step()
+opt.step()""",
    "learned scale that is made once": """
log_sigma = torch.zeros(1, requires_grad=True)
opt = torch.optim.Adam([log_sigma])
-sigma = log_sigma.exp()
for _ in range(2):
+    sigma = log_sigma.exp()
    (torch.ones(1) / sigma + log_sigma).backward()
    opt.step()""",
    "weight derived in __init__": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.randn(2, 2))
-        self.weight = self.raw.softmax(1)
    def forward(self, x):
+        self.weight = self.raw.softmax(1)
        return x @ self.weight
net = Net()
opt = sgd(net)
for _ in range(2):
    net(x).square().sum().backward()
    opt.step()""",
    "helper that both losses go through": GAN
    + """
def backprop(sample, sign):
    (sign * D(sample)).sum().backward(retain_graph=True)
for _ in range(2):
    fake = G(x)
    g_opt.zero_grad()
    backprop(fake, -1)
    g_opt.step()
    d_opt.zero_grad()
-    backprop(fake, 1)
+    backprop(fake.detach(), 1)
    d_opt.step()""",
    "state that the loop sometimes drops": """
lstm, hidden = nn.LSTM(2, 2), None
opt = sgd(lstm)
for step in range(5):
    out, hidden = lstm(x[:, None], hidden)
    if step == 2:
        hidden = None
    out.sum().backward()
+    hidden = hidden and tuple(part.detach() for part in hidden)
    if step == 3:
        continue
    opt.step()""",
    "states of several kinds, and a method that is no reset": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(2, 2), nn.GRUCell(2, 2)
        self.states = [None, None]
    def reset(self):
        self.states = [None, None]
        self.gru.reset_parameters()
    def forward(self, x):
        self.states[0] = self.lstm(x, self.states[0])
        self.states[1] = self.gru(self.states[0][0], self.states[1])
        return self.states[1]
net = Net()
opt = sgd(net)
for _ in range(3):
    (net(x) + net(x)).sum().backward()
    opt.step()
+    net.states = [tuple(s.detach() for s in net.states[0]), net.states[1].detach()]""",
    "sum that is logged": ONE
    + """
total = 0
for step in range(3):
    loss = net(x + step).sum()
    total += loss
    opt.zero_grad()
-    total.backward(retain_graph=True)
+    loss.backward()
    opt.step()
net.zero_grad()
(net(x).sum() * total.item()).backward()
opt.step()""",
    "sum with a count": ONE
    + """
total, count = 0, 0
for step in range(6):
    total, count = total + net(x + step).sum(), count + 1
    if step % 2:
        (total / count).backward()
        opt.step()
+        total, count = 0, 0""",
    "step above backward and clipping": ONE
    + """
for _ in range(3):
    loss = net(x).square().sum()
-    opt.step()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.01)
+    opt.step()""",
    "old term in code that also evaluates": ONE
    + """
inner = sgd(net, lr=0.2)
def adapt(training):
    first = net(x).square().sum()
    if training:
+        kept = torch.autograd.grad(first, list(net.parameters()))
        net(x).sum().backward()
        inner.step()
        opt.zero_grad()
-        (first + net(x).sum()).backward()
+        net(x).sum().backward()
+        torch.autograd.backward(list(net.parameters()), kept)
        opt.step()
adapt(True)
with torch.no_grad():
    adapt(False)""",
    "finished stage": ONE
    + """
probe = mlp()
for _ in range(90):
    codes = net(x)
    codes.sum().backward()
    opt.step()
-probe(codes).sum().backward()
+probe(codes.detach()).sum().backward()""",
    "list of an agent whose method is called update": """
class Agent:
    def __init__(self):
        self.net, self.scores = mlp(), []
        self.opt = sgd(self.net)
    def act(self, row):
        self.scores.append(self.net(row).sum())
    def update(self):
        self.opt.zero_grad()
        torch.stack(self.scores).sum().backward()
        self.opt.step()
+        self.scores = []
agent = Agent()
for _ in range(3):
    for row in x:
        agent.act(row)
    agent.update()
net = agent.net""",
    "sum with a warm-up and a decaying factor": ONE
    + """
total, step, beta = 0, 0, 1.0
for row in x:
    step += 1
+    total = 0
    total = total + beta * min(1, step / 3) * net(row).square().sum()
    opt.zero_grad()
    total.backward()
    opt.step()
    beta *= 0.5""",
    "sum whose count is in a property": ONE
    + """
class Meter:
    total = count = 0
    def update(self, value):
        self.total += value
        self.count += 1
    @property
    def mean(self):
        return self.total / self.count
meter = Meter()
for row in x:
+    meter = Meter()
    meter.update(net(row).square().sum())
    opt.zero_grad()
    meter.mean.backward()
    opt.step()""",
    "gradient hook on a result from before the loop": ONE
    + """
-hidden = net[:2](x)
-hidden.register_hook(lambda grad: -grad)
-out = net[2](hidden)
for _ in range(2):
    opt.zero_grad()
+    hidden = net[:2](x)
+    hidden.register_hook(lambda grad: -grad)
+    out = net[2](hidden)
    out.sum().backward()
    opt.step()""",
    "chain of samples that are differentiated for": ONE
    + """
z = x.clone().requires_grad_()
for _ in range(3):
    for _ in range(2):
        (slope,) = torch.autograd.grad(net(z).sum(), z, create_graph=True)
        z = z - 0.1 * slope
    opt.zero_grad()
    net(z).sum().backward()
    opt.step()
+    z = z.detach().requires_grad_()""",
    "window that is still filling": ONE
    + """
from collections import deque
frames = deque(maxlen=3)
for row in x:
    frames.append(net(row))
    opt.zero_grad()
    net(torch.stack(list(frames))).sum().backward()
    opt.step()
+    frames[-1] = frames[-1].detach()""",
    "result from before a loop that steps by hand": """
w = torch.randn(2, requires_grad=True)
-gate = w.sigmoid()
for _ in range(3):
+    gate = w.sigmoid()
    (x * gate).square().sum().backward()
    with torch.no_grad():
        w -= 0.1 * w.grad
    w.grad = None""",
    "state whose first value is a weight": """
cell, start = nn.GRUCell(2, 2), nn.Parameter(torch.randn(4, 2))
opt = torch.optim.SGD([start, *cell.parameters()], lr=0.1)
h = start
for _ in range(3):
    h = cell(x, h)
    opt.zero_grad()
    h.square().sum().backward()
    opt.step()
+    h = h.detach()""",
    "learned state that the model keeps, with a helper for each step": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.first = nn.GRU(2, 2), nn.Parameter(torch.randn(1, 2))
    def start(self):
        self.state = self.first.clone()
    def forward(self, x):
        x, self.state = self.rnn(x, self.state)
        return x
net = Net()
opt = sgd(net)
def step(net):
    opt.zero_grad()
    net(x).square().sum().backward()
    opt.step()
+    net.state = net.state.detach()
net.start()
for _ in range(3):
    step(net)""",
    "state that an encoder starts for each sequence": """
cell, encoder = nn.GRUCell(2, 2), mlp()
opt = sgd(cell, encoder)
for sequence in range(2):
    h = encoder(x)
    for _ in range(3):
        h = cell(x, h)
        opt.zero_grad()
        h.square().sum().backward()
        opt.step()
+        h = h.detach()""",
}


def variant(name, keep):
    return variant_of(REPAIRS[name], keep)


def variant_of(source, keep):
    lines = (SETUP + source).split("\n")
    kept = (line for line in lines if line[:1] not in "+-" or line[:1] in keep)
    return parse("\n".join(re.sub("^[+-]", "", line) for line in kept))


@pytest.mark.parametrize("name", REPAIRS)
def test_one_fix_trains_as_the_expert_would(name):
    program = variant(name, "-")
    fixed = apply(program, run(program))
    assert run(fixed).alarms == []
    assert train(fixed).is_like(train(variant(name, "+")))


@pytest.mark.parametrize(
    "name",
    ["hidden_state_kept_with_graph", "critic_returns_live_surprise", "physics_loss_after_step"],
)
def test_retain_graph_goes_once_nothing_needs_it(name):
    assert "retain_graph=True" not in str(repaired(case(name)).cells)


def test_a_detach_says_what_it_leaves_to_the_weights_of_the_first_value():
    program = variant("state whose first value is a weight", "-")
    assert "learn only from the first step" in run(program).alarms[0]["fixes"][0]["effect"]


def offers(source):
    return run(SETUP + source).alarms[0]["fixes"]


def cuts(fixes):
    edits = (edit for fix in fixes for edit in fix["edits"])
    by_edit = [e["new"] for e in edits if "detach(" in e["new"] and "autograd.grad" not in e["new"]]
    return by_edit + [fix["title"] for fix in fixes if "detach" in fix["title"].lower()]


def test_an_encoder_that_ran_once_for_the_whole_training_is_not_cut_off():
    source = """
cell, encoder = nn.GRUCell(2, 2), mlp()
opt = sgd(cell, encoder)
h = encoder(x)
for _ in range(3):
    h = cell(x, h)
    h.square().sum().backward()
    opt.step()"""
    assert cuts(offers(source)) == []


@pytest.mark.parametrize("layer", ["GRU", "LSTM"])
def test_an_input_that_the_output_replaces_is_not_named_as_the_state(layer):
    source = f"""
rnn, state = nn.{layer}(2, 2), None
for _ in range(2):
    out = x[None]
    out, state = rnn(out, state)
    out.sum().backward()"""
    assert "the graph of `state`," in run(SETUP + source).alarms[0]["headline"]


SECOND_LOSS = (
    GAN
    + """
fake = G(x)
D(fake).sum().backward(retain_graph=True)
g_opt.step()
g_opt.zero_grad()
d_opt.zero_grad()
D(fake - 1).square().sum().backward()
"""
)


@pytest.mark.parametrize(
    "then",
    [
        "g_opt.step()",
        "d_opt.step(); g_opt.step()",
        "for opt in (d_opt, g_opt):\n    opt.step()",
        "def both():\n    d_opt.step()\n    g_opt.step()\nboth()",
        "d_opt.step()\nD(x).sum().backward()\ng_opt.step()",
        "d_opt.step()\nprint(G[0].weight.grad)",
        "(lambda: g_opt)().step()",
        "",
    ],
)
def test_no_cut_starves_an_optimizer_that_may_step(then):
    assert cuts(offers(SECOND_LOSS + "d_opt.step()"))
    source = SECOND_LOSS + then
    if then.startswith("def"):  # a helper must exist by the time of the error
        source = then.removesuffix("both()") + SECOND_LOSS + "both()"
    assert cuts(offers(source)) == []


def test_old_output_that_a_step_has_used_is_neither_cut_nor_computed_again():
    (fix,) = offers(
        ONE
        + """
old = net(x).log_softmax(1)
for _ in range(2):
    (net(x).log_softmax(1) - old).exp().sum().backward(retain_graph=True)
    opt.step()"""
    )
    assert fix["edits"] == []
    assert fix["title"] == "Detach `old` where it is computed, and start the training again"


@pytest.mark.parametrize(
    ("model", "loss", "is_reference"),
    [
        ("net(x)", "F.binary_cross_entropy_with_logits(new, old.sigmoid())", True),
        ("net(x)", "F.logsigmoid(new + old.flip(0)).sum()", True),
        ("x @ next(net.parameters()).T", "(new - old).exp().sum()", True),
        ("net(x)", "old.square().sum() + new.abs().sum()", False),
    ],
)
def test_an_old_result_beside_the_same_computation_made_anew(model, loss, is_reference):
    loop = f"for _ in range(2):\n    new = {model}\n    ({loss}).backward()\n    opt.step()"
    fix, *_ = offers(f"{ONE}\nold = {model}\n{loop}")
    assert (fix["edits"] == []) == is_reference == ("Detach `old`" in fix["title"])


def test_advice_names_each_old_result_and_not_only_the_one_that_raised():
    (fix,) = offers(
        ONE
        + """
chosen, rejected = net(x), net(-x)
for _ in range(2):
    F.logsigmoid((net(x) - chosen) - (net(-x) - rejected)).sum().backward()
    opt.step()"""
    )
    assert "`chosen`" in fix["title"] and "`rejected`" in fix["title"]


def test_two_backward_lines_that_read_alike_are_not_taken_for_a_loop():
    fix, *_ = offers("""
w = torch.randn(3, requires_grad=True)
h = w.exp()
loss = h.sum()
loss.backward()
loss = h.square().sum()
loss.backward()""")
    assert [edit["new"] for edit in fix["edits"]] == ["loss.backward(retain_graph=True)"]


@pytest.mark.parametrize("copy", ["p.clone()", "p.detach().clone()"])
def test_a_penalty_on_leaving_old_weights_is_not_built_again_from_the_new_ones(copy):
    (fix,) = offers(
        ONE
        + f"""
class Anchor:
    def __init__(self, net):
        self.weights = list(net.parameters())
        self.old = [{copy} for p in self.weights]
        slopes = torch.autograd.grad(net(x).square().sum(), self.weights, create_graph=True)
        self.fisher = [slope**2 for slope in slopes]
    def penalty(self):
        parts = zip(self.fisher, self.weights, self.old)
        return sum((f * (p - old) ** 2).sum() for f, p, old in parts)
anchor = Anchor(net)
for _ in range(2):
    (net(x + 1).sum() + anchor.penalty()).backward()
    opt.step()"""
    )
    assert (fix["edits"], "EWC" in fix["effect"]) == ([], True)


@pytest.mark.parametrize(
    ("shape", "precision"), [("3", "(-2 * log_scale).exp()"), ("5, 3", "(mean * log_scale).exp()")]
)
def test_a_learned_scale_of_a_distance_to_data_is_computed_again(shape, precision):
    fix, *_ = offers(f"""
mean, log_scale = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
opt, x = torch.optim.SGD([mean, log_scale], lr=0.1), torch.randn({shape})
precision = {precision}
for _ in range(2):
    (precision * (mean - x) ** 2 + log_scale).sum().backward()
    opt.step()""")
    assert fix["edits"] and fix["title"] == "Compute `precision` again for each step"


def test_a_temperature_that_another_loss_learns_is_not_frozen():
    found = offers(
        ONE
        + """
log_alpha = torch.zeros(1, requires_grad=True)
alpha, alpha_opt = log_alpha.exp(), torch.optim.SGD([log_alpha], lr=0.1)
for _ in range(2):
    opt.zero_grad()
    (alpha * net(x)).sum().backward()
    opt.step()
    alpha_opt.zero_grad()
    log_alpha.sum().backward()
    alpha_opt.step()"""
    )
    assert cuts(found) == []
    assert found[0]["title"].startswith("Compute `alpha` again")


def test_output_that_is_handed_to_the_next_step_to_learn_from_is_not_cut():
    assert not cuts(
        offers(
            ONE
            + """
value = net(x)
for _ in range(3):
    following = net(x + 1)
    (following - value).square().sum().backward(retain_graph=True)
    opt.step()
    value = following"""
        )
    )


def test_forward_pass_that_advances_a_state_is_not_run_twice():
    fixes = offers("""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h = nn.GRUCell(2, 2), None
    def forward(self, x):
        self.h = self.cell(x, self.h)
        return self.h
net = Net()
opt = sgd(net)
out = net(x.requires_grad_())
out.sum().backward(retain_graph=True)
opt.step()
out.square().sum().backward()
opt.step()""")
    assert not any(
        edit["new"].count("net(x") > edit["old"].count("net(x")
        for fix in fixes
        for edit in fix["edits"]
    )


@pytest.mark.parametrize(
    ("before", "forward"),
    [
        ("warmth = 1", "score = D(G(x * warmth)).sum()\n    warmth += 1"),
        (
            "batches = iter(x)\ndef scored():\n    return D(G(next(batches))).sum()",
            "score = scored()",
        ),
    ],
)
def test_forward_pass_is_not_run_again_on_other_data(before, forward):
    program = parse(f"""{SETUP}{GAN}{before}
for _ in range(4):
    {forward}
    d_opt.zero_grad()
    score.backward(retain_graph=True)
    d_opt.step()
    g_opt.zero_grad()
    (-score).backward()
    g_opt.step()""")
    assert train(repaired(program)).is_like(train(program, copying=True))


@pytest.mark.parametrize(
    "source",
    [
        # The noise is meant to stay as it is.
        "y = net(torch.randn(2))\nfor _ in range(2):\n    y.sum().backward()\n    opt.step()",
        # The only step that would be left does not always run.
        "y = net(x)\ny.sum().backward(retain_graph=True)\nopt.step()\ny.mean().backward()\n"
        "if x is None:\n    opt.step()",
    ],
)
def test_no_edit_redraws_what_was_fixed_or_loses_a_step(source):
    edits = [edit for fix in offers(ONE + source) for edit in fix["edits"]]
    assert not any("randn" in edit["new"] for edit in edits)
    assert all(edit["new"].count("opt.step()") == edit["old"].count("opt.step()") for edit in edits)


@pytest.mark.parametrize(("clear", "leaks"), [("", True), ("g_opt.zero_grad()", False)])
def test_gradient_that_another_optimizer_steps_with_is_pointed_out(clear, leaks):
    finding = run(f"""{SETUP}{GAN}
score = D(G(x)).mean()
score.backward(retain_graph=True)
d_opt.step()
{clear}
(-score).backward()
g_opt.step()""").alarms[0]
    told = [sentence for sentence in finding["explanation"] if "`g_opt.step()`" in sentence]
    assert ["`score.backward(" in sentence for sentence in told] == [True] * leaks


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_detach_says_so_if_the_result_falls_behind_its_weights(goes_on):
    fix, *_ = offers(f"""{GAN}
fake = G(x)
for _ in range(2):
    d_opt.zero_grad()
    D(fake).sum().backward()
    d_opt.step()
    if {goes_on}:
        g_opt.zero_grad()
        G(x).sum().backward()
        g_opt.step()""")
    assert fix["title"] == "Detach `fake`"
    assert ("keeps its values from before the loop" in fix["effect"]) == goes_on


@pytest.mark.parametrize("pick", ["memory[:1]", "random.sample(memory, min(len(memory), 2))"])
def test_a_replay_buffer_is_neither_emptied_nor_detached_by_position(pick):
    fixes = offers(f"""{ONE}
import random
memory = []
for row in x:
    memory.append((row, 1.0, net(row).max()))
    opt.zero_grad()
    sum(net(state).max() - target - reward for state, reward, target in {pick}).backward()
    opt.step()""")
    assert [(fix["title"][:7], fix["edits"]) for fix in fixes] == [("Compute", [])]


def test_a_history_for_a_baseline_is_not_emptied():
    fixes = offers(f"""{ONE}
scores, returns = [], []
for row in x:
    scores.append(net(row).sum())
    returns.append(float(row.sum()))
    (sum(scores) * (returns[-1] - sum(returns) / len(returns))).backward()
    opt.step()""")
    assert [(fix["title"][:14], fix["edits"]) for fix in fixes] == [("Empty `scores`", [])]


def test_no_second_batch_is_taken_from_a_queue():
    fixes = offers(f"""{GAN}
batches = __import__("queue").SimpleQueue()
batches.put(x)
score = D(G(batches.get())).sum()
score.backward(retain_graph=True)
d_opt.step()
g_opt.zero_grad()
(-score).backward()
g_opt.step()""")
    edits = [edit for fix in fixes for edit in fix["edits"]]
    assert edits
    assert all(edit["new"].count(".get()") == edit["old"].count(".get()") for edit in edits)


@pytest.mark.parametrize(
    ("then", "is_retained"),
    [
        ("rows.append(net[0].weight.grad.clone())", True),
        ("opt.step()", False),
        ("if row == 3: opt.step()", False),
        ("if row == 3: net[0].weight.data -= net[0].weight.grad", False),
    ],
)
def test_a_loop_keeps_its_graph_only_if_it_updates_nothing(then, is_retained):
    fixes = offers(f"""{ONE}
rows, losses = [], net(x).square().sum(1)
for row in range(4):
    losses[row].backward()
    {then}""")
    retaining = ["retain_graph=True" in fix["title"] for fix in fixes]
    assert retaining == [is_retained] + [False] * (len(fixes) - 1)


def test_a_frozen_dataclass_is_not_assigned_to():
    (fix,) = offers(f"""{ONE}
import dataclasses
State = dataclasses.make_dataclass("State", ["hidden"], frozen=True)
state = State(x)
for _ in range(2):
    state = State(net(state.hidden))
    state.hidden.sum().backward()""")
    assert fix["edits"] == []
    assert "detach" in fix["title"]


def test_places_show_the_callers_of_a_shared_helper():
    places = run(case("losses_built_before_shared_helper")).alarms[0]["places"]
    assert [[site["code"].strip() for site in place.get("callers", ())] for place in places] == [
        [],
        ["descend(critic_opt, critic_loss)"],
        ["descend(actor_opt, actor_loss)"],
    ]


def test_fixes_are_the_same_once_the_model_is_gone():
    body = REPAIRS["fake that was never detached"].replace("\n+", "\n#").replace("\n-", "\n")
    inside = "def main():\n" + "".join(f"    {line}\n" for line in body.split("\n")) + "main()"
    assert [fix["title"] for fix in offers(inside)] == [fix["title"] for fix in offers(body)]


def test_a_scaler_is_never_updated_between_a_backward_and_its_step():
    """Its scale may change then, and the step would divide by another one than backward used."""
    program = parse(f"""{SETUP}{GAN}
scaler = torch.amp.GradScaler("cpu", growth_interval=1)
fake = G(x)
d_loss, g_loss = D(fake.detach()).mean(), -D(fake).mean()
scaler.scale(d_loss).backward()
scaler.step(d_opt)
scaler.update()
scaler.scale(g_loss).backward()
scaler.step(g_opt)
scaler.update()""")
    outcome = run(program)
    fixes = enumerate(outcome.alarms[0]["fixes"])
    edited = ["\n".join(apply(program, outcome, at).cells[0]) for at, fix in fixes if fix["edits"]]
    assert edited
    assert not any(
        "update()" in one.split("(g_loss).backward(")[1].split("step(g_opt)")[0] for one in edited
    )


def test_an_early_gradient_is_scaled_also_where_the_scaled_loss_has_a_name():
    fixes = offers(f"""{GAN}
scaler = torch.amp.GradScaler("cpu")
g_loss = -D(G(x)).mean()
scaler.scale(D(x).mean()).backward()
scaler.step(d_opt)
scaler.update()
scaled = scaler.scale(g_loss)
scaled.backward()""")
    early = next(fix for fix in fixes if fix["title"].startswith("Take the gradient"))
    assert "grad(scaler.scale(g_loss)" in early["edits"][0]["new"]


@pytest.mark.parametrize(
    "stepping",
    [
        "if schedule is not None:\n        schedule.step()",
        "for one in schedules:\n        one.step()",
        "for one in named.values():\n        one.step()",
        "for callback in callbacks:\n        callback.after_step()",
        "groups[0]['lr'] = 0.01",
    ],
)
def test_a_schedule_stays_behind_the_step_that_moves(stepping):
    names = """
class Callback:
    def after_step(self):
        self.schedule.step()
schedules, named, groups = [schedule], dict(d=schedule), d_opt.param_groups
callbacks = [Callback()]
callbacks[0].schedule = schedule
def losses"""
    source = REPAIRS["step and schedule before the other backward"]
    source = source.replace("schedule.step()", stepping).replace("def losses", names)
    assert train(repaired(variant_of(source, "-"))).is_like(train(variant_of(source, "+")))


def test_a_function_that_calls_a_helper_twice_is_not_itself_called_twice():
    setup, loop = REPAIRS["helper that both losses go through"].split("for _ in")
    rows = f"for _ in{loop}".split("\n")
    inside = [row[0] + "    " + row[1:] if row[0] in "+-" else "    " + row for row in rows]
    source = "\n".join([setup, "def fit():", *inside, "fit()"])
    assert train(repaired(variant_of(source, "-"))).is_like(train(variant_of(source, "+")))


@pytest.mark.parametrize(
    ("results", "first", "second", "can_replace"),
    [
        ("dict(a=a, b=b)", "got['a']", "got['b']", True),
        ("[term for term in (a, b)]", "got[0]", "got[-1]", True),
        ("dict(a=a, rest=[b])", "got['a']", "got['rest'][0]", True),
        ("SimpleNamespace(a=a, b=b)", "got.a", "got.b", True),
        ("keep(b) or a", "got", "kept.b", True),
        ("a, b", "got[0]", "got[1]", False),
        ("Pair(a, b)", "got.a", "got.b", False),
    ],
)
def test_an_early_gradient_is_taken_of_the_term_and_not_of_what_holds_it(
    results, first, second, can_replace
):
    program = parse(f"""{SETUP}{ONE}
from collections import namedtuple
from types import SimpleNamespace
Pair, kept = namedtuple("Pair", "a b"), SimpleNamespace()
def keep(term):
    kept.b = term
def losses():
    a, b = net(x).mean(), net(x).square().mean()
    return {results}
for _ in range(2):
    got = losses()
    opt.zero_grad()
    {first}.backward()
    opt.step()
    opt.zero_grad()
    ({second} + net(-x).sum()).backward()
    opt.step()""")
    outcome = run(program)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes[0]["title"].startswith("Take the gradient") == can_replace
    for index, fix in enumerate(fixes):
        training = train(repaired(program, outcome, index)) if fix["edits"] else None
        assert not fix["keeps_result"] or training.is_like(train(program, copying=True))


def test_no_fix_keeps_one_forward_pass_for_all_epochs():
    source = """
out = net(x)
for epoch in range(2):
    for row in range(4):
        opt.zero_grad()
        out[row].square().sum().backward()
        opt.step()"""
    assert [fix["title"] for fix in offers(ONE + source)] == ["Compute `out` again for each step"]
