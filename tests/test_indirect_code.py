"""A fix is as right when the code around it goes through a lambda, a base class or a lookup."""

import pytest

from programs import parse, run
from test_step_fixes import GAN, ONE, SETUP, variant_of
from trainings import apply, train

HELPERS = """
import queue, types
from torch.autograd import backward as run_backward
class Base:
    def finish(self, loss):
        loss.backward()
class Job(Base):
    def finish(self, loss):
        super().finish(loss)
class Pending:
    def __init__(self, loss):
        self.loss = loss
    def finish(self):
        self.loss.backward()
job, box, waiting, store = Job(), types.SimpleNamespace(), queue.Queue(), {}
same_store = store
"""


def is_repaired_as_marked(source):
    program = variant_of(source, "-")
    return train(apply(program, run(program))).is_like(train(variant_of(source, "+")))


@pytest.mark.parametrize(
    ("keeping", "term"),
    [
        ("term = lambda: z", "term()"),
        ("terms = dict(only=lambda: z)", "sum(term() for term in terms.values())"),
        ("setattr(box, 'kept', z)", "box.kept"),
        ("waiting.put(z)", "waiting.get()"),
        ("store['kept'] = z", "same_store['kept']"),
    ],
)
def test_a_result_is_not_detached_for_a_loss_that_gets_it_indirectly(keeping, term):
    assert is_repaired_as_marked(f"""{HELPERS}{GAN}
for batch in torch.randn(3, 4, 2):
    z = G(batch)
    {keeping}
    for _ in range(2):
        d_opt.zero_grad()
-        D(z).square().mean().backward()
+        D(z.detach()).square().mean().backward()
        d_opt.step()
    g_opt.zero_grad()
    ({term}.square().mean() + G(x).sum()).backward()
    g_opt.step()""")


@pytest.mark.parametrize(
    "backward",
    [
        "(lambda loss: loss.backward())({})",
        "run_backward({})",
        "job.finish({})",
        "getattr(job, 'finish')({})",
        "Pending({}).finish()",
    ],
)
def test_a_line_is_not_detached_for_a_loss_whose_backward_is_out_of_sight(backward):
    assert is_repaired_as_marked(f"""{HELPERS}{GAN}
for batch in torch.randn(3, 4, 2):
    z = G(batch)
    for _ in range(2):
        wider = 2 * z
        d_opt.zero_grad()
-        D(wider).square().mean().backward()
+        D(wider.detach()).square().mean().backward()
        d_opt.step()
    g_opt.zero_grad()
    {backward.format("wider.square().mean() + G(x).sum()")}
    g_opt.step()""")


@pytest.mark.parametrize(
    "line", ["later()", "stored()", "hook.after()", "getattr(hook, 'after')()"]
)
def test_a_step_that_moves_takes_a_schedule_along_that_is_reached_indirectly(line):
    assert is_repaired_as_marked(f"""{GAN}
batches, plan = iter(torch.randn(3, 4, 2)), torch.optim.lr_scheduler.ExponentialLR(d_opt, 0.5)
def losses():
    fake = G(next(batches))
    return D(fake.detach()).mean() - D(x).mean(), -D(fake).mean()
class Scheduling:
    def after(self):
        plan.step()
class Hook(Scheduling):
    def after(self):
        super().after()
later, stored, hook = lambda: plan.step(), plan.step, Hook()
for _ in range(3):
    d_loss, g_loss = losses()
    d_opt.zero_grad()
    d_loss.backward()
-    d_opt.step()
-    {line}
    g_opt.zero_grad()
-    g_loss.backward()
+    g_loss.backward(inputs=list(G.parameters()))
+    d_opt.step()
+    {line}
    g_opt.step()""")


@pytest.mark.parametrize(
    "inherited", ["super().forward(x)", "super(Net, self).forward(x)", "Recurrent.forward(self, x)"]
)
def test_a_state_that_a_base_class_keeps_is_detached(inherited):
    assert is_repaired_as_marked(f"""
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(2, 2), None
    def forward(self, x):
        self.state = self.cell(x, self.state)
        return self.state
class Net(Recurrent):
    def forward(self, x):
        return {inherited}.tanh()
net = Net()
opt = sgd(net)
for _ in range(3):
    net(x).sum().backward()
    opt.step()
+    net.state = net.state.detach()""")


def test_the_step_of_a_base_class_tells_what_a_loss_trains():
    assert is_repaired_as_marked(f"""{GAN}
class Base:
    @classmethod
    def update(cls, loss, opt):
        opt.zero_grad()
        loss.backward()
        opt.step()
class Trainer(Base):
    def update(self, loss, opt):
        super().update(loss, opt)
        self.last = loss.item()
    def fit(self):
        fake = G(x)
        self.update(-D(fake).mean(), g_opt)
-        self.update(D(fake).mean() - D(x).mean(), d_opt)
+        self.update(D(fake.detach()).mean() - D(x).mean(), d_opt)
for _ in range(2):
    Trainer().fit()""")


@pytest.mark.parametrize(
    "logging",
    ["(lambda: g_loss.item())()", "[hook() for hook in hooks]", "'{g_loss}'.format(**locals())"],
)
def test_a_forward_pass_stays_for_a_line_that_reads_it_indirectly(logging):
    program = parse(f"""{SETUP}{GAN}
def log():
    return g_loss.item()
hooks = [log]
g_loss = -D(G(x)).mean()
{logging}
D(x).mean().backward()
d_opt.step()
g_loss.backward()
g_opt.step()""")
    outcome = run(program)
    assert "forward pass again" in outcome.alarms[0]["fixes"][0]["title"]
    assert run(apply(program, outcome)).error is None


@pytest.mark.parametrize(
    "backward",
    ["finish({})", "run_backward({})", "getattr(job, 'finish')({})", "Pending({}).finish()"],
)
def test_retain_graph_stays_for_a_backward_that_is_reached_indirectly(backward):
    assert is_repaired_as_marked(f"""{HELPERS}
cell, state, finish = nn.GRUCell(2, 2), None, lambda loss: loss.backward()
opt = sgd(cell)
for _ in range(3):
    state = cell(x, state)
    state.square().mean().backward(retain_graph=True)
    {backward.format("state.sum()")}
    opt.step()
+    state = state.detach()""")


def test_a_step_that_is_called_by_name_is_not_moved_like_any_other_write():
    (finding,) = run(f"""{SETUP}{GAN}
d_loss, g_loss = D(x).mean(), -D(G(x)).mean()
d_loss.backward()
getattr(d_opt, "step")()
g_loss.backward()
g_opt.step()""").alarms
    titles = [fix["title"] for fix in finding["fixes"]]
    assert "forward pass" in titles[0]
    assert not any(title.startswith("Move `") for title in titles)


def test_no_step_leaves_a_loop_in_which_a_clearing_is_called_by_name():
    (finding,) = run(f"""{SETUP}{ONE}
for term in [net(row).sum() for row in x]:
    getattr(opt, "zero_grad")()
    term.backward()
    opt.step()""").alarms
    assert [fix["edits"] for fix in finding["fixes"]] == [[]]


def test_a_function_named_step_is_not_taken_for_an_optimizers():
    program = parse(f"""{SETUP}
cell = nn.GRUCell(2, 2)
opt, state = sgd(cell), None
def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
def step():
    global state
    state = cell(x, state)
    descend(opt, state.sum())
for _ in range(4):
    step()""")
    assert "retain_graph" not in str(apply(program, run(program)).cells)
