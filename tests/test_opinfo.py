from pathlib import Path

from processes import run_warm

EVERY = 12


def test_a_sample_of_pytorchs_ops():
    """In a process of its own, since importing the database changes torch's global flags."""
    result = run_warm("opinfo_sweep.py", EVERY, cwd=Path(__file__).parent)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "writes that PyTorch refuses" in result.stdout
