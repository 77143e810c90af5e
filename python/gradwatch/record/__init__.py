"""PyTorch to trace. Importing this package imports torch, and checks its version first."""

import re
from importlib import import_module

from gradwatch.errors import UnsupportedTorchError

OLDEST_TORCH = (2, 5)


def _check_torch() -> None:
    wanted = "gradwatch needs PyTorch {}.{} or newer".format(*OLDEST_TORCH)
    try:
        import torch
    except ImportError as error:
        raise UnsupportedTorchError(f"{wanted}, and cannot import it: {error}") from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        raise UnsupportedTorchError(
            f"{wanted}, but this is {torch.__version__}. Run: pip install --upgrade torch"
        )
    try:
        for name in ("entrances", "nodes"):
            import_module(f"{__name__}.torch.{name}")
    except UnsupportedTorchError:
        raise
    except (AttributeError, ImportError) as error:
        raise UnsupportedTorchError(
            f"This gradwatch does not support PyTorch {torch.__version__}: {error}"
        ) from None


_check_torch()
