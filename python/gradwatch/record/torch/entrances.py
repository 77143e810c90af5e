"""The places in PyTorch that gradwatch wraps, and the frames and hooks that it recognises."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch._dynamo.eval_frame
import torch._dynamo.trace_rules
import torch.fx.traceback
from torch.optim import optimizer as optimizers
from torch.utils.data._utils import fetch

_C: Any = torch._C

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
MODULE_CALL_BODY = torch.nn.Module._call_impl.__code__
GRADIENT_SWITCH = torch.set_grad_enabled.__init__.__code__
PARALLEL_APPLY = torch.nn.parallel.parallel_apply.__code__
"""It starts a thread for each GPU of a `DataParallel`, and waits for them."""

NATIVE_APPLY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
"""If so, as in 2.16, an `apply` that was bound before the watch began passes no wrapper."""
node_creation_hook = getattr(torch.autograd.graph, "node_creation_hook", None)

# The calls that a function mode does not see, each as its owner and attribute.
ENGINE = (torch.autograd, "_engine_run_backward")
FUNCTION_APPLY = (
    torch.autograd.Function if NATIVE_APPLY else torch.autograd.function._SingleLevelFunction,
    "apply",
)
native_apply = vars(_C._FunctionBase)["apply"]
COMPILED_SWITCH = (torch._dynamo.eval_frame, "_maybe_set_eval_frame")
SCRIPT_CALLS = [(_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__")]
REPLICATE = (torch.nn.Module, "_replicate_for_data_parallel")
BATCH_LOADING = (fetch._MapDatasetFetcher, "fetch")
NEW_PARAMETER = (torch.nn.Parameter, "__new__")
NEW_VARIABLE = (type(torch.autograd.Variable), "__call__")
"""A class whose `__new__` is in C never recovers from having it replaced."""
TOTAL_NORM = (torch.nn.utils.clip_grad, "_get_total_norm")
"""From 2.6. `clip_grad_norm_` looks it up at each call, however that was imported."""
ANOMALY_STACK = (torch.fx.traceback, "format_stack")
PROFILER_BLOCK = torch.autograd.profiler.record_function
"""`Optimizer.step` runs inside one, which is left even if the step raises."""
for _owner, _attribute in (ENGINE, FUNCTION_APPLY, COMPILED_SWITCH, *SCRIPT_CALLS):
    getattr(_owner, _attribute)


def engine_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = ("outputs", "grads", "keep_graph", "create_graph", "inputs")
    return dict(zip(names, args, strict=False), **kwargs)


def engine_arguments_in(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    return engine_arguments((variables["t_outputs"], *variables["args"]), variables["kwargs"])


def is_compiled_entry(frame: FrameType) -> bool:
    code = frame.f_code  # before 2.8 it has the same name as the entry to a disabled region
    return code.co_name == "compile_wrapper" or (
        code.co_name == "_fn" and "cleanups" in code.co_varnames
    )


_frames = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_frames, "set_code_exec_strategy")
if not _SKIPS_CALLEES:  # before 2.7 they are skipped by their folder, in a list that only grows
    torch._dynamo.trace_rules.add("gradwatch")


def hide_from_compiler(*functions: Callable[..., Any]) -> None:
    """Keep `torch.compile` from compiling these functions, or what they call."""
    for function in functions:
        if _SKIPS_CALLEES:
            skip = _frames._FrameAction.SKIP
            _frames.set_code_exec_strategy(
                function.__code__, _frames._FrameExecStrategy(skip, skip)
            )
        else:
            _frames.skip_code(function.__code__)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Besides gradwatch's own two."""
    shared = len(optimizers._global_optimizer_pre_hooks) + len(
        optimizers._global_optimizer_post_hooks
    )
    return shared > 2 or bool(
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def refused_by_optimizer(error: BaseException, raiser: FrameType) -> torch.Tensor | None:
    """The tensor of "can't optimize a non-leaf Tensor"."""
    is_adding = raiser.f_code.co_qualname == "Optimizer.add_param_group"
    return raiser.f_locals.get("param") if is_adding and "non-leaf" in str(error) else None


def refused_by_scaler(error: BaseException, raiser: FrameType) -> torch.optim.Optimizer | None:
    """The one of "No inf checks were recorded", none of whose weights has a gradient."""
    is_stepping = raiser.f_code.co_qualname == "GradScaler.step"
    return raiser.f_locals.get("optimizer") if is_stepping and "inf checks" in str(error) else None


def module_members(
    module: torch.nn.Module,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Children, parameters and buffers, without running any method that a user may override."""
    state = vars(module)
    return state.get("_modules", {}), state.get("_parameters", {}), state.get("_buffers", {})


def modules_within(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Itself and all below it, again without a method that a user may override."""
    found, seen = [module], {id(module), id(None)}
    for one in found:
        children = {id(child): child for child in module_members(one)[0].values()}
        found += [child for key, child in children.items() if key not in seen]
        seen.update(children)
    return found
