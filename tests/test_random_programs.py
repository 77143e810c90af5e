"""Random programs, with plain PyTorch as the oracle."""

import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gradwatch
from gradwatch.record import coasting
from gradwatch.trace.format import validate

SETUP = [
    "w = torch.nn.Parameter(torch.rand(2, 2) + 1)",
    "opt = torch.optim.SGD([w], lr=0.1)",
    "t = [w * 1, w + 1, torch.rand(2, 2), w.exp()]",
]
STEADY_LOOP = "for _ in range(3): w.sum().backward()"
OPS = ["t[{a}].exp()", "t[{a}].tanh()", "t[{a}].sin()", "t[{a}] * t[{b}]", "t[{a}] + t[{b}]"]
OPS += ["t[{a}] @ w", "t[{a}].clone()", "t[{a}].softmax(0)", "t[{a}] * w"]
OPS += ["t[{a}].sort().values", "(t[{a}] + w).relu_()", "t[{a}].exp().add_(t[{b}])"]
OPS += ["(t[{a}] * w).add_(t[{b}]).tanh_()", "(t[{a}] - w).sigmoid_().mul_(t[{b}])"]
VIEWS = ["t[{a}].t()", "t[{a}].view(2, 2)", "t[{a}].detach()", "t[{a}][:]"]
WRITES = ["t[{a}] += t[{b}]", "t[{a}].mul_(t[{b}])", "t[{a}][0] = 0.5", "t[{a}].sigmoid_()"]
WRITES += ["t[{a}][:, 1].mul_(t[{b}][0])", "t[{a}].detach().add_(1)", "t[{a}].t_()", "opt.step()"]
WRITES += ["with torch.no_grad(): w.mul_(0.9)", "torch._foreach_add_([t[{a}].detach()], 1)"]
BACKWARDS = [
    "(t[{a}] + w).sum().backward(retain_graph=True)",
    "(t[{a}] * t[{b}] + w).sum().backward()",
]
BACKWARDS += ["torch.autograd.grad((t[{a}] + w).sum(), w, retain_graph=True)"]
LAST = "(sum(t) + w).sum().backward()"

slots = st.integers(0, 3)
forms = st.sampled_from([f"t[{{c}}] = {made}" for made in OPS * 2 + VIEWS] + WRITES + BACKWARDS)
lines = st.builds(lambda form, a, b, c: form.format(a=a, b=b, c=c), forms, slots, slots, slots)
programs = st.lists(lines, min_size=2, max_size=10).map(lambda body: [*SETUP, *body, LAST])


def execute(program, context, after_line=None):
    """Run it a line at a time. Returns the error, its line, and the final state."""
    torch.manual_seed(0)
    names, error, number = {"torch": torch}, None, 0
    with context:
        for number, line in enumerate(program, 1):
            try:
                exec(compile("\n" * (number - 1) + line, "random_program.py", "exec"), names)
            except RuntimeError as caught:
                error = str(caught)
                break
            if after_line:
                after_line(number)
    tensors = [names["w"], *names["t"]] + ([] if names["w"].grad is None else [names["w"].grad])
    return error, number, repr([(tensor.tolist(), tensor._version) for tensor in tensors])


def first_write(program, message):
    """The saving and writing lines, found with no help from gradwatch.

    Hooks switch the version check off, so the program is run under hooks that do the check, and
    that compare versions after each line.
    """
    saves, now = [], [1]

    def pack(tensor):
        saves.append({"tensor": tensor.detach(), "version": tensor._version, "saved": now[0]})
        return saves[-1]

    def after_line(number):
        for save in saves:
            if save["tensor"]._version != save["version"]:
                save.setdefault("written", number)
        now[0] = number + 1

    stale = []

    def unpack(save):
        if save["tensor"]._version != save["version"]:
            stale.append(save)
            raise RuntimeError("stale")
        return save["tensor"]

    execute(program, torch.autograd.graph.saved_tensors_hooks(pack, unpack), after_line)
    assert stale[0]["version"] == int(re.search(r"expected version (\d+)", message)[1])
    return stale[0]["saved"], stale[0]["written"]


@pytest.mark.parametrize("after_a_steady_loop", [False, True])
@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs)
def test_gradwatch_agrees_with_pytorch(monkeypatch, after_a_steady_loop, program):
    if after_a_steady_loop:
        monkeypatch.setattr(coasting, "WARM_UP_NODES", 0)
        program = [*program[:2], STEADY_LOOP, *program[2:]]
    watcher = gradwatch.watch()
    plain = execute(program, nullcontext())
    assert execute(program, watcher) == plain

    message, line = plain[0] or "", plain[1]
    validate(watcher.report.to_dict())
    kinds = [finding.kind for finding in watcher.report.alarms]
    if "modified by an inplace operation" in message:
        assert kinds == ["error"]
        finding = watcher.report.alarms[0]
        found = finding["saved"]["site"]["line"], finding["writes"][0]["site"]["line"]
        assert found == first_write(program, message)
        assert finding["backward"]["site"]["line"] == line
    elif "second time" in message:
        assert kinds == ["related"]
        assert watcher.report.alarms[0]["node"]["id"] is not None
    else:
        assert kinds == []
