"""Real processes of this interpreter, on the gradwatch under test."""

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import gradwatch

SECONDS = 170


def run_python(*arguments, cwd, **environment):
    """From its very start. If it imports torch, that takes seconds: see `run_warm`."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=_environment() | environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=SECONDS,
    )


def run_warm(*arguments, cwd, **environment):
    """Run a script or `-m module` with torch already imported, for a test not about start-up."""
    if not hasattr(os, "fork"):
        return run_python(*arguments, cwd=cwd, **environment)
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for path in streams:
            path.touch()
        command = {
            "arguments": list(map(str, arguments)),
            "cwd": str(cwd),
            "environment": _environment() | environment,
            "streams": list(map(str, streams)),
            "seconds": SECONDS,
        }
        print(json.dumps(command), file=_warm_python().stdin, flush=True)
        status = int(_warm_python().stdout.readline())
        printed = [path.read_text(encoding="utf-8", errors="replace") for path in streams[1:]]
    return subprocess.CompletedProcess(arguments, status, *printed)


@cache
def _warm_python():
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("warm_python.py")],
        env=_environment() | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.kill)
    return process


def _environment():
    """With no colour or rank inherited."""
    inherited = {"NO_COLOR", "FORCE_COLOR", "PY_COLORS", "RANK", "WORLD_SIZE", "PYTEST_ADDOPTS"}
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    source = str(Path(gradwatch.__file__).parents[1])
    return env | {"PYTHONPATH": source, "PYTHONIOENCODING": "utf-8"}


def gloo_on_loopback():
    """The environment for a job of several ranks on this machine."""
    loopback = {name for _, name in socket.if_nameindex()} & {"lo", "lo0"}
    return {"OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": loopback.pop()} if loopback else {})}
