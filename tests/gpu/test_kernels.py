"""What only a real GPU has: cuDNN's nodes, fused attention, Triton, and sums in any order."""

import runpy

import pytest
import torch

import gradwatch
import programs
from gpu import stand_in
from reporting import write_program

pytestmark = pytest.mark.skipif(stand_in.IS_NEEDED, reason="the stand-in has the CPU's kernels")

OPTIONS = ["", "--deep", "--keep-going", "--nan"]
HEALTHY = {
    "an RNN with dropout, run twice": """
        rnn, x = nn.LSTM(8, 16, 2, dropout=0.2), torch.randn(5, 3, 8)
        first, second = rnn(x)[0], rnn(x)[0]
        first.sum().backward(retain_graph=True)
        (first * second).sum().backward()
    """,
    "attention under a checkpoint": """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.checkpoint import checkpoint
        def attend(q, p):
            return F.scaled_dot_product_attention(q, q * 2, q * 3, dropout_p=p)
        for name in ("FLASH", "EFFICIENT", "CUDNN"):
            for p in (0.0, 0.1):
                q = torch.randn(2, 2, 20, 64, dtype=torch.bfloat16, requires_grad=True)
                with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
                    checkpoint(attend, q, p, use_reentrant=False).sum().backward()
    """,
    "mixed precision with a fused optimizer": """
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Flatten())
        opt = torch.optim.AdamW(net.parameters(), fused=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**30)
        for _ in range(8):
            with torch.autocast("cuda", torch.float16):
                loss = F.cross_entropy(net(torch.randn(8, 3, 4, 4)), torch.randint(32, (8,)))
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
    """,
    "a change that only a sum in any order seems to show": """
        conv = nn.Conv2d(3, 16, 5)
        y = conv(torch.randn(64, 3, 64, 64))
        conv.weight.data.clamp_(-0.01, 0.01)
        (y * torch.randn_like(y)).sum().backward()
    """,
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_correct_program_has_no_finding(name, options):
    outcome = programs.run(HEALTHY[name], options)
    assert (outcome.error, outcome.findings) == (None, [])


RNN = """
    rnn, x = nn.GRU(8, 16, 2, dropout=0.3), torch.randn(5, 3, 8, requires_grad=True)
    torch.manual_seed(1)
    out = rnn(x)[0]  # @saved
    WRITE  # @write
    out.square().sum().backward()
    later = rnn(x)[0]
"""


def test_the_error_of_an_rnn_is_measured_and_the_trial_changes_nothing():
    right = programs.gradients(programs.run(RNN.replace("WRITE", "pass"), watched=False))
    source = "    # expect: silent" + RNN.replace("WRITE", "rnn.weight_hh_l0.data.mul_(2)")
    got = programs.gradients(programs.run(source, watched=False))
    worst = max(float((got[name] - one).norm() / one.norm()) for name, one in right.items())
    finding = programs.check(source)
    assert "`rnn.weight_hh_l0`" in finding["headline"]
    assert finding["gradient_error"] == pytest.approx(worst, rel=1e-3)


def test_a_rescued_rnn_has_one_finding_and_the_right_gradient():
    right = programs.gradients(programs.run(RNN.replace("WRITE", "pass"), watched=False))
    outcome = programs.run(
        RNN.replace("WRITE", "rnn.weight_hh_l0.detach().mul_(2)"), "--keep-going"
    )
    assert [finding["kind"] for finding in outcome.findings] == ["error"]
    torch.testing.assert_close(programs.gradients(outcome), right)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5)], ids=["PyTorch's kernel", "cuDNN's"])
def test_moved_statistics_are_an_alarm_if_the_gradient_differs(shape):
    outcome = programs.run_unchanged(f"""
        norm, x = nn.BatchNorm1d(3).eval(), torch.randn({shape}, requires_grad=True)
        right = torch.autograd.grad(norm(x).square().sum(), x)[0]
        loss = norm(x).square().sum()
        norm.train()(5 * torch.randn({shape}))
        got = torch.autograd.grad(loss, x)[0]
    """)
    got, right = outcome.namespace["got"], outcome.namespace["right"]
    error = float((got - right).norm() / right.norm())
    sizes = [alarm["gradient_error"] for alarm in outcome.alarms]
    assert sizes == pytest.approx([error] if error else [], rel=1e-3)


def test_a_model_that_inductor_compiles_can_be_watched_deeply():
    torch.compiler.reset()
    net = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()))
    uncached = torch._inductor.config.patch(force_disable_caches=True)
    with uncached, gradwatch.watch(deep=True) as watcher:
        net(torch.randn(4, 8)).square().mean().backward()
    assert watcher.report.status == "clean"


KERNEL = """
    import torch, triton, triton.language as tl

    @triton.jit
    def double(pointer):
        places = pointer + tl.arange(0, 4)
        tl.store(places, tl.load(places) * 2)

    h = torch.randn(4, requires_grad=True).exp()
    double[(1,)](h)
    h.sum().backward()
"""


@pytest.mark.parametrize("deep", [False, True])
def test_a_triton_kernel_is_told_of_or_checked(deep, tmp_path):
    pytest.importorskip("triton")
    with gradwatch.watch(deep=deep) as watcher:
        runpy.run_path(str(write_program(tmp_path, KERNEL)))
    report = watcher.report
    assert any("Triton" in notice for notice in report.notices) != deep
    assert ("`double[(1,)](h)` changed" if deep else "ran unseen") in report.headline
