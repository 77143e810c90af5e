"""These tests need a process of their own, since the stand-in must be there before torch is."""

import pytest

from gpu import stand_in

if stand_in.IS_NEEDED:
    stand_in.install()

import torch

if not torch.cuda.is_available():
    reason = "Skipped: this is a GPU build with no GPU, and the stand-in needs a CPU build."
    pytest.exit(reason, returncode=0)


def pytest_terminal_summary(terminalreporter):
    name = "the stand-in, not a GPU" if stand_in.IS_NEEDED else torch.cuda.get_device_name()
    terminalreporter.write_line(f"Device: {name}")


@pytest.fixture(autouse=True)
def _on_the_device():
    with torch.device("cuda"):
        yield


@pytest.fixture(autouse=True, params=["eagerly", "lazily"])
def _either_way(request):
    if request.param == "lazily":
        request.getfixturevalue("lazily")
