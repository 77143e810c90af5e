"""Where this interpreter keeps its own code and its installed packages."""

import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_LAUNCHER_ENDINGS = ("-script.py", "__main__.py")
"""Those of Windows. Elsewhere a launcher has no ending."""


def installed_as(filename: str) -> str | None:
    """Its path within the folder of packages that holds it, such as `peft/utils/other.py`."""
    entries = tuple(entry for entry in sys.path if isinstance(entry, str))
    return _within(filename, _package_folders(entries, *sys.argv[:1]))


def is_pythons_own(filename: str) -> bool:
    """The standard library, or the launcher of an installed command."""
    # `os` tells where the library really loads from, which under Homebrew is not the prefix.
    if _within(filename, (os.path.dirname(os.__file__), _path("stdlib"), _path("platstdlib"))):
        return installed_as(filename) is None
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    script = _within(filename, tuple(_path("scripts", scheme) for scheme in schemes))
    return script is not None and (not script.endswith(".py") or script.endswith(_LAUNCHER_ENDINGS))


# The first watch asks about each of thousands of modules, hence the caches.
@cache
def _package_folders(entries: tuple[str, ...], script: str | None = None) -> tuple[str, ...]:
    """The interpreter's own, and those of other environments that it imports from."""
    beside_script = script is not None and entries[:1] == (os.path.dirname(_real(script)),)
    borrowed = (entry for entry in entries[beside_script:] if Path(entry).name in _PACKAGE_FOLDERS)
    return _path("purelib"), _path("platlib"), site.getusersitepackages(), *borrowed


def _within(filename: str, folders: tuple[str, ...]) -> str | None:
    """Either may be reached through a link."""
    folder, name = os.path.split(filename)
    inner = _folder_within(folder, folders)
    return None if inner is None else inner + name


@cache
def _folder_within(folder: str, folders: tuple[str, ...]) -> str | None:
    for root in (spelling for one in folders for spelling in _spellings(one)):
        for path in _spellings(folder):
            if os.path.normcase(path).startswith(os.path.normcase(root)):
                return path[len(root) :]
    return None


@cache
def _spellings(folder: str) -> tuple[str, str]:
    return os.path.abspath(folder) + os.sep, _real(folder) + os.sep


_real = cache(os.path.realpath)
_path = cache(sysconfig.get_path)
