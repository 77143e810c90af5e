"""Most steps of a loop are only logged. Whatever happens late in it must be seen just as well."""

import gc
import re

import pytest
import torch

import gradwatch
from gradwatch.trace import model
from processes import run_python
from programs import check, parse, run

LOOP = """
net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
opt = torch.optim.Adam(net.parameters(), fused={fused})
x, gain, table = torch.randn(2, 3), torch.ones(3), nn.Embedding(3, 3, max_norm=0.1)
array, state = np.ones(3, dtype=np.float32), torch.ones(2, 3)
norm = nn.BatchNorm1d(3)
def spoil(grad):
    gain.zero_(){in_hook}
for step in range({steps}):
    last = step == {steps} - 1
    opt.zero_grad()
{body}
    loss.backward()  # @backward
    opt.step(){in_step}
"""

STEADY = {"steps": 39, "fused": False, "in_hook": "", "in_step": ""}
LATE = {
    "error: a write": """
        y = net(x).sigmoid()  # @saved
        if last:
            y[0] = 0  # @write
        loss = y.sum()
    """,
    "error: a write after one that is harmless in every step": """
        y = net(x)
        y += 1
        y = y.relu_()  # @saved
        if last:
            y *= 2  # @write
        loss = y.sum()
    """,
    "silent: a write to what an in-place call saved": """
        y = net(x)
        flat = y.view(-1)
        y.mul_(gain)  # @saved
        if last:
            gain.data.add_(1)  # @write
        loss = y.sum()
    """,
    "error: a write to an activation that another op has taken": """
        y = net(x).relu() + 1
        side = y.sin() if last else 0  # @saved
        y += 1  # @write
        loss = (y + side).sum()
    """,
    "error: a write to one of several results": """
        top, where = net(x).max(1)  # @saved
        left, right = net(x).chunk(2)
        if last:
            where.zero_()  # @write
        loss = (top.sum() + left * right).sum()
    """,
    "silent: .data of an activation that was written harmlessly": """
        y = net(x).tanh_()  # @saved
        if last:
            y.data.mul_(2)  # @write
        loss = y.sum()
    """,
    "error: the second of two networks": """
        norm(x).square().sum().backward()
        loss = net(x).square().sum()  # @saved
        if last:
            net[2].weight.detach().mul_(2)  # @write
    """,
    "related: a graph that another line's backward freed": """
        y = net(x).exp()  # @write
        y.sum().backward()
        loss = y.mean() if last else net(x).sum()
    """,
    "error: a write through a view": """
        y = net(x).exp()  # @saved
        part = y.t()[0]
        if last:
            part *= 2  # @write
        loss = y.sum()
    """,
    "error: a write that its name does not announce": """
        loss = (net(x) @ table.weight).sum()  # @saved
        if last:
            table(torch.tensor([0]))  # @write
    """,
    "error: a write in a hook": """
        y = net(x) * gain  # @saved
        loss = (y + 1).sum()
        if last:
            loss.register_hook(spoil)
    """,
    "error: set_": """
        loss = (net(x) * gain).sum()  # @saved
        if last:
            gain.set_(torch.zeros(3))  # @write
    """,
    "silent: .data": """
        loss = (net(x) * gain).sum()  # @saved
        if last:
            gain.data.mul_(2)  # @write
    """,
    "silent: NumPy": """
        scale = torch.from_numpy(array) if last else gain
        loss = (net(x) * scale).sum()  # @saved
        if last:
            array *= 2  # @write
    """,
    "silent: statistics that moved harmlessly until then": """
        norm.train(not last)
        loss = norm(net(x)).square().sum()  # @saved
        if last:
            norm.train()(x)  # @write
    """,
    "clean: a norm layer that is called twice": """
        loss = norm(net(x)).square().sum()
        if last:
            loss = loss + norm(net(2 * x)).sum()
    """,
    "error: a buffer that is refilled too early": """
        gain.fill_(step)
        loss = (net(x) * gain).sum()  # @saved
        for _ in range(last):
            gain.fill_(0)  # @write
    """,
    "silent: a graph from before the loop": """
        if step == 0:
            old = (table.weight * gain).sum()  # @saved
        loss = net(x).sum()
        if step == 30:
            gain.data.mul_(2)  # @write
        if last:
            loss = loss + old
    """,
    "silent: a NumPy index": """
        index = np.array([0, 1])
        loss = net(x)[index, 0].square().sum()  # @saved
        if last:
            index[:] = 1  # @write
    """,
    "silent: a fused step and a graph on the side": """
        loss = net(x).sum()
        if last:
            loss = side
        if step == 38:
            side = net(x).square().sum()  # @saved
    """,
    "related: a graph from the step before": """
        if last:
            state = y
        y = (net(x) + state).exp()  # @write
        loss = y.sum()
    """,
}


def loop(name, steps=40):
    body = "\n".join(line[4:] for line in LATE[name].strip("\n").rstrip().split("\n"))
    marks = {
        "in_hook": "  # @write" * ("hook" in name),
        "in_step": "  # @write" * ("fused" in name),
    }
    program = parse(LOOP.format(body=body, steps=steps, fused="fused" in name, **marks))
    program.expect = name.partition(":")[0]
    return program


@pytest.mark.parametrize("name", LATE)
def test_bug_in_the_last_step_is_exact(name):
    # Lines are traced only for the first passes in which a line saves NumPy's memory.
    check(loop(name), window="NumPy index" in name)


@pytest.mark.parametrize("name", [name for name in LATE if name.startswith("error")])
def test_late_bug_gets_the_diagnosis_of_an_early_one(name):
    def story(steps):
        finding = run(loop(name, steps)).findings[0]
        return [finding[key] for key in ("headline", "explanation", "alias_chain", "fixes")]

    assert story(40) == story(3)


@pytest.mark.parametrize("expect, target", [("silent", "stages.data"), ("error", "stages")])
@pytest.mark.parametrize(
    "use",
    [
        "y * stages",
        "y[:1] * stages[:1]",
        "y * first",
        "F.linear(y[None], stages)",
        "y.clone()[:1].mul_(first)",
        "torch.einsum('ij,kj->ik', y, stages)",
        "torch.utils.checkpoint.checkpoint(torch.mul, y, stages, use_reentrant=False)",
    ],
)
def test_scratch_memory_is_followed_from_its_first_write(use, expect, target):
    """As in an ODE solver, which fills in its stages through `.data` while it uses them."""
    body = f"""\
    y, stages = net(x), torch.zeros(2, 3)
    first = stages[0]
    stages.data[0] = 1
    loss = ({use}).sum()  # @saved
    if last:
        {target}[0] = 2  # @write"""
    program = parse(LOOP.format(body=body, **STEADY))
    program.expect = expect
    check(program)


@pytest.mark.parametrize("expect, form", [("silent", "{}.data"), ("error", "{}.detach()")])
@pytest.mark.parametrize("saved, target", [("given", "y"), ("result", "z"), ("gain", "gain")])
def test_what_a_custom_function_saves_is_followed_in_a_late_step(saved, target, expect, form):
    function = f"""
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, given):
        result = given * 2
        ctx.save_for_backward({saved})
        return result
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]"""
    body = f"""\
    y = net(x)
    z = Scaled.apply(y)  # @saved
    loss = z.sum()
    if last:
        {form.format(target)}.add_(1)  # @write"""
    program = parse(function + LOOP.format(body=body, **STEADY))
    program.expect = expect
    check(program)


def train(steps):
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(True), torch.nn.Linear(3, 1))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    with gradwatch.watch() as watcher:
        for _ in range(steps):
            opt.zero_grad()
            net(torch.ones(2, 3)).square().sum().backward()
            opt.step()
    return watcher


def test_counts_are_true():
    report = train(150).report.to_dict()
    assert [backward["count"] for backward in report["backwards"]] == [150]
    assert {operation["count"] for operation in report["operations"]} == {150}
    assert "150 backward passes" in report["summary"]
    assert int(re.search(r"pass (\d+) of 150", " ".join(report["notices"]))[1]) > 150 - 64


def test_a_finding_from_the_middle_of_a_loop_gives_no_wrong_total():
    weight = torch.ones(3, requires_grad=True)
    with gradwatch.watch() as watcher:
        for step in range(200):
            result = weight.exp()
            if step == 100:
                result.data.mul_(2)
            result.sum().backward()
    report = watcher.report.to_dict()
    assert [backward["count"] for backward in report["backwards"]] == [101, 200]
    assert report["notices"] == []


def test_an_unseen_write_is_placed_within_the_function_that_a_loop_calls():
    program = """
        # expect: silent
        net, rows = nn.Linear(3, 1), np.ones((2, 3), np.float32)
        def learn(step):
            loss = net(torch.from_numpy(rows)).sum()  # @saved
            if step == 39:
                rows[:] = 2  # @write
            loss.backward()  # @backward
        for step in range(40):
            learn(step)
    """
    check(program, window=True)


def test_a_window_that_spans_two_turns_takes_in_the_loop():
    program = """
        # expect: silent
        net, rows, losses = nn.Linear(3, 1), np.ones((2, 3), np.float32), []
        def learn():
            losses.append(net(torch.from_numpy(rows)).sum())  # @saved
            if len(losses) > 1:
                losses.pop(0).backward()  # @backward
        for step in range(40):
            if step == 39:
                rows[:] = 2  # @write
            learn()
    """
    check(program, window=True)


def test_a_classifiers_writes_and_tensors_are_called_what_they_are():
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    with gradwatch.watch() as watcher:
        for _ in range(5):
            scores = net(torch.randn(4, 2))
            torch.nn.functional.cross_entropy(scores, torch.zeros(4).long()).backward()
    report = watcher.report.to_dict()
    assert "5 in-place writes" in report["summary"]  # to the running statistics
    shapes = {tensor["name"]: tensor["shape"] for tensor in report["tensors"]}
    assert shapes["tensor inside cross_entropy"] == [4, 3]


def test_each_call_counts_as_one_write():
    body = "    x.copy_(gain)\n    loss = net(x).sum()"
    (report,) = run(LOOP.format(body=body, **STEADY)).reports
    assert f"{2 * 39} in-place writes" in report["summary"]
    assert sum(row["count"] for row in report["operations"] if row["op"] == "copy_") == 39


def test_graph_that_is_kept_over_many_steps_gets_their_versions_and_no_phantom_write():
    outcome = run("""
        w = torch.randn(3, requires_grad=True)
        opt, kept = torch.optim.SGD([w], lr=0.1), w.sin().sum()
        for _ in range(20):
            w.cos().sum().backward()
            opt.step()
        kept.backward()
    """)
    assert "version 0 → 20, in more than 8 writes" in outcome.alarms[0]["places"][1]["text"]
    assert {row["label"] for row in outcome.reports[0]["operations"]} == {"opt.step()"}


@pytest.mark.parametrize(
    "value", ["net(x)", "net(x).add_(gain).relu_()", "net(x).chunk(2)[0]", "net(x).max(1)[0]"]
)
def test_the_loop_above_is_recorded_lazily(value):
    (report,) = run(LOOP.format(body=f"    loss = {value}.sum()", **STEADY)).reports
    assert "were checked, but not kept" in report["notices"][0]


def test_an_old_graph_that_saved_a_gradient_costs_other_loops_nothing():
    weight = torch.ones(3, requires_grad=True)
    with gradwatch.watch():
        weight.sum().backward()
        kept = weight * weight.grad
    assert any(
        "were checked, but not kept" in notice for notice in train(150).report.to_dict()["notices"]
    )
    assert kept.grad_fn


def test_two_backward_lines_are_recorded_lazily_and_counted_apart():
    body = "    norm(x).square().sum().backward()\n    loss = net(x).sum()"
    (report,) = run(LOOP.format(body=body, **STEADY)).reports
    assert "were checked, but not kept" in report["notices"][0]
    assert [backward["count"] for backward in report["backwards"]] == [39, 39]


def test_very_deep_graph_is_freed_without_a_crash(tmp_path):
    code = """
import threading, torch, gradwatch
def grow():
    total = torch.ones(1, requires_grad=True)
    with gradwatch.watch():
        for _ in range(40_000):
            total = total.neg()
threading.stack_size(2 << 20)
thread = threading.Thread(target=grow)
thread.start()
thread.join()
gradwatch.watch().start().stop()
"""
    result = run_python("-c", code, cwd=tmp_path)
    assert (result.returncode, "Error" in result.stderr) == (0, False)


@pytest.mark.parametrize("in_place", [False, True])
def test_records_of_finished_steps_are_dropped(in_place):
    def records_after(steps):
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(in_place))
        with gradwatch.watch():
            for _ in range(steps):
                net(torch.ones(2, 3)).sum().backward()
            gc.collect()
            return sum(type(item) in (model.Node, model.Save) for item in gc.get_objects())

    records_after(100)  # `last()` still holds the recording of an earlier test
    assert records_after(400) <= records_after(100) + 10
