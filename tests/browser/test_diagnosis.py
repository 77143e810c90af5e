"""What a report says: the three places, the explanation, the fixes and the all-clear."""

import copy

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, TENSOR, WRITER, button, expect_in_sight, scale_of
from browser.pages import wait_for_graph
from browser.programs import FOUNDING, marked_code
from gradwatch.diagnose.display.annotate import annotate
from gradwatch.render.prose import plain


@pytest.mark.parametrize("case", FOUNDING)
def test_a_founding_case_opens_on_its_fault(view, reports, case):
    viewer, finding = view(case), reports[case]["findings"][0]
    expect(viewer.get_by_role("heading")).to_have_text(plain(finding["headline"]))
    for number, mark in enumerate(["saved", "write", "backward"], 1):
        line = viewer.locator(f".gw-places > [data-place='{number}'] .gw-code").first
        expect(line).to_have_text(marked_code(case, mark))
    expect(viewer.locator(SAVED)).to_contain_text(finding["node"]["name"])
    for part in (SAVED, TENSOR, WRITER):
        expect_in_sight(viewer.locator(part))
    assert scale_of(viewer.locator(SAVED)) >= 0.7


def test_the_cause_the_innocent_and_the_warnings_are_shown(view, reports):
    viewer = view("physics_loss_after_step")
    finding = reports["physics_loss_after_step"]["findings"][0]
    assert finding["innocent"] and finding["warnings"]
    viewer.get_by_text("Tempting, but wrong").click()
    reasons = [warning["why"] for warning in finding["warnings"]]
    for sentence in finding["explanation"] + finding["innocent"] + reasons:
        expect(viewer.get_by_text(plain(sentence))).to_be_visible()


def test_a_write_through_an_alias_shows_the_chain(view, reports):
    chain = reports["preview_edits_detached_output"]["findings"][0]["alias_chain"]
    assert chain
    links = view("preview_edits_detached_output").locator(".gw-aliases li")
    expect(links).to_contain_text([plain(link["text"]) for link in chain])


def test_fixes_are_ranked_and_shown_as_diffs(view, reports):
    viewer = view("residual_add_after_relu")
    fixes = reports["residual_add_after_relu"]["findings"][0]["fixes"]
    expect(viewer.locator(".gw-fix summary")).to_contain_text([plain(f["title"]) for f in fixes])
    best = viewer.locator(".gw-fix").first
    expect(best.get_by_role("deletion")).to_contain_text("mixed += signal")
    expect(best.get_by_role("insertion")).to_contain_text("mixed = mixed + signal")
    expect(button(viewer, "Apply to cell")).to_have_count(0)  # a page has no cell


def test_a_later_write_is_listed_after_the_first(view):
    viewer = view("zeros_convolved_then_filled")
    writes = ["known[..., ::2, ::2]", "known[..., 1::2, 1::2]"]
    expect(viewer.locator(".gw-places > [data-place='2'] .gw-code")).to_contain_text(writes)
    viewer.get_by_role("tab", name="Source").click()
    expect(viewer.locator(".gw-line[data-place='2']")).to_contain_text(writes)


@pytest.mark.parametrize(
    "case", ["sigmoid_edited_through_data", "numpy_observation_reused", "chunk_output_clamped"]
)
def test_silent_and_related_findings_are_drawn_too(view, reports, case):
    viewer, finding = view(case), reports[case]["findings"][0]
    expect(viewer.locator(".gw-summary")).to_contain_text(finding["kind_label"])
    expect(viewer.locator(".gw-places")).to_contain_text(marked_code(case, "write"))
    expect_in_sight(viewer.locator(WRITER))


def test_next_and_previous_finding(view):
    viewer = view("two_bugs")
    expect(viewer.locator(SAVED)).to_contain_text("SigmoidBackward0")
    button(viewer, "Next finding").click()
    expect(viewer.locator(".gw-position")).to_have_text("2 of 2")
    expect(viewer.get_by_role("heading")).to_contain_text("first += 1")
    expect(viewer.locator(SAVED)).to_contain_text("ExpBackward0")
    viewer.page.keyboard.press("p")
    expect(viewer.locator(SAVED)).to_contain_text("SigmoidBackward0")


def test_a_quiet_finding_stays_folded_until_it_is_asked_for(view, reports):
    viewer, findings = view("retained_graph"), reports["retained_graph"]["findings"]
    headline = plain(next(finding for finding in findings if finding.get("quiet"))["headline"])
    expect(viewer).to_have_attribute("data-status", "clean")
    expect(button(viewer, headline)).to_have_count(0)
    viewer.locator(".gw-notes summary").click()
    button(viewer, headline).click()
    expect(viewer.get_by_role("heading")).to_have_text(headline)
    expect_in_sight(wait_for_graph(viewer).locator(SAVED))


def test_a_healthy_cell_gets_a_calm_all_clear_with_graph_and_history(view):
    viewer = view("fixed/residual_add_after_relu")
    expect(viewer).to_have_attribute("data-status", "clean")
    expect(viewer.locator(".gw-lane").first).to_be_visible()
    expect(viewer.locator("[data-role], [data-badge], [data-harmful], .gw-fix")).to_have_count(0)


def test_a_cell_that_crashed_gets_no_all_clear(view):
    viewer = view("shape_error")
    expect(viewer).to_have_attribute("data-status", "incomplete")
    expect(viewer.get_by_role("heading")).to_contain_text("stopped with RuntimeError: The size of")


def test_callers_and_a_fix_in_two_sources(view, reports):
    report = copy.deepcopy(reports["tiny"])
    report["sources"].append({"kind": "file", "label": "model.py"})
    file, finding = len(report["sources"]) - 1, report["findings"][0]
    finding["places"][1]["callers"] = [{"source": file, "line": 9, "code": "  descend(opt)"}]
    finding["fixes"][0]["edits"] += [
        {"source": file, "line": 3, "old": "opt.step()", "new": ""},
        {"source": file, "line": 9, "old": "done()", "new": "opt.step()\ndone()"},
    ]
    annotate(report)
    viewer = view(report)
    write = viewer.locator(".gw-places > [data-place='2']")
    expect(write.locator(".gw-code")).to_have_text(["y += 10", "descend(opt)"])
    expect(write).to_contain_text("model.py, line 9")
    diffs = viewer.locator(".gw-fix").first.get_by_role("group")
    expect(diffs).to_contain_text(["In [", "model.py, line 3"])
    expect(diffs.last.locator("[data-change]")).to_have_text(
        ["3−opt.step()", "⋯", "+opt.step()", "9 done()"]
    )
