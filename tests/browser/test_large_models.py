"""Reaching any layer of a large model, and any row of its details."""

import copy
import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, TENSOR, button, details, expect_in_sight, scale_of, search
from browser.pages import wait_for_graph
from gradwatch.render.dot import to_graphviz


def test_enter_on_a_layers_name_opens_that_layer(view):
    viewer = view("two_layers_at_fault")
    expect(viewer.locator(".gw-notice")).to_have_count(0)
    for layer in (0, 1, 9, 10, 16, 23):
        search(viewer, f"layers.{layer}")
        viewer.page.keyboard.press("Enter")
        name = re.compile(rf"^decoder\.layers\.{layer},")
        expect_in_sight(viewer.get_by_role("button", name=name, expanded=True))


def test_a_layer_of_one_node_is_found_and_named(view):
    viewer = view("two_layers_at_fault")
    search(viewer, "layers.5.norm2")
    viewer.page.keyboard.press("Enter")
    expect(details(viewer)).to_contain_text(re.compile(r"Module\s*decoder\.layers\.5\.norm2"))
    expect_in_sight(viewer.locator("[data-selected]", has_text="LayerNorm"))


def test_a_later_finding_opens_alone_and_readable_in_a_narrow_pane(page, view):
    page.set_viewport_size({"width": 760, "height": 900})
    viewer = view("two_layers_at_fault")
    earlier = viewer.get_by_role("button", name="decoder.layers.20,", expanded=True)
    expect(earlier).to_be_attached()
    button(viewer, "Next finding").click()
    expect(viewer.get_by_role("button", name="decoder.layers.3,", expanded=True)).to_be_attached()
    expect(earlier).to_have_count(0)
    expect_in_sight(wait_for_graph(viewer).locator(SAVED))
    expect_in_sight(viewer.locator(TENSOR))
    assert scale_of(viewer.locator(SAVED)) > 0.79
    page.set_viewport_size({"width": 360, "height": 900})
    button(viewer, "Focus").click()
    expect_in_sight(viewer.locator(SAVED))
    assert scale_of(viewer.locator(SAVED)) > 0.79


def test_focus_leaves_a_pass_that_lacks_the_fault(view):
    viewer = view("late_write")
    choice = viewer.get_by_role("combobox", name="Backward pass")
    choice.select_option("0")
    expect(viewer.locator(SAVED)).to_have_count(0)
    button(viewer, "Focus").click()
    expect_in_sight(viewer.locator(SAVED))
    expect(choice).to_have_value("1")


def test_details_list_the_guilty_write_and_go_on_to_the_rest(view):
    viewer = view("late_write")
    viewer.locator(TENSOR).click()
    expect(details(viewer).locator("[data-blamed]").first).to_contain_text("v12 → v13")
    expect(details(viewer)).not_to_contain_text("v10 → v11")
    button(details(viewer), "Show more (4)").click()
    expect(details(viewer)).to_contain_text("v10 → v11")
    expect(details(viewer).get_by_text("Show more")).to_have_count(0)


def test_frames_and_search_say_what_was_left_out(view, reports):
    report = copy.deepcopy(reports["deep_model"])
    report["left_out"] = report["groups"][0]["left_out"] = 1234
    viewer = view(report)
    expect(viewer.locator(".gw-frame-title").first).to_contain_text("tower · 1,234 left out")
    search(viewer, "tower.99")
    expect(viewer.get_by_text("Not searched: 1,234 nodes")).to_be_visible()


@pytest.mark.parametrize("sample", ["deep_model", "zeros_convolved_then_filled", "two_bugs"])
def test_graphviz_and_the_viewer_draw_the_same_boxes(view, reports, sample):
    keys = view(sample).locator(".gw-box").evaluate_all("all => all.map(box => box.dataset.key)")
    names = re.findall(r"^\s*(\w+) \[label=<<table", to_graphviz(reports[sample]).source, re.M)
    assert sorted(keys) == sorted(re.sub("^g", "group-", name).removeprefix("n") for name in names)
