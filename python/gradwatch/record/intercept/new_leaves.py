"""`Variable(x)` and `Parameter(x)`, which detach `x` with no call that a mode could see."""

from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from torch import Tensor

from gradwatch.record import watches
from gradwatch.record.calls import stacks
from gradwatch.record.cuts import calls, following
from gradwatch.record.intercept import mode
from gradwatch.record.torch import entrances, tensors

Function = Callable[..., Any]


def constructor(original: Function) -> Function:
    @wraps(original)
    def construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        made = original(kind, *args, **kwargs)
        if watches.is_recording() and mode.is_on():
            watches.safely(_note, kind.__name__, made, (*args, *kwargs.values()), stacks.caller())
        return made

    entrances.hide_from_compiler(construct)
    return construct


def _note(name: str, made: Tensor, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    for given in tensors.among(arguments)[:1]:
        if given.requires_grad or following.is_on:
            call = stacks.capture(name, caller)
            following.begin_at_new_cut(call, [given])
            if following.is_on:
                calls.note_new_leaf(call, made, given)
