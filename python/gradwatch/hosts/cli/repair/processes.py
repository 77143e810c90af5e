"""Starting a run in a process of its own, waiting for it, and leaving nothing running."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.repair.runs import Plan, Position, Run
from gradwatch.wording import say
from gradwatch.wording.languages import speaking

START_METHOD = "fork" if sys.platform == "linux" else "spawn"
"""A fork shares the import of torch, but macOS's libraries do not survive one."""
LEAST_PATIENCE = 60.0
_PATIENCE_PER_PAUSE = 10
_LOOK_SECONDS = 0.1
_TAIL_BYTES, _TAIL_LINES = 8000, 20


@dataclass(frozen=True)
class Lost:
    """A run that hung or crashed."""

    reason: str


class Runner:
    def __init__(self, on_progress: Callable[[Position], None], timeout: float | None) -> None:
        self._on_progress = on_progress
        self._timeout = timeout
        self.last_output: list[str] = []
        """The end of what the last run printed."""
        # The recorder first: it says clearly if torch is missing or too old.
        importlib.import_module("gradwatch.record.recorder")
        if START_METHOD == "fork":
            importlib.import_module("gradwatch.hosts.cli.repair.trial.watched")
        else:
            os.environ.setdefault("PYTHONHASHSEED", "0")  # the order of sets

    def run(self, plan: Plan) -> Run | Lost:
        context: Any = multiprocessing.get_context(START_METHOD)
        position = context.RawArray("q", len(Position()))
        with tempfile.TemporaryDirectory(prefix="gradwatch-", ignore_cleanup_errors=True) as folder:
            result, output = Path(folder, "result"), Path(folder, "output")
            output.touch()
            arguments = (plan, position, result, output)
            process = context.Process(target=_in_child, args=arguments, name="MainProcess")
            try:
                process.start()
                hung = self._wait(process, position)
            finally:
                _kill(process)
            self.last_output = _tail(output)
            if hung:
                return Lost(say("repair.lost.hung", seconds=f"{self._timeout:.3g}"))
            if not result.exists():
                return Lost(_crash(process.exitcode))
            found: Run | GradwatchError = pickle.loads(result.read_bytes())
        if isinstance(found, GradwatchError):
            raise found
        return found

    def _wait(self, process: BaseProcess, shared: Any) -> bool:
        """True if it hangs. The first run shows how long the program pauses when it does not."""
        position, since, longest = Position(), time.monotonic(), 0.0
        while process.exitcode is None:
            pause = time.monotonic() - since
            if (now := Position(*shared)) != position:
                position, since = now, time.monotonic()
            elif self._timeout and pause > self._timeout:
                return True
            longest = max(longest, pause)
            self._on_progress(position)
            process.join(_LOOK_SECONDS)
        self._timeout = self._timeout or max(LEAST_PATIENCE, _PATIENCE_PER_PAUSE * longest)
        return False


def _in_child(plan: Plan, position: Any, result: Path, output: Path) -> None:
    _leave_terminal(output)
    from gradwatch.hosts.cli.repair.trial.watched import WatchedRun

    process, exit_now = os.getpid(), os._exit

    def tell(now: Position) -> None:
        position[:] = now

    def deliver(found: Run | GradwatchError) -> NoReturn:
        if os.getpid() == process:
            draft = result.with_suffix(".part")
            draft.write_bytes(pickle.dumps(found))
            draft.replace(result)
        exit_now(0)

    multiprocessing.set_start_method(None, force=True)  # that choice is the program's
    os.environ["MPLBACKEND"] = "agg"  # `plt.show()` would wait for someone to close a window
    with speaking(plan.language):
        WatchedRun(plan, tell, deliver).run()


def _leave_terminal(output: Path) -> None:
    """Become a group of processes that prints to a file, and that ends when gradwatch does."""
    if sys.platform != "win32":
        os.setsid()
    for number, path, mode in ((0, os.devnull, "rb"), (1, output, "ab"), (2, output, "ab")):
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    sys.stdout = sys.stderr = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    if parent := multiprocessing.parent_process():

        def end_with_parent() -> None:
            parent.join()
            _kill_group(os.getpid())

        threading.Thread(target=end_with_parent, daemon=True).start()


def _kill(process: BaseProcess) -> None:
    if process.pid is not None:
        process.kill()
        if sys.platform != "win32":
            _kill_group(process.pid)
        process.join()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):  # all of it has ended
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _crash(status: int) -> str:
    if status < 0:
        return say("repair.lost.signal", signal=signal.strsignal(-status))
    return say("repair.lost.status", status=status)


def _tail(output: Path) -> list[str]:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
