"""What the benchmarks share: their command line, timing in rounds, and Markdown tables."""

import argparse
import gc
import random
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)


def read_command_line(
    description: str | None,
    usual: Collection[str],
    on_request: Collection[str] = (),
    **defaults: int | str,
) -> argparse.Namespace:
    """Each of `defaults` becomes an option."""
    names, parser = [*usual, *on_request], argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
    for option, default in defaults.items():
        parser.add_argument(
            f"--{option}", type=type(default), default=default, help=f"default: {default}"
        )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(names)}")
    options.names = options.names or list(usual)
    return options


def prepare() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")


def _now() -> float:
    """Process time leaves out a machine's other load, but also the time that a GPU works."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    """Collections that `work` causes count, but not those of what was there before it."""
    gc.collect()
    gc.freeze()
    start = _now()
    work()
    return _now() - start


def in_rounds(turns: Mapping[Key, Callable[[], float]], rounds: int) -> list[dict[Key, float]]:
    """Each round takes the turns in another order, after a first that pays for the imports."""
    order = random.Random(0)
    results = [
        {key: turns[key]() for key in order.sample(list(turns), len(turns))}
        for _ in range(rounds + 1)
    ]
    return results[1:]


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
