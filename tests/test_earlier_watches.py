"""What the recorder has met before, in this watch or another, changes no diagnosis."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.record.cuts.starving import MOST_OPTIMIZERS
from gradwatch.record.recomputed.outside import SMALL_BYTES
from gradwatch.record.torch.tensors import COUNTS_HOLDERS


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


@pytest.mark.parametrize("cut", [torch.round, torch.detach])
def test_a_cut_is_told_once_for_all_models_of_a_sweep(cut):
    with gradwatch.watch() as watcher:
        for _ in range(3):
            train_behind(cut)
    assert len(causes(watcher)) == 1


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
@pytest.mark.parametrize("size", [3, SMALL_BYTES])
def test_a_replaced_tensor_is_compared_with_the_values_of_this_step(size, doubling, replacement):
    array, x = np.ones(size, "f"), torch.ones(size, requires_grad=True)
    held = {"mask": torch.from_numpy(array) if doubling == "numpy" else torch.ones(size)}

    def loss():
        return checkpoint(lambda x: (x * held["mask"]).sin(), x, use_reentrant=False).sum()

    with gradwatch.watch() as watcher:
        torch.autograd.grad(loss(), x)
        DOUBLINGS[doubling](held["mask"], array)
        result = loss()
        held["mask"] = torch.full((size,), replacement)
        result.backward()
    is_right = torch.allclose(x.grad, 2 * torch.tensor(2.0).cos())
    assert is_right == (replacement == 2)
    # A large one is hashed only in a watch's first calls, and once it has been missed.
    allowed = {"clean" if is_right else "silent", *["incomplete"] * (size > 3)}
    assert watcher.report.status in allowed


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_buffer_that_a_checkpoint_reads_through_data_may_change_between_steps(is_reentrant):
    average, x = torch.ones(3), torch.ones(3, requires_grad=True)
    with gradwatch.watch() as watcher:
        for _ in range(3):
            result = checkpoint(lambda x: (x * average.data).sin(), x, use_reentrant=is_reentrant)
            result.sum().backward()
            average.mul_(0.9)
    assert (watcher.report.status, causes(watcher)) == ("clean", [])


def test_a_function_that_only_the_generators_pass_runs_is_followed():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values * maker.scale

        @staticmethod
        def backward(ctx, gradient):
            return gradient * maker.scale

    maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
    maker.register_buffer("scale", torch.ones(2))
    with gradwatch.watch() as watcher:
        for _ in range(5):
            judge(Scale.apply(maker(torch.ones(2))).detach()).backward()
        loss = judge(Scale.apply(maker(torch.ones(2))))
        maker.scale.mul_(2)
        loss.backward()
    assert causes(watcher) == ["backward_runs_again"]


def test_a_cut_is_found_behind_a_long_attack():
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
    x = torch.ones(2, requires_grad=True)
    with gradwatch.watch() as watcher:
        for _ in range(3):
            for _ in range(40):
                torch.autograd.grad(head(body(x)), x)
            with torch.no_grad():
                features = body(x)
            head(features).backward()
            optimizer.step()
    assert causes(watcher) == ["cut_by_no_grad"]


def test_a_cut_is_found_before_weights_that_join_an_existing_group():
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    with gradwatch.watch() as watcher:
        for step in range(8):
            if step == 4:
                optimizer.param_groups[0]["params"] += body.parameters()
            head(body(torch.ones(2)).detach()).backward()
            optimizer.step()
    assert causes(watcher) == ["cut_by_detach"]


@pytest.mark.parametrize("rates", [(100, 0.01), (0.01, 100)])
def test_weights_that_are_not_finite_are_found_in_any_model_of_a_sweep(rates):
    nets = [nn.Linear(2, 1) for _ in rates]
    with gradwatch.watch() as watcher:
        for net, rate in zip(nets, rates, strict=True):
            optimizer = torch.optim.SGD(net.parameters(), rate)
            for _ in range(80):
                optimizer.zero_grad()
                net(torch.ones(2)).square().backward()
                optimizer.step()
    assert not nets[rates.index(100)].weight.isfinite().all()
    assert "are not finite" in watcher.report.headline


@pytest.mark.skipif(not COUNTS_HOLDERS, reason="this PyTorch cannot tell who holds a gradient")
def test_a_write_to_a_gradient_is_judged_again_in_a_model_that_shares_it():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values / 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.div_(2)

    net, x = nn.Linear(2, 2), torch.ones(2)
    with gradwatch.watch() as watcher:
        for is_summed in [False] * 40 + [True] * 5:
            first, second, gated = net(x), net(2 * x), Gate.apply(net(x))
            joined = gated + first + second if is_summed else torch.cat([first, gated])
            joined.square().sum().backward()
    assert causes(watcher) == ["shared_gradient"]


def test_a_layer_that_has_become_in_place_is_blamed_as_one():
    net = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU())
    watchers = []
    for net[2].inplace in (False, True, False):
        with suppress(RuntimeError), gradwatch.watch() as watcher:
            net(torch.ones(2)).sum().backward()
        watchers.append(watcher)
    assert [*map(causes, watchers)] == [[], ["inplace_module"], []]


def test_a_layer_is_named_by_its_place_in_a_rebuilt_model():
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    with gradwatch.watch():
        net(torch.ones(2)).sum().backward()
    net = nn.Sequential(*list(net.children())[1:])
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        loss = net(torch.ones(2)).sum()
        torch.optim.SGD(net.parameters(), 0.1).step()
        loss.backward()
    assert "`net.1.weight`" in watcher.report.headline


def test_a_passing_wrapper_does_not_take_the_names_of_its_layers():
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    with gradwatch.watch():
        net(torch.ones(2)).sum().backward()
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        loss = net[1:](torch.ones(2)).sum()
        nn.init.ones_(net[2].weight)
        loss.backward()
    assert "`net.2.weight`" in watcher.report.headline


def test_a_sweep_over_models_with_an_idle_layer_loses_no_cut():
    with gradwatch.watch() as watcher:
        train_behind(torch.detach)
        for _ in range(MOST_OPTIMIZERS + 1):
            used, idle = nn.Linear(2, 1), nn.Linear(2, 1)
            used(torch.ones(2)).backward()
            torch.optim.SGD([*used.parameters(), *idle.parameters()], 0.1).step()
        train_behind(torch.round)
    assert causes(watcher) == ["cut_by_detach", "zero_slope"]


def test_a_weight_that_only_starts_at_infinity_is_not_said_to_be_spoiled():
    with gradwatch.watch() as watcher:
        net = nn.Linear(2, 1)
        net.bound = nn.init.constant_(nn.Parameter(torch.empty(1)), torch.inf)
        net(torch.ones(2)).backward()
    assert watcher.report.headline.startswith("No problems")
