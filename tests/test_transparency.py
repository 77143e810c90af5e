"""Watching changes nothing, and nothing unusual makes it raise or hang."""

import copy
import gc
import io
import pickle
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gradwatch
from programs import run_unchanged

pytestmark = pytest.mark.filterwarnings("ignore")


def leaf(*shape, **options):
    return torch.randn(*shape, **options, requires_grad=True)


def grad_of(loss, x):
    loss.sum().backward()
    return x.grad


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval()


def transformer_inference():
    model, x = encoder(), torch.randn(2, 5, 8)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    attention = model.layers[0].self_attn
    with torch.no_grad():
        return (
            model(x, src_key_padding_mask=padding),
            model.forward(x, src_key_padding_mask=padding),
            model.layers[0](x),
            attention(x, x, x, key_padding_mask=padding)[0],
        )


def frozen_transformer():
    padding = torch.tensor([[False, False, True]])
    return encoder().requires_grad_(False)(torch.randn(1, 3, 8), src_key_padding_mask=padding)


def needs_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no torch.jit.script")


def scripted_transformer():
    needs_torchscript()
    return torch.jit.script(encoder().layers[0])(torch.randn(2, 5, 8))


def profiled(x):
    with torch.autograd.profiler.record_function("block"):
        return x + 1


def scripted_profiler_block():
    needs_torchscript()
    return torch.jit.script(profiled)(torch.ones(1))


def traced():
    needs_torchscript()
    module = torch.jit.trace(nn.Sequential(nn.Linear(3, 3), nn.ReLU(True)), torch.randn(2, 3))
    return module.code, module(torch.ones(2, 3))


def exported():
    program = torch.export.export(nn.Sequential(nn.Linear(3, 3), nn.ReLU(True)), (leaf(2, 3),))
    return [str(node.target) for node in program.graph.nodes]


def fx_traced():
    return torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.ReLU(True))).code


def compiled_with_graph_break():
    graphs = []

    def backend(module, _):
        graphs.append(module.code)
        return module

    def step(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.mul_(2).cos()

    torch._dynamo.reset()
    fast, x = torch.compile(step, backend=backend), leaf(3)
    return [grad_of(fast(x), x).clone() for _ in range(3)], graphs


def compiled_training_step():
    net = nn.Linear(3, 1)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)

    def step(x):
        net(x).sum().backward()
        opt.step()

    torch._dynamo.reset()
    torch.compile(step, backend="aot_eager")(torch.randn(2, 3))
    return net.weight


def sparse():
    table, x = nn.Embedding(5, 3, sparse=True), leaf(3, 2)
    matrix = torch.eye(3).to_sparse().requires_grad_()
    csr = torch.eye(3).to_sparse_csr()
    loss = torch.sparse.mm(matrix, x).sum() + (csr @ x).sum() + table(torch.tensor([1])).sum()
    loss.backward()
    matrix.grad.mul_(2)
    torch.optim.SparseAdam(table.parameters()).step()
    return x.grad, matrix.grad.to_dense(), table.weight


def nested(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=layout)
    y = nn.Linear(3, 3)(x.requires_grad_()).relu_()
    (y.values() if layout is torch.jagged else y.to_padded_tensor(0)).sum().backward()
    return x.grad.unbind()


def meta():
    with torch.device("meta"):
        net, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(True)), leaf(2, 3)
    return grad_of(net(x), x).shape


def fake():
    with torch._subclasses.FakeTensorMode():
        x = leaf(2, 3)
        return grad_of(x.exp().clone().mul_(2), x).shape


def inference():
    with torch.inference_mode():
        x = nn.Linear(3, 3)(torch.randn(2, 3)).relu_()
        x[0] += 1
    return x + leaf(3)


def einsum_that_returns_a_view():
    x = leaf(2, 3)
    return grad_of(torch.einsum("ij->ji", [x]).exp(), x)


def complex_numbers():
    z = leaf(3, dtype=torch.cfloat)
    return grad_of((z.conj() * z.exp()).imag.clone().mul_(2), z)


def quantized_and_mkldnn():
    x = torch.randn(2, 2)
    return torch.quantize_per_tensor(
        x, 0.1, 0, torch.qint8
    ).relu_().int_repr(), x.to_mkldnn().relu_().to_dense()


def subclass():
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(3).as_subclass(Logged).requires_grad_()
    (x.exp() + 1).mul_(2).sum().backward()
    return list(calls)


def wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.ones(3), torch.zeros(3)).requires_grad_()
    return grad_of((x.exp() + 1).mul_(2), x).a


def transforms():
    def f(x):
        return (x.sin() * 2).add_(x).square().sum()

    x, func = torch.randn(3), torch.func
    net = nn.Linear(3, 1)
    per_row = func.grad(lambda p, row: func.functional_call(net, p, (row,)).sum())
    return (
        func.hessian(f)(x),
        func.vmap(func.grad(f))(torch.randn(2, 3)),
        func.jvp(f, (x,), (x,)),
        func.functionalize(f)(x),
        func.vmap(per_row, (None, 0))(dict(net.named_parameters()), torch.randn(2, 3))["weight"],
        torch.autograd.functional.hessian(f, x, vectorize=True),
    )


def gradient_check():
    return torch.autograd.gradgradcheck(torch.tanh, leaf(3, dtype=torch.double))


def gradient_edges():
    x = leaf(3)
    y = x.exp()
    edge = torch.autograd.graph.get_gradient_edge
    return torch.autograd.grad(edge(y.sin().sum()), [edge(y), edge(x)], torch.tensor(1.0))


def workers():
    # From Python 3.14 a worker is not forked, and asks for what a shell's reset has removed.
    vars(sys.modules["__main__"]).setdefault("__spec__", None)
    net = nn.Linear(3, 1)
    for (batch,) in DataLoader(TensorDataset(torch.randn(8, 3)), 2, True, num_workers=2):
        net(batch).sum().backward()
    return net.weight.grad


def anomaly_mode():
    x = leaf(3)
    with torch.autograd.detect_anomaly():
        return grad_of(x.exp(), x)


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(str(function))
        return function(*args, **(kwargs or {}))


def train_once():
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 1))
    net(torch.randn(2, 3)).sum().backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    return net[0].weight


def under(mode):
    with mode:
        train_once()
    return mode.calls


def default_device():
    torch.set_default_device("cpu")
    try:
        return train_once()
    finally:
        torch.set_default_device(None)


def saved_hooks():
    calls, x = [], leaf(3)
    pack, unpack = (
        (lambda t: calls.append("pack") or t.detach()),
        (lambda t: calls.append("unpack") or t),
    )
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = x.exp() * x
    return grad_of(y, x), calls


def checkpoints():
    runs, x = [], leaf(4)

    def block(x):
        runs.append(1)
        return checkpoint(F.dropout, x.sin(), use_reentrant=False).exp()

    y = checkpoint(block, x, use_reentrant=False) + checkpoint(block, x, use_reentrant=True)
    return grad_of(y, x), runs


def selective_checkpoint():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    x = leaf(3, 3)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    return grad_of(
        checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts), x
    )


def serialisation():
    net = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3))
    net(torch.randn(2, 3)).sum().backward()
    stream = io.BytesIO()
    torch.save(copy.deepcopy(net).state_dict(), stream)
    return (
        len(stream.getvalue()),
        len(pickle.dumps(net[1].weight.tolist())),
        sorted(vars(net[0].weight)),
    )


def swapped_and_resized():
    a, b = leaf(3), leaf(3)
    grad_of(a.sin(), a)
    torch.utils.swap_tensors(a, b)
    c = torch.ones(3)
    y = a * c
    c.data.add_(0)
    y.sum().backward()
    return a, c.resize_(100)[:3]


def stale_views_keep_their_order():
    x = leaf(4)
    y = x * 1
    parts = [y[:2], y[1:3], y[2:]]
    y.mul_(3)
    y[1] = 0
    return grad_of(sum(part.sin() for part in reversed(parts)), x)


def numpy_interplay():
    x = torch.from_numpy(np.arange(3.0)).requires_grad_()
    return (
        grad_of(np.float64(2) * x.exp(), x),
        np.asarray(x.detach()).tolist(),
        f"{x[0]:.2f}",
        repr(x * 1),
    )


SCENARIOS = {
    **{
        function.__name__: function
        for function in (
            *(transformer_inference, frozen_transformer, scripted_transformer, traced, exported),
            scripted_profiler_block,
            *(fx_traced, compiled_with_graph_break, compiled_training_step, sparse, meta, fake),
            *(inference, complex_numbers, quantized_and_mkldnn, subclass, wrapper_subclass),
            *(transforms, gradient_check, gradient_edges, workers, anomaly_mode, default_device),
            *(saved_hooks, checkpoints, selective_checkpoint, serialisation, swapped_and_resized),
            *(stale_views_keep_their_order, numpy_interplay, einsum_that_returns_a_view),
        )
    },
    "nested strided": lambda: nested(torch.strided),
    "nested jagged": lambda: nested(torch.jagged),
    "function mode": lambda: under(FunctionLog()),
    "dispatch mode": lambda: under(DispatchLog()),
}


def exactly(value):
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype, None if value.is_inference() else value._version
    return [exactly(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(scenario, context):
    torch.manual_seed(0)
    with context:
        result = scenario()
    return exactly(result), torch.get_rng_state().tolist()


@pytest.mark.parametrize("thorough", [False, True], ids=["default", "deep"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_watched_run_equals_plain_run(name, thorough):
    watcher = gradwatch.watch(deep=thorough, values=thorough)
    assert outcome(SCENARIOS[name], watcher) == outcome(SCENARIOS[name], nullcontext())
    assert watcher.report.alarms == []


@pytest.mark.parametrize("kind", [FunctionLog, DispatchLog])
def test_mode_entered_before_the_watch_sees_only_the_program(kind):
    train_once()  # its first run imports modules, which use torch
    with kind() as outer, gradwatch.watch():
        train_once()
    assert outer.calls == under(kind())


def lifetimes():
    """Which tensors are alive at each point, with no help from the cycle collector."""
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    opt = torch.optim.Adam(net.parameters())
    storages, alive = [], []

    def track(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def look():
        alive.append([storage() is not None for storage in storages])

    for retain in (False, True):
        hidden = track(net(track(torch.from_numpy(np.ones((2, 3), np.float32)))).sigmoid())
        loss = track(checkpoint(lambda h: track(h.exp()) * h, hidden, use_reentrant=False)).sum()
        track(track(hidden * 2).exp())
        del hidden
        look()
        loss.backward(retain_graph=retain)
        look()
        opt.step()
        track(net[0].weight.grad)
        opt.zero_grad()
        del loss
        look()
    spoiled = track(leaf(3).exp()).add_(1)
    with pytest.raises(RuntimeError):
        spoiled.sum().backward()
    track(net[0].weight)
    del spoiled, net, opt
    look()
    return alive


def test_no_tensor_lives_longer():
    lifetimes()
    gc.disable()
    try:
        plain = lifetimes()
        with gradwatch.watch() as watcher:
            watched = lifetimes()
    finally:
        gc.enable()
    assert watched == plain
    assert watcher.report.status == "error"


class ScaleKeptOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


@pytest.mark.parametrize("options", [{}, {"nan": True}, {"deep": True}])
def test_custom_node_that_was_looked_at_dies_with_its_graph(options):
    gc.disable()
    try:
        with gradwatch.watch(**options) as watcher:
            scale = torch.ones(3)
            storage = weakref.ref(scale.untyped_storage())
            loss = ScaleKeptOnContext.apply(leaf(3), scale).sum()
            scale.add_(1)
            loss.backward()
            del scale, loss
            assert storage() is None
    finally:
        gc.enable()
    assert watcher.report.status == "silent"


def test_parameter_and_variable_are_made_as_ever():
    outcome = run_unchanged("""
        import copy, inspect, pickle
        from torch.autograd import Variable
        class Tagged(nn.Parameter):
            def __new__(cls, values, tag=None):
                return super().__new__(cls, values, requires_grad=False)
        computed = torch.ones(2, requires_grad=True).exp()
        weight, tagged, empty = nn.Parameter(computed), Tagged(computed, tag="a"), nn.Parameter()
        print(inspect.signature(nn.Parameter), type(tagged), Variable(), Variable(computed))
        print(copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)))
        Variable(3)
        """)
    assert "has to be a tensor" in str(outcome.error)


def installed_state():
    from torch.optim import optimizer

    return (
        torch._C._len_torch_function_stack(),
        torch.autograd._engine_run_backward,
        dict(vars(torch.autograd.function._SingleLevelFunction)),
        dict(vars(torch.Tensor)),
        vars(torch._C.ScriptFunction)["__call__"],
        nn.MultiheadAttention.forward,
        [dict(vars(kind)) for kind in (nn.Parameter, type(torch.autograd.Variable))],
        dict(vars(threading.Thread)),
        dict(vars(torch.autograd.profiler.record_function)),
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        sys.gettrace(),
    )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind(error):
    def interrupt(grad):
        raise error

    with gradwatch.watch():  # the first watch imports the compiler, which patches torch itself
        pass
    before = installed_state()
    with pytest.raises(error), gradwatch.watch():
        y = leaf(3, dtype=torch.double) * torch.from_numpy(np.ones(3))
        y.register_hook(interrupt)
        y.sum().backward()
    assert installed_state() == before


def test_thread_that_outlives_the_watch_loses_the_mode():
    def modes_after_a_call():
        torch.ones(1).sum()
        return torch._C._len_torch_function_stack()

    with ThreadPoolExecutor(1) as pool:
        with gradwatch.watch():
            assert pool.submit(modes_after_a_call).result() == 1
        assert pool.submit(modes_after_a_call).result() == 0


def test_threads_train_side_by_side():
    def train(_):
        net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 1))
        opt = torch.optim.Adam(net.parameters())
        for _ in range(30):
            net(torch.ones(2, 3)).sum().backward()
            opt.step()

    with gradwatch.watch() as watcher, ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    assert (watcher.report.status, watcher.report.findings) == ("clean", [])


def test_nested_watches_each_report_their_own_block():
    def spoil():
        with pytest.raises(RuntimeError):
            leaf(3).exp().add_(1).sum().backward()

    with gradwatch.watch() as outer:
        with gradwatch.watch() as healthy:
            train_once()
        with gradwatch.watch() as broken:
            spoil()
        spoil()
    assert [[f.count for f in w.report.findings] for w in (healthy, broken, outer)] == [
        [],
        [1],
        [2],
    ]


@pytest.mark.parametrize(
    "fail",
    [
        lambda: leaf(3).exp().add_(1).sum().backward(),
        lambda: F.relu(leaf(3), inplace=True),
        lambda: nn.Linear(3, 3)(torch.ones(4)),
    ],
)
def test_traceback_is_that_of_a_plain_run(fail):
    def frames(context):
        with pytest.raises(RuntimeError) as caught, context:
            fail()
        return [(f.filename, f.lineno) for f in traceback.extract_tb(caught.value.__traceback__)]

    assert frames(gradwatch.watch()) == frames(nullcontext())


def test_warnings_point_at_the_users_lines():
    def places(context):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            with context:
                for _ in range(2):
                    F.mse_loss(torch.ones(2, 1), torch.ones(2))
                    F.mse_loss(torch.ones(2, 1), torch.ones(2))
                    torch.ones(1).std()
        return [(warning.filename, warning.lineno) for warning in caught]

    plain = places(nullcontext())
    assert len(plain) == 3
    assert places(gradwatch.watch()) == plain


def warned(action, context):
    with warnings.catch_warnings(record=True) as caught, context:
        warnings.simplefilter("always")
        action()
    return [(warning.filename, warning.lineno) for warning in caught]


def backward_hook_warns():
    layer = nn.Linear(2, 2)
    layer.register_full_backward_hook(lambda *_: None)
    layer(torch.ones(1, 2)).sum().backward()


def hook_warns_at_each_level():
    def warn(_):
        for level in range(1, 6):
            warnings.warn("", stacklevel=level)

    result = leaf(1) * 1
    result.register_hook(warn)
    result.backward()


@pytest.mark.parametrize(
    "action", [backward_hook_warns, hook_warns_at_each_level, lambda: (leaf(1) * 1).grad]
)
def test_warnings_in_backward_and_in_attributes_point_where_they_would(action):
    assert warned(action, gradwatch.watch()) == warned(action, nullcontext())


@pytest.mark.parametrize(("elsewhere", "here"), [("error", "ignore"), ("ignore", "error")])
def test_warning_filters_see_the_users_module(elsewhere, here):
    with gradwatch.watch(), warnings.catch_warnings():
        warnings.simplefilter(elsewhere)
        warnings.filterwarnings(here, module=__name__)
        with pytest.raises(UserWarning) if here == "error" else nullcontext():
            torch.ones(1).std()


def test_warning_filters_are_as_before():
    before = warnings.filters[:]
    with gradwatch.watch():
        train_once()
    assert warnings.filters == before


def test_anomaly_mode_keeps_the_stack_of_a_plain_run():
    def stack(context):
        with context, torch.autograd.detect_anomaly():
            return F.relu(leaf(1)).grad_fn.metadata["traceback_"]

    watched, plain = map(stack, (gradwatch.watch(), nullcontext()))
    assert watched == plain


def test_another_patchs_default_is_kept(monkeypatch):
    stock = torch.optim.Optimizer.zero_grad
    monkeypatch.setattr(
        torch.optim.Optimizer, "zero_grad", lambda self, set_to_none=False: stock(self, set_to_none)
    )
    weight = leaf(1)
    with gradwatch.watch():
        weight.sum().backward()
        torch.optim.SGD([weight], 0.1).zero_grad()
    assert weight.grad.tolist() == [0]


def test_own_fault_costs_no_run_and_is_never_called_clean(monkeypatch):
    from gradwatch.record.torch import nodes

    expected = outcome(train_once, nullcontext())
    monkeypatch.delenv("GRADWATCH_STRICT")
    monkeypatch.setattr(nodes, "saved_objects", lambda node: 1 / 0)
    watcher = gradwatch.watch()
    assert outcome(train_once, watcher) == expected
    assert watcher.report.status == "incomplete"
    assert sum("ZeroDivisionError" in notice for notice in watcher.report.notices) == 1


@pytest.mark.parametrize("view", ["x.chunk(2)[0]", "x[:2]"])
@pytest.mark.parametrize("read", ["left.detach()", "left.data", "left > 0", "left.tolist()"])
def test_reading_a_view_of_a_written_tensor_neither_raises_nor_rebuilds_its_node(view, read):
    outcome = run_unchanged(f"""
        x = torch.ones(4, requires_grad=True) * 1
        left = {view}
        x.mul_(2)
        before = torch._C._autograd._get_sequence_nr()
        {read}
        print(torch._C._autograd._get_sequence_nr() - before)
    """)
    assert (outcome.error, outcome.printed.split()[0]) == (None, "0")


def test_python_functions_reach_subclasses_and_other_operands_as_they_would():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append((function.__name__, types))
            return super().__torch_function__(function, types, args, kwargs)

    class Exponent:
        def __rpow__(self, base):
            return "reflected"

    def program():
        seen.clear()
        result = F.softmax(F.relu(torch.ones(2).as_subclass(Logged)), 0).split(1)
        return seen.copy(), type(result[0]), torch.ones(1) ** Exponent()

    seen, dispatcher = [], F.handle_torch_function
    plain = program()
    with gradwatch.watch():
        watched = program()
    assert (watched, F.handle_torch_function) == (plain, dispatcher)
