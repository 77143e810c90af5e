"""Giving every run the same random numbers, whether or not the program seeds itself."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradwatch.hosts.cli.repair.runs import Seeds

_PLAIN = (int, float, str, bytes, np.integer)


def seed_alike(first_run: Seeds) -> Seeds:
    """Seed everything, and return the table that fills with the seeds which the program sets.

    A seed may come from the clock, so later runs get those of the first in place of their own.
    """
    chosen: Seeds = {}
    entropy = random.Random(0)

    def replaying(seed: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(seed)
        def seed_as_before(*args: Any, **kwargs: Any) -> Any:
            given = next(iter([*args, *kwargs.values()]), None)
            if len(args) + len(kwargs) > 1 or not (given is None or isinstance(given, _PLAIN)):
                return seed(*args, **kwargs)
            call = (seed.__module__, len(chosen))
            value = first_run.get(call, entropy.getrandbits(32) if given is None else given)
            chosen[call] = value
            return seed(value)

        return seed_as_before

    def seed_instance(generator: random.Random, a: Any = None, version: int = 2) -> None:
        plain_seed(generator, entropy.getrandbits(64) if a is None else a, version)

    def seed_torch() -> int:
        return int(torch.manual_seed(entropy.getrandbits(63)).initial_seed())

    for module, name in ((random, "seed"), (np.random, "seed"), (torch, "manual_seed")):
        getattr(module, name)(0)
        setattr(module, name, replaying(getattr(module, name)))
    plain_seed = random.Random.seed
    for owner, name, replacement in (
        (random.Random, "seed", seed_instance),
        (torch, "seed", seed_torch),
        (np.random.bit_generator, "randbits", entropy.getrandbits),  # for `default_rng()`
    ):
        setattr(owner, name, replacement)
    return chosen
