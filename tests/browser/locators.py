"""Parts of the viewer, found as a user or a script outside the project would find them."""

from playwright.sync_api import expect

SAVED = "svg [data-role=saved]"
WRITER = "svg [data-role=write]"
TENSOR = "svg [data-tensor]"


def button(viewer, name):
    return viewer.get_by_role("button", name=name, exact=True)


def details(viewer):
    return viewer.get_by_role("complementary", name="Details")


def search(viewer, text):
    viewer.get_by_role("combobox", name="Search").fill(text)
    return viewer.get_by_role("listbox").get_by_role("option")


def expect_in_sight(box):
    """Wholly inside the graph's pane, wherever the page itself is scrolled."""
    expect(box).to_be_visible()
    box.page.wait_for_function(
        """box => {
            const inner = box.querySelector('.gw-face, text').getBoundingClientRect();
            const outer = box.closest('svg').getBoundingClientRect();
            return inner.left >= outer.left && inner.right <= outer.right
                && inner.top >= outer.top && inner.bottom <= outer.bottom;
        }""",
        arg=box.element_handle(),
    )


def scale_of(box):
    return box.evaluate("box => box.getScreenCTM().a")


def origin_of(shape):
    return shape.evaluate("shape => [shape.getScreenCTM().e, shape.getScreenCTM().f]")
