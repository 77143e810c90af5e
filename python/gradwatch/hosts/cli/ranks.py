"""A process's place in a distributed job, known without talking to the others."""

import os
import signal
import threading
from pathlib import Path

_LAB_EXTENSION = ".gradwatch.json"


def current_rank() -> int | None:
    """The rank that torchrun put in the environment, or None for a process on its own."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() and size.isdecimal() and int(size) > 1 else None


def path_for_rank(path: Path, rank: int | None) -> Path:
    """`run.html` becomes `run.rank1.html`. The ending that JupyterLab opens is kept whole."""
    if rank is None:
        return path
    ending = _LAB_EXTENSION if path.name.endswith(_LAB_EXTENSION) else path.suffix
    return path.with_name(f"{path.name.removesuffix(ending)}.rank{rank}{ending}")


class TerminationDelay:
    """Holds back the SIGTERM that torchrun sends to every rank as soon as one has failed."""

    def __init__(self) -> None:
        self._holding = False
        self._received = False

    def hold(self) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._note)
            self._holding = True

    def release(self) -> None:
        if self._holding:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._received:
            signal.raise_signal(signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        self._received = True
