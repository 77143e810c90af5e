"""The errors that come of taking a computed tensor for a leaf. Autograd raises neither of them."""

import traceback
from types import FrameType, TracebackType
from weakref import ref

from torch import Tensor

from gradwatch.record.calls import stacks
from gradwatch.record.saves import alarms, graph, variables
from gradwatch.record.torch import entrances, nodes, tensors
from gradwatch.record.watches import clock
from gradwatch.trace.frames import line_key
from gradwatch.trace.incident import Incident
from gradwatch.trace.model import GRADIENT_OP, Call, IncidentKind

_last_read: tuple[Call, ref[Tensor]] | None = None


def note_missing_gradient(tensor: Tensor, caller: FrameType) -> None:
    """The user's code has read a `.grad` that is None."""
    global _last_read
    # Asking for the node of a view that has been written would rebuild it.
    is_computed = tensors.base(tensor) is not tensor or nodes.of(tensor) is not None
    is_dropped = is_computed and not tensor.retains_grad
    _last_read = (stacks.capture(GRADIENT_OP, caller), ref(tensor)) if is_dropped else None


def explain(error: BaseException, since: int) -> None:
    """For the exception that ended a watch which began at that time."""
    if not (levels := _levels(error.__traceback__)):
        return
    if (tensor := entrances.refused_by_optimizer(error, levels[0].tb_frame)) is not None:
        frames = tuple((one.tb_frame.f_code, one.tb_lasti) for one in levels)
        call = Call(next(clock), "Optimizer", frames, None)
    elif _last_read and _last_read[0].time > since and _has_tripped_on(_last_read[0], error):
        call, tensor = _last_read[0], _last_read[1]()
    if tensor is not None and (real := nodes.of(tensor)) is not None:
        (node,) = graph.record([real])
        incident = Incident(IncidentKind.NOT_LEAF, node, message=str(error), refused=call)
        incident.frames = variables.describe_stack(levels[0].tb_frame)
        alarms.report(incident)


def _levels(level: TracebackType | None) -> list[TracebackType]:
    """Innermost first."""
    found = []
    while level:
        found.append(level)
        level = level.tb_next
    return found[::-1]


def _has_tripped_on(read: Call, error: BaseException) -> bool:
    """Python refused to work with a None, on the line that read it."""
    is_about_none = isinstance(error, TypeError | AttributeError) and "NoneType" in str(error)
    return is_about_none and line_key(read) in {
        (one.filename, line)
        for one in traceback.extract_tb(error.__traceback__)
        for line in range(one.lineno or 0, (one.end_lineno or 0) + 1)
    }
