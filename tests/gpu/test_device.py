"""What is particular to a GPU: its values, its threads, cuDNN's weights and CUDA graphs."""

import contextlib
import textwrap
from unittest.mock import Mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils.checkpoint import checkpoint

import gradwatch
import programs
from gpu import stand_in
from gradwatch.record.silent import digests

MASKED = """
    layer, mask = nn.Linear(4, 4), torch.ones(4, 4).tril()
    h = torch.randn(2, 4, requires_grad=True)
    for step in range(STEPS):
        layer.weight.data *= FACTOR  # @write
        h = layer(h)  # @saved
    h.sum().backward()  # @backward
"""


def masked(expect, steps, factor):
    return f"    # expect: {expect}" + MASKED.replace("STEPS", steps).replace("FACTOR", factor)


@pytest.mark.parametrize("options", ["", "--deep", "--keep-going", "--break", "--values"])
@pytest.mark.parametrize("steps", ["2", "30"])
def test_a_write_that_changes_nothing_is_no_finding(steps, options):
    assert programs.run_unchanged(masked("clean", steps, "mask"), options).findings == []


@pytest.mark.parametrize("steps", ["2", "30"])
def test_a_write_that_changes_values_is_found_and_measured(steps):
    finding = programs.check(masked("silent", steps, f"mask * (1 + (step == {steps} - 1))"))
    assert finding["gradient_error"] > 0


def test_the_write_that_changed_the_values_is_blamed():
    finding = programs.check("""
        # expect: silent
        w = torch.randn(3, requires_grad=True)
        h = w.exp()  # @saved
        h.data.clamp_(min=0)
        h.data.copy_(h.data.flip(0))  # @write
        h.sum().backward()
    """)
    assert len(finding["writes"]) == 1


def test_a_write_that_was_undone_is_not_blamed():
    finding = programs.check("""
        # expect: silent
        h = torch.randn(3, requires_grad=True).exp()  # @saved
        backup = h.data.clone()
        h.data.zero_()
        h.data.copy_(backup)
        h.data.mul_(2)  # @write
        h.sum().backward()
    """)
    assert len(finding["writes"]) == 1


UNBUMPED = {
    "a moving average": """
        from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
        teacher = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5)).requires_grad_(False)
        teacher.update_parameters(net)
        nn.init.normal_(net.weight)
        loss = teacher(net(x)).square().sum()
        teacher.update_parameters(net)  # @write
    """,
    "gradients that are set to zero": """
        net(x).sum().backward()
        loss = (net.weight * net.weight.grad).sum()
        torch.optim.SGD(net.parameters(), foreach=True).zero_grad(set_to_none=False)  # @write
    """,
}


@pytest.mark.parametrize("name", UNBUMPED)
def test_a_foreach_kernel_is_found_whether_or_not_it_bumps(name):
    start = "net, x = nn.Linear(4, 4), torch.randn(3, 4)"
    program = programs.parse(f"{start}{textwrap.dedent(UNBUMPED[name])}loss.backward()")
    program.expect = "error" if programs.run(program, watched=False).error else "silent"
    finding = programs.check(program)
    assert program.expect == "error" or finding["gradient_error"] > 0.01


@pytest.mark.parametrize(
    "program",
    [
        "h = w.relu(); h.data.mul_(2); h.sum().backward()",
        "x = torch.ones(3); h = w * x; w.data.add_(1); h.sum().backward()",
        "h = w.exp(); h.data.mul_(1)",
    ],
    ids=["only signs are read", "never read", "no backward"],
)
def test_changes_that_no_gradient_depends_on_are_no_finding(program):
    assert (
        programs.run_unchanged(f"w = torch.randn(3, requires_grad=True); {program}").findings == []
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_a_digest_tells_any_two_entries_apart(dtype, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE", 5)
    rows = torch.cat([torch.eye(12), -torch.eye(12), torch.zeros(1, 12)]).to(dtype)
    found = [int(digests.of(row)) for row in rows]
    assert found == [int(digests.of(row.clone())) for row in rows]
    assert len(set(found)) == (13 if dtype is torch.bool else 25)


@contextlib.contextmanager
def refusing_to_wait():
    if stand_in.IS_NEEDED:
        before = stand_in.waits()
        yield
        assert stand_in.waits() == before
    else:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_wait_is_noticed():
    with pytest.raises((AssertionError, RuntimeError)), refusing_to_wait():
        torch.ones(1).item()


@pytest.mark.parametrize("style", ["plain", "checkpoint", "reentrant", "graph kept", "by hand"])
def test_a_healthy_loop_never_waits_for_the_device(style):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, foreach=True)
    x, scale, kept = torch.randn(8, 4, requires_grad=True), torch.ones(1), []
    with gradwatch.watch() as watcher, refusing_to_wait():
        for _ in range(4):
            optimizer.zero_grad()
            if style in ("checkpoint", "reentrant"):
                y = checkpoint(lambda x: net(x) * scale, x, use_reentrant=style == "reentrant")
            else:
                y = net(x)
            y.sum().backward()
            if style in ("graph kept", "by hand"):
                kept.append(net(x))
            if style == "by hand":
                for weight in net.parameters():
                    weight.data -= 0.1 * weight.grad
            else:
                optimizer.step()
    assert watcher.report.status == "clean"


def test_a_graph_that_each_turn_leaves_unused_is_not_read_at_each_step(monkeypatch):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(8, 4)
    optimizer, counts = torch.optim.SGD(net.parameters(), lr=0.1), []
    monkeypatch.setattr(digests, "of", digest := Mock(wraps=digests.of))
    with gradwatch.watch() as watcher, contextlib.suppress(RuntimeError):
        for _ in range(30):
            metric = net(x).sum()
            net(x).sum().backward()
            optimizer.step()
            counts.append(digest.call_count)
        metric.backward()
    assert counts[-1] == counts[-10]
    assert "`optimizer.step()` changed" in watcher.report.headline


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_on_the_devices_thread_has_its_lines(reentrant):
    finding = programs.check(f"""
        # expect: {"error" if reentrant else "silent"}
        net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(4, 4))
        net[2] = net[2] if {reentrant} else nn.Dropout(inplace=True)
        x = torch.randn(2, 4, requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(net, x, use_reentrant={reentrant})
        y.sum().backward()  # @backward
    """)
    assert all(place["site"] for place in finding["places"])


def test_a_hook_on_the_devices_thread_is_joined_to_the_backward_call():
    finding = programs.check("""
        # expect: error
        import threading
        w = torch.randn(3, requires_grad=True)
        h = w.exp()  # @saved
        y = h * 2
        def spoil(grad):
            assert threading.current_thread() is not threading.main_thread()
            h.detach().zero_()  # @write
        y.register_hook(spoil)
        y.sum().backward()  # @backward
    """)
    assert len(finding["places"][1]["callers"]) == 1


@pytest.mark.parametrize(
    "hook", ["torch.neg", "torch.nn.functional.relu", "torch.Tensor.clone", "Reverse.apply"]
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_hook_with_no_python_frame_of_its_own(hook, create_graph):
    run = programs.run_unchanged(f"""
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: -x)
            backward = staticmethod(lambda ctx, grad: -grad)
        w = torch.randn(3, requires_grad=True)
        h = w.exp()
        h.register_hook({hook})
        (slope,) = torch.autograd.grad((h * h).sum(), w, create_graph={create_graph})
    """)
    assert (run.error, run.findings) == (None, [])


def test_anomaly_mode_notes_the_nodes_that_the_devices_thread_makes():
    run = programs.run_unchanged("""
        w = torch.randn(3, requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            (slope,) = torch.autograd.grad(w.sin().sum(), w, create_graph=True)
            slope.sum().backward()
    """)
    assert (run.error, run.findings) == (None, [])


def test_the_nodes_that_the_devices_thread_makes_count_as_watched():
    source = """
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: ctx.save_for_backward(h) or h * h)
            backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])
        x = torch.randn(4, requires_grad=True)
        (slope,) = torch.autograd.grad(Square.apply(x * 2).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    """
    assert programs.run(source, "--deep").reports[0]["status"] == "clean"


def test_values_can_be_compared_while_the_compiler_builds_a_backward():
    """It does that within the first pass, in a state in which no kernel gets real data."""

    def with_fake_tensors(graph, inputs):
        FakeTensorProp(graph, detect_fake_mode(inputs)).propagate_dont_convert_inputs(*inputs)
        return make_boxed_func(graph)

    torch.compiler.reset()
    wave = torch.compile(
        lambda x: x.sin().sin(), backend=aot_autograd(fw_compiler=with_fake_tensors)
    )
    with gradwatch.watch(deep=True) as watcher:
        wave(torch.randn(3, requires_grad=True).exp()).sum().backward()
    assert watcher.report.status == "clean"


def test_a_stale_view_is_refused_on_the_devices_thread():
    """PyTorch then resets the view's hooks, through the mode and with no Python frame above."""
    finding = programs.check("""
        # expect: error
        layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
        loss = layer(x).sum()  # @saved
        with torch.no_grad():
            layer.weight.mul_(2)  # @write
        loss.backward()  # @backward
    """)
    assert "layer.weight" in finding["headline"]


PARALLEL = """
    net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(INPLACE), nn.Linear(4, 1))
    model = nn.DataParallel(net, device_ids=[0, torch.cuda.device_count() > 1])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):
        loss = model(torch.randn(6, 4)).sum()  # @saved
        STEP
        loss.backward()  # @backward
        optimizer.step()
""".replace("torch.cuda.device_count() > 1", str(int(torch.cuda.device_count() > 1)))


def test_data_parallel_is_clean_when_healthy():
    assert programs.run(PARALLEL.replace("INPLACE", "").replace("STEP", "")).findings == []


def test_a_data_parallel_worker_has_the_callers_line_and_the_modules_name():
    program = "    # expect: error" + PARALLEL.replace("INPLACE", "True").replace("STEP", "")
    finding = programs.check(program.replace("@saved", "@saved @write"), plain_too=False)
    assert finding["cause"] == "inplace_module"
    assert "`model.module.2`" in finding["headline"]


def test_a_step_before_the_backward_of_data_parallel():
    step = "if _: optimizer.step()  # @write"
    program = "    # expect: related" + PARALLEL.replace("INPLACE", "").replace("STEP", step)
    assert programs.check(program, plain_too=False)["cause"] == "weights_updated"


FLATTENED = """
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.RNN(3, 3)
        def forward(self, x):
            self.rnn.flatten_parameters()
            return self.rnn(x)[0].sum()  # @saved
    model, x = Tagger(), torch.randn(4, 2, 3, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    for _ in range(3):
        first, second = model(x), model(x)
        second.backward()
        EARLY
        first.backward()  # @backward
        optimizer.step()
"""


def test_flattening_weights_is_no_write():
    assert programs.run_unchanged(FLATTENED.replace("EARLY", "")).findings == []


def test_a_step_is_seen_after_the_weights_were_flattened():
    program = "    # expect: error" + FLATTENED.replace("EARLY", "optimizer.step()  # @write")
    finding = programs.check(program)
    assert finding["cause"] == "weights_updated"
    assert "model.rnn.weight" in finding["headline"]


def test_a_cuda_graph_is_left_alone_and_told_of():
    w, graph = torch.randn(3, requires_grad=True), torch.cuda.CUDAGraph()
    stream = (
        contextlib.nullcontext() if stand_in.IS_NEEDED else torch.cuda.stream(torch.cuda.Stream())
    )
    with gradwatch.watch(deep=True, nan=True, values=True) as watcher:
        with stream, refusing_to_wait():
            graph.capture_begin()
            w.exp().sum().backward()
            graph.capture_end()
        graph.replay()
    assert "CUDA graph" in watcher.report.headline
    assert any("replay changes tensors" in notice for notice in watcher.report.notices)


def test_watching_goes_on_after_a_capture():
    graph = torch.cuda.CUDAGraph()
    stream = (
        contextlib.nullcontext() if stand_in.IS_NEEDED else torch.cuda.stream(torch.cuda.Stream())
    )
    with gradwatch.watch() as watcher:
        with stream:
            graph.capture_begin()
            torch.ones(1)
            graph.capture_end()
        h = torch.randn(3, requires_grad=True).exp()
        h.data.mul_(2)
        h.sum().backward()
    assert watcher.report.status == "silent"
