"""PyTorch's stacks of modes and of saved-tensor hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C

no_function_modes = _C.DisableTorchFunction
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack

DispatchMode = TorchDispatchMode
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
no_dispatch_modes = _disable_current_modes
no_python_dispatch = _C._DisableTorchDispatch
"""It silences subclasses too. Asking a jagged tensor for its size then kills the process."""

active_saved_hooks = _C._autograd._top_saved_tensors_default_hooks
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks

is_grad_enabled = torch.is_grad_enabled
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide gradwatch's own work on plain tensors from the user's modes and subclasses."""
    with no_function_modes(), no_python_dispatch(), _C._DisableFuncTorch():
        yield
