"""Every case's report is valid and renders in every form."""

import json
import re
import shutil

import pytest

from gradwatch.format.files import validate
from gradwatch.render.bundle import to_bundle
from gradwatch.render.prose import plain
from gradwatch.render.text import to_text
from reporting import CASES, Markup, case_report, watch_source

LONG_CASES = ("filler_losses_then_updates", "halves_written_into_argument")
SMALL_GRAPH = 60  # nodes
NAMES = sorted(path.relative_to(CASES).with_suffix("").as_posix() for path in CASES.rglob("*.py"))


def notebook_bytes(bundle):
    """As nbformat writes it."""
    return len(json.dumps({"cells": [{"outputs": [{"data": bundle}]}]}, indent=1))


@pytest.mark.parametrize("name", NAMES)
def test_a_case_renders(name):
    report = case_report(name)
    data = report.to_dict()
    validate(data)
    bundle = to_bundle(data)
    page = Markup(bundle["text/html"])
    assert plain(data["headline"]) in page.text
    assert ("img" in page.tags) == bool(shutil.which("dot") and data["nodes"]), page.text[-300:]
    ascii_text = to_text(data, colour=True, encoding="ascii")
    assert ascii_text.isascii()
    assert not re.search(r"\\[ux][0-9a-f]{2}", ascii_text), "a symbol has no ASCII stand-in"
    room = 1.15 if name in LONG_CASES else 1
    assert len(bundle["text/html"]) + len(bundle["text/plain"]) < 40_000 * room
    assert len(data["nodes"]) > SMALL_GRAPH or notebook_bytes(bundle) < 100_000 * room
    for finding in report.alarms:
        for place in finding.places:
            for site in place.get("between") or filter(None, [place.site]):
                assert site.code.strip() in bundle["text/plain"]
                assert site.code.strip() in page.text
    for finding in report.alarms[:1]:
        assert finding.node.id is None or finding.node.name in report.to_graphviz().source


def test_a_large_report_stays_under_a_megabyte(tmp_path):
    report = watch_source(
        tmp_path,
        """
        import torch
        cell = torch.nn.Linear(4, 4)
        state = torch.zeros(1, 4)
        for step in range(1000):
            state = torch.tanh(cell(state))
            if step == 500:
                state *= 2
        state.sum().backward()
        """,
    )
    bundle = to_bundle(report.to_dict())
    assert "state *= 2" in bundle["text/plain"]
    assert notebook_bytes(bundle) < 1_000_000
    assert report.to_graphviz().source.count("<<table") <= 152
