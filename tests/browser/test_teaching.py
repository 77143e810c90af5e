"""The replay, the presentation, and using the viewer without a mouse, colour or much room."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, TENSOR, WRITER, button, details, expect_in_sight, scale_of
from browser.pages import wait_for_graph
from gradwatch.render.prose import plain


def step_to(viewer, step):
    viewer.get_by_role("slider", name="Step").fill(str(step))
    expect(viewer.locator(".gw-step")).to_contain_text(f"Step {step + 1} of")


def test_the_replay_grows_the_graph_ticks_the_counter_and_stops(view, reports):
    viewer = view("tiny")
    saved, write, needed = (place["step"] for place in reports["tiny"]["findings"][0]["places"])
    nodes, tensor = viewer.locator("svg [data-node]"), viewer.locator(TENSOR)
    counter = viewer.get_by_role("group", name="y", exact=True).locator(".gw-counter")
    in_all = nodes.count()

    button(viewer, "Next step").click()
    expect(nodes).to_have_count(1)
    expect(viewer.locator(".gw-line[aria-current]")).to_contain_text("doubled = x * 2")

    step_to(viewer, saved)
    expect(tensor).to_contain_text("saved v0 · now v0")
    expect(counter).to_have_text("v0")
    expect(viewer.locator(WRITER)).to_have_count(0)

    step_to(viewer, write)
    expect(tensor).to_have_attribute("data-stale", "true")
    expect(counter).to_have_text("v1")

    step_to(viewer, needed)
    expect(viewer.locator(SAVED)).to_have_attribute("data-progress", "failed")
    expect(viewer.locator(WRITER)).to_have_attribute("data-progress", "visited")
    expect(nodes.first).to_have_attribute("data-progress", "made")

    button(viewer, "Previous step").click()
    expect(viewer.locator("[data-progress=failed]")).to_have_count(0)
    button(viewer, "Show all").click()
    expect(nodes).to_have_count(in_all)
    expect(viewer.locator(".gw-places")).to_be_visible()


def test_play_runs_a_healthy_cell_to_the_end(view, reports, own_page):
    own_page.clock.install()
    viewer = view("fixed/residual_add_after_relu")
    steps = reports["fixed/residual_add_after_relu"]["steps"]
    button(viewer, "Play").click()
    expect(button(viewer, "Pause")).to_be_visible()
    while button(viewer, "Pause").count():
        own_page.clock.run_for(1000)
    expect(viewer.locator(".gw-step")).to_contain_text(f"Step {len(steps)} of {len(steps)}")
    expect(viewer.locator("[data-node]:not([data-progress=visited])")).to_have_count(0)


def test_values_show_what_was_saved_beside_what_backward_found(view):
    expect(view("tiny").locator(".gw-values figure")).to_contain_text(["2.718", "12.72"])
    expect(view("two_bugs").locator(".gw-values")).to_have_count(0)


def test_present_fills_the_screen_and_can_hide_the_diagnosis(view, reports):
    viewer, report = view("tiny"), reports["tiny"]
    page = viewer.page
    button(viewer, "Present").click()
    page.wait_for_function("document.fullscreenElement?.matches('.gradwatch')")
    assert viewer.evaluate("viewer => parseFloat(getComputedStyle(viewer).fontSize)") >= 18

    button(viewer, "Hide diagnosis").click()
    hints = viewer.locator("[data-role], .gw-number, [data-harmful], [data-badge=stale]")
    expect(hints).to_have_count(0)
    expect(viewer).not_to_contain_text(plain(report["headline"]))
    for step in [step for step in report["steps"] if step["phase"] != "backward"]:
        page.keyboard.press("ArrowRight")
        text = plain(step.get("neutral_text", step["text"]))
        expect(viewer.locator(".gw-step")).to_contain_text(text)
        expect(hints).to_have_count(0)
    page.keyboard.press("ArrowRight")
    expect(viewer.locator(".gw-step")).to_contain_text("y.sum().backward() comes next")
    expect(viewer.locator(".gw-badge")).to_have_count(0)

    page.keyboard.press("r")
    expect(viewer.get_by_role("heading")).to_have_text(plain(report["headline"]))
    expect_in_sight(viewer.locator(SAVED))
    assert scale_of(viewer.locator(SAVED)) > 1.1
    page.keyboard.press("Escape")
    page.wait_for_function("document.fullscreenElement === null")
    expect(button(viewer, "Present")).to_be_visible()


def test_present_fills_the_window_where_full_screen_is_not_allowed(view, own_page):
    page = own_page
    page.add_init_script("Object.defineProperty(document, 'fullscreenEnabled', { value: false })")
    viewer = view("tiny")
    page.add_style_tag(content="#viewer { contain: strict; width: 60%; margin: 50px }")
    button(viewer, "Present").click()
    assert viewer.bounding_box() == {"x": 0, "y": 0, **page.viewport_size}
    button(viewer, "Exit").click()
    assert viewer.bounding_box()["x"] == 50


def test_the_graph_works_by_keyboard(view):
    viewer = view("residual_add_after_relu")
    keyboard = viewer.page.keyboard
    button(viewer, "Forward names").focus()
    keyboard.press("Tab")
    expect(viewer.locator(SAVED)).to_be_focused()
    keyboard.press("Enter")
    expect(details(viewer)).to_contain_text("ReluBackward0")
    keyboard.press("ArrowDown")
    expect(viewer.locator(TENSOR)).to_be_focused()

    block = viewer.get_by_role("button", name="net.1,")
    block.focus()
    keyboard.press("Enter")
    expect(block).to_have_attribute("aria-expanded", "false")
    expect(block).to_be_focused()
    keyboard.press("0")
    expect_in_sight(viewer.locator(SAVED))
    keyboard.press("/")
    expect(viewer.get_by_role("combobox", name="Search")).to_be_focused()


def test_every_control_has_a_name_and_no_role_is_colour_alone(view):
    viewer = view("physics_loss_after_step")
    viewer.locator(SAVED).click()
    session = viewer.page.context.new_cdp_session(viewer.page)
    controls = [
        node
        for node in session.send("Accessibility.getFullAXTree")["nodes"]
        if node.get("role", {}).get("value") in {"button", "combobox", "slider", "tab"}
    ]
    assert len(controls) > 20
    assert [control for control in controls if not control["name"]["value"].strip()] == []

    expect(viewer.get_by_role("button", name="saved the tensor")).to_have_count(1)
    expect(viewer.locator(f"{SAVED} .gw-badge")).to_have_text(["1", "3"])
    expect(viewer.locator(f"{WRITER} .gw-badge")).to_have_text(["2"])


def test_the_layout_holds_in_a_narrow_pane(view, page):
    page.set_viewport_size({"width": 380, "height": 800})
    viewer = wait_for_graph(view("discriminator_steps_before_generator"))
    expect_in_sight(viewer.locator(SAVED))
    expect_in_sight(viewer.locator(TENSOR))
    overflowing = viewer.evaluate(
        """viewer => [...viewer.querySelectorAll('button, input, select, p')]
            .filter(part => part.getBoundingClientRect().right > viewer.clientWidth)
            .map(part => part.textContent)"""
    )
    assert overflowing == []
