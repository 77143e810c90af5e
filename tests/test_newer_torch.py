"""What PyTorch has added since the release that the other tests run on."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import programs

has_buffers = pytest.mark.skipif(
    not hasattr(torch.autograd.function.FunctionCtx, "input_grad_buffers"),
    reason="a custom backward cannot reach the engine's buffers",
)
has_decorator = pytest.mark.skipif(
    inspect.signature(checkpoint).parameters["function"].default is not None,
    reason="checkpoint is no decorator",
)

FUSED = """
    # expect: EXPECT
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            KEEP
            return x @ w
        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors or ctx.kept
            buffer, _ = ctx.input_grad_buffers
            buffer.addmm_(g, w.T)
            return None, x.T @ g
    x, w = torch.randn(2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    h = x * 2
    loss = Product.apply(h, w).sum() + h.sin().sum()
    w.data.mul_(FACTOR)  # @write
    loss.backward(retain_graph=True)
    # %% plain
    loss.backward()
"""


@has_buffers
@pytest.mark.parametrize("options", ["", "--nan", "--deep"])
@pytest.mark.parametrize("keep", ["ctx.save_for_backward(x, w)", "ctx.kept = x, w"])
@pytest.mark.parametrize("expect, factor", [("clean", "1"), ("silent", "2")])
def test_a_backward_can_add_to_the_engines_own_buffer(options, keep, expect, factor):
    source = FUSED.replace("EXPECT", expect).replace("KEEP", keep).replace("FACTOR", factor)
    programs.check(source, options)


@has_decorator
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_decorated_function_saves_its_input(reentrant):
    program = programs.parse(f"""
        # expect: error
        class Net(nn.Module):
            @torch.utils.checkpoint.checkpoint(use_reentrant={reentrant})
            def block(self, scale, h):
                return (h * scale).tanh()
            def forward(self, x):
                h = x * 2
                out = self.block(3, h)  # @saved
                h += 1  # @write
                return out + h
        x = torch.ones(3, requires_grad=True)
        Net()(x).sum().backward()  # @backward
    """)
    programs.check(program)
    outcome = programs.run(program)
    edits = next(fix["edits"] for fix in outcome.alarms[0]["fixes"] if "Copy" in fix["title"])
    repaired = programs.run(programs.edited(program, edits, outcome.reports[0]))
    assert edits[0]["new"].endswith("self.block(3, h.clone())")
    assert not (repaired.error or repaired.alarms)
    slope = 6 * (1 - torch.tensor(6.0).tanh() ** 2) + 2
    torch.testing.assert_close(repaired.namespace["x"].grad, slope.expand(3))


@has_decorator
def test_a_decorated_function_within_a_checkpoint_has_its_own_line():
    programs.check("""
        # expect: error
        from torch.utils.checkpoint import checkpoint
        @checkpoint(use_reentrant=False)
        def inner(h):
            return h.tanh()
        def outer(h):
            return inner(h.sin())
        x = torch.ones(3, requires_grad=True)
        h = x * 2
        out = checkpoint(outer, h, use_reentrant=False)  # @saved
        h += 1  # @write
        out.sum().backward()
    """)
