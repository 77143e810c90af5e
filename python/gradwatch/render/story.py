"""What the text and the static HTML both show of a report, apart from how it looks."""

from dataclasses import dataclass

from gradwatch.diagnose.display.clipping import clip
from gradwatch.diagnose.display.quotes import quotes
from gradwatch.format.types import (
    Change,
    Diff,
    Finding,
    Fix,
    Place,
    Quote,
    QuoteRole,
    Report,
    Site,
)
from gradwatch.wording import say

MAX_FINDINGS = 10
DIFF_SIGNS: dict[Change, str] = {"kept": " ", "removed": "-", "added": "+", "gap": "…"}


@dataclass(frozen=True)
class Excerpt:
    """A source line without its indentation, split around the expression to underline."""

    site: Site
    role: QuoteRole
    before: str
    marked: str
    after: str
    remark: str


@dataclass(frozen=True)
class ShownFindings:
    full: list[Finding]
    quiet: list[Finding]
    left_out: int


def select_findings(report: Report) -> ShownFindings:
    """The findings to show, few enough that the output stays readable and small."""
    findings = report["findings"]
    full = [finding for finding in findings if not finding.get("quiet")][:MAX_FINDINGS]
    quiet = [finding for finding in findings if finding.get("quiet")][:MAX_FINDINGS]
    return ShownFindings(full, quiet, len(findings) - len(full) - len(quiet))


def has_own_headline(report: Report, selection: ShownFindings) -> bool:
    """Whether the report's headline says something that its first finding's does not."""
    return not selection.full or report["headline"] != selection.full[0]["headline"]


def line_label(report: Report, source_index: int, line: int) -> str:
    source = report["sources"][source_index]
    if source["kind"] == "cell":
        return say("text.cell_line", source=source["label"], line=line)
    return f"{source['label']}:{line}"


def location(report: Report, site: Site) -> str:
    where = line_label(report, site["source"], site["line"])
    function = site.get("function", "<module>")
    if function == "<module>":
        return where
    return say("text.in_function", location=where, function=function)


def excerpts(finding: Finding, place: Place) -> tuple[list[Excerpt], int]:
    """The lines to quote for a place, and how many more lines wrote the tensor later."""
    quoted = quotes(finding, place)
    listed = [_excerpt(quote) for quote in quoted if quote["role"] != "unlisted"]
    return listed, len(quoted) - len(listed)


def _excerpt(quote: Quote) -> Excerpt:
    site = quote["site"]
    code = site["code"]
    start, end = site.get("span", (0, len(code)))
    if not code[start:end].strip():
        start, end = 0, len(code)
    before, marked, after = code[:start].lstrip(), code[start:end], code[end:].rstrip()
    marked = marked if before else marked.lstrip()
    marked = marked if after else marked.rstrip()
    return Excerpt(site, quote["role"], before, marked, after, quote.get("remark", ""))


def diff_location(report: Report, diff: Diff) -> str:
    numbers = [line["line"] for line in diff["lines"] if "line" in line]
    label = report["sources"][diff["source"]]["label"]
    return line_label(report, diff["source"], numbers[0]) if numbers else label


def sketch_lines(fix: Fix) -> list[str]:
    return [clip(line, 0, len(line))[0] for line in fix.get("sketch", "").splitlines()]


def fix_label(finding: Finding, index: int) -> str:
    alone = len(finding["fixes"]) == 1
    return say("text.fix") if alone else say("text.numbered_fix", number=index + 1)


def kept_values(finding: Finding) -> list[tuple[str, str]]:
    """With `--values`: the tensor as saved and as found, each with its label."""
    saved = finding["saved"]
    later = "text.changed_values" if finding["kind"] == "latent" else "text.found_values"
    kept = {
        say("text.saved_values"): saved.get("values"),
        say(later): saved.get("found_values"),
    }
    return [(label, printed) for label, printed in kept.items() if printed is not None]
