"""A loop gets the same repair when its values pass through other names, or live in a dict."""

import pytest

from programs import parse, run
from test_step_fixes import GAN, ONE, SETUP, variant_of
from trainings import apply, train

# Lines marked - are only in the broken program, and lines marked + only in the expert's repair.
REPAIRS = {
    "a sum and its count among other entries": ONE
    + """
stats = dict(total=0, count=0, name="run")
for step in range(6):
    stats["total"] += net(x + step).sum()
    stats["count"] += 1
    if step % 2:
        opt.zero_grad()
        (stats["total"] / stats["count"]).backward()
        opt.step()
+        stats.update(total=0, count=0)""",
    "a moving average beside this turn's own entries": ONE
    + """
state = dict(centre=0.0)
for _ in range(3):
    state["out"] = net(x)
    (state["out"] - state["centre"]).square().sum().backward()
    opt.step()
-    state["centre"] = 0.9 * state["centre"] + 0.1 * state["out"].mean()
+    state["centre"] = 0.9 * state["centre"] + 0.1 * state["out"].mean().detach()""",
    "a state under a key, in a dict that is also passed on whole": """
cell = nn.GRUCell(2, 2)
opt, carry = sgd(cell), dict(hx=None)
for _ in range(3):
    carry["hx"] = cell(x, **carry)
    carry["hx"].sum().backward()
    opt.step()
+    carry["hx"] = carry["hx"].detach()""",
    "outputs and targets that grow by `cat`": ONE
    + """
outputs, targets = torch.empty(0, 2), torch.empty(0, 2)
for _ in range(3):
+    outputs, targets = torch.empty(0, 2), torch.empty(0, 2)
    for rows in x.split(2):
        outputs = torch.cat([outputs, net(rows)])
        targets = torch.cat([targets, rows])
    F.mse_loss(outputs, targets).backward()
    opt.step()""",
    "an attribute that grows by `cat`": ONE
    + """
class Policy:
    def __init__(self):
        self.history = torch.Tensor()
    def act(self, seen):
        self.history = torch.cat([self.history, net(seen).log_softmax(0)[:1]])
policy = Policy()
for _ in range(3):
    for row in x:
        policy.act(row)
    policy.history.mean().backward()
    opt.step()
+    policy.history = torch.Tensor()""",
    "a memory that grows by `cat`, and is searched": ONE
    + """
memory = torch.empty(0, 2)
for _ in range(3):
    query = net(x)
    memory = torch.cat([memory, query])
    (query @ memory.T).logsumexp(1).mean().backward()
    opt.step()
+    memory = memory.detach()""",
    "a window on a tensor that grows by `cat`": ONE
    + """
recent = torch.empty(0, 2)
for _ in range(3):
    recent = torch.cat([recent, net(x)])
    recent[-6:].var().backward()
    opt.step()
+    recent = recent.detach()""",
    "a state for each agent, blank until its first turn": """
cells = {name: nn.LSTMCell(2, 2) for name in "ab"}
opts, states = {name: sgd(cell) for name, cell in cells.items()}, dict.fromkeys(cells)
for _ in range(3):
    for name in cells:
        states[name] = cells[name](x, states[name])
        states[name][0].sum().backward()
        opts[name].step()
+        states[name] = tuple(part.detach() for part in states[name])""",
    "a baseline for each agent, a number until its first turn": """
nets, means = [mlp(), mlp()], [0.0, 0.0]
opts = [sgd(net) for net in nets]
for _ in range(3):
    for at in range(2):
        out = nets[at](x)
        (out - means[at]).square().mean().backward()
        opts[at].step()
-        means[at] = 0.9 * means[at] + 0.1 * out.mean()
+        means[at] = 0.9 * means[at] + 0.1 * out.mean().detach()""",
    "a state for each user, in a defaultdict": """
from collections import defaultdict
cell = nn.GRUCell(2, 2)
opt, states = sgd(cell), defaultdict(lambda: None)
for user in "abab":
    states[user] = cell(x, states[user])
    states[user].sum().backward()
    opt.step()
+    states[user] = states[user].detach()""",
    "a state behind a property": """
class Cell(nn.GRUCell):
    _state = None
    @property
    def state(self):
        return self._state
    @state.setter
    def state(self, value):
        self._state = value
    def forward(self, batch):
        self.state = super().forward(batch, self.state)
        return self.state
cell = Cell(2, 2)
opt = sgd(cell)
for _ in range(3):
    cell(x).sum().backward()
    opt.step()
+    cell.state = cell.state.detach()""",
    "a state that a property makes on first use": """
class Cell(nn.GRUCell):
    _state = None
    @property
    def state(self):
        if self._state is None:
            self._state = torch.zeros(4, 2)
        return self._state
    def forward(self, batch):
        self._state = super().forward(batch, self.state)
        return self._state
cell = Cell(2, 2)
opt = sgd(cell)
for _ in range(3):
    cell(x).sum().backward()
    opt.step()
+    cell._state = cell._state.detach()""",
    "a state in a named tuple that is read by its fields": """
from collections import namedtuple
State, cell = namedtuple("State", "h c"), nn.LSTMCell(2, 2)
opt, state = sgd(cell), State(x, x)
for _ in range(3):
    state = State(*cell(x, (state.h, state.c)))
    state.h.sum().backward()
    opt.step()
+    state = State(state.h.detach(), state.c.detach())""",
    "a sum that is worked out under another name": ONE
    + """
total = 0
for row in x:
    shown = float(torch.as_tensor(total).detach())
+    total = 0
    larger = total + net(row).sum()
    total = larger
    opt.zero_grad()
    total.backward()
    opt.step()""",
    **{
        f"a rollout that grows by {growing}": ONE
        + f"""
terms = []
for _ in range(3):
+    terms = []
    for row in x:
        term = net(row).square().sum()
        terms = {growing}
    torch.stack(terms).mean().backward()
    opt.step()"""
        for growing in ("terms + [term]", "[*terms, term]")
    },
    **{
        f"a layer that starts with {start}": f"""
class Leaky(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        {start}
    def forward(self, x):
        self.charge = self.charge * 0.5 + super().forward(x)
        return self.charge
net = Leaky()
opt = sgd(net)
for _ in range(3):
    sum(net(x).square().sum() for _ in range(3)).backward()
    opt.step()
+    net.charge = 0"""
        for start in ("self.charge = self.spikes = 0", "self.spikes, self.charge = None, 0")
    },
    "a state in a step function that steps every other time": """
class Trainer:
    def __init__(self):
        self.cell, self.h, self.seen = nn.GRUCell(2, 2), None, 0
        self.opt = sgd(self.cell)
    def fit(self, batch):
        self.h = self.cell(batch, self.h)
        self.h.sum().backward(retain_graph=True)
        self.seen += 1
        if self.seen % 2 == 0:
            self.opt.step()
            self.opt.zero_grad()
+            self.h = self.h.detach()
trainer = Trainer()
for _ in range(6):
    trainer.fit(x)""",
    "a state that passes through a step function with a flag": """
cell = nn.GRUCell(2, 2)
opt, h = sgd(cell), None
def fit(h, is_training):
    for row in x:
        h = cell(row, h)
    if is_training:
        h.sum().backward()
        opt.step()
    return h
for _ in range(3):
    h = fit(h, True)
+    h = h.detach()""",
    "a fake that is a view of what an in-place layer returned": GAN
    + """
for _ in range(2):
    fake = G(x).relu_().view(-1, 2)
    d_opt.zero_grad()
-    D(fake).mean().backward()
+    D(fake.detach()).mean().backward()
    d_opt.step()
    g_opt.zero_grad()
    (-D(fake).mean()).backward()
    g_opt.step()""",
    "a global sum in a step function": ONE
    + """
total = 0
def fit(row):
    global total
+    total = 0
    total = total + net(row).sum()
    total.backward()
    opt.step()
for row in x:
    fit(row)""",
    **{
        f"a sum and a state in {holder}": f"""
{definition}
cell = nn.GRUCell(2, 2)
opt, kept.h, kept.total = sgd(cell), None, 0
for _ in range(3):
    for _ in range(2):
        kept.h = cell(x, kept.h)
        kept.total += kept.h.sum()
    kept.total.backward()
    opt.step()
+    kept.h, kept.total = kept.h.detach(), 0"""
        for holder, definition in {
            "slots": "class Kept:\n    __slots__ = 'h', 'total', 'unset'\nkept = Kept()",
            "a class": "class kept:\n    pass",
            "a dict with attributes": "class Kept(dict):\n    __getattr__ = dict.__getitem__"
            "\n    __setattr__ = dict.__setitem__\nkept = Kept()",
        }.items()
    },
    "two losses that take turns under one name": GAN
    + """
batches = iter(torch.randn(2, 4, 2))
def losses(real):
    fake = G(x)
    return dict(d=D(fake.detach()).mean() - D(real).mean(), g=-D(fake).mean())
for _ in range(2):
    got = losses(next(batches))
    d_opt.zero_grad()
    loss = got["d"]
    loss.backward()
-    d_opt.step()
    g_opt.zero_grad()
    loss = got["g"]
-    loss.backward()
+    loss.backward(inputs=[*G.parameters()])
+    d_opt.step()
    g_opt.step()""",
}


@pytest.mark.parametrize("name", REPAIRS)
def test_the_first_fix_trains_as_the_expert_would(name):
    program = variant_of(REPAIRS[name], "-")
    fixed = apply(program, run(program))
    assert run(fixed).alarms == []
    assert train(fixed).is_like(train(variant_of(REPAIRS[name], "+")))


@pytest.mark.parametrize("following", ["following = out", "following = out.squeeze(0)"])
def test_an_output_that_is_handed_on_by_two_names_is_neither_detached_nor_renamed(following):
    (fix,) = run(f"""{SETUP}{ONE}
first = net(x)
value = first.squeeze(0)
for _ in range(3):
    out = net(x + 1)
    {following}
    (following.detach() - value).square().sum().backward()
    opt.step()
    value = following""").alarms[0]["fixes"]
    assert fix["edits"] == []
    assert "again" in fix["title"]


def test_a_clearing_does_not_move_above_the_line_that_names_its_optimizer():
    (finding,) = run(f"""{SETUP}{ONE}
for _ in range(3):
    net(x).sum().backward()
    current = opt
    current.zero_grad()
    current.step()""").findings
    assert finding["cause"] == "gradient_cleared"
    assert [fix["edits"] for fix in finding["fixes"]] == [[]]


@pytest.mark.parametrize("optimizer", ["", "opt = torch.optim.SGD([w], 0.1)"])
def test_an_update_by_hand_is_followed_to_the_name_that_it_takes(optimizer):
    program = f"""
w = torch.ones(3, requires_grad=True)
{optimizer}
for _ in range(3):
    w.square().sum().backward()
    with torch.no_grad():
        new = w - 0.1 * w.grad
    w = new
    w.grad = None"""
    outcome = run(program)
    assert outcome.alarms[0]["cause"] == "weight_replaced"
    fixed = run(apply(parse(program), outcome))
    assert fixed.namespace["w"].tolist() == pytest.approx([0.8**3] * 3)


NO_EDIT_IS_SURE = {
    "a state that a step function runs backward through every other time": """
def fit(h, step):
    h = net(x) + h.tanh()
    if step % 2:
        h.sum().backward()
        opt.step()
    return h
h = x
for step in range(6):
    h = fit(h, step)""",
    "sums whose dict is filled before the loop": """
totals = {}
for name in "ab":
    totals[name] = 0
for row in x:
    for name in totals:
        totals[name] += net(row).sum()
    sum(totals.values()).backward()
    opt.step()""",
    "a global window in a step function": """
from collections import deque
frames = deque(maxlen=3)
def fit(row):
    frames.append(net(row))
    net(torch.stack([*frames]).mean(0)).sum().backward()
    opt.step()
list(map(fit, x))""",
}


@pytest.mark.parametrize("name", NO_EDIT_IS_SURE)
def test_an_edit_that_would_fail_or_end_the_graph_too_soon_gives_way_to_advice(name):
    assert run(SETUP + ONE + NO_EDIT_IS_SURE[name]).alarms[0]["fixes"][0]["edits"] == []


def test_an_attribute_that_takes_the_result_of_its_own_write_gets_a_new_tensor():
    program = parse(f"""{SETUP}{ONE}
net.hidden = net(x).sigmoid()
net.hidden = F.leaky_relu(net.hidden, inplace=True)
net.hidden.sum().backward()
opt.step()""")
    assert train(apply(program, run(program))).is_like(train(program, copying=True))


def test_of_a_helpers_results_only_the_one_with_the_old_graph_is_named():
    (finding,) = run(f"""{SETUP}{GAN}
def forward():
    return dict(d=D(x).mean(), g=-D(G(x)).mean()), dict(seen=len(x))
def learn():
    losses, info = forward()
    for name, opt in dict(d=d_opt, g=g_opt).items():
        losses[name].backward()
        opt.step()
learn()""").alarms
    assert finding["headline"].startswith("`losses` still carries an old graph")


@pytest.mark.parametrize(
    ("holder", "target"),
    [
        ("OrderedDict(target=teacher(x))", "dict(kept)['target']"),
        ("namedtuple('Kept', 'target')(teacher(x))", "kept.target"),
        ("teacher(x).max(1, keepdim=True)", "kept.values"),
    ],
)
def test_no_fix_assigns_to_an_attribute_that_is_not_there_to_take_it(holder, target):
    program = parse(f"""{SETUP}{ONE}
from collections import OrderedDict, namedtuple
teacher = mlp()
kept = {holder}
for _ in range(2):
    (net(x) - {target}).square().sum().backward()
    opt.step()""")
    outcome = run(program)
    edits = [at for at, fix in enumerate(outcome.alarms[0]["fixes"]) if fix["edits"]]
    assert {run(apply(program, outcome, at)).error for at in edits} == {None}


@pytest.mark.parametrize(
    ("forward", "after"),
    [
        ("batch = states[0] = net(batch + states[0])", "pass"),
        ("batch = net(batch) + states[0]", "mean = batch.mean(); states[0] = 0.5 * mean"),
    ],
)
def test_the_carrier_is_what_outlives_the_turn(forward, after):
    (finding,) = run(f"""{SETUP}{ONE}
states = [0]
for batch in torch.randn(2, 4, 2):
    {forward}
    batch.square().sum().backward()
    {after}""").alarms
    assert "the graph of `states" in finding["headline"]
    assert "batch" not in finding["fixes"][0]["title"]


@pytest.mark.parametrize(
    ("use", "copied"),
    [
        ("picked = table[rows, chosen]", "table[rows, chosen.clone()]"),
        ("picked = table[..., None, chosen]", "table[..., None, chosen.clone()]"),
        ("picked = table * 2; picked[chosen, 0] = 0", "picked[chosen.clone(), 0] = 0"),
    ],
)
def test_one_part_of_an_index_is_copied(use, copied):
    source = f"""
        table = torch.randn(3, 3, requires_grad=True)
        rows, chosen = torch.arange(3), torch.tensor([1, 0, 1])
        {use}
        chosen[0] = 2
        picked.sum().backward()
    """
    (edit,) = run(source).alarms[0]["fixes"][0]["edits"]
    assert edit["new"].endswith(copied)
