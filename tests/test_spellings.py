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
