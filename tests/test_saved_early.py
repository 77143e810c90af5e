"""A custom Function that writes to an argument after it has kept it for backward."""

import pytest

from programs import parse, run
from trainings import apply, train

CLIP = """
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            {}
            {}
            return {}
        @staticmethod
        def backward(ctx, grad):
            x = {}
            return grad * (x.abs() <= 0.5)
    layer = nn.Linear(4, 4)
    opt = torch.optim.SGD(layer.parameters(), 0.001)
    for _ in range(20):
        opt.zero_grad()
        Clip.apply(layer(torch.randn(8, 4))).square().sum().backward()
        opt.step()
    """
SAVE, CLAMP = "ctx.save_for_backward(x)", "x.clamp_(-0.5, 0.5)"


def clipping(first, second, result):
    kept = "ctx.x" if "ctx.x" in first else "ctx.saved_tensors[0]"
    return parse(CLIP.format(first, second, result, kept))


MEANT = clipping(SAVE, "pass", "x.clamp(-0.5, 0.5)")


@pytest.mark.parametrize("keep", [SAVE, "ctx.x = x"])
@pytest.mark.parametrize(
    "write, result", [(CLAMP, "x.clone()"), ("x[x > 0.5] = 0.5; x[x < -0.5] = -0.5", "x")]
)
def test_it_is_found_in_every_pass_measured_and_mended(keep, write, result):
    broken = clipping(keep, write, result)
    outcome = run(broken)
    (finding,) = outcome.alarms
    assert (finding["cause"], finding["count"]) == ("written_in_forward", 20)
    assert finding["gradient_error"] > 0.1 and "version" not in finding["places"][1]["text"]
    assert not train(broken).is_like(train(MEANT))
    assert train(apply(broken, outcome)).is_like(train(MEANT))


def test_keep_going_trains_with_the_values_that_were_saved():
    rescued = run(clipping(SAVE, CLAMP, "x.clone()"), "--keep-going")
    meant = run(MEANT, watched=False)
    assert rescued.namespace["layer"].weight.allclose(meant.namespace["layer"].weight)


@pytest.mark.parametrize(
    "lines",
    [
        (CLAMP, SAVE, "x.clone()"),
        (SAVE, f"{CLAMP}; ctx.mark_dirty(x)", "x"),
        (SAVE, "x.clamp_(-99, 99)", "x.clone()"),
        (SAVE, "x.neg_()", "x.clone()"),
        ("ctx.save_for_backward(x.clone())", CLAMP, "x.clone()"),
    ],
)
def test_a_write_that_is_meant_or_changes_no_gradient_is_quiet(lines):
    outcome = run(clipping(*lines))
    assert (outcome.error, outcome.alarms) == (None, [])
