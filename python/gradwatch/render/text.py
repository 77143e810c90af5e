"""A report as plain text, in the manner of a compiler's diagnostic."""

from gradwatch.diagnose.display.clipping import clip_site
from gradwatch.diagnose.display.diffs import diff
from gradwatch.format.types import Finding, Fix, Place, Report, Site, Verdict
from gradwatch.render import story
from gradwatch.render.language import in_its_language
from gradwatch.render.terminal import (
    BLUE,
    BOLD,
    DIM,
    GREEN,
    PURPLE,
    RED,
    YELLOW,
    Terminal,
    cells,
)
from gradwatch.wording import aside, labelled, paragraph, say

_PLACE_COLOURS = {"saved": BLUE, "write": RED, "backward": PURPLE}
_STATUS_COLOURS = {"clean": GREEN, "incomplete": YELLOW}
_DIFF_STYLES = {"removed": (RED,), "added": (GREEN,), "kept": (), "gap": (DIM,)}


@in_its_language
def to_fallback(report: Report) -> str:
    """What stands in for the viewer where it cannot run. A quiz only asks its question."""
    return say("quiz.question") if "quiz" in report else to_text(report)


@in_its_language
def to_text(
    report: Report, *, colour: bool = False, encoding: str = "utf-8", recap: bool = False
) -> str:
    """The diagnosis, with no final newline.

    It holds only what `encoding` can write. `recap` ends with the guilty line again, for a
    terminal, where the start has scrolled away.
    """
    out = Terminal(colour=colour, encoding=encoding)
    selection = story.select_findings(report)
    if story.has_own_headline(report, selection):
        tone = YELLOW if report.get("caution") else _STATUS_COLOURS.get(report["status"], RED)
        _heading(out, "gradwatch", report, tone)
    for finding in selection.full:
        out.gap()
        _FindingText(out, report, finding).write()
    out.gap()
    for finding in selection.quiet:
        _labelled(out, finding["kind_label"], _one_line(report, finding), DIM)
    if selection.left_out:
        out.paragraph(say("text.more_findings", count=selection.left_out), DIM)
    for notice in report["notices"]:
        _labelled(out, say("text.notice"), notice, YELLOW)
    if recap and selection.full:
        _recap(out, report, selection.full[0])
    return out.text()


def _recap(out: Terminal, report: Report, finding: Finding) -> None:
    place = next((place for place in finding["places"] if place["role"] == "write"), None)
    quoted = story.excerpts(finding, place)[0] if place else []
    out.gap()
    for site in (one.site for one in quoted if one.role in ("site", "library")):
        where = story.line_label(report, site["source"], site["line"])
        lead = out.label(say("text.recap", location=where), BOLD, RED)
        out.line(lead + out.paint(clip_site(site)["code"].strip(), BOLD))


def _heading(out: Terminal, label: str, subject: Verdict | Finding, colour: str) -> None:
    lead = out.label(label, BOLD, colour)
    out.paragraph(subject["headline"], BOLD, lead=lead, indent=2)
    out.paragraph(subject["summary"], DIM, indent=2)


def _labelled(out: Terminal, label: str, prose: str, colour: str) -> None:
    out.paragraph(prose, lead=out.label(label, colour), indent=2)


def _one_line(report: Report, finding: Finding) -> str:
    site = finding["writes"][0]["site"] if finding["writes"] else None
    return _with_line(report, finding["headline"], site)


def _with_line(report: Report, prose: str, site: Site | None) -> str:
    return aside(prose, story.line_label(report, site["source"], site["line"]) if site else "")


class _FindingText:
    def __init__(self, out: Terminal, report: Report, finding: Finding) -> None:
        self._out = out
        self._report = report
        self._finding = finding

    def write(self) -> None:
        out, finding = self._out, self._finding
        colour = YELLOW if finding["kind"] in ("latent", "unreached") else RED
        _heading(out, finding["kind_label"], finding, colour)
        if effect := finding.get("effect"):
            out.gap()
            out.paragraph(paragraph(effect), indent=2)
        for place in finding["places"]:
            out.gap()
            self._place(place)
        self._values()
        out.gap()
        out.paragraph(paragraph(finding["explanation"]), indent=2)
        chain = [
            _with_line(self._report, one["text"], one["site"]) for one in finding["alias_chain"]
        ]
        self._list(say("text.alias_chain"), chain)
        self._list(say("text.innocent"), finding["innocent"])
        for index, fix in enumerate(finding["fixes"]):
            out.gap()
            self._fix(story.fix_label(finding, index), fix)
        warnings = [labelled(one["remedy"], one["why"]) for one in finding["warnings"]]
        self._list(say("text.warnings"), warnings)

    def _place(self, place: Place) -> None:
        out, colour = self._out, _PLACE_COLOURS[place["role"]]
        title = out.paint(f"[{place['number']}] {place['title']}", BOLD, colour)
        gap = out.paint(say("punctuation.after_title")) if place["text"] else ""
        out.paragraph(place["text"], lead=f"  {title}{gap}", indent=6)
        excerpts, more = story.excerpts(self._finding, place)
        heading = None
        for excerpt in excerpts:
            if (within := (excerpt.site["source"], excerpt.site.get("function"))) != heading:
                heading = within
                self._pointer(story.location(self._report, excerpt.site))
            writes = place["role"] == "write" and excerpt.role != "caller"
            self._excerpt(excerpt, colour, "^" if writes else "-")
        if more:
            self._row("", out.paint(say("text.more_writes", count=more), DIM))

    def _excerpt(self, excerpt: story.Excerpt, colour: str, underline: str) -> None:
        if not excerpt.marked:
            return  # the source could not be read, as for code given to `exec`
        paint = self._out.paint
        before, marked = paint(excerpt.before), paint(excerpt.marked, BOLD)
        self._row(excerpt.site["line"], before + marked + paint(excerpt.after))
        marks = f"{underline * cells(marked)} {excerpt.remark}".rstrip()
        self._row("", " " * cells(before) + paint(marks, BOLD, colour))

    def _values(self) -> None:
        if not (values := story.kept_values(self._finding)):
            return
        self._title(say("text.values"))
        for label, printed in values:
            for index, line in enumerate(printed.split("\n")):
                self._row("" if index else label, self._out.paint(line))

    def _fix(self, label: str, fix: Fix) -> None:
        out = self._out
        lead = "  " + out.label(label, BOLD, GREEN)
        out.paragraph(fix["title"], BOLD, lead=lead, indent=4)
        out.paragraph(fix["effect"], indent=4)
        for changes in diff(fix):
            self._pointer(story.diff_location(self._report, changes))
            for line in changes["lines"]:
                text = f"{story.DIFF_SIGNS[line['change']]} {line['text']}"
                number = out.paint(f"{line.get('line', ''):>7}", DIM)
                out.line(f"{number} {out.paint(text, *_DIFF_STYLES[line['change']])}")
        for code in story.sketch_lines(fix):
            self._row("", out.paint(code))

    def _list(self, title: str, items: list[str]) -> None:
        if items:
            self._title(title)
        for item in items:
            self._out.paragraph(item, lead="    - ", indent=6)

    def _title(self, title: str) -> None:
        self._out.gap()
        self._out.line("  " + self._out.label(title, BOLD))

    def _pointer(self, location: str) -> None:
        self._out.line(self._out.paint(f"{'-->':>10} {location}", DIM))

    def _row(self, margin: int | str, painted: str) -> None:
        padding = " " * (7 - cells(str(margin)))
        self._out.line(f"{self._out.paint(f'{padding}{margin} │', DIM)} {painted}")
