import gc
import os
import sys

import pytest

# A fault of gradwatch's own fails the test, also in the kernels and scripts that a test starts.
os.environ["GRADWATCH_STRICT"] = "1"
# Whatever the locale of this machine.
os.environ["GRADWATCH_LANG"] = "en"


def pytest_runtest_setup():
    """Or each collection of garbage would go through all that earlier tests imported and cached.

    IPython collects whenever its shell is reset.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_watch_is_left_running():
    yield
    watches = sys.modules.get("gradwatch.record.watches")
    assert not (watches and watches.running)


@pytest.fixture(autouse=True)
def _own_copy_budget():
    """The copies of earlier tests are frozen with their garbage, and would be counted too."""
    if copies := sys.modules.get("gradwatch.record.silent.copies"):
        copies._ledger = copies._Ledger()


@pytest.fixture
def lazily(monkeypatch):
    """Record as late in a long loop: no node before something needs it, and no pass for show."""
    from gradwatch.record.saves import attention

    monkeypatch.setattr(attention, "NODES_BEFORE_A_PASS", 0)
    monkeypatch.setattr(attention, "NODES_IN_ALL", 0)
    monkeypatch.setattr(attention, "wants_picture", lambda site: attention.is_eager)
