"""A custom Function that writes to an argument after it has kept it for backward."""

import pytest

from programs import parse, run, run_unchanged

CLIP = """
    from torch.utils.checkpoint import checkpoint
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            {}
            {}
            return {}
        @staticmethod
        def backward(ctx, grad):
            x = ctx.x if hasattr(ctx, "x") else ctx.saved_tensors[0]
            return grad * (x.abs() <= 0.5)
    layer = nn.Linear(4, 4)
    def clipped(x):
        return Clip.apply(layer(x))
    for _ in range(3):
        {}.square().sum().backward()
    """
SAVE, CLAMP = "ctx.save_for_backward(x)", "x.clamp_(-0.5, 0.5)"
PLAIN = "clipped(torch.randn(8, 4))"


@pytest.mark.parametrize(
    "use", [PLAIN, "checkpoint(clipped, torch.randn(8, 4), use_reentrant=False)"]
)
@pytest.mark.parametrize("keep", [SAVE, "ctx.x = x"])
@pytest.mark.parametrize("write, result", [(CLAMP, "x.clone()"), ("x[x > 0.5] = 0.5", "x")])
def test_it_is_not_called_clean_and_its_line_is_named(keep, write, result, use):
    program = parse(CLIP.format(keep, write, result, use))
    (report,) = run_unchanged(program).reports
    line = 1 + [row.strip() for row in report["sources"][0]["text"].split("\n")].index(write)
    assert (report["status"], report["findings"]) == ("incomplete", [])
    assert any(f"line {line} " in notice for notice in report["notices"])


@pytest.mark.parametrize(
    "lines",
    [
        (CLAMP, SAVE, "x.clone()"),
        (SAVE, f"{CLAMP}; ctx.mark_dirty(x)", "x"),
        ("ctx.save_for_backward(x.clone())", CLAMP, "x.clone()"),
    ],
)
def test_a_write_before_the_save_or_one_that_is_declared_is_clean(lines):
    (report,) = run(parse(CLIP.format(*lines, PLAIN))).reports
    assert report["status"] == "clean"
