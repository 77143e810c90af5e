"""Reports that are cut short, wrong or newer, and text that looks like markup."""

import copy
import json
import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, TENSOR, details, search
from browser.programs import MARKUP
from gradwatch.render.page import to_page


def with_dangling_input(report):
    report = copy.deepcopy(report)
    report["nodes"][1]["inputs"] = [999]
    return json.dumps(report)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda report: json.dumps(report)[:500], "cut short"),
        (lambda report: "", "It is empty"),
        (lambda report: "loss = 0", "not JSON"),
        (lambda report: '{"cells": []}', "not a gradwatch report"),
        (lambda report: json.dumps(report | {"schema": 3}), "newer gradwatch"),
        (lambda report: json.dumps(report | {"schema": 2, "packed": "AAAA"}), "cannot be unpacked"),
        (lambda report: json.dumps(report | {"steps": None}), "steps is missing"),
        (with_dangling_input, "nodes[1].inputs[0] refers to an entry that is not there"),
    ],
)
def test_a_bad_report_gets_a_message_that_names_the_cause(page, open_html, reports, spoil, cause):
    data = re.compile(r'(?<=<script id="report" type="application/json">)[^<]*')
    open_html(data.sub(lambda _: spoil(reports["tiny"]), to_page(reports["tiny"])))
    expect(page.get_by_role("alert")).to_contain_text(cause)


def test_markup_quotes_and_chinese_stay_text(view):
    viewer = view("awkward_text")
    write = viewer.locator(".gw-places > [data-place='2'] .gw-code")
    expect(write).to_contain_text(MARKUP)
    expect(write.locator("u")).to_have_text('信号 += len("🙂")')
    expect(viewer.locator(TENSOR)).to_contain_text("信号")
    expect(viewer.locator("svg.gw-graph")).to_contain_text('<b>"层"</b>')

    viewer.locator(SAVED).click()
    expect(details(viewer)).to_contain_text('<b>"层"</b>')
    viewer.get_by_role("tab", name="Source").click()
    viewer.get_by_role("tab", name="In-place operations").click()
    expect(search(viewer, "<img").first).to_contain_text(MARKUP)
    expect(viewer.page.locator("img, b")).to_have_count(0)
    assert viewer.page.evaluate("window.injected") is None
