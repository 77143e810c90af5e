"""The source lines to show under a place."""

from gradwatch.diagnose.display.clipping import clip_site
from gradwatch.format.types import Finding, LibraryLine, Place, Quote, QuoteRole, Site, present
from gradwatch.wording import say

MOST_LATER_WRITES = 3


def quotes(finding: Finding, place: Place) -> list[Quote]:
    if place["site"]:
        quoted = _with_library(place["site"], place.get("library"))
    else:
        quoted = _window(*place["between"]) if "between" in place else []
    quoted += [_quote("caller", site, say("quote.caller")) for site in place.get("callers", ())]
    later = _later_writes(finding, place)
    quoted += [_quote("again", site, say("quote.again")) for site in later[:MOST_LATER_WRITES]]
    return quoted + [_quote("unlisted", site) for site in later[MOST_LATER_WRITES:]]


def _quote(role: QuoteRole, site: Site, remark: str = "") -> Quote:
    return {"role": role, "site": clip_site(site), **present(remark=remark)}


def _with_library(site: Site, inner: LibraryLine | None) -> list[Quote]:
    if inner is None:
        return [_quote("site", site)]
    remark = say("library.in_module" if "module" in inner else "library.in_package", **inner)
    if _line(inner["site"]) == _line(site):
        return [_quote("site", site, remark)]
    return [_quote("site", site), _quote("library", inner["site"], remark)]


def _window(first: Site, last: Site) -> list[Quote]:
    # The write may be anywhere on these lines, so no expression is singled out.
    first, last = first.copy(), last.copy()
    first.pop("span", None)
    last.pop("span", None)
    if _line(first) == _line(last):
        return [_quote("window", first, say("quote.window_line"))]
    return [
        _quote("window", first, say("quote.window_start")),
        _quote("window", last, say("quote.window_end")),
    ]


def _later_writes(finding: Finding, place: Place) -> list[Site]:
    """The other lines that wrote the tensor, which go under the last place of a write."""
    writing = [other for other in finding["places"] if other["role"] == "write"]
    if not writing or place is not writing[-1]:
        return []
    quoted = {_line(other["site"]) for other in writing if other["site"]}
    lines = {_line(site): site for write in finding["writes"][1:] if (site := write["site"])}
    return [site for line, site in lines.items() if line not in quoted]


def _line(site: Site) -> tuple[int, int]:
    return site["source"], site["line"]
