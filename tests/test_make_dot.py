"""`gradwatch.make_dot` beside torchviz's own."""

import inspect
import re
import sys

import pytest
import torch
import torchviz
from torch import nn

import gradwatch
from gradwatch.render.palette import BLUE, RED
from reporting import Markup, needs_dot

pytestmark = pytest.mark.filterwarnings("ignore:distutils:DeprecationWarning")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, grad):
        left, right = ctx.saved_tensors
        return grad * right, grad * left


def renumbered(dot):
    """The DOT source with addresses replaced by their order of appearance."""
    numbers = {}
    return re.sub(r"\d{9,}", lambda m: str(numbers.setdefault(m[0], len(numbers))), dot.source)


def outlined(dot, colour):
    """The first line of the label of each box with a border of that colour."""
    label_of = dict(re.findall(r'^\t(\w+|"[^"]+") \[label="?([^"\n\]]+)', dot.source, re.MULTILINE))
    boxes = re.findall(rf'^\t(\w+|"[^"]+") \[[^\]]*\bcolor="{colour}"', dot.source, re.MULTILINE)
    return {label_of[box] for box in boxes}


def broken_graph():
    y = torch.ones(3, requires_grad=True).exp()
    y += 1
    return y.sum()


def test_it_takes_torchvizs_arguments():
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert arguments(gradwatch.make_dot) == arguments(torchviz.make_dot)


@pytest.mark.parametrize("show_attrs", [False, True])
@pytest.mark.parametrize("show_saved", [False, True])
def test_a_sound_graph_gives_torchvizs_own_picture(show_attrs, show_saved):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    output = model(torch.randn(5, 3))
    outputs = Product.apply(output, output.sin())[torch.tensor([0, 2])].sum(), output.cos()[0]
    arguments = outputs, dict(model.named_parameters()), show_attrs, show_saved, 20
    assert renumbered(gradwatch.make_dot(*arguments)) == renumbered(torchviz.make_dot(*arguments))


@pytest.mark.parametrize("option", ["show_saved", "show_attrs"])
def test_a_broken_graph_is_drawn_where_torchviz_raises(option):
    loss = broken_graph()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torchviz.make_dot(loss, **{option: True})
    dot = gradwatch.make_dot(loss, **{option: True})
    assert outlined(dot, BLUE) == {"ExpBackward0"}
    assert "result\nstale: saved v0, now v1" in dot.source
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_watching_adds_the_writer():
    with gradwatch.watch():
        loss = broken_graph()
    dot = gradwatch.make_dot(loss)
    assert outlined(dot, RED) == {"result", "AddBackward0"}
    assert re.search(r"add_ at line \d+", dot.source)


def test_a_writer_outside_the_graph_is_drawn():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.watch():
        loss = model(torch.ones(1, 2)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
    assert any(" at line " in label for label in outlined(gradwatch.make_dot(loss), RED))


def test_a_custom_function_with_one_stale_tensor():
    left, right = torch.ones(2, 3, requires_grad=True), torch.ones(3)
    product = Product.apply(left, right)
    right += 1
    assert outlined(gradwatch.make_dot(product), BLUE) == {"ProductBackward"}


def test_a_graph_that_backward_has_freed():
    x = torch.ones(3, requires_grad=True)
    loss = Product.apply(x, x).exp().sum()
    loss.backward()
    dot = gradwatch.make_dot(loss, show_saved=True, show_attrs=True)
    assert "[unavailable]" in dot.source
    assert outlined(dot, RED) == set()


def test_a_chain_of_a_thousand_ops():
    limit, y = sys.getrecursionlimit(), torch.ones(1, requires_grad=True)
    for _ in range(1000):
        y = y.tanh()
    y += 1
    dot = gradwatch.make_dot(y, show_saved=True)
    assert dot.source.count("TanhBackward0") == 1000
    assert outlined(dot, BLUE) == {"TanhBackward0"}
    assert sys.getrecursionlimit() == limit


@needs_dot
def test_parameter_names_appear_as_typed():
    name, weight = '<权重 "a" \\N &lt;>', torch.ones(2, requires_grad=True)
    picture = gradwatch.make_dot([weight.sum()], {name: weight}).pipe("svg", encoding="utf-8")
    assert name in Markup(picture).text


def test_what_is_no_tensor_is_refused():
    with pytest.raises(TypeError, match="not dict"):
        gradwatch.make_dot({"loss": broken_graph()})


def test_an_output_keeps_its_name_and_a_name_need_not_be_text():
    x = torch.ones(2, 3, requires_grad=True)
    y = x.exp()
    source = gradwatch.make_dot(y, {0: x, "prediction": y}).source
    assert '"prediction\n (2, 3)"' in source and '"0\n (2, 3)"' in source
    with pytest.raises(TypeError, match="holds a tuple"):
        gradwatch.make_dot((y, (y, y)))
