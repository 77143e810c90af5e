"""PyTorch's anomaly mode, with its report cut down to the notebook's own lines."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_NOTEBOOK_FRAME = re.compile(r'File ".*ipykernel_\d+.*", line (\d+), in (\S+)\n\s*(.*)')
_TORCH_FRAME = re.compile(r'File ".*(torch[/\\]nn[/\\]modules[/\\]\w+\.py)", .* in (\w*forward)\n')


@contextmanager
def anomaly_mode() -> Iterator[None]:
    """`torch.autograd.set_detect_anomaly(True)`, without the frames of Jupyter itself."""
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        try:
            yield
        finally:
            for warning in caught:
                if str(warning.message).startswith("Error detected"):
                    print(_shortened(str(warning.message)))


def _shortened(report: str) -> str:
    lines = [report.partition("\n")[0]]
    for line, function, code in _NOTEBOOK_FRAME.findall(report):
        lines.append(f"  line {line}, in {function}: {code}")
    for path, function in _TORCH_FRAME.findall(report)[-1:]:
        lines.append(f"  {path}, in {function}")
    return "\n".join(lines)
