"""Growth over a long watched run, and peak memory beside a plain run. Each in a new process."""

import multiprocessing
import os
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress

import psutil
import torch
from workloads import mlp, transformer

import gradwatch

MEGABYTE = 1 << 20


def long_run() -> str:
    torch.set_num_threads(1)
    step, sizes = mlp(), {}
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        for number in range(1, 10_001):
            step()
            if number in (1_000, 10_000):
                sizes[number] = psutil.Process().memory_info().rss / MEGABYTE
        result = torch.ones(3, requires_grad=True).exp()
        result += 1
        result.sum().backward()
    growth = sizes[10_000] - sizes[1_000]
    return f"growth from step 1,000 to 10,000: {growth:.1f} MB\n  then: {watcher.report.headline}"


def peak(watched: bool) -> float:
    torch.set_num_threads(1)
    step = transformer()
    with gradwatch.watch() if watched else nullcontext():
        for _ in range(10):
            step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    # With glibc's moving threshold, the peak of identical runs differs by several percent.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(pool.submit(long_run).result())
        plain, watched = (statistics.median(pool.map(peak, [flag] * 3)) for flag in (False, True))
    print(f"transformer's peak: {plain:.0f} MB plain, {watched / plain:.3f}x watched")


if __name__ == "__main__":
    main()
