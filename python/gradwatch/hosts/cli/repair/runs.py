"""What a run of the program is told to do, and what it leaves to be judged. All plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwatch.hosts.cli.program import Program
from gradwatch.report import Report
from gradwatch.wording import languages

KEPT_AT_EACH_END = 100

Seeds = dict[tuple[str, int], Any]
"""By the library that was seeded, and the number of the call."""


class Position(NamedTuple):
    """How far a run has come. An update by hand counts as a step while no optimizer has stepped."""

    steps: int = 0
    passes: int = 0


@dataclass(frozen=True)
class Plan:
    program: Program
    deep: bool = False
    eager: bool = False
    patched: dict[Path, bytes] = field(default_factory=dict)
    """Files to import with this content, by their real paths."""
    seeds: Seeds = field(default_factory=dict)
    """The seeds that the program chose in its first run."""
    until: Position | None = None
    """Where to stop. An alarm moves that to a few steps past itself."""
    copy_saves: bool = False
    keep_graphs: bool = False
    language: str = field(default_factory=languages.current)


class Use(Enum):
    """What became of a gradient."""

    STEPPED = auto()
    BY_HAND = auto()
    """No optimizer owns the tensor, and the program changed it after backward."""
    UNSTEPPED = auto()
    """An optimizer owns the tensor, and the program ended before its step."""
    LEFT = auto()
    """It was cleared or dropped with no update, or the program ended."""
    RETURNED = auto()
    """`autograd.grad` returned it."""


class Key(NamedTuple):
    """The same tensor in every run."""

    use: Use
    owner: int | None
    """The optimizer, in the order of construction."""
    place: object
    shape: tuple[int, ...]


class Gradient(NamedTuple):
    sketch: NDArray[np.float64]
    """A few random projections, whose norms and distances follow those of the gradients."""
    scale: float
    """The largest norm among the gradients used with it, which says how large rounding is."""


@dataclass
class Track:
    """The gradients of one tensor, in the order of their use."""

    name: str
    count: int = 0
    worked: int = 0
    """How many of them came before any alarm."""
    learned_until: int = 0
    """The count at the last one that was not zero."""
    used_until: int = 0
    """The count at the last one that came from a new forward pass."""
    newest_use: int = -1
    kept: dict[int, Gradient] = field(default_factory=dict)

    def add(
        self, gradient: Gradient, use: int = -1, *, worked: bool, comparable: bool = True
    ) -> None:
        """`use` numbers the newest node that has taken the tensor as an input."""
        if comparable:
            self.kept[self.count] = gradient
        if self.count >= 2 * KEPT_AT_EACH_END:
            self.kept.pop(self.count - KEPT_AT_EACH_END, None)
        self.count += 1
        self.worked += worked
        if use > self.newest_use:
            self.newest_use, self.used_until = use, self.count
        if gradient.sketch.any():
            self.learned_until = self.count


@dataclass
class Run:
    report: Report
    sources: dict[Path, bytes]
    """The user's files that it imported, as they were on disk."""
    seeds: Seeds
    tracks: dict[Key, Track]
    unreached: list[str]
    """The trainable weights that no backward pass came to."""
    position: Position
    alarm_at: Position | None
    optimizers: int
    rounding: float
    """The precision of the coarsest type that it computed in."""
    finished: bool
    """The program came to its own end, and was not stopped."""
    failure: str
    """The error that it ended with, or that a backward pass raised. Empty if there was none."""
    faulted: bool
    """Part of it was not watched, through a fault of gradwatch's own."""


STEPS_PAST = 10
"""For each optimizer."""
_PASSES_PER_STEP = 100


def past(position: Position, optimizers: int, steps: int = STEPS_PAST) -> Position:
    """A few steps on. The limit on passes stops a program that never steps.

    That limit is generous, because a fix may add passes to each of the earlier steps too.
    """
    spare = steps * (_PASSES_PER_STEP if optimizers else 2)
    return Position(position.steps + steps * max(optimizers, 1), 4 * position.passes + spare)


def later(one: Position, other: Position | None) -> Position:
    return Position(*map(max, one, other or one))
