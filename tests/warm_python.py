"""A Python that has imported torch, and forks a process for each command on its standard input.

The process ends as any Python does, exit handlers included. Its parent prints its exit status.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import sys
import tempfile

import torch._dynamo  # noqa: F401


def next_command():
    """Returns only in a child."""
    for line in sys.stdin:
        if not os.fork():
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    os._exit(0)


def carry_out(arguments, cwd, environment, streams, seconds):
    signal.alarm(seconds)
    for number, path in enumerate(streams):
        with open(path, "r+b") as stream:
            os.dup2(stream.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], cwd
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.freeze()
    if "triton" in sys.modules:  # at exit it lists its objects that were never collected
        atexit.register(gc.unfreeze)
    carry_out(**next_command())
