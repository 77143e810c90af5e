"""The saved-tensor hooks that are in force, which PyTorch does not tell before 2.8.

There gradwatch keeps a list of its own, for good: hooks may be entered between two watches.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from gradwatch.errors import UnsupportedTorchError
from gradwatch.record.torch.entrances import hide_from_compiler
from gradwatch.wording import say

Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]
_autograd: Any = torch._C._autograd


class _Entered(threading.local):
    def __init__(self) -> None:
        self.hooks: list[Hooks] = []


def _are_any_entered() -> bool:
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False


def _keep_own_list() -> Callable[[bool], Hooks | None]:
    if _are_any_entered():
        raise UnsupportedTorchError(say("versions.hooks_came_first", version=torch.__version__))
    entered = _Entered()
    real_push = _autograd._push_saved_tensors_default_hooks
    real_pop = _autograd._pop_saved_tensors_default_hooks

    def push(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
        real_push(pack, unpack)
        entered.hooks.append((pack, unpack))

    def pop() -> None:
        real_pop()
        del entered.hooks[-1:]

    hide_from_compiler(push, pop)
    _autograd._push_saved_tensors_default_hooks = push
    _autograd._pop_saved_tensors_default_hooks = pop
    return lambda _: entered.hooks[-1] if entered.hooks else None


innermost: Any = getattr(_autograd, "_top_saved_tensors_default_hooks", None) or _keep_own_list()
