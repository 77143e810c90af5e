"""Noticing the processes that watched code starts, and handing them to a host that follows."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from gradwatch.record import watches
from gradwatch.record.torch import workers
from gradwatch.trace.frames import PACKAGE_FOLDER, is_users_file
from gradwatch.trace.installed import is_pythons_own
from gradwatch.trace.processes import Child, Follower

Function = Callable[..., Any]
_RUNS_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|accelerate|deepspeed)(\.exe)?(\s|$)|\.py\b")
_PLAIN_FLAG = re.compile(r"-([uOB]+|[XW].+)")


def process_start(original: Function) -> Function:
    def start(process: BaseProcess) -> Any:
        if not watches.running or workers.is_helper(process):
            return original(process)
        child = Child(process.name, workers.spawned_rank(process), _is_started_by_user())
        follower = _follower()
        stand_in = follower and watches.safely(
            follower.function_for, child, workers.function_of(process)
        )
        own_run = {name: value for name, value in vars(process).items() if name == "run"}
        try:
            if stand_in:
                workers.replace_function(process, stand_in)
            original(process)
        finally:
            vars(process).pop("run", None)
            vars(process).update(own_run)
        _note(child, follower if stand_in else None, stand_in, process.pid)
        return None

    return start


def command_start(original: Function) -> Function:
    def __init__(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if not watches.running or not isinstance(args, str | list | tuple):
            return original(process, args, *more, **options)  # type: ignore[no-any-return]
        words = [args] if isinstance(args, str) else list(map(str, args))
        environment = os.environ if options.get("env") is None else options["env"]
        child = Child(_brief(words), _new_rank(environment), _is_started_by_user())
        is_plain = not (more or options.get("shell") or options.get("executable"))
        start = _program_start(words, environment) if is_plain and child.rank is not None else 0
        follower = _follower() if start else None
        stand_in = follower and watches.safely(follower.arguments_for, child, words[start:])
        original(process, words[:start] + stand_in if stand_in else args, *more, **options)
        process.args = args
        if stand_in or _RUNS_PYTHON.search(" ".join(words)):
            _note(child, follower if stand_in else None, stand_in, process.pid)
        return None

    return __init__


def shell_command(original: Function) -> Function:
    def system(command: Any) -> Any:
        if watches.running and _RUNS_PYTHON.search(str(command)):
            _note(Child(str(command), None, _is_started_by_user()))
        return original(command)

    return system


def _follower() -> Follower | None:
    return next(filter(None, (recording.follower for recording in watches.audience())), None)


def _note(
    child: Child, follower: Follower | None = None, stand_in: object = None, pid: int | None = None
) -> None:
    if follower and pid:
        watches.safely(follower.note_started, stand_in, pid)
    for recording in watches.audience():
        if not (follower and recording.follower is follower):
            recording.add_unwatched_process(child)


def _is_started_by_user() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and _is_on_the_way(frame.f_code.co_filename):
        frame = frame.f_back
    return is_users_file(frame.f_code.co_filename)


def _is_on_the_way(filename: str) -> bool:
    return filename.startswith(PACKAGE_FOLDER) or is_pythons_own(filename)


def _brief(words: list[str]) -> str:
    return " ".join(os.path.basename(word) if os.path.isabs(word) else word for word in words)


def _new_rank(environment: Mapping[Any, Any]) -> int | None:
    """Launchers tell each process its rank through a variable. Lightning sets only the second."""
    for name in ("RANK", "LOCAL_RANK"):
        if (rank := str(environment.get(name))) != os.environ.get(name) and rank.isdecimal():
            return int(rank)
    return None


def _program_start(words: list[str], environment: Mapping[Any, Any]) -> int:
    """Where a script or `-m` stands in a command of this interpreter's. 0 for any other command."""
    finds_gradwatch = os.environ.get("PYTHONPATH", "") in environment.get("PYTHONPATH", "")
    if words[:1] != [sys.executable] or not finds_gradwatch or "gradwatch" in words:
        return 0
    start = next((i for i, word in enumerate(words) if i and not _PLAIN_FLAG.fullmatch(word)), 0)
    is_module = words[start] == "-m" and len(words) > start + 1
    return start if is_module or not words[start].startswith("-") else 0
