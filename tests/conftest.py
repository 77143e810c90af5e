import os

import pytest

# A fault of gradwatch's own fails the test, also in the kernels and scripts that a test starts.
os.environ["GRADWATCH_STRICT"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    import torch

    torch.set_num_threads(1)
