"""A function runs backward again and again, on a forward pass that lies outside it."""

import pytest
import torch

from programs import run
from repairing import Project
from test_step_fixes import ONE, SETUP, variant_of
from trainings import apply

LBFGS = "net = mlp()\nopt = torch.optim.LBFGS(net.parameters(), max_iter=3)\n"
# Lines marked - are only in the broken program, and lines marked + only in the expert's repair.
REPAIRS = {
    "closure in a cell": LBFGS
    + """
-out = net(x)
def closure():
    opt.zero_grad()
+    out = net(x)
    loss = (out - x).square().mean()
    loss.backward()
    return loss
opt.step(closure)""",
    "closure in a loop in a function": LBFGS
    + """
def fit():
    for batch in x.split(2):
-        out = net(batch)
-        loss = (out - batch).square().mean()
        def closure():
            opt.zero_grad()
+            loss = (net(batch) - batch).square().mean()
            loss.backward(retain_graph=True)
            return loss
        opt.step(closure)
fit()""",
    "closure in a method that also returns the result": LBFGS
    + """
class Fitter:
    def fit(self, batch):
        out = net(batch)
        def closure():
            opt.zero_grad()
+            out = net(batch)
            loss = (out - batch).square().mean()
            loss.backward()
            return loss
        opt.step(closure=closure)
        return out
Fitter().fit(x)""",
    "function with a loop of steps": ONE
    + """
-out = net(x)
def epoch():
    for _ in range(2):
        opt.zero_grad()
+        out = net(x)
        (out - x).square().mean().backward()
        opt.step()
epoch()""",
    "closure that only fits a temperature": """
net = nn.Linear(1, 1, bias=False)
opt = torch.optim.LBFGS(net.parameters(), max_iter=3)
logits = mlp()(x)
+logits = logits.detach()
def closure():
    opt.zero_grad()
    loss = F.cross_entropy(logits * net.weight, torch.tensor([0, 1, 0, 1]))
    loss.backward()
    return loss
opt.step(closure)""",
}


def trained_weights(program):
    outcome = run(program, watched=False)
    assert outcome.error is None
    return [weight.detach().clone() for weight in outcome.namespace["net"].parameters()]


@pytest.mark.parametrize("name", REPAIRS)
def test_the_first_fix_ends_with_the_experts_weights(name):
    program = variant_of(REPAIRS[name], "-")
    fixed = apply(program, run(program))
    assert run(fixed).alarms == []
    expert = trained_weights(variant_of(REPAIRS[name], "+"))
    torch.testing.assert_close(trained_weights(fixed), expert)


@pytest.mark.parametrize(
    "outside, inside",
    [
        ("out = net(next(iter([x])))", "pass"),
        ("out = net(x + torch.randn(2))", "pass"),
        ("out = net(x); x = x + 1", "pass"),
        ("out = net(x)", "x = 1"),
        ("with torch.autocast('cpu'): out = net(x)", "pass"),
    ],
)
def test_a_line_that_would_mean_something_else_in_the_closure_stays_outside(outside, inside):
    source = f"""
{outside}
def closure():
    {inside}
    opt.zero_grad()
    loss = out.square().mean()
    loss.backward()
    return loss
opt.step(closure)"""
    (fix,) = run(SETUP + LBFGS + source).alarms[0]["fixes"]
    assert not fix["edits"]


def test_a_script_loses_the_forward_pass_that_nothing_reads(tmp_path, monkeypatch, capsys):
    project = Project(tmp_path, monkeypatch, capsys)
    (lines,) = variant_of(REPAIRS["closure in a cell"], "-").cells
    project.write("\n".join(lines))
    text = project.fix().text
    assert text.count("out = net(x)") == text.count("    out = net(x)") == 1
