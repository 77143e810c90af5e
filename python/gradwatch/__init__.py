"""Find the in-place operation that broke PyTorch's backward pass.

Importing this package imports neither torch nor the rest of gradwatch: the pytest plugin is loaded
in every test run, wanted or not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradwatch.errors import GradwatchError, ReportError, StaleWriteError, UnsupportedTorchError

if TYPE_CHECKING:
    from gradwatch.hosts.ipython.magics import load_ipython_extension, unload_ipython_extension
    from gradwatch.render.torchviz import make_dot
    from gradwatch.report import Report, load
    from gradwatch.version import __version__ as __version__
    from gradwatch.watcher import Watcher, last, watch

__all__ = [
    "GradwatchError",
    "Report",
    "ReportError",
    "StaleWriteError",
    "UnsupportedTorchError",
    "Watcher",
    "last",
    "load",
    "load_ipython_extension",
    "make_dot",
    "unload_ipython_extension",
    "watch",
]


_HOMES = {
    "Report": "report",
    "load": "report",
    "Watcher": "watcher",
    "last": "watcher",
    "watch": "watcher",
    "make_dot": "render.torchviz",
    "load_ipython_extension": "hosts.ipython.magics",
    "unload_ipython_extension": "hosts.ipython.magics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradwatch' has no attribute {name!r}")
    return getattr(import_module(f"gradwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
