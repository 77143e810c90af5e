"""The time that watching adds, as something grows that the work itself does not depend on."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from IPython.core.interactiveshell import InteractiveShell
from measuring import in_rounds, prepare, print_table, read_command_line, seconds
from traitlets.config import Config
from workloads import mlp

import gradwatch

STEPS = 100
CELLS = 20


def block_seconds(work: Callable[[], None], watched: bool) -> float:
    def block() -> None:
        with gradwatch.watch() if watched else nullcontext():
            work()

    return seconds(block)


def data_writes(count: int, watched: bool) -> float:
    """A recurrence that saves its weight, and clips it through `.data`, at every position."""
    weight = torch.nn.Parameter(torch.eye(8))

    def unroll() -> None:
        state = torch.ones(4, 8)
        for _ in range(count):
            weight.data.clamp_(-1, 1)
            state = (state @ weight).tanh()
        state.sum().backward()

    return block_seconds(unroll, watched) / count


def gathered_table(rows: int, watched: bool) -> float:
    """The table is NumPy's memory, so any line could write to it unseen."""
    table = torch.from_numpy(torch.rand(rows, 64).numpy()).requires_grad_()
    positions = torch.arange(8).unsqueeze(1).expand(8, 64)

    def train() -> None:
        for _ in range(STEPS):
            table.gather(0, positions, sparse_grad=True).square().sum().backward()
            table.grad = None

    return block_seconds(train, watched) / STEPS


def stack_depth(depth: int, watched: bool) -> float:
    step = mlp()

    def descend(left: int) -> None:
        if left:
            descend(left - 1)
        else:
            for _ in range(STEPS):
                step()

    return block_seconds(partial(descend, depth), watched) / STEPS


def earlier_cells(count: int, watched: bool) -> float:
    """Each earlier cell leaves a variable and a live graph behind."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run(cell: str) -> None:
        shell.run_cell(cell, store_history=True).raise_error()

    def run_timed_cells() -> None:
        for _ in range(CELLS):
            run("(weight * 2).exp().sum().backward()")

    shell.reset()
    shell.extension_manager.load_extension("gradwatch")
    run("import torch\nweight = torch.ones(8, requires_grad=True)")
    run(f"%gradwatch {'on' if watched else 'off'}")
    for number in range(count):
        run(f"result_{number} = (weight * {number}).tanh()")
    taken = seconds(run_timed_cells)
    run("%gradwatch off")
    return taken / CELLS


@dataclass(frozen=True)
class Growth:
    description: str
    unit: str
    measure: Callable[[int, bool], float]
    sizes: tuple[int, int]


GROWTHS = {
    "data_writes": Growth("`.data` writes to a saved weight", "write", data_writes, (50, 500)),
    "table": Growth(
        "Rows of a table that `gather` reads 8 of", "step", gathered_table, (100, 20_000)
    ),
    "stack": Growth("Frames above the loop", "step", stack_depth, (5, 500)),
    "cells": Growth("Earlier cells under `%gradwatch on`", "cell", earlier_cells, (10, 200)),
}


def row(growth: Growth, rounds: int) -> list[str]:
    turns = {
        (size, watched): partial(growth.measure, size, watched)
        for size in growth.sizes
        for watched in (False, True)
    }
    results = in_rounds(turns, rounds)
    added = [
        statistics.median(result[size, True] - result[size, False] for result in results)
        for size in growth.sizes
    ]
    cells = [
        f"{size:,}: {time * 1e6:,.0f} µs a {growth.unit}"
        for size, time in zip(growth.sizes, added, strict=True)
    ]
    return [growth.description, *cells, f"{added[1] / added[0]:.1f}×"]


if __name__ == "__main__":
    options = read_command_line(__doc__, GROWTHS, rounds=3)
    prepare()
    print_table(
        ["What grows", "Time added, when small", "When large", "Ratio"],
        (row(GROWTHS[name], options.rounds) for name in options.names),
    )
