"""The time to build a report: for GPT-2 small, and for an RNN at ten times the length."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

import gradwatch


def report_seconds(forward: Callable[[], Tensor], weight: Tensor) -> float:
    """From the start of the failing backward to the finished report."""
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        loss = forward()
        weight.detach().mul_(1)
        start = time.process_time()
        loss.backward()
    failed = time.process_time()
    assert watcher.report.status == "error"
    print(f"    failure {failed - start:.3f} s, report {time.process_time() - failed:.3f} s")
    return time.process_time() - start


def gpt2() -> float:
    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(1000, (1, 8))
    # The last layer's weight, so that backward does next to no work before it fails.
    return statistics.median(
        report_seconds(lambda: model(tokens).logits.sum(), model.lm_head.weight) for _ in range(3)
    )


def rnn(length: int) -> float:
    cell = nn.RNNCell(4, 4)

    def unrolled() -> Tensor:
        state = torch.zeros(1, 4)
        for _ in range(length):
            state = cell(torch.ones(1, 4), state)
        return state.sum()

    return statistics.median(report_seconds(unrolled, cell.weight_hh) for _ in range(3))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"GPT-2 small: {gpt2():.3f} s")
    for length in (20, 200, 2_000):
        print(f"RNN of {length:,} steps: {rnn(length):.3f} s")
