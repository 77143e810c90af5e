"""PyTorch to trace. Importing this package imports torch, and checks its version first."""

import re
from importlib import import_module

from gradwatch.errors import UnsupportedTorchError
from gradwatch.wording import say

OLDEST_TORCH = (2, 5)


def _check_torch() -> None:
    oldest = "{}.{}".format(*OLDEST_TORCH)
    try:
        import torch
    except ImportError as error:
        raise UnsupportedTorchError(say("versions.missing", oldest=oldest, error=error)) from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        raise UnsupportedTorchError(
            say("versions.too_old", oldest=oldest, version=torch.__version__)
        )
    try:
        for name in ("entrances", "nodes"):
            import_module(f"{__name__}.torch.{name}")
    except UnsupportedTorchError:
        raise
    except (AttributeError, ImportError) as error:
        raise UnsupportedTorchError(
            say("versions.unsupported", version=torch.__version__, error=error)
        ) from None


_check_torch()
