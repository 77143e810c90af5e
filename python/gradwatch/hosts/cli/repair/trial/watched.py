"""Running the program under watch, and stopping it where the plan says."""

import contextlib
import functools
import gc
import io
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch._dynamo  # optimizers import it on first use: once for all runs is quicker
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwatch.errors import GradwatchError
from gradwatch.hosts.cli.program import LaunchError, without_launch_frames
from gradwatch.hosts.cli.repair.runs import Plan, Position, Run, later, past
from gradwatch.hosts.cli.repair.trial.gradients import GradientLog, leaves_behind
from gradwatch.hosts.cli.repair.trial.imports import import_patched
from gradwatch.hosts.cli.repair.trial.seeds import seed_alike
from gradwatch.record.torch import compiler, entrances, modes, nodes
from gradwatch.trace.recording import Options, describe_fault
from gradwatch.watcher import Watcher
from gradwatch.wording import code, say


class WatchedRun:
    """It takes the process over, and never undoes what it sets up."""

    def __init__(
        self,
        plan: Plan,
        tell: Callable[[Position], None],
        deliver: Callable[[Run | GradwatchError], NoReturn],
    ) -> None:
        self._plan, self._tell, self._deliver = plan, tell, deliver
        self._main = ModuleType("__main__")
        self._watcher = Watcher(
            Options(deep=plan.deep, eager=plan.eager),
            None,
            vars(self._main),
            settings=plan.program.settings(),
        )
        self._log = GradientLog()
        self._process, self._exit = os.getpid(), os._exit
        self._lock = threading.RLock()
        self._sources = import_patched(plan.patched)
        self._seeds = seed_alike(plan.seeds)
        self._until = plan.until
        self._alarm_at: Position | None = None
        self._optimizers = self._steps = self._updates = self._passes = 0
        self._failure = ""

    def run(self) -> NoReturn:
        self._intercept()
        self._watcher.start()
        try:
            with self._saves():
                self._plan.program.run(self._main)
        except LaunchError as error:
            self._deliver(error)
        except SystemExit as ending:
            self._end(ending.code)
        except BaseException as error:
            self._watcher.__exit__(type(error), error, None)
            traceback.print_exception(without_launch_frames(error))
            self._failure = _described(error)
        self._end(0)

    def _intercept(self) -> None:
        """Before the watcher starts, so that the engine's wrapper lies under the watcher's."""
        build = Optimizer.__init__

        @functools.wraps(build)
        def build_numbered(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            self._log.number(optimizer)
            build(optimizer, *args, **kwargs)

        engine = functools.partial(self._run_pass, getattr(*entrances.ENGINE))
        for owner, name, replacement in (
            (Optimizer, "__init__", build_numbered),
            (*entrances.ENGINE, engine),
            (os, "_exit", self._end),
        ):
            setattr(owner, name, replacement)
        register_module_parameter_registration_hook(self._log.name_weight)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _saves(self) -> contextlib.AbstractContextManager[Any]:
        if not self._plan.copy_saves:
            return contextlib.nullcontext()

        def copy(tensor: Tensor) -> Tensor:
            with modes.no_function_modes():
                self._log.note_precision(tensor.dtype)
                return tensor.detach().clone()

        def copy_again(tensor: Tensor) -> Tensor:
            """A custom backward may write to what it is given."""
            with modes.no_function_modes():
                return tensor.clone()

        return torch.autograd.graph.saved_tensors_hooks(copy, copy_again)

    def _run_pass(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if compiler.is_tracing():  # it traces a pass, on tensors that have no values
            return engine(*args, **kwargs)
        arguments = entrances.engine_arguments(args, kwargs)
        with self._noting():
            leaves = leaves_behind(arguments["outputs"])
            if nodes.running_node() is None:  # or a checkpoint runs it within another pass
                self._updates += self._log.before_pass()
                self._stop_if_due()
                self._passes += 1
        if self._plan.keep_graphs:
            args = (*args[:2], True, *args[3:])
        try:
            results = engine(*args, **kwargs)
        except Exception as error:
            self._failure = _described(error)  # the program may catch it
            raise
        with self._noting():
            self._log.after_pass(leaves, None if arguments.get("accumulate_grad") else results)
        return results

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        with self._noting():
            self._stop_if_due()
            if not _has_closure(args, kwargs):
                self._note_step(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _has_closure(args, kwargs):  # which computed the gradients
            with self._noting():
                self._note_step(optimizer)

    def _note_step(self, optimizer: Optimizer) -> None:
        self._log.step(optimizer)
        self._steps += 1

    @property
    def _position(self) -> Position:
        return Position(self._steps or self._updates, self._passes)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        """For this class's own work, which the watcher must not see nor the program catch."""
        try:
            with self._lock, modes.no_function_modes():
                if self._alarm_at is None and self._watcher.alarmed:
                    self._note_alarm()
                yield
                self._tell(self._position)
        except Exception as error:
            fault = code(describe_fault(error))
            self._deliver(GradwatchError(say("repair.error.fault", fault=fault)))

    def _note_alarm(self) -> None:
        self._log.working = False
        self._alarm_at, self._optimizers = self._position, len(self._log.optimizers)
        if not self._plan.copy_saves:
            self._until = later(past(self._alarm_at, self._optimizers), self._until)

    def _stop_if_due(self) -> None:
        here, until = self._position, self._until
        if until and (here.steps >= until.steps or here.passes >= until.passes):
            self._conclude(finished=False)

    def _end(self, status: object) -> NoReturn:
        if os.getpid() != self._process:  # a worker that the program forked
            self._exit(status if isinstance(status, int) else bool(status))
        if status and not self._failure:
            self._failure = code(f"exit({status!r})")
        with self._noting():
            self._updates += self._log.before_pass()
            self._conclude(finished=True)

    def _conclude(self, *, finished: bool) -> NoReturn:
        """The program gets no exception, so it cannot go on, or save a half-trained model."""
        self._log.close(finished=finished)
        _flush_open_files()
        self._deliver(
            Run(
                report=self._watcher.report,
                sources=self._sources,
                seeds=self._seeds,
                tracks=self._log.tracks,
                unreached=self._log.unreached(),
                position=self._position,
                alarm_at=self._alarm_at,
                optimizers=self._optimizers,
                rounding=self._log.rounding,
                finished=finished,
                failure=self._failure,
                faulted=self._watcher.faulted,
            )
        )


def _flush_open_files() -> None:
    """The process ends with none of Python's cleaning up."""
    for one in gc.get_objects():
        if type(one) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                one.flush()


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _described(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0]
    return code(f"{type(error).__name__}: {first_line}".removesuffix(": "))
