"""Builds the viewer for the wheel and the sdist, unless the built files match their sources."""

import hashlib
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
LABEXT = ROOT / "labext"
OUTPUTS = [ROOT / "python/gradwatch/labextension", ROOT / "python/gradwatch/static"]
BUILD_STAMP = ROOT / "python/gradwatch/static/build.sha256"
LOCK_FILE = LABEXT / "package-lock.json"
# npm writes this last, when it has installed everything.
INSTALL_STAMP = LABEXT / "node_modules/.package-lock.json"

NODE_MAJOR = 20
NEEDS_NODE = (
    f"Building gradwatch from source needs Node.js {NODE_MAJOR} or newer, with npm, to compile "
    "its viewer, but {problem}. Install Node.js (https://nodejs.org), or install gradwatch from "
    "a wheel or an sdist, which need none."
)


class ViewerBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An sdist carries the built files with their stamp, so it passes this test with no Node.
        if BUILD_STAMP.exists() and BUILD_STAMP.read_text() == fingerprint():
            return
        npm = find_npm()
        if not INSTALL_STAMP.exists() or INSTALL_STAMP.stat().st_mtime < LOCK_FILE.stat().st_mtime:
            run(npm, "ci", "--include=dev", "--prefer-offline", "--no-audit", "--no-fund")
        run(npm, "run", "build")
        BUILD_STAMP.write_text(fingerprint())


def fingerprint() -> str:
    """A hash of the viewer's sources and of what was built from them."""
    recipe = [*sorted(LABEXT.glob("*.mjs")), LABEXT / "package.json", LABEXT / "tsconfig.json"]
    recipe.append(ROOT / "python/gradwatch/format/report.schema.json")
    recipe += sorted(ROOT.glob("python/gradwatch/wording/*/*.toml"))
    digest = hashlib.sha256()
    for path in [*recipe, LOCK_FILE, *files_under([LABEXT / "src", LABEXT / "schema", *OUTPUTS])]:
        digest.update(relative(path).encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()


def files_under(folders: Iterable[Path]) -> list[Path]:
    """In the same order on every system, and without the hidden litter of editors."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    kept = (path for path in paths if path != BUILD_STAMP and "/." not in relative(path))
    return sorted(kept, key=relative)


def relative(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def find_npm() -> str:
    node, npm = shutil.which("node"), shutil.which("npm")
    if node is None or npm is None:
        missing = "node" if node is None else "npm"
        raise SystemExit(NEEDS_NODE.format(problem=f"`{missing}` is not on PATH"))
    version = subprocess.check_output([node, "--version"], text=True).strip()
    if int(version.removeprefix("v").partition(".")[0]) < NODE_MAJOR:
        raise SystemExit(NEEDS_NODE.format(problem=f"the one on PATH is {version}"))
    return npm


def run(npm: str, *arguments: str) -> None:
    if subprocess.run([npm, *arguments], cwd=LABEXT).returncode:
        raise SystemExit(f"gradwatch's viewer was not built: `npm {arguments[0]}` failed above.")
