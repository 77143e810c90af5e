"""What `torch.compile` has traced, as calls that can be made again on tensors with no data."""

from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx
from torch._dynamo import eval_frame
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map

NODE_MAKER = (SubgraphTracer, "create_node")
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
_DEFAULT_DEVICE = DeviceContext.__torch_function__.__code__
"""It only hands each call on."""
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_needed_by(caller: FrameType | None) -> bool:
    """`torch.cond` and its kind compile their branches, and do not work otherwise."""
    module = caller.f_globals.get("__name__", "") if caller else ""
    return module.startswith(("torch._higher_order_ops", "torch.nn.attention"))


def allow_no_graph() -> None:
    """With `fullgraph=True`, newer releases raise if a call compiled nothing."""
    set_count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if set_count and set_count(-1) >= 0:
        set_count(1)


def is_tracing() -> bool:
    """Unlike `is_compiling()` on older releases, it holds while backward is traced too."""
    return torch._guards.TracingContext.try_get() is not None


def is_own_error(error: BaseException | None) -> TypeGuard[Exception]:
    """It was raised by compiling, and not by running what was compiled."""
    return isinstance(error, TorchDynamoException)


def is_outermost(tracer: Any) -> bool:
    return tracer.parent is None


def traced_frames(tracer: Any) -> Iterator[tuple[CodeType, int]]:
    """Where the compiler stands in the code that it reads, innermost first."""
    reader = tracer.output_graph.current_tx
    while reader is not None:
        # After a graph break it reads a rewritten copy of the function.
        resumed = ContinueExecutionCache.generated_code_metadata.get(reader.f_code)
        code = resumed.code if resumed else reader.f_code
        # It adds and drops instructions too, so its own offsets are not the code's.
        offset = _offsets(code).get(reader.current_instruction.positions)
        if offset is not None and code is not _DEFAULT_DEVICE:
            yield code, offset
        reader = getattr(reader, "parent", None)


@lru_cache(maxsize=64)
def _offsets(code: CodeType) -> dict[Any, int]:
    return {place: 2 * at for at, place in enumerate(code.co_positions())}


def without_data() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


class TracedCall:
    """A copy of a node, since the compiler empties those of a call or a graph that failed."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self.arguments: Any = node.args, node.kwargs
        self._reads_values = any(_example(one) is not None for one in node.all_input_nodes)
        self._example = None

    def take_example(self) -> bool:
        """The compiler works it out after it has made the node. Returns whether it has."""
        self._example = _example(self.node)
        return self._example is not None

    @property
    def is_plain(self) -> bool:
        """Not an input, a subgraph, a sum of sizes, or a switch other than that of grad mode."""
        if self.node.op not in ("call_function", "call_method"):
            return False
        if self.node.target is torch._C._set_grad_enabled:
            return True
        has_subgraph = isinstance(self.node.target, torch._ops.HigherOrderOperator)
        is_on_values = self._reads_values or self._example is not None
        return is_on_values and not (has_subgraph or isinstance(self._example, _SYMBOLS))

    def stand_in(self) -> Any:
        """A value like the one that the compiler took it to have. Call it `without_data`."""
        return tree_map(_like, self._example)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _like(value: Any) -> Any:
    if isinstance(value, _SYMBOLS):
        return value.node.hint
    if not isinstance(value, Tensor):
        return value
    made = torch.empty([*map(_like, value.shape)], dtype=value.dtype, device=value.device)
    with torch.enable_grad():
        made.requires_grad_(value.requires_grad)
        return made if value.is_leaf else made.clone()
