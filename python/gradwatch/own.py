"""Checking the names of the installed packages that someone wants counted as their own code."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec

from gradwatch.errors import GradwatchError
from gradwatch.wording import code, say


def checked_packages(names: Iterable[str]) -> tuple[str, ...]:
    """Nothing is imported to find out, since that would run the package's code."""
    names = (names,) if isinstance(names, str) else tuple(names)
    for name in names:
        package, *_ = parts = str(name).split(".")
        if not all(map(str.isidentifier, parts)):
            raise GradwatchError(say("library.not_a_name", name=code(str(name))))
        if package in ("torch", "gradwatch"):
            raise GradwatchError(say("library.reserved", name=code(name)))
        if package not in sys.modules and find_spec(package) is None:
            raise GradwatchError(say("library.not_installed", name=code(name)))
    return names
