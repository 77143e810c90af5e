"""The viewer's built files, which the widget and the standalone page share."""

from importlib import resources

from gradwatch.errors import ReportError


def read_asset(name: str) -> str:
    try:
        # As bytes, since newline translation would corrupt the packed WebAssembly.
        return resources.files("gradwatch").joinpath("static", name).read_bytes().decode()
    except FileNotFoundError:
        raise ReportError(
            f"The viewer is not built ({name} is missing). Reinstall gradwatch, or in a checkout "
            "run `npm ci && npm run build` in labext/."
        ) from None
