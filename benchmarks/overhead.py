"""The time of a whole watch() block, and of anomaly mode, over that of the plain loop."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from measuring import in_rounds, prepare, print_table, read_command_line, seconds
from workloads import FULL_SIZE, WORKLOADS, Step, Workload

import gradwatch

Context = Callable[[], AbstractContextManager[Any]]
CONTEXTS: dict[str, Context] = {
    "plain": nullcontext,
    "watched": gradwatch.watch,
    "anomaly": partial(torch.autograd.detect_anomaly, check_nan=False),
}


def train(context: Context, step: Step, steps: int) -> None:
    with context():
        for _ in range(steps):
            step()


def timed(workload: Workload, contexts: dict[str, Context], options: Namespace) -> dict[str, Any]:
    """Each context's seconds, as an array over the rounds."""
    # Only while it is built: a default device is a function mode, which slows the plain loop.
    with torch.device(options.device):
        step = workload.build()
    turns = {
        key: partial(seconds, partial(train, context, step, workload.steps))
        for key, context in contexts.items()
    }
    results = in_rounds(turns, options.rounds)
    gradwatch.last().assert_clean()  # a recorder that gave up would be fast
    return {key: np.array([result[key] for result in results]) for key in contexts}


def row(name: str, options: Namespace) -> list[str]:
    workload = (WORKLOADS | FULL_SIZE)[name]
    times = timed(workload, CONTEXTS, options)
    low, median, high = np.percentile(times["watched"] / times["plain"], [25, 50, 75])
    return [
        f"`{name}`",
        workload.description,
        f"{workload.steps} of {np.median(times['plain']) / workload.steps * 1000:.3g} ms",
        f"**{median:.2f}×** ({low:.2f} to {high:.2f})",
        f"{np.median(times['anomaly'] / times['plain']):.2f}×",
    ]


if __name__ == "__main__":
    options = read_command_line(__doc__, WORKLOADS, FULL_SIZE, rounds=9, device="cpu")
    prepare()
    print_table(
        ["Loop", "What it trains", "Plain steps", "Watched (quartiles)", "Anomaly mode"],
        (row(name, options) for name in options.names),
    )
