"""Telling what a `multiprocessing` process is for, before it starts."""

from multiprocessing.process import BaseProcess
from typing import Any

_HELPERS = ("torch.utils.data.", "torch._inductor.", "multiprocessing.managers")


def _home(process: Any) -> str:
    return getattr(getattr(process, "_target", None), "__module__", None) or ""


def is_helper(process: BaseProcess) -> bool:
    """It loads data, compiles or serves shared objects, and never trains."""
    return _home(process).startswith(_HELPERS)


def spawned_rank(process: Any) -> int | None:
    """The index that `torch.multiprocessing.spawn` gave it."""
    return process._args[1] if _home(process) == "torch.multiprocessing.spawn" else None


def function_of(process: Any) -> Any:
    """For a rank that is the user's own function, since PyTorch catches what that raises."""
    return process.run if spawned_rank(process) is None else process._args[0]


def replace_function(process: Any, function: Any) -> None:
    if spawned_rank(process) is None:
        process.run = function
    else:
        process._args = (function, *process._args[1:])
