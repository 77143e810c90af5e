"""What the text and the static HTML both show of a report, apart from how it looks."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch.format.types import Json
from gradwatch.render import labels

MAX_FINDINGS = 10
MAX_LATER_WRITES = 3
MAX_CODE_LENGTH = 200


@dataclass(frozen=True)
class Excerpt:
    """A source line without its indentation, split around the expression to underline."""

    site: Json
    before: str
    marked: str
    after: str
    remark: str = ""


@dataclass(frozen=True)
class Selection:
    full: list[Json]
    quiet: list[Json]
    left_out: int


def select_findings(report: Json) -> Selection:
    """The findings to show, few enough that the output stays readable and small."""
    findings = report["findings"]
    full = [finding for finding in findings if not finding.get("quiet")][:MAX_FINDINGS]
    quiet = [finding for finding in findings if finding.get("quiet")][:MAX_FINDINGS]
    return Selection(full, quiet, len(findings) - len(full) - len(quiet))


def has_own_headline(report: Json, selection: Selection) -> bool:
    """Whether the report's headline says something that its first finding's does not."""
    return not selection.full or report["headline"] != selection.full[0]["headline"]


def line_label(report: Json, source_index: int, line: int) -> str:
    source = report["sources"][source_index]
    template = labels.CELL_LINE if source["kind"] == "cell" else labels.FILE_LINE
    return template.format(source=source["label"], line=line)


def location(report: Json, site: Json) -> str:
    where = line_label(report, site["source"], site["line"])
    function = site.get("function", "<module>")
    if function == "<module>":
        return where
    return labels.IN_FUNCTION.format(location=where, function=function)


def excerpt(site: Json, remark: str = "") -> Excerpt:
    code = site["code"]
    start, end = map(int, site.get("span", (0, len(code))))
    if not code[start:end].strip():
        start, end = 0, len(code)
    before, marked, after = code[:start].lstrip(), code[start:end], code[end:].rstrip()
    marked = marked if before else marked.lstrip()
    marked = marked if after else marked.rstrip()
    if len(before) > MAX_CODE_LENGTH:
        before = "…" + before[-MAX_CODE_LENGTH:]
    return Excerpt(site, before, shorten(marked), shorten(after), remark)


def shorten(text: str, length: int = MAX_CODE_LENGTH) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def place_excerpts(finding: Json, place: Json) -> tuple[list[Excerpt], int]:
    """The lines to quote for a place, and how many more lines wrote the tensor later."""
    if place["site"]:
        excerpts = [excerpt(place["site"])]
    elif window := place.get("between"):
        excerpts = _window(*window)
    else:
        excerpts = []
    write_places = [other for other in finding["places"] if other["role"] == "write"]
    if not write_places or place is not write_places[-1]:
        return excerpts, 0
    quoted = {_line_key(other["site"]) for other in write_places if other["site"]}
    later = {
        _line_key(write["site"]): write["site"]
        for write in finding["writes"][1:]
        if write["site"] and _line_key(write["site"]) not in quoted
    }
    sites = list(later.values())
    excerpts += [excerpt(site, labels.WRITTEN_AGAIN) for site in sites[:MAX_LATER_WRITES]]
    return excerpts, max(0, len(sites) - MAX_LATER_WRITES)


def _window(first: Json, last: Json) -> list[Excerpt]:
    # The write may be anywhere on these lines, so no expression is singled out.
    first, last = ({k: v for k, v in site.items() if k != "span"} for site in (first, last))
    if _line_key(first) == _line_key(last):
        return [excerpt(first, labels.WINDOW_LINE)]
    return [excerpt(first, labels.WINDOW_START), excerpt(last, labels.WINDOW_END)]


def _line_key(site: Json) -> tuple[int, int]:
    return site["source"], site["line"]


def diff_lines(edit: Json) -> Iterator[tuple[str, int, str]]:
    """The sign (`-`, `+` or a space), number and text of each line, less the common indent."""
    old: list[str] = edit["old"].split("\n") if edit["old"] else []
    new: list[str] = edit["new"].split("\n") if edit["new"] else []
    indent = min((len(line) - len(line.lstrip()) for line in old + new if line.strip()), default=0)
    first = int(edit["line"])
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        a=old, b=new, autojunk=False
    ).get_opcodes():
        if tag != "equal":
            for index in range(old_start, old_end):
                yield "-", first + index, old[index][indent:]
        for index in range(new_start, new_end):
            yield " " if tag == "equal" else "+", first + index, new[index][indent:]


def fix_label(finding: Json, index: int) -> str:
    alone = len(finding["fixes"]) == 1
    return labels.FIX if alone else labels.NUMBERED_FIX.format(number=index + 1)


def kept_values(finding: Json) -> list[tuple[str, str]]:
    """With `--values`: the tensor as saved and as found, each with its label."""
    fields = {labels.SAVED_VALUES: "values", labels.FOUND_VALUES: "found_values"}
    saved = finding["saved"]
    return [(label, saved[field]) for label, field in fields.items() if field in saved]
