"""Cutting a very long source line down to the part that matters."""

from gradwatch.format.types import Site

LONGEST_LINE = 200
CONTEXT = 40


def clip(code: str, start: int, end: int, longest: int = LONGEST_LINE) -> tuple[str, int, int]:
    """`code` cut around `code[start:end]` if it is too long, and where that part now lies."""
    if len(code) <= longest:
        return code, start, end
    indent = len(code) - len(code.lstrip())
    first = start - CONTEXT if start - CONTEXT > indent else 0
    last = min(end + CONTEXT, first + longest)
    lead = "…" if first else ""
    clipped = lead + code[first:last] + ("…" if last < len(code) else "")
    shift = len(lead) - first
    return clipped, start + shift, min(end, last) + shift


def clip_site(site: Site, longest: int = LONGEST_LINE) -> Site:
    start, end = site.get("span", (0, len(site["code"])))
    code, start, end = clip(site["code"], int(start), int(end), longest)
    clipped: Site = {**site, "code": code}
    if "span" in site:
        clipped["span"] = [start, end]
    return clipped
