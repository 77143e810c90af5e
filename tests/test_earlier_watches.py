"""What the recorder has met before, in this watch or another, changes no diagnosis."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.record.cuts.starving import MOST_OPTIMIZERS


def causes(watcher):
    return [finding["cause"] for finding in watcher.report.to_dict()["findings"]]


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.mark_dirty(values)
        return values.add_(1)


def test_an_error_is_explained_again_when_its_cell_is_run_again():
    for _ in range(2):
        with suppress(RuntimeError), gradwatch.watch() as watcher:
            AddsInPlace.apply(torch.ones(2, requires_grad=True))
        assert causes(watcher) == ["leaf_written"]


def test_the_same_message_from_another_line_is_explained_too():
    with gradwatch.watch() as watcher:
        with suppress(RuntimeError):
            torch.ones(2, requires_grad=True).add_(1)
        with suppress(RuntimeError):
            AddsInPlace.apply(torch.ones(2, requires_grad=True))
    assert causes(watcher) == ["leaf_written"] * 2


def train_behind(cut, around_nothing=nullcontext):
    body, head = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        head(cut(body(torch.ones(2)))).sum().backward()
        with around_nothing():
            pass
        optimizer.step()


def test_a_cut_is_found_after_a_sweep_over_many_partly_frozen_models():
    with gradwatch.watch() as watcher:
        for _ in range(MOST_OPTIMIZERS + 1):
            net = nn.Linear(2, 2)
            net.bias.requires_grad_(False)
            net(torch.ones(2)).sum().backward()
            torch.optim.SGD(net.parameters(), 0.1).step()
        train_behind(torch.detach)
    assert causes(watcher) == ["cut_by_detach"]


@pytest.mark.parametrize(
    ("cut", "cause"), [(torch.round, "zero_slope"), (torch.detach, "cut_by_detach")]
)
def test_an_inner_watch_leaves_the_outer_one_its_evidence(cut, cause):
    with gradwatch.watch() as watcher:
        train_behind(cut, gradwatch.watch)
    assert causes(watcher) == [cause]


def test_an_inner_watch_blames_no_cut_that_ran_before_it():
    body, head = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
    with gradwatch.watch():
        for _ in range(3):
            head(body(torch.ones(2)).detach()).sum().backward()
        with gradwatch.watch() as inner:
            for _ in range(3):
                head(torch.ones(2)).sum().backward()
                optimizer.step()
    assert causes(inner) == []


DOUBLINGS = {
    "counted": lambda mask, array: mask.mul_(2),
    "data": lambda mask, array: mask.data.mul_(2),
    "numpy": lambda mask, array: np.multiply(array, 2, out=array),
}


@pytest.mark.parametrize("replacement", [1.0, 2.0])
@pytest.mark.parametrize("doubling", DOUBLINGS)
def test_a_replaced_tensor_is_compared_with_the_values_of_this_step(doubling, replacement):
    array, x = np.ones(3, "f"), torch.ones(3, requires_grad=True)
    held = {"mask": torch.from_numpy(array) if doubling == "numpy" else torch.ones(3)}

    def loss():
        return checkpoint(lambda x: (x * held["mask"]).sin(), x, use_reentrant=False).sum()

    with gradwatch.watch() as watcher:
        torch.autograd.grad(loss(), x)
        DOUBLINGS[doubling](held["mask"], array)
        result = loss()
        held["mask"] = torch.full((3,), replacement)
        result.backward()
    is_right = torch.allclose(x.grad, 2 * torch.tensor(2.0).cos())
    assert is_right == (replacement == 2)
    assert watcher.report.status == ("clean" if is_right else "silent")
