"""The time of an Adam step, watched and in anomaly mode, over the plain step."""

import argparse
import random
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from workloads import WORKLOADS, Step

import gradwatch

VARIANTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "plain": nullcontext,
    "watched": gradwatch.watch,
    "anomaly, no NaN check": lambda: torch.autograd.detect_anomaly(check_nan=False),
    "anomaly": torch.autograd.detect_anomaly,
}
STEPS = {"mlp": (20, 256), "conv_net": (4, 4), "transformer": (2, 2)}
"""For each turn: the steps that warm it up, and the steps that are timed."""


def timed(step: Step, variant: str, warm_up: int, steps: int) -> float:
    with VARIANTS[variant]():
        for _ in range(warm_up if variant == "watched" else 1):
            step()
        start = time.process_time()
        for _ in range(steps):
            step()
        return (time.process_time() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--cold", action="store_true", help="time steps that are recorded in full")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    order = random.Random(0)
    for name in options.workloads:
        step, steps = WORKLOADS[name](), (1, 1) if options.cold else STEPS[name]
        timed(step, "watched", *steps)
        rounds = [
            {variant: timed(step, variant, *steps) for variant in order.sample(list(VARIANTS), 4)}
            for _ in range(options.rounds)
        ]
        print(f"{name}: plain step {statistics.median(r['plain'] for r in rounds) * 1000:.2f} ms")
        for variant in list(VARIANTS)[1:]:
            low, median, high = statistics.quantiles(r[variant] / r["plain"] for r in rounds)
            print(f"  {variant:22} {median:.3f}x  (quartiles {low:.3f} to {high:.3f})", flush=True)


if __name__ == "__main__":
    main()
