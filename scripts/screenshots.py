"""Retake the pictures in docs/images from the real product in a real JupyterLab."""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from browser.locators import SAVED, button, expect_in_sight  # noqa: E402
from browser.pages import (  # noqa: E402
    NotebookPage,
    chromium,
    make_notebook,
    new_context,
    wait_for_graph,
)
from browser.programs import LARGE_MODELS, LOAD, TINY, case_cells  # noqa: E402
from browser.server import jupyter_server  # noqa: E402

IMAGES = ROOT / "docs/images"


def with_palette(picture: Image.Image) -> Image.Image:
    """A third of the size. Pillow's own quantizers tint the flat greys or lose the rare green."""
    pixels = np.asarray(picture, dtype=np.int64).reshape(-1, 3)
    colours, colour_of, counts = np.unique(pixels, axis=0, return_inverse=True, return_counts=True)
    error = np.full(len(colours), 3 * 255**2)
    nearest = np.zeros(len(colours), dtype=np.uint8)
    palette = []
    for index in range(256):
        chosen = colours[np.argmax(error * counts)]
        palette += chosen.tolist()
        distance = ((colours - chosen) ** 2).sum(axis=1)
        nearest[distance < error] = index
        error = np.minimum(error, distance)
    result = Image.frombytes("P", picture.size, nearest[colour_of].tobytes())
    result.putpalette(palette)
    return result


def save(name: str, target: Any) -> None:
    path = IMAGES / f"{name}.png"
    picture = Image.open(io.BytesIO(target.screenshot())).convert("RGB")
    with_palette(picture).save(path, optimize=True)
    print(f"{path.relative_to(ROOT)}: {path.stat().st_size // 1000} KB")


@contextmanager
def report_of(browser: Any, server: Any, cells: list[str], theme: str = "light") -> Iterator[Any]:
    """Runs the cells, and yields the last one's viewer."""
    options = {"color_scheme": theme, "device_scale_factor": 1.25}
    with new_context(browser, width=1290, height=2400, **options) as context:
        notebook = NotebookPage(context.new_page(), server, make_notebook([LOAD, *cells]))
        notebook.command("application:toggle-left-area")
        notebook.run(*range(len(cells) + 1))
        viewer = notebook.viewer(len(cells))
        expect_in_sight(viewer.locator(SAVED))
        yield viewer
    server.stop_kernels()


def take_all(browser: Any, server: Any) -> None:
    with report_of(browser, server, case_cells("residual_add_after_relu")) as viewer:
        save("hero", viewer)

    with report_of(browser, server, case_cells("discriminator_steps_before_generator")) as viewer:
        save("optimizer-step", viewer)

    with report_of(browser, server, LARGE_MODELS["ResNet-50"], "dark") as viewer:
        viewer.locator(SAVED).click()
        viewer.page.mouse.move(0, 0)
        save("large-model", viewer)

    with report_of(browser, server, [TINY]) as viewer:
        save("editor-marks", viewer.page.locator(".jp-InputArea-editor").last)
        viewer.page.set_viewport_size({"width": 1280, "height": 760})
        button(viewer, "Present").click()
        viewer.page.wait_for_function("document.fullscreenElement !== null")
        viewer.page.keyboard.press("ArrowLeft")
        viewer.page.mouse.move(0, 0)
        save("present", wait_for_graph(viewer).page)


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        jupyter_server(Path(home)) as server,
        chromium() as browser,
    ):
        take_all(browser, server)


if __name__ == "__main__":
    main()
