"""Wrong gradients that PyTorch lets through, and their harmless look-alikes."""

import sys

import pytest
import torch

from programs import check, gradients, parse, run

WRONG = {
    "data_write to what a node with no Python class saved": """
        w, x = torch.randn(3, requires_grad=True), torch.randn(3)
        (y,) = torch._foreach_mul([w], [x])  # @saved
        x.data.add_(1)  # @write
        y.sum().backward()  # @backward
    """,
    "kept_on_ctx and then turned in place": """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values, scale):
                ctx.scale = scale
                return values * scale
            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.scale, None
        x, scale = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2)
        y = Scale.apply(x, scale)  # @saved
        scale.t_()  # @write
        y.sum().backward()  # @backward
    """,
    "shared_memory that a custom backward uses as scratch": """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                ctx.save_for_backward(values)
                return values * values
            @staticmethod
            def backward(ctx, grad):
                factor, scratch = 2 * grad.numpy(), ctx.saved_tensors[0].detach().numpy()
                scratch *= factor
                return torch.from_numpy(scratch)
        x = torch.randn(3, requires_grad=True)
        y = Square.apply(x.exp())  # @saved
        y.sum().backward()  # @backward
    """,
    "data_write": """
        w, x = torch.randn(3, requires_grad=True), torch.randn(3)
        alias = x.data
        y = w * x  # @saved
        alias[1] = 7  # @write
        y.sum().backward()  # @backward
    """,
    **{
        f"shared_memory moves the input of {op} to where the slope is flat": f"""
        h = torch.full((2,), {start}, requires_grad=True) * 1
        y = {op}  # @saved
        picture = h.detach().numpy()
        picture *= 255  # @write
        y.sum().backward()  # @backward
        """
        for op, start in [("h.clamp(0, 1)", 0.5), ("F.relu6(h)", 3.0), ("h.clamp(20, 21)", 20.5)]
    },
    "shared_memory turns a dead ReLU's result into NaN": """
        y = (torch.rand(3, requires_grad=True) - 9).relu()  # @saved
        heat = y.detach().numpy()
        heat /= heat.max()  # @write
        y.sum().backward()  # @backward
    """,
    "data_write to the signs of a ReLU's result": """
        y = torch.tensor([1.0, -1.0], requires_grad=True).relu()  # @saved
        y.data.add_(1)  # @write
        y.sum().backward()  # @backward
    """,
    "kept_on_ctx as scratch by two backwards": """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, scale):
                ctx.scale = scale
                return x * scale
            @staticmethod
            def backward(ctx, grad):
                return ctx.scale.mul_(grad), None  # @write
        x, scale = torch.randn(2, requires_grad=True), torch.full((2,), 3.0)
        first = Scale.apply(x, scale)  # @saved
        (2 * (first + Scale.apply(x, scale))).sum().backward()  # @backward
    """,
    "data_write to a product, whose formula changes under a mode": """
        product = torch.rand(3, requires_grad=True).prod()  # @saved
        product.data.add_(1)  # @write
        product.backward()  # @backward
    """,
    "uncounted_write before the pullback of torch.func.vjp": """
        w = torch.randn(3)
        _, pull = torch.func.vjp(lambda x: (x * w).sin(), torch.ones(3))  # @saved
        w.mul_(2)  # @write
        pull(torch.ones(3))  # @backward
    """,
    "data_write by an old optimizer": """
        class Old(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.data.add_(p.grad, alpha=-0.1)  # @write
        w = torch.randn(3, requires_grad=True)
        loss = w.sin().sum()  # @saved
        loss.backward(retain_graph=True)
        Old([w], {}).step()
        loss.backward()  # @backward
    """,
    "data_write during backward": """
        x = torch.randn(3, requires_grad=True)
        y = x.exp()  # @saved
        z = y + 1
        def spoil(grad):
            y.data.zero_()  # @write
        z.register_hook(spoil)
        z.sum().backward()  # @backward
    """,
    "data_write to what an op on a view saved": """
        x, gate = torch.randn(4, requires_grad=True), torch.rand(2)
        y = x * 1
        y[:2].mul_(gate)  # @saved
        gate.data.zero_()  # @write
        y.sum().backward()  # @backward
    """,
    "data_rebound": """
        layer = nn.Conv1d(1, 1, 2)
        x = torch.randn(1, 1, 4, requires_grad=True)
        y = layer(x)  # @saved
        layer.weight.data = torch.ones(1, 1, 2)  # @write
        y.sum().backward()  # @backward
    """,
    "shared_memory in a method": """
        class World:
            state = np.ones(3, dtype=np.float32)
            def step(self):
                self.state *= 2  # @write
                return 0
        world, w = World(), torch.randn(3, requires_grad=True)
        y = w * torch.as_tensor(world.state)  # @saved
        reward = world.step()
        y.sum().backward()  # @backward
    """,
    "shared_memory exported after the save": """
        x = torch.randn(5, requires_grad=True)
        y = x.exp()  # @saved
        array = y.detach().numpy()
        array[:] = array[::-1].copy()  # @write
        y.sum().backward()  # @backward
    """,
    "shared_memory with gaps": """
        array, w = np.ones((3, 4)), torch.randn(3, requires_grad=True)
        y = w * torch.from_numpy(array)[:, 1]  # @saved
        array[:, 2] = 5
        array[1, 1] = 5  # @write
        y.sum().backward()  # @backward
    """,
    "hooks_skip_check": """
        x = torch.randn(3, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda p: p[0]):
            y = x.exp()  # @saved
        y += 1  # @write
        y.sum().backward()  # @backward
    """,
    "hooks_skip_check inside a checkpoint": """
        from torch.utils.checkpoint import checkpoint
        def block(x):
            y = x.exp()  # @saved
            y += 1  # @write
            return y.sin()
        x = torch.randn(3, requires_grad=True)
        checkpoint(block, x, use_reentrant=False).sum().backward()  # @backward
    """,
    **{
        f"checkpoint_recomputed {reentrant}": f"""
        from torch.utils.checkpoint import checkpoint
        shift = torch.zeros(3)
        def block(x):
            moved = x + shift  # @saved
            return moved.sin()
        x = torch.randn(3, requires_grad=True)
        y = checkpoint(block, x, use_reentrant={reentrant})
        shift += 1  # @write
        y.sum().backward()  # @backward
        """
        for reentrant in (True, False)
    },
    "kept_on_ctx": """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.kept = {"x": x}
                return x * x
            @staticmethod
            def backward(ctx, grad):
                return 2 * ctx.kept["x"] * grad
        h = torch.randn(3, requires_grad=True) * 1
        y = Square.apply(h)  # @saved
        h += 1  # @write
        y.sum().backward()  # @backward
    """,
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_gradient_is_found(name):
    program = parse(WRONG[name])
    program.expect = "silent"
    assert check(program)["cause"] == name.split()[0]


HARMLESS = {
    "the old update after backward": """
        w = torch.randn(3, requires_grad=True)
        for _ in range(3):
            w.sin().sum().backward()
            w.data -= 0.1 * w.grad
    """,
    "a write to a disjoint slice": """
        x = torch.randn(6, requires_grad=True)
        h = x * 1
        y = h[::2].sin()
        h.data[1::2] = 0
        y.sum().backward()
    """,
    "two training-mode BatchNorm calls": """
        norm, x = nn.BatchNorm1d(3), torch.randn(4, 3, requires_grad=True)
        (norm(x).sin() + norm(2 * x).cos()).sum().backward()
    """,
    "a write that changes nothing": """
        w = torch.rand(3, requires_grad=True)
        y = w.sin()
        w.data.clamp_(-5, 5)
        y.sum().backward()
    """,
    "a write that is undone": """
        w = torch.rand(3, requires_grad=True)
        y, old = w.sin(), w.data.clone()
        w.data.add_(1)
        w.data.copy_(old)
        y.sum().backward()
    """,
    "rebinding to equal values": """
        layer, x = nn.Conv2d(2, 2, 2), torch.randn(1, 2, 3, 3, requires_grad=True)
        y = layer(x)
        layer.to("cpu")
        layer.weight.data = layer.weight.data.clone(memory_format=torch.channels_last)
        y.sum().backward()
    """,
    "a tensor that is saved for its shape alone": """
        x = torch.randn(1, 1, 4, 4, requires_grad=True)
        h = x * 1
        y = F.avg_pool2d(h, 2)
        h.data.zero_()
        y.sum().backward()
    """,
    "a ReLU's result that keeps its signs": """
        y = torch.randn(4, 6, requires_grad=True).relu()
        heat = y.detach().numpy()
        heat /= heat.max()
        y.data.mul_(3)
        y.sum().backward()
    """,
    "a memory bank that a custom backward reads and then updates": """
        class Bank(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, bank):
                ctx.bank = bank
                return x @ bank
            @staticmethod
            def backward(ctx, grad):
                result = grad @ ctx.bank.t()
                for row in range(2):
                    ctx.bank[row] = 0.5 * ctx.bank[row]
                return result, None
        x, bank = torch.randn(2, requires_grad=True), torch.randn(2, 3)
        for _ in range(2):
            Bank.apply(x, bank).sum().backward()
    """,
    "a count that two custom backwards add to": """
        class Count(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.total = total
                return x * 1
            @staticmethod
            def backward(ctx, grad):
                ctx.total.add_(grad.sum())
                return grad
        total, x = torch.zeros(1), torch.randn(2, requires_grad=True)
        Count.apply(Count.apply(x)).sum().backward()
    """,
    "a first layer's weight": """
        layer = nn.Conv1d(1, 1, 2)
        y = layer(torch.randn(1, 1, 4))
        layer.weight.data.zero_()
        y.sum().backward()
    """,
    "a weight that this pass does not use": """
        a, b = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        y = a * b
        a.data.zero_()
        y.sum().backward(inputs=[a])
    """,
    "a branch that backward never walks": """
        w = torch.randn(3, requires_grad=True)
        unused = w.exp()
        unused.data.zero_()
        w.sum().backward()
    """,
    "an array that is refilled after backward": """
        array, w = np.ones(3), torch.randn(3, requires_grad=True)
        for _ in range(3):
            loss = (w * torch.from_numpy(array)).sum()
            loss.backward()
            array += 1
    """,
    "hooks that copy": """
        x = torch.randn(3, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            y = x.exp()
        y += 1
        y.sum().backward()
    """,
    "a fused step in each parameter's hook": """
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        opts = {p: torch.optim.Adam([p], fused=True) for p in net.parameters()}
        for p in opts:
            p.register_post_accumulate_grad_hook(lambda p: opts[p].step())
        net(torch.randn(2, 3)).sum().backward()
    """,
    "tensors that a custom backward keeps, but does not read": """
        class Pass(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.kept = {"x": x}
                ctx.save_for_backward(w)
                return x + 0
            @staticmethod
            def backward(ctx, grad):
                return grad.expand_as(ctx.kept["x"]) + torch.zeros_like(ctx.kept["x"])
        w, h = torch.ones(3), torch.randn(3, requires_grad=True) * 1
        y = Pass.apply(h)
        h += 1
        w.data.zero_()
        y.sum().backward()
    """,
    **{
        f"checkpointed BatchNorm, {reentrant}": f"""
        from torch.utils.checkpoint import checkpoint
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(True), nn.Dropout())
        opt, x = torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(4, 3, requires_grad=True)
        for _ in range(2):
            parts = [checkpoint(net, x * k, use_reentrant={reentrant}) for k in (1, 2)]
            sum(parts).sum().backward()
            opt.step()
        """
        for reentrant in (True, False)
    },
    **{
        f"a checkpoint rereads a tensor that no gradient depends on, {reentrant}": f"""
        from torch.utils.checkpoint import checkpoint
        shift, x = torch.zeros(3), torch.randn(3, requires_grad=True)
        y = checkpoint(lambda x: x.sin() + shift, x, use_reentrant={reentrant})
        shift += 1
        y.sum().backward()
        """
        for reentrant in (True, False)
    },
}


@pytest.mark.parametrize("options", ["", "--deep"])
@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_write_raises_no_alarm(name, options):
    program = parse(HARMLESS[name])
    program.expect = "clean"
    check(program, options)


OUTSIDE_KERNEL = """
    # expect: silent
    import ctypes
    x = torch.randn(4, requires_grad=True)
    y = x.exp()  # @saved
    ctypes.memset(y.data_ptr(), 0, 8)  # @write
    y.sum().backward()  # @backward
"""


def test_only_deep_finds_a_write_by_an_outside_kernel():
    assert run(OUTSIDE_KERNEL).alarms == []
    check(OUTSIDE_KERNEL, "--deep")


def test_numpy_write_gets_a_window_while_a_debugger_traces():
    program = parse("""
        # expect: silent
        world, w, loss = np.ones(3), torch.randn(3, requires_grad=True), 0
        for _ in range(3):
            loss = loss + w @ torch.from_numpy(world).float().double().float()
            loss = loss + (w * torch.from_numpy(world)).sum()  # @saved
            world += 1  # @write
        loss.backward()  # @backward
    """)

    def debugger(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        check(program, window=True)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def test_bug_that_repeats_each_step_is_one_finding_with_a_count():
    outcome = run("""
        w = torch.randn(3, requires_grad=True)
        for _ in range(50):
            y = w.sigmoid()
            y.data.round_()
            y.sum().backward()
    """)
    assert [(finding["kind"], finding["count"]) for finding in outcome.findings] == [("silent", 50)]


def test_numpy_bug_stays_one_finding_once_line_tracing_has_ended():
    outcome = run("""
        w, array = torch.randn(20_000, requires_grad=True), np.ones(20_000, dtype=np.float32)
        for _ in range(800):
            y = w @ torch.from_numpy(array)
            array += 1
            y.backward()
    """)
    (finding,) = outcome.findings
    assert (finding["count"], finding["writes"][0]["site"]["line"]) == (800, 5)


def test_weights_in_one_storage_are_told_apart():
    outcome = run("""
        from torch.nn.utils import vector_to_parameters
        norm = nn.LayerNorm(3)
        y = norm(torch.randn(2, 3, requires_grad=True))
        vector_to_parameters(torch.randn(6), norm.parameters())
        y.sum().backward()
    """)
    (finding,) = outcome.alarms
    assert ("`norm.weight`" in finding["headline"], finding["count"]) == (True, 1)


def test_history_shows_no_bump_for_a_write_through_data():
    (report,) = run(WRONG["data_write"]).reports
    (write,) = report["writes"]
    assert (write["before"], write["after"], report["tensors"][write["tensor"]]["version"]) == (
        0,
        0,
        0,
    )


def test_the_gradient_that_is_called_wrong_is_wrong():
    program = parse(WRONG["data_write"])
    found = gradients(run(program))["w"]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        right = gradients(run(program, watched=False))["w"]
    assert not torch.equal(found, right)


@pytest.mark.parametrize(
    ("line", "marked"),
    [
        ("n = 0; x.data[0] = 5; n += 1", "x.data[0] = 5"),
        ("n = 0; array[0] = 5; n += 1", "n = 0; array[0] = 5; n += 1"),
    ],
)
def test_of_several_statements_on_a_line_no_innocent_one_is_marked_alone(line, marked):
    outcome = run(f"""
        array = np.ones(2, dtype=np.float32)
        x = torch.from_numpy(array)
        y = (x * torch.ones(2, requires_grad=True)).sum()
        {line}
        y.backward()
    """)
    site = outcome.alarms[0]["writes"][0]["site"]
    assert site["code"][slice(*site["span"])] == marked
    assert f"`{marked}`" in outcome.alarms[0]["headline"]


@pytest.mark.usefixtures("lazily")
def test_a_second_derivative_through_a_write_to_a_view_is_all_watched():
    (report,) = run("""
        w = torch.rand(2, 3, requires_grad=True)
        s = w * 1
        s[1].sigmoid_()
        (g,) = torch.autograd.grad(s.sum(), w, create_graph=True)
        y = g.exp()
        y.data.mul_(2)
        y.sum().backward()
    """).reports
    assert report["status"] == "silent"
    assert not report.get("notices")


def test_the_nodes_that_a_pass_builds_above_a_custom_backward_count_as_watched():
    source = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.save_for_backward(h)
                return h * h
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.saved_tensors[0]
        x = torch.randn(4, requires_grad=True)
        for _ in range(2):
            (g,) = torch.autograd.grad(Square.apply(x * 2).square().sum(), x, create_graph=True)
            g.square().sum().backward()
    """
    assert run(source, "--deep").reports[0]["status"] == "clean"
