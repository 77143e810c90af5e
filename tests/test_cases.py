import pytest

import programs


@pytest.mark.parametrize("name", programs.case_names())
def test_case_is_diagnosed_exactly(name):
    programs.check(programs.case(name))
