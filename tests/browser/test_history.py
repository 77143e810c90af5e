"""The version history, the list of operations, and the selection that they share."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, WRITER, button, details


def test_a_lane_shows_versions_saves_writes_and_reads(view):
    lane = view("tiny").get_by_role("group", name="y", exact=True)
    expect(lane.locator(".gw-band")).to_contain_text(["v0", "v1"])
    expect(lane.locator(".gw-mark")).to_have_text(["1", "2", "3"])
    for name in ["y saved: ExpBackward0, v0", "y written: add_, v0 → v1", "y read by backward"]:
        expect(lane.get_by_role("button", name=name)).to_be_visible()


def test_a_lane_names_its_aliases(view):
    lane = view("preview_edits_detached_output").locator(".gw-lane").first
    expect(lane).to_contain_text("picture")
    expect(lane).to_contain_text("pixels")


def test_a_loop_shows_its_last_pass_with_pytorchs_numbers(view):
    viewer = view("minibatches")
    expect(viewer.get_by_role("group", name="Replay")).to_contain_text("only pass 6 of")
    for name in ("net.weight", "net.bias"):
        lane = viewer.get_by_role("group", name=name, exact=True)
        expect(lane.locator(".gw-counter")).to_have_text("v8")
    viewer.get_by_role("button", name="X saved").click()
    expect(details(viewer)).to_contain_text("float32 [6, 4], a view of X [60, 4]")


def test_each_write_of_the_replay_shows_its_own_result(view):
    viewer = view("two_writes")
    for step, shown in [(1, "Changed to[2, 2]"), (2, "Changed to[20, 20]"), (7, "found[20, 20]")]:
        viewer.get_by_role("slider").fill(str(step))
        expect(viewer.locator(".gw-step-values")).to_contain_text(shown)


def test_a_replay_shows_no_version_that_it_has_yet_to_reach(view):
    viewer = view("crowded_writes")
    lane = viewer.get_by_role("group", name="total", exact=True)
    for step in range(1, 7):
        viewer.get_by_role("slider").fill(str(step))
        expect(lane.locator(".gw-counter")).to_have_text(f"v{step}")
        expect(lane.locator(".gw-band").last).to_have_text(f"v{step} add_")


def test_a_line_that_only_led_to_the_write_can_be_selected_in_the_source(view):
    viewer = view("shared_helper")
    viewer.locator(".gw-places .gw-code", has_text="prepare(y)").click()
    viewer.get_by_role("tab", name="Source").click()
    expect(viewer.locator(".gw-line[aria-pressed=true]", has_text="prepare(y)")).to_be_visible()


def test_the_list_of_operations_is_one_stop_for_the_tab_key(view):
    viewer = view("tiny")
    viewer.get_by_role("tab", name="In-place operations").click()
    first, second = viewer.locator("tbody button[data-rove]").all()
    first.press("ArrowDown")
    expect(second).to_be_focused()
    first.press("Tab")
    expect(viewer.locator("tbody :focus")).to_have_count(0)


def test_more_lanes_on_request(view):
    viewer = view("deep_model")
    lanes = viewer.locator(".gw-lane")
    at_first = lanes.count()
    viewer.get_by_role("button", name="Show more tensors").click()
    expect(lanes.nth(at_first + 10)).to_be_attached()


@pytest.mark.parametrize("start", ["graph", "timeline", "source"])
def test_selecting_in_one_view_selects_in_all_three(view, start):
    viewer = view("tiny")
    viewer.get_by_role("tab", name="Source").click()
    parts = {
        "graph": viewer.locator(WRITER),
        "timeline": viewer.get_by_role("button", name="y written"),
        "source": viewer.locator("button.gw-line", has_text="y += 10"),
    }
    parts[start].click()
    for part in parts.values():
        expect(part).to_have_attribute("aria-pressed", "true")
    expect(viewer.locator(SAVED)).to_have_attribute("aria-pressed", "false")
    expect(viewer.locator(".gw-line[aria-pressed=true]")).to_have_count(1)


def test_the_list_of_operations_gives_verdicts_and_filters(view):
    viewer = view("tiny")
    viewer.get_by_role("tab", name="In-place operations").click()
    rows = viewer.locator("tbody tr")
    expect(rows).to_have_count(2)
    button(viewer, "Harmless").click()
    expect(rows).to_contain_text(["doubled += 1"])
    expect(rows).to_contain_text("nothing had saved it")

    button(viewer, "All").click()
    viewer.get_by_role("searchbox", name="Filter operations").fill("y += ")
    expect(rows).to_contain_text("Harmful")
    rows.click()
    expect(viewer.locator(WRITER)).to_have_attribute("aria-pressed", "true")
