"""The manual's links lead somewhere, and its examples do what it says."""

import re
import runpy
from pathlib import Path

import pytest

from gradwatch.wording import catalogue
from reporting import watch_source, write_program

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])


def without_code(path):
    return re.sub("```.*?```", "", path.read_text("utf-8"), flags=re.DOTALL)


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall("^#+ (.*)", without_code(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = without_code(ROOT / "README.md")
    assert [page.name for page in PAGES if f"{page.name})" not in readme] == []


def test_the_readmes_program_fails_as_shown_and_trains_once_repaired(tmp_path, capsys):
    readme = (ROOT / "README.md").read_text("utf-8")
    program, shown, repair = re.findall("```(?:python|text)\n(.*?)```", readme, re.DOTALL)[:3]
    report = watch_source(tmp_path, program)
    assert set(shown.splitlines()) - set(str(report).splitlines()) == {"  ..."}
    (edit,) = report.findings[0].fixes[0].edits
    assert f"-{edit.old}\n+{edit.new}\n" in repair

    runpy.run_path(str(write_program(tmp_path, program.replace(edit.old, edit.new), "fixed.py")))
    assert repair.endswith(capsys.readouterr().out)


def test_every_cause_has_a_section():
    sections = re.findall(r"### `(\w+)`", without_code(ROOT / "docs/causes.md"))
    assert sorted(sections) == sorted(catalogue("en")["cause"])


def examples_of_causes():
    sections = (ROOT / "docs/causes.md").read_text("utf-8").split("\n#")
    found = (re.match(r"## `(\w+)`\n.*?```python\n(.*?)```", one, re.DOTALL) for one in sections)
    return [pytest.param(*one.groups(), id=one[1]) for one in found if one]


@pytest.mark.parametrize(("cause", "example"), examples_of_causes())
def test_an_example_has_the_cause_that_it_stands_under(tmp_path, cause, example):
    program = f"import torch\nfrom torch import nn\ntorch.manual_seed(0)\n{example}"
    assert watch_source(tmp_path, program, nan=cause.startswith("nan")).findings[0].cause == cause
