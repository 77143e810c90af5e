"""A shared trunk steps after the losses of its heads, by whatever way. No fix may starve it."""

from textwrap import indent

import pytest

from programs import parse, run
from test_step_fixes import GAN, SETUP, variant_of
from trainings import apply, train

MODELS = """
import contextlib, functools
trunk, heads = mlp(), [mlp(2, 1), mlp(2, 1)]
t_opt, opts = sgd(trunk), [sgd(head) for head in heads]
batches = torch.randn(3, 4, 2)
"""
HEADS = {
    "in a loop": """z = trunk(batch)
for head, opt in zip(heads, opts):
    opt.zero_grad()
    head(z).square().mean().backward(RETAIN)
    opt.step()""",
    "written out": """z = trunk(batch)
opts[0].zero_grad()
heads[0](z).square().mean().backward(RETAIN)
opts[0].step()
opts[len(opts) - 1].zero_grad()
heads[1](z).square().mean().backward()
opts[1].step()""",
}


def ending_in(step, setup=""):
    return f"{setup}\nfor batch in batches:\n    trunk.zero_grad()\n    HEADS\n    {step}"


BY_HAND = "with torch.no_grad(): [p.sub_(0.1 * p.grad) for {}]"
TRUNK_UPDATES = {
    "plain": ending_in("t_opt.step()"),
    "getter": ending_in("get().step()", "def get():\n    return t_opt"),
    "getattr": ending_in("getattr(t_opt, 'step')()"),
    "stored method": ending_in("finish()", "finish = t_opt.step"),
    "partial": ending_in("finish()", "finish = functools.partial(t_opt.step)"),
    "lambda": ending_in("finish()", "finish = lambda: t_opt.step()"),
    "by hand": ending_in(BY_HAND.format("_, p in trunk.named_parameters()")),
    "by hand, with no optimizer": ending_in(
        BY_HAND.format("p in reversed([*trunk.parameters()])"), "del t_opt"
    ),
    "property": ending_in(
        "job.opt.step()",
        "class Job:\n    @property\n    def opt(self):\n        return t_opt\njob = Job()",
    ),
    "hook that is called by name": ending_in(
        "call('after_batch')",
        """
class Stepping:
    def __init__(self, optimizer):
        self.optimizer = optimizer
    def after_batch(self):
        self.optimizer.step()
hooks = [Stepping(t_opt)]
def call(event):
    for hook in hooks:
        getattr(hook, event)()""",
    ),
    "context manager": """
@contextlib.contextmanager
def updating(optimizer):
    optimizer.zero_grad()
    yield
    optimizer.step()
for batch in batches:
    with updating(t_opt):
        HEADS""",
    "context manager as a class": """
class Updating:
    def __init__(self, optimizer):
        self.optimizer = optimizer
    def __enter__(self):
        self.optimizer.zero_grad()
    def __exit__(self, *failure):
        self.optimizer.step()
for batch in batches:
    with Updating(t_opt):
        HEADS""",
    "generator": """
def turns():
    for batch in batches:
        t_opt.zero_grad()
        yield batch
        t_opt.step()
for batch in turns():
    HEADS""",
    "finally": """
for batch in batches:
    t_opt.zero_grad()
    try:
        HEADS
    finally:
        t_opt.step()""",
    "else of a try": """
for batch in batches:
    t_opt.zero_grad()
    try:
        HEADS
    except KeyError:
        continue
    else:
        t_opt.step()""",
    "rest of the caller's statement": """
def fit(batch):
    HEADS
def finish(result):
    t_opt.step()
    t_opt.zero_grad()
for batch in batches:
    finish(fit(batch))""",
    "block that the call decides on": """
def fit(batch):
    t_opt.zero_grad()
    HEADS
    return True
for batch in batches:
    if fit(batch):
        t_opt.step()""",
}


def program_of(update, heads, retain):
    above, _, below = TRUNK_UPDATES[update].partition("HEADS")
    above, _, margin = above.rpartition("\n")
    body = indent(HEADS[heads].replace("RETAIN", retain), margin)
    return parse(f"{SETUP}{MODELS}{above}\n{body}{below}")


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("update", TRUNK_UPDATES)
def test_every_fix_leaves_the_trunk_its_gradient(update, heads):
    program, expert = program_of(update, heads, ""), program_of(update, heads, "retain_graph=True")
    outcome, right = run(program), train(expert)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes
    for index, fix in enumerate(fixes):
        assert train(apply(program, outcome, index)).is_like(right), fix["title"]


def test_a_trunk_whose_optimizer_is_no_longer_used_is_still_detached():
    program = parse(f"""{SETUP}{MODELS}
def pretrain():
    trunk(x).sum().backward()
    t_opt.step()
pretrain()
for batch in batches:
{indent(HEADS["in a loop"].replace("RETAIN", ""), "    ")}""")
    assert run(program).alarms[0]["fixes"][0]["title"] == "Detach `z`"


def test_the_step_of_a_context_manager_tells_what_the_loss_in_its_block_trains():
    source = f"""{GAN}
import contextlib
@contextlib.contextmanager
def updating(optimizer):
    optimizer.zero_grad()
    yield
    optimizer.step()
for _ in range(2):
    fake = G(x)
    with updating(g_opt):
        (-D(fake).mean()).backward()
    with updating(d_opt):
-        (D(fake).mean() - D(x).mean()).backward()
+        (D(fake.detach()).mean() - D(x).mean()).backward()"""
    program = variant_of(source, "-")
    assert train(apply(program, run(program))).is_like(train(variant_of(source, "+")))


def test_a_target_network_with_an_optimizer_that_nothing_steps_is_still_detached():
    source = """
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.optimizer = sgd(self)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
    def forward(self, batch):
        return self.layers(batch)
class Agent:
    def __init__(self):
        self.online, self.target = Network(), Network()
    def learn(self):
-        wanted = self.target(x)
+        wanted = self.target(x).detach()
        for _ in range(2):
            self.online.optimizer.zero_grad()
            F.mse_loss(self.online(x), wanted).backward()
            self.online.optimizer.step()
            self.online.schedule.step()
Agent().learn()"""
    program = variant_of(source, "-")
    assert apply(program, run(program)).cells == variant_of(source, "+").cells
