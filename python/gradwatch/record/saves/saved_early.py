"""An argument that a custom Function's forward keeps for backward, and then writes to.

PyTorch takes the tensor only when forward returns. Nothing shows which values backward expects.
"""

import sys
from types import FrameType

from gradwatch.record.torch import nodes, tensors
from gradwatch.record.torch.nodes import RealNode


def identities_kept_at(address: int) -> list[int]:
    """Of what the running forward's `ctx` holds there. A weight or a buffer is meant to move."""
    context = _context(sys._getframe(1))
    held = tensors.among([*(context.to_save or ()), *vars(context).values()]) if context else []
    inputs = (one for one in held if one.requires_grad and not tensors.is_parameter(one))
    return [tensors.identity(one) for one in inputs if tensors.address(one) == address]


def _context(frame: FrameType | None) -> RealNode:
    while frame and frame.f_code.co_name != "forward":
        frame = frame.f_back
    names = frame.f_code.co_varnames[:1] if frame else ()
    first = frame.f_locals.get(names[0]) if frame and names else None
    return first if isinstance(first, nodes.CustomNode) else None
