"""Run the notebooks, and store their outputs with nothing of this machine or this run in them.

python scripts/refresh_notebooks.py [NOTEBOOK ...]
"""

import argparse
import os
import re
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

REPOSITORY = Path(__file__).resolve().parents[1]
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}
# The longest first, because the environment may lie inside the repository.
LOCAL_FOLDERS = sorted(
    {sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(REPOSITORY)},
    key=len,
    reverse=True,
)
CELL_FILE = re.compile(re.escape(tempfile.gettempdir()) + r"[/\\]ipykernel_\d+[/\\]")


def without_local_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_local_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_local_paths(item) for item in value]
    if isinstance(value, str):
        for folder in LOCAL_FOLDERS:
            # IPython's tracebacks abbreviate the home folder.
            for spelling in (folder, folder.replace(str(Path.home()), "~", 1)):
                value = value.replace(spelling + os.sep, "")
        return CELL_FILE.sub("cells/", value)
    return value


def is_withdrawn(output: NotebookNode) -> bool:
    """An early alarm leaves an empty output behind once the full report has replaced it."""
    return bool(output.get("data") == {"text/plain": ""})


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    # One thread adds floats in one order, so the numbers stay the same from run to run.
    client.execute(env={**os.environ, "OMP_NUM_THREADS": "1", "GRADWATCH_LANG": "en"})
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            kept = [output for output in cell.outputs if not is_withdrawn(output)]
            cell.outputs = nbformat.from_dict(without_local_paths(kept))
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the notebooks and store their outputs.")
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all of them")
    paths = parser.parse_args().notebooks or [
        path
        for path in sorted((REPOSITORY / "notebooks").rglob("*.ipynb"))
        if ".ipynb_checkpoints" not in path.parts
    ]
    for path in paths:
        if not path.is_file():
            sys.exit(f"There is no notebook {path}.")
        start = time.monotonic()
        refresh(path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s, {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main()
