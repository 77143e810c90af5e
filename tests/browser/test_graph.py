"""Finding one's way in the graph, on small models and large."""

from xml.etree import ElementTree

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from PIL import Image
from playwright.sync_api import expect

from browser.locators import (
    SAVED,
    TENSOR,
    WRITER,
    button,
    details,
    expect_in_sight,
    origin_of,
    scale_of,
    search,
)
from browser.pages import wait_for_graph


@pytest.mark.parametrize("sample", ["deep_model", "long_loop"])
def test_a_large_graph_opens_folded_on_its_fault(view, reports, sample):
    viewer = view(sample)
    assert viewer.locator("svg [data-node]").count() <= 150 < len(reports[sample]["nodes"])
    expect(viewer.locator("[data-kind=group]", has_text="×").first).to_be_attached()
    expect_in_sight(viewer.locator(SAVED))
    expect_in_sight(viewer.locator(WRITER))
    assert scale_of(viewer.locator(SAVED)) >= 0.7


def test_a_call_with_no_node_stands_beside_the_one_that_it_points_at(view):
    viewer = view("nan_from_a_gradient")
    boxes = viewer.locator(SAVED, has_text="AddmmBackward0"), viewer.locator(WRITER)
    middles = [box["y"] + box["height"] / 2 for box in (one.bounding_box() for one in boxes)]
    assert middles[0] == pytest.approx(middles[1], abs=4)


def test_parameters_are_folded_into_their_op(view):
    viewer = view("residual_add_after_relu")
    expect(viewer.locator("[data-node]", has_text="conv.weight").first).to_be_visible()
    expect(viewer.locator("[data-node]", has_text="AccumulateGrad")).to_have_count(0)


def test_folding_keeps_the_place_and_leaves_a_badge(view):
    viewer = view("deep_model")
    block = viewer.get_by_role("button", name="tower.25,")
    place = origin_of(block)
    block.dispatch_event("click")
    expect(block).to_have_attribute("aria-expanded", "false")
    expect(block.locator("[data-badge=stale]")).to_be_attached()
    expect(viewer.locator(SAVED)).to_have_count(0)
    assert origin_of(block) == pytest.approx(place, abs=1)

    block.dispatch_event("click")
    expect(viewer.locator(SAVED)).to_be_attached()
    assert origin_of(block) == pytest.approx(place, abs=1)


def test_search_finds_modules_nodes_tensors_and_source(view):
    viewer = view("deep_model")
    search(viewer, "tower.7").first.click()
    module = viewer.get_by_role("button", name="tower.7,", expanded=True)
    expect_in_sight(module)

    search(viewer, "SumBackward").first.click()
    expect_in_sight(viewer.locator("[data-selected]", has_text="SumBackward0"))

    search(viewer, "hidden").filter(has_text="tensor").first.click()
    expect(details(viewer)).to_contain_text("float32 [2, 16]")

    search(viewer, "*= 0.5")
    viewer.page.keyboard.press("Enter")
    expect(viewer.locator(WRITER)).to_have_attribute("data-selected", "true")
    expect_in_sight(viewer.locator(WRITER))

    search(viewer, "nothing like this")
    expect(viewer.get_by_text("No matches")).to_be_visible()


def test_pan_zoom_fit_and_focus(view):
    viewer = view("deep_model")
    page, saved = viewer.page, viewer.locator(SAVED)
    x, y = origin_of(saved)
    scale = scale_of(saved)
    page.mouse.move(x + 20, y + 20)
    page.mouse.down()
    page.mouse.move(x + 60, y - 30, steps=3)
    page.mouse.up()
    assert origin_of(saved) == pytest.approx([x + 40, y - 50], abs=1)
    expect(details(viewer)).to_have_count(0)

    button(viewer, "Zoom in").click()
    assert scale_of(saved) > scale

    button(viewer, "Fit").click()
    expect_in_sight(viewer.locator("[data-node]").first)
    expect_in_sight(viewer.locator("[data-node]").last)

    button(viewer, "Focus").click()
    assert origin_of(saved) == pytest.approx([x, y], abs=1)


def test_a_node_and_a_tensor_show_their_details(view):
    viewer = view("residual_add_after_relu")
    viewer.locator(SAVED).click()
    for text in ["ReluBackward0", "float32 [2, 3, 8]", "as result, at v0", "stale", "loss = net("]:
        expect(details(viewer)).to_contain_text(text)
    viewer.locator(TENSOR).click()
    expect(details(viewer)).to_contain_text("v0 → v1")
    viewer.page.keyboard.press("Escape")
    expect(details(viewer)).to_have_count(0)


def test_forward_names(view):
    viewer = view("residual_add_after_relu")
    button(viewer, "Forward names").click()
    expect(viewer.locator(f"{SAVED} > text").first).to_have_text("relu")


def test_a_choice_among_backward_passes(view):
    viewer = view("physics_loss_after_step")
    loss = viewer.locator("[data-node]", has_text="MseLossBackward0")
    expect(loss).to_have_count(0)
    choice = viewer.get_by_role("combobox", name="Backward pass")
    option = choice.locator("option", has_text="data_loss.backward")
    choice.select_option(option.get_attribute("value"))
    expect(loss).to_have_count(1)


@pytest.mark.parametrize(
    ("case", "text"),
    [("physics_loss_after_step", "opt.step()"), ("cells_exp_output_edited_later", "clamp_")],
)
def test_a_writer_outside_the_failing_graph_is_drawn(view, case, text):
    viewer = view(case)
    expect(viewer.locator(WRITER)).to_contain_text(text)
    expect(viewer.locator("[data-arrow=writes]")).to_have_count(1)


def export(viewer, kind):
    with viewer.page.expect_download() as download:
        button(wait_for_graph(viewer), f"Export {kind}").click()
    return download.value.path()


def test_export_as_svg_and_png(view):
    viewer = view("awkward_text")
    svg = ElementTree.parse(export(viewer, "SVG")).getroot()
    assert {"SigmoidBackward0", "信号"} <= set(svg.itertext())
    face = svg.find(".//*[@data-role='saved']/*[@class='gw-face']")
    assert face.get("stroke") == "rgb(20, 99, 194)"

    with Image.open(export(viewer, "PNG")) as png:
        assert png.width == pytest.approx(2 * float(svg.get("width")), abs=1)
        colours = {colour for _, colour in png.convert("RGB").getcolors(1 << 24)}
    assert {(20, 99, 194), (198, 40, 40)} <= colours
