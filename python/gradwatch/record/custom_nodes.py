"""Custom Functions whose `apply` passes no wrapper, as one bound early does on newer PyTorch."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradwatch.record import attachments, internals, stacks
from gradwatch.record.internals import RealNode
from gradwatch.record.state import State
from gradwatch.trace.frames import PACKAGE_FOLDER


def watching_creation(state: State) -> AbstractContextManager[Any]:
    if not (internals.NATIVE_APPLY and internals.node_creation_hook):
        return nullcontext()

    def created(real: RealNode) -> None:
        if not isinstance(real, internals.CustomNode) or not state.is_recording():
            return
        caller = sys._getframe(1)
        if caller.f_code.co_filename.startswith(PACKAGE_FOLDER):
            return
        with state.guarded():
            state.coasting.catch_up()
            op = real.name().removesuffix("Backward") + ".apply"
            call = state.thread.compiled or stacks.capture(op, caller)
            number = internals.sequence_number(real)
            hooked = internals.active_saved_hooks(False) is not None
            made = state.graph.record(real, (number, number + 1, call), state.thread.spans, hooked)
            attachments.attach_hidden(state.graph, made, [])

    internals.hide_from_compiler(created)
    hook: AbstractContextManager[Any] = internals.node_creation_hook(created)
    return hook
