"""Threads that share a watch, have their own, stop each other's, or were there before it."""

import gc
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.record.calls.threads import stacks_of_others
from gradwatch.record.weak import WeakBag
from gradwatch.trace.frames import frames_from


@pytest.fixture
def racing():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def side_by_side(*jobs):
    results = {}
    threads = [
        threading.Thread(target=lambda job=job: results.update({job: job()})) for job in jobs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[job] for job in jobs]


def double(tensor):
    tensor.data.mul_(2)


def spoiled_pass(write=double):
    result = torch.zeros(3, requires_grad=True).exp()
    write(result)
    result.sum().backward()


def test_threads_that_share_a_watch_are_clean(racing):
    def train():
        net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.BatchNorm1d(4), nn.Linear(4, 4))
        opt = torch.optim.SGD(net.parameters(), 0.01)
        for _ in range(30):
            opt.zero_grad()
            net(torch.randn(3, 4)).sum().backward()
            opt.step()

    with gradwatch.watch() as watcher:
        side_by_side(lambda: train(), lambda: train(), lambda: train())
    assert (watcher.report.status, watcher.report.findings) == ("clean", [])
    assert "90 backward passes" in watcher.report.to_dict()["summary"]


def test_each_threads_own_watch_tells_of_that_thread(racing):
    def alarms(write):
        found = set()
        for _ in range(60):
            with gradwatch.watch() as watcher:
                spoiled_pass(write)
            found.add(watcher.alarmed)
        return found

    jobs = (lambda: alarms(double), lambda: alarms(double), lambda: alarms(torch.sin))
    assert side_by_side(*jobs) == [{True}, {True}, {False}]


def test_a_watch_also_hears_the_watches_of_threads_started_under_it():
    def watched():
        with gradwatch.watch() as inner:
            spoiled_pass()
        return inner.alarmed

    with gradwatch.watch() as outer:
        assert side_by_side(watched) == [True]
    assert outer.report.status == "silent"


def test_a_watch_can_be_stopped_by_another_thread():
    watcher = gradwatch.watch().start()
    spoiled_pass()
    side_by_side(watcher.stop)
    torch.ones(1).sum()
    assert (watcher.report.status, torch._C._len_torch_function_stack()) == ("silent", 0)
    with gradwatch.watch() as again:
        spoiled_pass()
    assert again.report.status == "silent"


def test_a_graph_outlives_the_thread_that_built_it(lazily):
    weight = torch.ones(3, requires_grad=True)
    with gradwatch.watch() as watcher:
        (loss,) = side_by_side(lambda: weight.sin().sum())
        double(weight)
        loss.backward()
    assert watcher.report.status == "silent"


def test_write_by_a_pool_that_was_already_running_gets_its_line():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with gradwatch.watch() as watcher:
            spoiled_pass(lambda result: pool.submit(double, result).result())
    assert watcher.report.alarms[0].writes[0].site.code.strip() == "tensor.data.mul_(2)"


def test_write_by_a_thread_that_was_already_running_gets_a_window(lazily):
    jobs = queue.Queue()

    def work():
        double(jobs.get())

    worker = threading.Thread(target=work)
    worker.start()
    with gradwatch.watch() as watcher:
        spoiled_pass(lambda result: (jobs.put(result), worker.join()))
    (alarm,) = watcher.report.alarms
    assert (alarm.kind, alarm.writes[0].site) == ("silent", None)


def test_no_garbage_is_collected_while_another_threads_stack_is_read():
    """A finalizer can let that thread return, and Python 3.11 then reads a frame that is gone."""
    arrived, done, collected_in = threading.Event(), threading.Event(), set()

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), done.wait())

    def note(*_):
        collected_in.add(sys._getframe(1).f_code)

    thread, thresholds = threading.Thread(target=descend, args=(50,)), gc.get_threshold()
    thread.start()
    arrived.wait()
    gc.callbacks.append(note)
    gc.set_threshold(5)
    try:
        stack = stacks_of_others()[thread.ident]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        done.set()
        thread.join()
    assert len(stack) > 50
    assert stacks_of_others.__code__ not in collected_in
    assert frames_from.__code__ not in collected_in
    assert gc.isenabled()


def test_the_newest_of_a_bag_are_listed_though_one_dies_at_that_moment():
    class Item:
        def __init__(self):
            self.itself = self

    thresholds, kept = gc.get_threshold(), Item()
    for threshold in range(1, 40):
        bag = WeakBag()
        bag.add(kept)
        gc.collect(0)
        gc.set_threshold(threshold)
        try:
            for _ in range(3):
                bag.add(Item())
            assert bag.newest(4)[0] is kept
        finally:
            gc.set_threshold(*thresholds)


def test_no_line_is_blamed_for_a_write_by_a_thread_that_runs_no_python():
    w, array = torch.ones(3, requires_grad=True), np.ones(3, "f")
    with gradwatch.watch() as watcher:
        y = w * torch.from_numpy(array)
        writer = threading.Thread(target=np.copyto, args=(array, 5))
        writer.start()
        writer.join()
        y.sum().backward()
    (alarm,) = watcher.report.alarms
    assert alarm.writes[0].site is None
