"""The time of a healthy loop under `--nan`, and in anomaly mode, over that of the plain loop."""

from argparse import Namespace
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from measuring import prepare, print_table, read_command_line
from overhead import Context, timed
from workloads import FULL_SIZE, WORKLOADS

import gradwatch

CONTEXTS: dict[str, Context] = {
    "plain": nullcontext,
    "nan": partial(gradwatch.watch, nan=True),
    "anomaly": torch.autograd.detect_anomaly,
}


def row(name: str, options: Namespace) -> list[str]:
    times = timed((WORKLOADS | FULL_SIZE)[name], CONTEXTS, options)
    ratios = (np.median(times[key] / times["plain"]) for key in ("nan", "anomaly"))
    return [f"`{name}`", *(f"{ratio:.2f}×" for ratio in ratios)]


if __name__ == "__main__":
    options = read_command_line(__doc__, WORKLOADS, FULL_SIZE, rounds=5, device="cpu")
    prepare()
    print_table(
        ["Loop", "`--nan`", "Anomaly mode"],
        (row(name, options) for name in options.names),
    )
