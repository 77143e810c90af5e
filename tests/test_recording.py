"""One lazy path: what it finds, what it leaves undone, and what it keeps once it has stopped."""

import gc
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.record.calls import stacks
from gradwatch.record.saves import graph, live
from gradwatch.record.silent import fingerprints
from gradwatch.record.torch import nodes, ops, tensors
from gradwatch.record.torch.ops import Kind
from programs import check, parse, run
from test_errors import PROGRAMS, RELATED
from test_silent import HARMLESS, WRONG

KINDS = {"error": PROGRAMS, "related": RELATED, "silent": WRONG, "clean": HARMLESS}
SLOW = ("compiled", "many steps")


def watched(body, **options):
    with suppress(RuntimeError), gradwatch.watch(**options) as watcher:
        body()
    return watcher.report


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a[1:]) or original(*a, **k))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_the_log_alone_is_enough(kind, lazily):
    for name, source in KINDS[kind].items():
        if not any(word in name for word in SLOW):
            program = parse(source)
            program.expect = kind
            try:
                check(program, plain_too=False)
            except AssertionError as error:
                error.add_note(name)
                raise


def gan():
    maker = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 3))
    judge = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.2, True))
    maker_opt, judge_opt = (torch.optim.SGD(net.parameters(), 0.01) for net in (maker, judge))

    def step():
        fake = maker(torch.randn(4, 2))
        (judge(fake.detach()).mean() - judge(torch.randn(4, 3)).mean()).backward()
        judge_opt.step()
        judge(fake).mean().backward()
        maker_opt.step()

    return step


def rnn():
    cell = nn.GRUCell(2, 3)

    def step():
        outputs, state = torch.zeros(4, 1, 3), torch.zeros(1, 3)
        for at, row in enumerate(torch.randn(4, 1, 2)):
            outputs[at] = state = cell(row, state)
        loss = outputs.sum()
        loss.backward()
        for weight in cell.parameters():
            weight.data.sub_(weight.grad, alpha=0.01)

    return step


@pytest.mark.skipif(not tensors.COUNTS_HOLDERS, reason="nothing proves that a write is harmless")
@pytest.mark.parametrize("loop", [gan, rnn])
def test_a_healthy_loop_builds_no_record(loop, lazily, monkeypatch):
    step, built = loop(), calls_of(monkeypatch, graph, "_describe")
    with gradwatch.watch() as watcher:
        for _ in range(3):
            step()
    assert (watcher.report.status, built) == ("clean", [])


def test_write_with_no_in_place_name_through_data(lazily):
    check("""
        # expect: silent
        table, x = torch.ones(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)
        loss = (table * x).sum()  # @saved
        F.embedding(torch.arange(3), table.data, max_norm=0.1)  # @write
        loss.backward()  # @backward
    """)


def test_a_function_whose_kernel_writes_unseen_keeps_its_line(lazily):
    check("""
        # expect: error
        # node: RectifyBackward
        class Rectify(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                ctx.mark_dirty(values)
                ctx.save_for_backward(values)
                return values
            @staticmethod
            def backward(ctx, upstream):
                return upstream * ctx.saved_tensors[0]
        hidden = Rectify.apply(nn.Linear(4, 4)(torch.randn(3, 4)))  # @saved
        hidden += 1  # @write
        hidden.sum().backward()  # @backward
    """)


def test_write_to_a_graph_that_outlived_another_pass(lazily):
    check("""
        # expect: silent
        w, v = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
        side = (w * 2).sin().sum() + w.cos().sum()  # @saved
        v.exp().sum().backward()
        w.data.mul_(2)  # @write
        side.backward()  # @backward
    """)


@pytest.mark.parametrize("export", ["np.from_dlpack(scale)", "scale.numpy()", "np.asarray(scale)"])
def test_memory_that_was_exported_before_the_save(export, lazily):
    if "dlpack" in export and not np.from_dlpack(torch.ones(1)).flags.writeable:
        pytest.skip("this PyTorch exports read-only memory")
    check(f"""
        # expect: silent
        scale = torch.ones(1)
        array = {export}
        y = torch.ones(1, requires_grad=True) * scale  # @saved
        array[:] = 3  # @write
        y.sum().backward()  # @backward
    """)


@pytest.mark.parametrize("foreach", [False, True])
def test_step_changes_weights_that_share_a_storage(foreach):
    outcome = run(f"""
        first, second, third = map(nn.Parameter, torch.randn(3, 4))
        opt = torch.optim.SGD([first, second, third], lr=0.1, foreach={foreach})
        loss = (first * 2 + second.square() + third * 2).sum()
        loss.backward(retain_graph=True)
        opt.step()
        loss.backward()
    """)
    (alarm,) = outcome.alarms
    assert (alarm["kind"], alarm["places"][1]["title"].lower()) == ("error", "overwritten")


@pytest.mark.parametrize(("write", "kinds"), [("pass", []), ("slope.data.add_(1)", ["silent"])])
def test_nan_in_the_gradient_neither_raises_an_alarm_nor_hides_one(write, kinds):
    outcome = run(f"""
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        x = torch.randn(5, 3, requires_grad=True)
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        loss = float("nan") * slope.pow(2).sum() + net(torch.randn(5, 3)).sum()
        {write}
        loss.backward()
    """)
    assert [alarm["kind"] for alarm in outcome.alarms] == kinds


def ragged(layout):
    return torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)], layout=layout)


def two_tensors():
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.ones(2), torch.ones(2))


LAYOUTS = {
    "jagged": lambda: ragged(torch.jagged),
    "nested": lambda: ragged(torch.strided),
    "mkldnn": lambda: torch.ones(2, 2).to_mkldnn(),
    "coo": lambda: torch.eye(2).to_sparse(),
    "csr": lambda: torch.eye(2).to_sparse_csr(),
    "meta": lambda: torch.ones(2, device="meta"),
    "wrapper subclass": two_tensors,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gets_the_true_write(layout):
    def spoil():
        result = LAYOUTS[layout]().requires_grad_().relu()
        grad = result.detach().clone()
        result.mul_(3)
        result.backward(grad)

    with pytest.raises(RuntimeError):
        spoil()
    report = watched(spoil)
    if layout in ("jagged", "nested") and not nodes.PEEKS_AT_SAVED:
        assert (report.status, report.alarms) == ("incomplete", [])
        return
    assert report.status == "error"
    assert report.alarms[0].writes[0].site.code.strip() == "result.mul_(3)"


def test_refused_write_to_a_row_whose_base_was_written():
    check("""
        # expect: related
        base = torch.ones(2, 2, requires_grad=True).clone()
        row, _ = base.unbind()
        base.mul_(2)
        row.add_(1)
    """)


def test_a_table_that_gather_saves_for_its_shape_is_not_hashed(monkeypatch):
    hashed = calls_of(monkeypatch, fingerprints, "take")
    table = torch.from_numpy(np.ones((100, 4), "f")).requires_grad_()
    index = torch.from_numpy(np.zeros((2, 4), np.int64))
    assert watched(lambda: table.gather(0, index).sum().backward()).status == "clean"
    assert [tuple(region.shape) for region, *_ in hashed] == [(2, 4)]


def test_many_writes_beside_many_saves_take_linear_work_and_the_guilty_one_is_named(monkeypatch):
    compared = calls_of(monkeypatch, live.LiveSave, "overlaps")
    check(
        """
        # expect: silent
        w, rows, total = torch.ones(2, requires_grad=True), torch.ones(101, 2), 0
        for at in range(100):
            total = total + (w * rows[at]).sum()  # @saved
            rows.data[at + 1] = at
        rows.data[3] = 7  # @write
        total.backward()  # @backward
        """,
        plain_too=False,
    )
    assert len(compared) < 100 * 30


def test_a_deep_stack_is_walked_once_and_kept_true():
    def descend(depth):
        if depth:
            return descend(depth - 1)
        first = stacks.capture("op")
        second = stacks.capture("op")
        return first.frames, second.frames

    first, second = descend(40)
    assert first[0] != second[0]
    assert second[1:42] == first[1:42]
    assert second[30] is first[30]


def test_the_report_is_the_same_once_the_model_has_been_freed():
    def spoil(keep):
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        keep.append(net)
        loss = net(torch.ones(2, 3)).sum()
        loss.backward(retain_graph=True)
        opt.step()
        loss.backward()

    reports = []
    for frees in (False, True):
        kept = []
        with suppress(RuntimeError), gradwatch.watch() as watcher:
            spoil(kept)
        if frees:
            kept.clear()
            gc.collect()
        reports.append(watcher.report.to_dict())
    assert reports[0] == reports[1]


def test_a_later_watch_does_not_change_an_earlier_report():
    def forward():
        with gradwatch.watch() as watcher:
            result = torch.ones(3, requires_grad=True).exp()
        return watcher, result

    (untouched, _), (watcher, result) = (forward() for _ in range(2))
    expected = untouched.report.to_dict()
    with gradwatch.watch() as later:
        result += 1
    assert watcher.report.to_dict() == expected
    assert [finding.kind for finding in later.report.findings] == ["latent"]


def test_a_checkpoints_reads_end_with_its_backward():
    net, rows = nn.Linear(3, 3), torch.ones(2, 3, requires_grad=True)
    with gradwatch.watch():
        before = len(live.by_save)
        loss = checkpoint(net, rows, use_reentrant=False).sum()
        assert len(live.by_save) > before
        loss.backward()
        assert len(live.by_save) <= before


def test_the_stack_of_a_backward_has_no_frame_that_a_plain_run_lacks():
    def fail():
        result = torch.ones(1, requires_grad=True).exp()
        with pytest.raises(RuntimeError) as raised:
            result.add_(1).backward()
        return [entry.lineno + 1 for entry in raised.traceback]

    plain = fail()
    with gradwatch.watch() as watcher:
        fail()
    report = watcher.report.to_dict()
    stack = report["stacks"][report["findings"][0]["places"][-1]["stack"]]
    assert [report["sites"][index]["line"] for index in stack[-3:]] == plain[:3]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (torch.add, Kind.PLAIN),
        (torch.Tensor.mul, Kind.PLAIN),
        (nn.functional.relu, Kind.PLAIN),
        (torch.Tensor.mul_, Kind.IN_PLACE),
        (nn.functional.batch_norm, Kind.NORM),
        (torch._C._nn.rrelu_with_noise, Kind.UNDECLARED),
        (torch.ops.aten.mul.Tensor, Kind.UNDECLARED),
        (lambda tensor: tensor, Kind.UNDECLARED),
    ],
)
def test_only_what_pytorch_declares_is_trusted_not_to_write(function, kind):
    if function is torch._C._nn.rrelu_with_noise and torch.__version__ < "2.6":
        pytest.skip("its schema does not yet say that it fills its noise")
    assert ops.classify(function).kind is kind


def test_a_function_that_is_made_anew_for_each_call_is_not_remembered():
    def made():
        return None

    ops.classify(made)
    ops.classify(torch.sub)
    assert (made in ops.classified, torch.sub in ops.classified) == (False, True)
