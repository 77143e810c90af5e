"""Where this interpreter keeps its own code and its installed packages."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_LAUNCHER_ENDINGS = ("-script.py", "__main__.py")
"""Those of Windows. Elsewhere a launcher has no ending."""


def installed_as(filename: str) -> Path | None:
    """Its path within the folder of packages that holds it, such as `peft/utils/other.py`."""
    return _within(filename, _package_folders())


def is_pythons_own(filename: str) -> bool:
    """The standard library, or the launcher of an installed command."""
    # `os` tells where the library really loads from, which under Homebrew is not the prefix.
    library = (os.path.dirname(os.__file__), *map(sysconfig.get_path, ("stdlib", "platstdlib")))
    if _within(filename, library):
        return installed_as(filename) is None
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    script = _within(filename, (sysconfig.get_path("scripts", scheme) for scheme in schemes))
    return script is not None and (script.suffix != ".py" or filename.endswith(_LAUNCHER_ENDINGS))


def _package_folders() -> list[str]:
    """The interpreter's own, and those of other environments that it imports from."""
    beside_script = sys.argv and sys.path[:1] == [os.path.dirname(_real(sys.argv[0]))]
    entries = (entry for entry in sys.path[bool(beside_script) :] if isinstance(entry, str))
    borrowed = [entry for entry in entries if Path(entry).name in _PACKAGE_FOLDERS]
    own = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    return [*own, site.getusersitepackages(), *borrowed]


def _within(filename: str, folders: Iterable[str]) -> Path | None:
    """Either may be reached through a link."""
    paths = (os.path.abspath(filename), _real(filename))
    for folder in folders:
        for root in (os.path.abspath(folder) + os.sep, _real(folder) + os.sep):
            for path in paths:
                if os.path.normcase(path).startswith(os.path.normcase(root)):
                    return Path(path[len(root) :])
    return None


_real = cache(os.path.realpath)
