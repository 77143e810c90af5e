"""After a kernel's assertion has failed, a GPU raises at every wait until the process ends."""

import os
import sys

import pytest

from processes import run_python
from reporting import write_program

SCRIPT = """
    import contextlib
    from gpu import stand_in
    if stand_in.IS_NEEDED:
        stand_in.install()
    import gradwatch, torch

    w = torch.ones(3, device="cuda", requires_grad=True)
    with contextlib.suppress(RuntimeError), gradwatch.watch(OPTIONS) as watcher:
        h = w.exp()
        h.data.mul_(2)
        h.sum().backward()
        h = w.exp()
        h.data.mul_(2)
        h = h + w.sin()
        if stand_in.IS_NEEDED:
            stand_in.fail()
        else:
            w[torch.tensor([7], device="cuda")]
        h.sum().item()
    print(watcher.faulted, watcher.report.status, *watcher.report.notices)
"""


@pytest.fixture
def _either_way():
    """The script has a process of its own."""


@pytest.mark.parametrize("options", ["", "deep=True, nan=True"])
def test_it_is_no_fault_of_gradwatchs_and_earlier_findings_stay(options, tmp_path):
    script = write_program(tmp_path, SCRIPT.replace("OPTIONS", options))
    result = run_python(script, cwd=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert result.stdout.startswith("False silent"), result.stderr
    assert "device-side assert" in result.stdout
    assert "`CUDA_LAUNCH_BLOCKING=1`" in result.stdout
