"""Running a script or module as `__main__`, the way the interpreter does.

`runpy` would do it for the length of a call. But exit handlers, pickle and worker processes look
for `__main__` afterwards, and it gives a script a relative `__file__`.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import threading
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from gradwatch.errors import GradwatchError
from gradwatch.settings import Settings, read_settings
from gradwatch.trace.versions import remember_files
from gradwatch.wording import say


class LaunchError(GradwatchError):
    """There is no program to run."""


@dataclass(frozen=True)
class Program:
    target: str
    arguments: list[str]
    is_module: bool

    def check(self) -> None:
        """Refuse a missing script now, before the seconds that importing torch takes."""
        if not self.is_module and not os.path.exists(self.target):
            raise LaunchError(say("launch.no_file", path=self.target))

    def settings(self) -> Settings:
        """Those of the script's own project, if it has any."""
        return read_settings() if self.is_module else read_settings(Path(self.target).parent)

    def run(self, main: ModuleType) -> None:
        """Run in the empty module `main`, which becomes `__main__` for good."""
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        if self.is_module:
            _set_first_path_entry(os.getcwd())
            spec = _find_module(self.target)
            code = _load_spec(main, spec)
            sys.argv[0] = spec.origin or self.target
        elif (importer := pkgutil.get_importer(os.path.abspath(self.target))) is not None:
            _set_first_path_entry(os.path.abspath(self.target), always=True)
            if (inner := importer.find_spec("__main__")) is None:
                raise LaunchError(say("launch.no_main", path=self.target))
            code = _load_spec(main, inner)
        else:
            _set_first_path_entry(os.path.dirname(os.path.realpath(self.target)))
            code = _load_script(main, os.path.abspath(self.target))
        sys.modules["__main__"] = main
        try:
            exec(code, vars(main))
        except SystemExit:
            _wait_for_threads()
            raise
        _wait_for_threads()


def _wait_for_threads() -> None:
    """Python's own way, which also ends idle executors and lets a thread wait for the main one."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    if not all(thread.daemon for thread in others):
        threading._shutdown()  # type: ignore[attr-defined]


def without_launch_frames(error: BaseException) -> BaseException:
    """Start the traceback at the program's own first frame."""
    entry = error.__traceback__
    while entry is not None:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("gradwatch", "importlib"):
            break
        entry = entry.tb_next
    return error.with_traceback(entry)


def _set_first_path_entry(entry: str, *, always: bool = False) -> None:
    """Replace the entry that Python added for gradwatch itself. Under `-P` it added none."""
    if not sys.flags.safe_path:
        sys.path[0] = entry
    elif always:
        sys.path.insert(0, entry)


def _find_module(name: str) -> ModuleSpec:
    if name.startswith(".") or not name:
        raise LaunchError(say("launch.relative", name=name))
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # a parent package exists, and failed to import something else
        spec = None
    if spec is None:
        key = "launch.file_as_module" if name.endswith(".py") else "launch.no_module"
        raise LaunchError(say(key, name=name))
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _load_spec(main: ModuleType, spec: ModuleSpec) -> CodeType:
    get_code = getattr(spec.loader, "get_code", None)
    code: CodeType | None = get_code(spec.name) if get_code else None
    if code is None:
        raise LaunchError(say("launch.no_code", name=spec.name))
    vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(main).update(__package__=spec.parent, __spec__=spec)
    return code


def _load_script(main: ModuleType, path: str) -> CodeType:
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        raise LaunchError(say("launch.unreadable", path=path, reason=error.strerror)) from None
    remember_files([path])
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    return compile(source, path, "exec", dont_inherit=True)
