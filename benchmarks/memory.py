"""Growth over a long watched run, and peak memory beside a plain run. Each in a new process."""

import multiprocessing
import os
import resource
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import nullcontext, suppress

import psutil
import torch
from measuring import prepare, print_table, read_command_line
from workloads import WORKLOADS

import gradwatch

MEGABYTE = 1 << 20
LONG_RUNS = ["mlp", "numpy_mlp", "gan"]
PEAKS = ["transformer"]


def growth(name: str, steps: int) -> float:
    """In megabytes, over all but the first tenth of the run."""
    prepare()
    step, sizes = WORKLOADS[name].build(), []
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        for part in (steps // 10, steps - steps // 10):
            for _ in range(part):
                step()
            sizes.append(psutil.Process().memory_info().rss / MEGABYTE)
        result = torch.ones(3, requires_grad=True).exp()
        result += 1
        result.sum().backward()
    # A recorder that had stopped looking would not grow either.
    assert watcher.report.alarms[0].writes[0].site.code.strip() == "result += 1"
    return sizes[1] - sizes[0]


def peak(name: str, watched: bool) -> float:
    prepare()
    step = WORKLOADS[name].build()
    with gradwatch.watch() if watched else nullcontext():
        for _ in range(5):
            step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def row(pool: Executor, name: str, steps: int) -> list[str]:
    if name in LONG_RUNS:
        what = f"Growth from step {steps // 10:,} to step {steps:,}"
        return [f"`{name}`", what, f"{pool.submit(growth, name, steps).result():.1f} MB"]
    plain, watched = pool.map(peak, [name] * 2, [False, True])
    return [f"`{name}`", "Peak over 5 steps", f"{watched / plain:.3f}× the plain {plain:.0f} MB"]


if __name__ == "__main__":
    options = read_command_line(__doc__, LONG_RUNS + PEAKS, steps=10_000)
    # With glibc's moving threshold, the peak of identical runs differs by several percent.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        rows = (row(pool, name, options.steps) for name in options.names)
        print_table(["Loop", "Resident size", "Watched"], rows)
