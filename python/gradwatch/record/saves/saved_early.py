"""An argument that a custom Function's forward keeps for backward, and then writes to.

PyTorch takes the tensor only when forward returns, so its check starts from the new version.
"""

import sys
from types import FrameType

from torch import Tensor

from gradwatch.record.saves import graph, live
from gradwatch.record.saves.live import LiveSave
from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode
from gradwatch.trace.model import KeptAs


def stand_in(address: int) -> LiveSave | None:
    """For the node's own save, if `ctx` holds that memory by now. A buffer may be meant to move."""
    context = _context(sys._getframe(1))
    held = tensors.among([*(context.to_save or ()), *vars(context).values()]) if context else []
    kept = (one for one in held if tensors.address(one) == address and one.requires_grad)
    return next((live.begin("", one, None, KeptAs.STASHED, counter=False) for one in kept), None)


def _context(frame: FrameType | None) -> RealNode:
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    names = frame.f_code.co_varnames[:1] if frame else ()
    first = frame.f_locals.get(names[0]) if frame and names else None
    return first if isinstance(first, nodes.CustomNode) else None


def hand_over(early: LiveSave, real: RealNode, results: list[Tensor]) -> bool:
    """Returns whether its values were lost. One that is marked dirty is meant to change."""
    is_dirty = early.save.identity in map(tensors.identity, results)
    own = [one for one in graph.live_saves(real) if one.save.identity == early.save.identity]
    is_lost = bool(own) and not is_dirty and early.is_spoiled()
    for one in own if is_lost else ():
        one.copy, one.fingerprint = early.copy, early.fingerprint
        for hit in early.save.hits:
            one.add_hit(hit._replace(bumped=False))
    early.release()
    return is_lost
