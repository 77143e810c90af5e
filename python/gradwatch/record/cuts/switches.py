"""The user's own `set_grad_enabled(False)`, which no block of the source need enclose."""

import sys
import threading
from collections import deque
from dataclasses import dataclass
from types import FrameType

from gradwatch.record import watches
from gradwatch.record.calls import stacks
from gradwatch.record.torch import modes
from gradwatch.record.torch.entrances import GRADIENT_SWITCH
from gradwatch.trace.frames import is_users_file
from gradwatch.trace.model import Call

MOST_KEPT = 32


@dataclass(slots=True)
class _Stretch:
    """The time for which one call had gradients off."""

    call: Call
    end: int = sys.maxsize


class _Here(threading.local):
    def __init__(self) -> None:
        self.stretches: deque[_Stretch] = deque(maxlen=MOST_KEPT)
        self.open: _Stretch | None = None


here = _Here()


def note(frame: FrameType | None, enabled: bool) -> None:
    """Before a switch that the user makes, and before any other while a stretch is open."""
    if not (enabled or modes.is_grad_enabled()):
        return
    if here.open:
        here.open.end, here.open = next(watches.clock), None
    if not enabled and frame and frame.f_code is GRADIENT_SWITCH:
        caller = frame.f_back
        if caller and is_users_file(caller.f_code.co_filename):
            watches.safely(_begin, caller)


def _begin(caller: FrameType) -> None:
    here.open = _Stretch(stacks.capture("set_grad_enabled", caller))
    here.stretches.append(here.open)


def in_force_at(call: Call) -> Call | None:
    """One from before a break in the watching may have been undone unseen."""
    for stretch in here.stretches:
        if watches.unbroken_since < stretch.call.time < call.time < stretch.end:
            return stretch.call
    return None
