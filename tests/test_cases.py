import pytest

import programs
from gradwatch.record.torch.tensors import COUNTS_HOLDERS
from reporting import case_report


@pytest.mark.parametrize("name", programs.case_names())
def test_case_is_diagnosed_exactly(name):
    if name == programs.NEEDS_COUNTS and not COUNTS_HOLDERS:
        assert "the write was not checked" in str(case_report(name))
    else:
        programs.check(programs.case(name))
