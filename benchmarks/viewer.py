"""Times the viewer on five large models, each with a planted bug, in a real JupyterLab.

Every run loads the page afresh, so each report is the first that its page draws.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from browser.pages import NotebookPage, chromium, make_notebook, new_context
from browser.programs import LARGE_MODELS, LOAD
from browser.server import jupyter_server
from gradwatch.format.packing import unpack

# Starts its clock when the kernel's message reaches the page, and stops it after the first
# frame that shows the stale node.
PROBE = """
const MIME_TYPE = 'application/vnd.gradwatch+json';
const tasks = [];
new PerformanceObserver(list => tasks.push(...list.getEntries())).observe({ type: 'longtask' });
const frame = () => new Promise(requestAnimationFrame);

window.measured = new Promise(resolve => {
  panel.sessionContext.session.kernel.anyMessage.connect(async (_, { msg }) => {
    if (!msg.content.data?.[MIME_TYPE]) return;
    const arrived = performance.now();
    while (!panel.node.querySelector('svg [data-role=saved]')) await frame();
    await frame();
    const drawn = performance.now();
    await new Promise(settled => setTimeout(settled, 500));
    const stalls = tasks.filter(task => task.startTime + task.duration > arrived);
    resolve({
      fault: drawn - arrived,
      stall: Math.max(0, ...stalls.map(task => task.duration)),
      bytes: new Blob([JSON.stringify(msg.content.data)]).size,
      report: msg.content.data[MIME_TYPE],
      boxes: panel.node.querySelectorAll('svg [data-node]').length,
    });
  });
});
"""


def measure(browser: Any, server: Any, cells: list[str]) -> dict[str, float]:
    # Tall, so that the report is on screen below the traceback.
    with new_context(browser, height=2400) as context:
        notebook = NotebookPage(context.new_page(), server, make_notebook([LOAD, *cells]))
        notebook.run(*range(len(cells)))
        notebook.evaluate(PROBE)
        notebook.run(len(cells))
        notebook.viewer(len(cells))
        result: dict[str, Any] = notebook.evaluate("return window.measured")
        result["nodes"] = len(unpack(result.pop("report"))["nodes"])
    server.stop_kernels()
    return result


def row(model: str, runs: list[dict[str, float]]) -> str:
    times = [run["fault"] for run in runs]
    stall = max(run["stall"] for run in runs)
    columns = [
        model,
        f"{runs[0]['nodes']:,}",
        f"{runs[0]['boxes']}",
        f"{statistics.median(times):.0f} ms (worst {max(times):.0f})",
        f"{stall:.0f} ms" if stall else "under 50 ms",
        f"{runs[0]['bytes'] / 1000:.0f} KB",
    ]
    return f"| {' | '.join(columns)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each model (default 3)")
    parser.add_argument("models", nargs="*", help="parts of the names of the models to time")
    options = parser.parse_args()
    print("| Model | Nodes kept | Boxes drawn | Fault on screen | Longest stall | Output |")
    print("|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as home,
        jupyter_server(Path(home)) as server,
        chromium() as browser,
    ):
        for model, cells in LARGE_MODELS.items():
            if any(part in model for part in options.models or [model]):
                runs = [measure(browser, server, cells) for _ in range(options.runs)]
                print(row(model, runs), flush=True)


if __name__ == "__main__":
    main()
