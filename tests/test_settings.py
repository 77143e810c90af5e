"""`[tool.gradwatch]` in pyproject.toml."""

import pytest

from gradwatch.errors import SettingsError
from gradwatch.settings import read_settings


def test_the_nearest_file_with_the_table_counts(tmp_path):
    (inner := tmp_path / "package" / "scripts").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text('[tool.gradwatch]\ntolerance = 1\nignore = ["a.py"]')
    (tmp_path / "package/pyproject.toml").write_text('[project]\ndependencies = ["gradwatch"]')
    (inner / "pyproject.toml").write_text("not TOML, and none of our business")
    settings = read_settings(inner)
    assert (settings.tolerance, settings.ignore) == (1, ["a.py"])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tool.gradwatch]\ntolerance = '1%'", "`tolerance` .* a number of 0 or more.* not '1%'"),
        ("[tool.gradwatch]\ntolerance = -1", "`tolerance` .* not -1"),
        ("[tool.gradwatch]\ntolerance = nan", "`tolerance` .* not nan"),
        ("[tool.gradwatch]\ntolerance = true", "`tolerance` .* not True"),
        ("[tool.gradwatch]\nignore = 'a.py'", "`ignore` .* a list .* not 'a.py'"),
        ("[tool.gradwatch]\nignore = [3]", r"`ignore` .* not \[3\]"),
        ("[tool.gradwatch]\ntolerence = 1", "no setting `tolerence`. Did you mean `tolerance`"),
        ("[tool.gradwatch]\nzzz = 1", "no setting `zzz`. It takes: ignore, tolerance"),
        ("[tool]\ngradwatch = 1", "must be a table"),
        ("[tool.gradwatch]\ntolerance = ", "Cannot read .*Invalid value"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, complaint):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(SettingsError, match=complaint) as raised:
        read_settings(tmp_path)
    assert str(tmp_path / "pyproject.toml") in str(raised.value)
