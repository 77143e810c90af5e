"""The viewer's built files, which the widget and the standalone page share."""

from importlib import resources

from gradwatch.errors import ReportError
from gradwatch.wording import say


def read_asset(name: str) -> str:
    try:
        # As bytes, since newline translation would corrupt the packed WebAssembly.
        return resources.files("gradwatch").joinpath("static", name).read_bytes().decode()
    except FileNotFoundError:
        raise ReportError(say("installation.no_viewer", file=name)) from None
