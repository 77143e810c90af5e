"""Predict, then reveal, on a projector."""

import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED, button, expect_in_sight
from browser.pages import NotebookPage, make_notebook, wait_for_graph
from browser.programs import LOAD, SAMPLES

PROJECTOR = {"width": 1280, "height": 720}
# In text, tooltips, aria labels and the attributes that choose colours.
VERDICT = re.compile(
    r"stale|harm|overwr|changed|fail|fault|stops|visited|found|no problem|inplace|Error|\[ ?4\., "
    r"|[✕✓]|data-(role|badge|answer)|gw-(number|diagnosis|notes|notice|outputs)|<mark"
    r'|data-status="(?!concealed)|data-place="[23]'
)
SMALLEST_TYPE = """viewer => Math.min(...[...viewer.querySelectorAll('*')]
    .filter(part => part.checkVisibility() && !part.closest('title, option')
        && [...part.childNodes].some(child => child.data?.trim()))
    .map(part => parseFloat(getComputedStyle(part).fontSize) * (part.getScreenCTM?.().a ?? 1)))"""


def walk(viewer):
    """All that the viewer holds at each step, and with each of its parts selected."""
    seen = []

    def look():
        seen.append(wait_for_graph(viewer).evaluate("viewer => viewer.outerHTML"))

    look()
    for step in range(int(viewer.get_by_role("slider").get_attribute("max")) + 1):
        button(viewer, "Next step").click()
        expect(viewer.locator(".gw-step")).to_contain_text(f"Step {step + 1} of")
        look()
    for part in viewer.locator(".gw-box, .gw-mark, .gw-lane-name, button.gw-line").all():
        part.dispatch_event("click")
        look()
    viewer.get_by_role("tab", name="In-place operations").click()
    look()
    return seen


def without_camera(html):
    return re.sub(r"<g font-family.*?>|In \[\d+\]", "", html)


def test_a_handout_looks_the_same_for_a_right_and_a_silently_wrong_gradient(view, page):
    fine = walk(view("quiz_fine"))
    viewer = view("quiz_silent")
    assert [*map(without_camera, walk(viewer))] == [*map(without_camera, fine)]
    assert not VERDICT.search("".join(fine) + page.title())

    button(viewer, "A. Fine").click()
    button(viewer, "Reveal").click()
    expect(viewer.get_by_role("status").first).to_contain_text(
        re.compile("Not quite.*backward used the new values")
    )
    expect(viewer.locator("[data-answer]")).to_have_text("C. Silently wrong")
    expect(viewer.get_by_role("group", name="What the cell printed")).to_contain_text("[ 4.,  0.]")

    viewer = view("quiz_fine")
    button(viewer, "A. Fine").click()
    page.keyboard.press("r")
    expect(viewer.locator(".gw-feedback")).to_contain_text("Right. Backward found every")
    expect(viewer).to_have_attribute("data-status", "clean")


def test_hiding_a_diagnosis_does_not_single_out_the_faulty_block(view):
    viewer = view("deep_model")
    button(viewer, "Present").click()
    button(viewer, "Hide diagnosis").click()
    expect(viewer.locator(".gw-frame")).to_have_count(0)
    viewer.get_by_role("button", name="tower,").dispatch_event("click")
    expect(viewer.locator("[data-kind=group]")).to_have_count(40)
    assert not VERDICT.search(viewer.locator(".gw-graph").inner_html())
    button(viewer, "Exit").click()


def test_a_failing_quiz_in_jupyterlab_keeps_its_secret_until_the_reveal(app_page, server):
    page = app_page
    page.set_viewport_size(PROJECTOR)
    notebook = NotebookPage(page, server, make_notebook([LOAD, *SAMPLES["quiz_error"], "1"]))
    notebook.activate(0)
    notebook.command("notebook:run-all-cells")
    assert notebook.evaluate("return panel.model.cells.get(3).executionCount") == 4
    notebook.activate(2)
    viewer, cell = notebook.viewer(2), notebook.cell(2)
    expect(cell.locator(".jp-OutputArea-output")).to_have_count(1)
    assert not VERDICT.search("".join(walk(viewer)))
    viewer.get_by_role("tab", name="Version history").click()
    viewer.press("Escape")

    notebook.command("application:toggle-presentation-mode")
    page.wait_for_function(
        f"viewer => ({SMALLEST_TYPE})(viewer) >= 18", arg=viewer.element_handle()
    )
    expect(button(viewer, "Export SVG")).to_have_count(0)
    notebook.command("application:toggle-presentation-mode")

    button(viewer, "C. Silently wrong").click()
    viewer.get_by_role("combobox", name="Which line").select_option(
        label="In [3], line 4: loss = (h * h).sum()"
    )
    button(viewer, "Present").click()
    page.wait_for_function("document.fullscreenElement !== null")
    page.evaluate("document.exitFullscreen()")
    expect(button(viewer, "Present")).to_be_visible()
    assert not VERDICT.search(viewer.evaluate("viewer => viewer.outerHTML"))
    expect(page.locator(".cm-editor [data-place]")).to_have_count(0)

    button(viewer, "Reveal").click()
    expect(viewer.locator(".gw-feedback p")).to_contain_text(
        ["It went up, so PyTorch noticed", "Line 4: Not quite. That line saved the tensor"]
    )
    expect(viewer.locator(".gw-outputs")).to_contain_text("modified by an inplace operation")
    expect(cell.locator(".cm-editor .gw-number").first).to_be_attached()
    button(viewer, "Hide answer").click()
    expect(page.locator(".cm-editor [data-place]")).to_have_count(0)


def test_presenting_fits_a_projector(view, page):
    page.set_viewport_size(PROJECTOR)
    viewer = view("quiz_error")
    button(viewer, "B. An error").click()
    button(viewer, "Reveal").click()
    button(viewer, "Present").click()
    expect(viewer.get_by_role("combobox", name="Search")).to_have_count(0)
    expect(button(viewer, "Export PNG")).to_have_count(0)

    slider = viewer.get_by_role("slider")
    slider.click(position={"x": 1, "y": 8})
    for step in range(int(slider.get_attribute("max")) + 1):
        expect(viewer.locator(".gw-step")).to_contain_text(f"Step {step + 1} of")
        expect(viewer.locator(".gw-line[aria-current]")).to_be_in_viewport(ratio=0.99)
        assert wait_for_graph(viewer).evaluate(SMALLEST_TYPE) >= 18
        page.keyboard.press("PageDown")
    expect(viewer.locator(".gw-counter")).to_be_in_viewport(ratio=0.99)
    expect_in_sight(viewer.locator(SAVED))

    # `h * h` saved it twice.
    saved, found = viewer.locator(".gw-step-values table").all()
    expect(saved.locator("tr")).to_have_text(["23", "45"])
    expect(saved.locator("mark")).to_have_text("3")
    expect(found.locator("mark")).to_have_text("0")
    expect(viewer.locator("[data-mark=save]")).to_have_count(1)
    button(viewer, "Exit").click()
