"""A step moves or goes with all that belongs to it: a scaler's calls, clipping and schedules."""

import pytest

from programs import parse, run
from test_step_fixes import GAN, ONE, SETUP, variant_of
from trainings import apply, train

# Its scale doubles at every update, so that a gradient which crosses one comes out wrong.
SCALER = """
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)
"""
TERMS = (
    ONE
    + """
schedule, log = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5), []
for _ in range(2):
    terms = [net(row).square().sum() for row in x]"""
)
# Lines marked - are only in the broken program, and lines marked + only in the expert's repair.
REPAIRS = {
    "two optimizers, each with an update of the scaler": GAN
    + """
batches = iter(torch.randn(3, 4, 2))
def losses(real):
    fake = G(x)
    return D(fake.detach()).mean() - D(real).mean(), -D(fake).mean()
for _ in range(3):
    d_loss, g_loss = losses(next(batches))
    d_opt.zero_grad()
    scaler.scale(d_loss).backward()
    scaler.unscale_(d_opt)
    clip(D)
-    scaler.step(d_opt)
-    scaler.update()
    g_opt.zero_grad()
-    scaler.scale(g_loss).backward()
+    scaler.scale(g_loss).backward(inputs=[*G.parameters()])
+    scaler.step(d_opt)
    scaler.step(g_opt)
    scaler.update()""",
    "a fake that was never detached, under a scaler": GAN
    + """
for _ in range(2):
    fake = G(x)
    d_opt.zero_grad()
-    scaler.scale(D(fake).mean()).backward()
+    scaler.scale(D(fake.detach()).mean()).backward()
    scaler.step(d_opt)
    scaler.update()
    g_opt.zero_grad()
    scaler.scale(-D(fake).mean()).backward()
    scaler.step(g_opt)
    scaler.update()""",
    "clipping and step above backward": ONE
    + """
for _ in range(2):
    opt.zero_grad()
    net(x).sum().backward()
    loss = net(-x).square().sum()
-    clip(net)
-    opt.step()
    loss.backward()
+    clip(net)
+    opt.step()""",
    "a gradient in two parts, unscaled after the first": ONE
    + """
for _ in range(2):
    opt.zero_grad()
    first, second = net(x).sum(), net(-x).square().sum()
    scaler.scale(first).backward()
-    scaler.unscale_(opt)
-    clip(net)
-    scaler.step(opt)
-    scaler.update()
    scaler.scale(second).backward()
+    scaler.unscale_(opt)
+    clip(net)
+    scaler.step(opt)
+    scaler.update()""",
    "a clipped step for each term": TERMS
    + """
+    opt.zero_grad()
    for term in terms:
-        opt.zero_grad()
        term.backward()
        log.append(term.item())
-        norm = clip(net)
-        opt.step()
-        schedule.step()
+    norm = clip(net)
+    opt.step()
+    schedule.step()""",
    "a scaled step for each term": TERMS
    + """
    for term in terms:
        scaler.scale(term).backward()
-        scaler.unscale_(opt)
-        clip(net)
-        scaler.step(opt)
-        scaler.update()
-        opt.zero_grad()
+    scaler.unscale_(opt)
+    clip(net)
+    scaler.step(opt)
+    scaler.update()
+    opt.zero_grad()""",
    "a step under a flag for each term, and a log of the rate": TERMS
    + """
    for term in terms:
        term.backward()
-        if net.training:
-            opt.step()
-            opt.zero_grad()
        log.append((term.item(), opt.param_groups[0]["lr"]))
+    opt.step()
+    opt.zero_grad()""",
    "a moving average after the step for each term": "average = mlp().requires_grad_(False)\n"
    + TERMS
    + """
+    opt.zero_grad()
    for term in terms:
-        opt.zero_grad()
        (term + (net(x) - average(x)).square().sum()).backward()
-        opt.step()
-        for old, new in zip(average.parameters(), net.parameters()):
-            old.lerp_(new.detach(), 0.5)
+    opt.step()
+    for old, new in zip(average.parameters(), net.parameters()):
+        old.lerp_(new.detach(), 0.5)""",
    "a scaled step before the loop, and one for each term": ONE
    + """
for _ in range(2):
    out = net(x)
    terms = [row.square().sum() for row in out]
    scaler.scale(out.sum()).backward(retain_graph=True)
-    scaler.unscale_(opt)
-    scaler.step(opt)
-    scaler.update()
-    opt.zero_grad()
    for term in terms:
        scaler.scale(term).backward(retain_graph=True)
-        scaler.unscale_(opt)
-        scaler.step(opt)
-        scaler.update()
-        opt.zero_grad()
+    scaler.unscale_(opt)
+    scaler.step(opt)
+    scaler.update()
+    opt.zero_grad()""",
}


@pytest.mark.parametrize("name", REPAIRS)
def test_the_first_fix_trains_as_the_expert_would(name):
    program = variant_of(SCALER + REPAIRS[name], "-")
    fixed = apply(program, run(program))
    assert run(fixed).alarms == []
    assert train(fixed).is_like(train(variant_of(SCALER + REPAIRS[name], "+")))


@pytest.mark.parametrize(
    "update",
    [
        ["if at % 2:", "    opt.step()"],
        ["nn.utils.clip_grad_norm_(net.parameters(), at + 1)", "opt.step()"],
        ["norm = clip(net)", "opt.step()", "log.append((at, norm))"],
        ["if at == 0:", "    continue", "opt.step()"],
        ["opt.step()", "net(x).sum().backward()"],
    ],
    ids=lambda lines: lines[0],
)
def test_an_update_that_depends_on_the_turn_stays_in_its_loop(update):
    body = "".join(f"\n        {line}" for line in ("term.backward()", *update))
    source = f"{SETUP}{SCALER}{TERMS}\n    for at, term in enumerate(terms):{body}"
    assert [fix["title"] for fix in run(source).alarms[0]["fixes"] if fix["edits"]] == []


@pytest.mark.parametrize("unscales_again", [True, False])
def test_a_dropped_step_leaves_no_unscaling_behind(unscales_again):
    source = f"""{SETUP}{SCALER}{ONE}
def scores():
    out = net(next(iter(x)))
    return out.sum(), out.square().sum()
first, second = scores()
scaler.scale(first).backward(retain_graph=True)
scaler.unscale_(opt)
scaler.step(opt)
scaler.update()
scaler.scale(second).backward()
{"scaler.unscale_(opt)" if unscales_again else ""}
scaler.step(opt)
scaler.update()"""
    once = [fix for fix in run(source).alarms[0]["fixes"] if fix["title"].startswith("Step once")]
    assert bool(once) == unscales_again
    assert all("scaler.unscale_(opt)" in fix["edits"][0]["old"] for fix in once)


PLAYERS = f"""{SETUP}{GAN}
opts, models = [d_opt, g_opt], [D, G]
named = dict(d=d_opt, g=g_opt)
schedules = [torch.optim.lr_scheduler.ExponentialLR(opt, 0.5) for opt in opts]
log = []
for _ in range(3):
    score = D(G(x))
    losses = [score.mean() - D(x).mean(), -score.square().mean()]
    by_name = dict(zip(named, losses))
"""
TURN = "opt.zero_grad(); loss.backward(retain_graph=True); opt.step()"


def taking_turns(head, body):
    return parse(PLAYERS + "\n        ".join([f"    for {head}:", *body.split("; ")]))


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("loss, opt in zip(losses, opts)", TURN),
        ("name, loss in by_name.items()", TURN.replace("opt.", "named[name].")),
        ("name in named", f"opt, loss = named[name], by_name[name]; {TURN}"),
        ("at, opt in enumerate(opts)", f"loss = losses[at]; {TURN}; log.append(loss.item())"),
        ("at in range(len(opts))", f"opt = opts[at]; loss = losses[at]; {TURN}"),
        ("loss, opt, plan in zip(losses, opts, schedules)", f"{TURN}; plan.step()"),
        (
            "loss, opt, model in zip(losses, opts, models)",
            TURN.replace(
                "; opt.step", "; nn.utils.clip_grad_norm_(model.parameters(), 0.1); opt.step"
            ),
        ),
    ],
)
def test_optimizers_that_take_turns_each_get_the_gradient_of_the_old_weights(head, body):
    program = taking_turns(head, body)
    outcome = run(program)
    index = ["second loop" in fix["title"] for fix in outcome.alarms[0]["fixes"]].index(True)
    assert train(apply(program, outcome, index)).is_like(train(program, copying=True))


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("loss, opt in zip(losses, iter(opts))", TURN),
        ("loss, opt in zip(losses, [d_opt, both])", TURN),
        ("loss, opt in zip([*losses, losses[0]], [d_opt, g_opt, d_opt])", TURN),
        ("loss, opt in zip(losses, opts)", TURN.partition("; ")[2] + "; opt.zero_grad()"),
        ("loss, opt in zip(losses, opts)", f"if loss > 9:;     continue; {TURN}"),
    ],
)
def test_no_second_loop_where_it_would_step_otherwise(head, body):
    program = taking_turns(head, body)
    program.cells[0].insert(program.cells[0].index("log = []"), "both = sgd(G, D)")
    titles = [fix["title"] for fix in run(program).alarms[0]["fixes"]]
    assert not any("second loop" in title for title in titles)


def test_a_bare_backward_in_such_a_loop_gets_both_of_its_keywords():
    program = taking_turns("loss, opt in zip(losses, opts)", TURN.replace("retain_graph=True", ""))
    expert = taking_turns("loss, opt in zip(losses, opts)", TURN)
    assert train(apply(program, run(program))).is_like(train(expert, copying=True))


def test_agents_that_update_themselves_each_get_the_gradient_of_their_own_weights():
    program = parse(f"""{SETUP}
class Agent:
    def __init__(self):
        self.policy = mlp()
        self.opt = sgd(self.policy)
    def update(self, loss):
        self.opt.zero_grad()
        loss.backward(retain_graph=True)
        self.opt.step()
agents = [Agent() for _ in range(3)]
for _ in range(2):
    moves = torch.stack([agent.policy(x).softmax(1) for agent in agents])
    payoffs = [(move * moves.mean(0)).sum() for move in moves]
    for agent, payoff in zip(agents, payoffs):
        agent.update(-payoff)""")
    assert train(apply(program, run(program))).is_like(train(program, copying=True))


def test_a_step_does_not_move_away_from_its_unscaling():
    fixes = run(f"""{SETUP}{SCALER}{ONE}
for _ in range(2):
    opt.zero_grad()
    scaler.scale(net(x).sum()).backward()
    scaler.unscale_(opt)
    second = net(-x).square().sum()
    scaler.step(opt)
    scaler.update()
    scaler.scale(second).backward()""").alarms[0]["fixes"]
    assert not any(fix["title"].endswith("after backward") for fix in fixes)


@pytest.mark.parametrize("order", ["d_opt, g_opt", "g_opt, d_opt"])
@pytest.mark.parametrize("first", ["score", "score.detach() + trunk(x)"])
def test_a_trunk_that_steps_after_the_loop_keeps_the_gradients_of_its_heads(order, first):
    program = parse(f"""{SETUP}{GAN}
trunk = mlp()
trunk_opt = sgd(trunk)
for _ in range(2):
    trunk_opt.zero_grad()
    score = D(G({"trunk(x)" if first == "score" else "x"}))
    losses = [(({first}) * D(G(x))).mean(), -score.square().mean()]
    for loss, opt in zip(losses, ({order})):
        {TURN}
    trunk_opt.step()""")
    edits = [edit["new"] for fix in run(program).alarms[0]["fixes"] for edit in fix["edits"]]
    assert not any("inputs=" in edit for edit in edits)


def test_an_encoder_that_steps_last_keeps_the_gradients_of_both_losses():
    program = parse(f"""{SETUP}{GAN}
for _ in range(2):
    g_opt.zero_grad()
    d_opt.zero_grad()
    code = G(x)
    code.square().mean().backward()
    loss = D(code).mean()
    loss.backward()
    d_opt.step()
    G(-x).mean().backward()
    g_opt.step()""")
    expert = "\n".join(program.cells[0]).replace("backward()", "backward(retain_graph=True)")
    assert train(apply(program, run(program))).is_like(train(expert))
