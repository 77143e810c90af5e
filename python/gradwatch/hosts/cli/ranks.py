"""A process's place in a distributed job, known without talking to the others."""

import os
import signal
import tempfile
import threading
from pathlib import Path

import psutil

_LAB_EXTENSION = ".gradwatch.json"
_RANK_AND_SIZE = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]
"""The variables of torchrun, Open MPI, MPICH and srun. An earlier one may run under a later."""


def current_rank() -> int | None:
    """The rank that a launcher put in the environment, or None for a process on its own."""
    # sbatch gives its script the variables of a first task, though it runs alone.
    is_batch_script = os.getenv("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    for names in _RANK_AND_SIZE[:-1] if is_batch_script else _RANK_AND_SIZE:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return int(rank)
    return None


def folder_of_launch() -> Path | None:
    """A name in the temporary folder, the same for all this launch's ranks on this machine."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = psutil.Process(os.getppid())
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
        launch = f"{launcher.pid}-{launcher.create_time():.0f}-{attempt}"
    elif {"SLURM_JOB_ID", "SLURM_STEP_ID"} <= os.environ.keys():
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
        launch = "-".join(["slurm", *(os.getenv(name, "0") for name in names)])
    else:
        return None
    return Path(tempfile.gettempdir(), f"gradwatch-{launch}")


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
