"""Carrying the watch into the processes that a program starts, and hearing back from them.

They share no channel with the program: each leaves its results in a file of a private folder.
"""

import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from gradwatch.format import types as fmt
from gradwatch.hosts.cli.options import Options
from gradwatch.hosts.cli.program import Program
from gradwatch.trace.processes import Child
from gradwatch.wording import languages

WORKER_MODULE = "gradwatch.hosts.cli.worker"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Result:
    """What is known of one process."""

    child: Child | None
    """None for the process that holds this result."""
    report: fmt.Report | None
    """None if it left none."""
    failed: bool = False
    is_final: bool = True


@dataclass(frozen=True)
class Ticket:
    """All that a worker needs to watch itself."""

    child: Child
    options: Options
    mailbox: Path
    claims: Path
    language: str
    is_awaited: bool
    """The parent ends as soon as this worker fails, and tells its findings under the traceback."""

    def deliver(self, results: list[Result]) -> bool:
        """False if the parent has ended."""
        named = [replace(one, child=one.child or self.child) for one in results]
        draft = self.mailbox.with_suffix(".draft")
        with suppress(OSError):
            draft.write_bytes(pickle.dumps(named))
            draft.replace(self.mailbox)
            return True
        return False

    def delivered(self) -> list[Result] | None:
        return pickle.loads(self.mailbox.read_bytes()) if self.mailbox.exists() else None


class Workers:
    """The follower of one process's children. Each of them follows its own."""

    def __init__(
        self,
        options: Options,
        enter: Callable[..., Any],
        claims: Path | None,
        note_first_pass: Callable[[], None],
    ) -> None:
        """A worker calls `enter` with its ticket, its function and that function's arguments."""
        self._options, self._enter = options, enter
        self.claims = claims
        self.note_first_pass = note_first_pass
        self._folder: Path | None = None
        self._numbers = count()
        self._offered: dict[int, Ticket] = {}
        self._started: list[tuple[Ticket, int]] = []

    def function_for(self, child: Child, function: Callable[..., Any]) -> Callable[..., Any]:
        ticket = self._ticket(child, self._options, is_awaited=child.rank is not None)
        stand_in = partial(self._enter, ticket, function)
        self._offered[id(stand_in)] = ticket
        return stand_in

    def arguments_for(self, child: Child, arguments: list[str]) -> list[str]:
        is_module = arguments[0] == "-m"
        target, *rest = arguments[is_module:]
        options = replace(self._options, program=Program(target, rest, is_module))
        ticket = self._ticket(child, options, is_awaited=False)
        (path := ticket.mailbox.with_suffix(".ticket")).write_bytes(pickle.dumps(ticket))
        stand_in = ["-m", WORKER_MODULE, os.fspath(path)]
        self._offered[id(stand_in)] = ticket
        return stand_in

    def note_started(self, stand_in: object, pid: int) -> None:
        self._started.append((self._offered.pop(id(stand_in)), pid))

    def _ticket(self, child: Child, options: Options, is_awaited: bool) -> Ticket:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="gradwatch-"))
        self.claims = self.claims or self._folder / "claims"
        mailbox = self._folder / f"{next(self._numbers)}.results"
        return Ticket(child, options, mailbox, self.claims, languages.current(), is_awaited)

    def collect(self, patience: float) -> list[Result]:
        """A rank that is still running gets some seconds to finish. It may be stuck for good."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and any(_is_due(*one) for one in self._started):
            time.sleep(_POLL_SECONDS)
        return [result for one in self._started for result in _results_of(*one)]

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _is_due(ticket: Ticket, pid: int) -> bool:
    if ticket.child.rank is None or not _is_running(pid):
        return False
    results = ticket.delivered()
    return results is None or not all(result.is_final for result in results)


def _results_of(ticket: Ticket, pid: int) -> list[Result]:
    if (results := ticket.delivered()) is not None:
        return results
    # An idle worker of a pool is terminated, and has nothing to tell.
    may_train = ticket.child.rank is not None or (ticket.child.by_user and _is_running(pid))
    return [Result(ticket.child, None, is_final=False)] if may_train else []


def _is_running(pid: int) -> bool:
    """Asked without reaping it, which is for the program to do."""
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
