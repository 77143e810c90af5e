"""Some of torch's Python functions leave arguments out when they hand a call to a mode."""

import ast
import inspect
import sys
import textwrap
import warnings
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import gradwatch
from gradwatch.record.torch import lost_arguments


def hands_over(node):
    called = isinstance(node, ast.Call) and ast.unparse(node.func)
    return bool(called) and called.endswith("handle_torch_function")


def keys_spread_by(call, tree):
    """The keys of each dict that is built in the function, and passed with `**`."""
    spread = {ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg is None}
    return {
        part.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and any(ast.unparse(name) in spread for name in ast.iter_child_nodes(node))
        for part in ast.walk(node)
        if isinstance(part, ast.Constant)
    }


def functions_that_dispatch():
    spaces = [module for name, module in list(sys.modules.items()) if name.startswith("torch")]
    members = (member for space in (*spaces, torch.Tensor) for member in list(vars(space).values()))
    functions = {member for member in members if type(member) is type(hands_over)}
    return [
        one
        for one in functions
        if "handle_torch_function" in one.__code__.co_names and not hasattr(one, "__wrapped__")
    ]


@cache
def losses():
    """Each function of the installed torch with an optional parameter that it does not pass on."""
    found = []
    for function in functions_that_dispatch():
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        for call in filter(hands_over, ast.walk(tree)):
            parts = (*call.args[2:], *call.keywords)
            passed = {n.id for part in parts for n in ast.walk(part) if isinstance(n, ast.Name)}
            passed.add("grad_variables")  # as `grad_tensors`
            if "kwargs" in passed:  # a dict of them, built beforehand
                continue
            passed |= keys_spread_by(call, tree)
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in passed and parameter.default is not parameter.empty:
                    found.append((function, name))
    return found


def test_every_argument_that_the_installed_torch_loses_is_given_back(monkeypatch):
    assert len(functions_that_dispatch()) > 100
    restored, marker = lost_arguments.restored, object()

    class Received(Exception):
        pass

    def receive(*call):
        raise Received(restored(*call))

    with gradwatch.watch(), monkeypatch.context() as patch:
        tensor = torch.ones(1)
        patch.setattr(lost_arguments, "restored", receive)
        for function, name in losses():
            parameters = inspect.signature(function).parameters.values()
            needed = [one for one in parameters if one.default is one.empty and one.kind < 3]
            with pytest.raises(Received) as received, warnings.catch_warnings(action="ignore"):
                function(*[tensor] * len(needed), **{name: marker})
            assert received.value.args[0][name] is marker, (function, name)


def weighted_loss():
    if "weight" not in inspect.signature(F.l1_loss).parameters:
        pytest.skip("l1_loss takes a weight since torch 2.6")
    weight = torch.tensor([1.0, 0.0, 0.0])
    return F.l1_loss(torch.tensor([1.0, 2.0, 3.0]), torch.zeros(3), weight=weight).item()


def test_a_weighted_loss_keeps_its_weights():
    with gradwatch.watch():
        assert weighted_loss() == 1


@pytest.mark.parametrize("watch_is_outside", [False, True])
def test_the_users_own_mode_loses_what_it_would_unwatched(watch_is_outside):
    class Passing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    with Passing():
        plain = weighted_loss()
    outer, inner = (gradwatch.watch(), Passing())[:: 1 if watch_is_outside else -1]
    with outer, inner:
        assert weighted_loss() == plain
