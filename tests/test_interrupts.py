"""Ctrl-C stops a watched loop wherever it lands, and leaves PyTorch as it was."""

import gc
import random
import signal
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.trace.frames import PACKAGE_FOLDER


def training_step():
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 3))
    opt, rows = torch.optim.SGD(net.parameters(), lr=0.01), np.ones((2, 3), np.float32)

    def step(through=lambda net, rows: net(rows)):
        opt.zero_grad()
        through(net, torch.from_numpy(rows)).sum().backward()
        opt.step()

    return step


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
@pytest.mark.timeout(120, method="thread")
def test_no_interrupt_is_lost_or_leaves_a_trace(monkeypatch):
    class Tagged(torch.Tensor):
        pass

    step, lost, moments = training_step(), [], random.Random(0)
    step()
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(200):
            with suppress(KeyboardInterrupt), gradwatch.watch():
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, 5e-3))
                while not lost:
                    step()
            torch.set_grad_enabled(True)  # PyTorch's own step can leave it off
            assert type(torch.ones(1).as_subclass(Tagged) + 1) is Tagged
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert lost == []
    assert (torch._C._len_torch_function_stack(), sys.gettrace()) == (0, None)
    with gradwatch.watch() as watcher:
        result = torch.ones(1, requires_grad=True).exp()
        result.data.mul_(2)
        result.backward()
    assert watcher.report.status == "silent"


def test_none_of_our_code_runs_when_tensors_and_graphs_die():
    """Python would swallow an interrupt that landed there."""
    ran = []
    with gradwatch.watch():
        net, rows = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
        kept = [net, net(rows).exp(), checkpoint(net, rows, use_reentrant=False)]
        kept[1].data.add_(1)
        del net, rows
        gc.collect(0)
        sys.setprofile(lambda frame, *_: ran.append(frame.f_code.co_filename))
        kept.clear()
        sys.setprofile(None)
    assert [name for name in ran if name.startswith(PACKAGE_FOLDER)] == []
