"""Reading the variables of a frame of the user's, and leaving it as it was."""

import sys
from types import FrameType
from typing import Any


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, asking leaves a copy on the frame that would keep its tensors alive."""
    mirror = frame.f_locals
    found = dict(mirror)
    # A debugger writes the copy back to the frame, and `locals()` hands out the very same dict.
    if type(mirror) is dict and not frame.f_trace and sys.getrefcount(mirror) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            mirror.pop(name, None)
    return found
