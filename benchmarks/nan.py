"""The time of a healthy loop under `--nan`, and in anomaly mode, over that of the plain loop."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from measuring import in_rounds, prepare, print_table, read_command_line, seconds
from overhead import Context, train
from workloads import WORKLOADS

import gradwatch

CONTEXTS: dict[str, Context] = {
    "plain": nullcontext,
    "nan": partial(gradwatch.watch, nan=True),
    "anomaly": torch.autograd.detect_anomaly,
}


def row(name: str, rounds: int) -> list[str]:
    workload = WORKLOADS[name]
    step = workload.build()
    turns = {
        key: partial(seconds, partial(train, context, step, workload.steps))
        for key, context in CONTEXTS.items()
    }
    results = in_rounds(turns, rounds)
    gradwatch.last().assert_clean()
    ratios = (np.median([one[key] / one["plain"] for one in results]) for key in ("nan", "anomaly"))
    return [f"`{name}`", *(f"{ratio:.2f}×" for ratio in ratios)]


if __name__ == "__main__":
    options = read_command_line(__doc__, WORKLOADS, rounds=5)
    prepare()
    print_table(
        ["Loop", "`--nan`", "Anomaly mode"], (row(name, options.rounds) for name in options.names)
    )
