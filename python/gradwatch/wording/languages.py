"""Which language gradwatch speaks: the one asked for, or JupyterLab's, or the locale's."""

import locale
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

VARIABLE = "GRADWATCH_LANG"
ENGLISH = "en"
LANGUAGES = {ENGLISH: "english", "zh": "chinese"}
"""Each folder of the catalogue, and how Windows starts the names of its locales."""

_LOCALE_VARIABLES = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
_LAB_SETTINGS = "@jupyterlab/translation-extension/plugin.jupyterlab-settings"

_spoken: ContextVar[str | None] = ContextVar("language", default=None)


def current() -> str:
    return _spoken.get() or named(os.environ.get(VARIABLE) or _of_lab() or _of_locale()) or ENGLISH


def named(name: str) -> str | None:
    """The catalogue's language for a name such as `zh`, `zh-CN` or `zh_CN.UTF-8`, if it has one."""
    start = re.split("[^a-z]", name.lower())[0]
    return next((code for code, long in LANGUAGES.items() if start in (code, long)), None)


@contextmanager
def speaking(language: str | None) -> Iterator[None]:
    """Use this language for the length of a block. None changes nothing."""
    token = _spoken.set((named(language) or ENGLISH) if language else _spoken.get())
    try:
        yield
    finally:
        _spoken.reset(token)


def _of_locale() -> str:
    given = next(filter(None, map(os.environ.get, _LOCALE_VARIABLES)), None)
    return given or locale.setlocale(locale.LC_CTYPE)


def _of_lab() -> str | None:
    """What was chosen under Settings, Language, if Jupyter started this process."""
    if "JPY_SESSION_NAME" not in os.environ:
        return None
    import json5
    from jupyter_core.paths import jupyter_config_dir

    default = Path(jupyter_config_dir(), "lab", "user-settings")
    path = Path(os.environ.get("JUPYTERLAB_SETTINGS_DIR") or default, _LAB_SETTINGS)
    try:
        chosen = str(json5.loads(path.read_text("utf-8"))["locale"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return None if chosen == "default" else chosen
