"""PyTorch's stacks of modes and of saved-tensor hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gradwatch.record.torch import hook_stack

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

active_saved_hooks = hook_stack.innermost
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
allows_saved_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled

is_grad_enabled = torch.is_grad_enabled
is_jit_tracing: Callable[[], bool] = _C._is_tracing
no_transforms = _C._DisableFuncTorch
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active


def are_saves_hooked() -> bool:
    return active_saved_hooks(False) is not None


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that an op writes to, as a dispatch mode is shown it."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [
        given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def draws_or_communicates(op: Any) -> bool:
    """It draws random numbers, or is from outside ATen and may do anything."""
    is_own = op.namespace in ("aten", "prim", "prims", "mkldnn")
    return not is_own or (
        torch.Tag.nondeterministic_seeded in op.tags and "backward" not in str(op)
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide gradwatch's own work on plain tensors from the user's modes and subclasses."""
    with no_function_modes(), no_python_dispatch(), no_transforms():
        if not _C._meta_in_tls_dispatch_include():
            yield
            return
        # Within a fake tensor's kernel, as while a backward is compiled, no op would see data.
        with _C._PreserveDispatchKeyGuard():
            _C._set_meta_in_tls_dispatch_include(False)
            yield
