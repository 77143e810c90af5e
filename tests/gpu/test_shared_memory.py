"""A GPU's memory, shared with a library such as CuPy or Numba."""

import pytest

import programs
from gpu import stand_in

# The stand-in's memory is the host's, so there NumPy can play the other library.
_THROUGH_NUMPY = """
def foreign(tensor):
    return np.asarray(type("Host", (), {"__array_interface__": tensor.__cuda_array_interface__}))
"""
_THROUGH_CUPY = "from cupy import asarray as foreign\n"


@pytest.fixture
def library():
    return _THROUGH_NUMPY if stand_in.IS_NEEDED else pytest.importorskip("cupy") and _THROUGH_CUPY


@pytest.mark.parametrize(
    "lines",
    [
        "array = foreign(scale)\ny = w * scale  # @saved",
        "y = w * scale  # @saved\narray = foreign(scale)",
    ],
    ids=["before the save", "after the save"],
)
def test_a_write_by_another_library_is_found(library, lines):
    finding = programs.check(f"""# expect: silent
{library}
w, scale = torch.randn(3, requires_grad=True), torch.ones(3)
{lines}
array *= 2  # @write
y.sum().backward()  # @backward
""")
    assert finding["cause"] == "shared_memory"


def test_a_library_that_only_reads_is_no_finding(library):
    run = programs.run_unchanged(f"""{library}
w = torch.randn(3, requires_grad=True)
for _ in range(20):
    h = w.exp()
    total = foreign(h.detach()).sum()
    h.sum().backward()
""")
    assert (run.error, run.findings) == (None, [])
