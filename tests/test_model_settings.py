"""A forward pass is not moved to where its model is in another mode, or its input is another."""

import pytest

from programs import parse, run
from test_step_fixes import SETUP
from trainings import apply, train

HOOK = "handle = D[1].register_forward_hook(lambda module, given, result: result * 3)"


def gan(before, between):
    return parse(f"""{SETUP}
class Scale(nn.Module):
    factor = 1
    def forward(self, batch):
        return batch * self.factor * (1 if self.training else 2)
def pause(net):
    net.eval()
G, D, other = mlp(), nn.Sequential(Scale(), mlp(2, 1)), mlp()
G.gain = 1
G.register_forward_hook(lambda module, given, result: result * module.gain)
g_opt, d_opt = sgd(G), sgd(D)
for _ in range(2):
    {before}
    g_loss = -D(G(x + 1)).mean()
    {between}
    d_opt.zero_grad()
    D(x + 1).mean().backward()
    d_opt.step()
    g_opt.zero_grad()
    g_loss.backward()
    g_opt.step()""")


@pytest.mark.parametrize(
    "before, between",
    [
        ("D.train()", "D.eval()"),
        ("D.train()", "pause(D)"),
        ("D.eval()", "D.train()"),
        ("D.train()", "D.train(False)"),
        ("setattr(G, 'gain', 1)", "setattr(G, 'gain', 5)"),
        (HOOK, "handle.remove()"),
        ("top = x[:1]", "top.normal_()"),
        ("pass", "torch.randn(x.shape, out=x)"),
        ("rows = x.numpy()", "rows[:] = rows * 2"),
        ("rows = x.numpy()", "np.multiply(rows, 2, out=rows)"),
        ("rows = x.numpy()", "rows *= 2"),
        ("kept = {'rows': x.numpy()[1:]}", "kept['rows'].fill(2)"),
    ],
)
def test_every_fix_gives_the_gradients_of_the_model_as_it_was(before, between):
    program = gan(before, between)
    outcome = run(program)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes
    for index in range(len(fixes)):
        assert train(apply(program, outcome, index)).is_like(train(program, copying=True))


@pytest.mark.parametrize(
    "before, between",
    [
        ("pass", "D.eval(); D.train()"),
        ("D.eval()", "D.train(); pause(D)"),
        ("pass", "other.eval()"),
        ("pass", "with torch.set_grad_enabled(False): D(x)"),
        ("top = x[:1]; top.normal_()", "pass"),
        ("spare = x.clone()", "spare.normal_()"),
        ("rows = x.numpy()", "shown = np.abs(rows).mean()"),
        ("spare = x.numpy().copy()", "spare[:] = 0"),
    ],
)
def test_a_change_that_is_undone_or_made_elsewhere_is_no_obstacle(before, between):
    (first, *_) = run(gan(before, between)).alarms[0]["fixes"]
    assert first["title"].startswith("Move the forward pass")


def test_no_forward_pass_goes_to_where_gradients_are_off():
    program = parse(f"""{SETUP}
G, D = mlp(), mlp(2, 1)
g_opt, d_opt = sgd(G), sgd(D)
g_loss = -D(G(x)).mean()
D(x).mean().backward(inputs=list(D.parameters()))
torch.set_grad_enabled(False)
try:
    d_opt.step()
    g_loss.backward()
    g_opt.step()
finally:
    torch.set_grad_enabled(True)""")
    outcome = run(program)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes
    assert not any(fix["title"].startswith("Move the forward pass") for fix in fixes)
