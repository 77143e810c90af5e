"""The exceptions that gradwatch raises."""


class GradwatchError(Exception):
    """The base of gradwatch's own errors."""


class ReportError(GradwatchError, ValueError):
    """A report could not be read or written."""


class UnsupportedTorchError(GradwatchError, ImportError):
    """PyTorch is missing, too old, or lacks something that recording needs."""


class StaleWriteError(GradwatchError, RuntimeError):
    """Raised by `--break` at a write to a tensor that a live graph has saved."""


class SettingsError(GradwatchError, ValueError):
    """`[tool.gradwatch]` in pyproject.toml cannot be used."""
