"""Point this environment's JupyterLab at the extension as built in this checkout.

An editable install copies the extension, so a rebuild would otherwise never reach the browser.
"""

import shutil
import sys
from pathlib import Path

BUILT = Path(__file__).resolve().parents[1] / "python/gradwatch/labextension"
INSTALLED = Path(sys.prefix) / "share/jupyter/labextensions/gradwatch"


def main() -> None:
    if not (BUILT / "package.json").exists():
        sys.exit("The extension is not built yet: run `npm ci && npm run build` in labext/.")
    if INSTALLED.is_symlink():
        INSTALLED.unlink()
    elif INSTALLED.exists():
        shutil.rmtree(INSTALLED)
    INSTALLED.parent.mkdir(parents=True, exist_ok=True)
    INSTALLED.symlink_to(BUILT, target_is_directory=True)
    print(f"{INSTALLED} -> {BUILT}")


if __name__ == "__main__":
    main()
