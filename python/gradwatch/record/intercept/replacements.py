"""Putting wrappers in the place of attributes, and taking them out again."""

import functools
import types
from collections.abc import Callable
from typing import Any

_INHERITED: Any = object()


class Replacements:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        replacement = make(getattr(owner, name))
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._made:
            owner, name, original, replacement = self._made[-1]
            # If someone has wrapped it since, ours stays, and passes calls through.
            if vars(owner).get(name) is replacement:
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            self._made.pop()


def disguised(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """The wrapper with the original's name, signature and source.

    TorchScript reads the original's source, but looks its names up in the wrapper's globals.
    """

    def twin(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    scope = getattr(original, "__globals__", twin.__globals__)
    copy = types.FunctionType(twin.__code__, scope, closure=twin.__closure__)
    return functools.update_wrapper(copy, original)
