"""A report as static HTML, for nbconvert and for front ends without the viewer.

JupyterLab's sanitiser drops `style` elements and inline SVG, so styles are attributes and the
picture is an image. Text keeps the page's colour over translucent tints, which suits any theme.
GitHub drops the attributes too, so the elements alone must carry the meaning.
"""

import base64
import html

from gradwatch.diagnose.display.diffs import diff
from gradwatch.errors import ReportError
from gradwatch.format.types import (
    DiffLine,
    Finding,
    Fix,
    Place,
    Report,
    Site,
)
from gradwatch.render import story
from gradwatch.render.language import in_its_language
from gradwatch.render.palette import AMBER, GREEN, PLACE_COLOURS, RED
from gradwatch.render.prose import pieces, plain, printable
from gradwatch.render.svg import find_dot, to_svg
from gradwatch.wording import labelled, paragraph, say

MAX_PICTURE_BYTES = 200_000
DOT_SECONDS = 3.0
_MAX_OPERATIONS = 20

_STATUS_COLOURS = {"clean": GREEN, "incomplete": AMBER}
_DIFF_TINTS = {"removed": "rgba(229,57,53,0.16)", "added": "rgba(67,160,71,0.18)"}
_TINT = "rgba(128,128,128,0.12)"
_RULE = "1px solid rgba(128,128,128,0.35)"
_CALLOUT = "margin:8px 0;padding:6px 10px;border-radius:4px;background-color:rgba(255,179,0,0.14)"
_MUTED = "opacity:0.75"
_PRE = (
    "font-family:monospace;font-size:1em;color:inherit;white-space:pre-wrap;"
    "overflow-wrap:break-word;margin:0;border:0"
)
# Never the shorthand `background`: JupyterLab's sanitiser stalls the page to compile its pattern.
_CODE = (
    "font-family:monospace;font-size:0.95em;color:inherit;background-color:transparent;padding:0"
)
# MathJax would read the text between two dollar signs as a formula.
_CLASSES = "gradwatch-static tex2jax_ignore mathjax_ignore"


@in_its_language
def to_html(report: Report, *, max_picture_bytes: int = MAX_PICTURE_BYTES) -> str:
    selection = story.select_findings(report)
    picture = _picture(report, max_picture_bytes)
    parts = []
    if story.has_own_headline(report, selection):
        colour = AMBER if report.get("caution") else _STATUS_COLOURS.get(report["status"], RED)
        parts.append(_heading(report["headline"], report["summary"], colour))
    for index, finding in enumerate(selection.full):
        summary = " · ".join(filter(None, (finding["kind_label"], finding["summary"])))
        colour = AMBER if finding["kind"] in ("latent", "unreached") else RED
        parts.append(_heading(finding["headline"], summary, colour))
        parts.append(_columns(_finding(report, finding), "" if index else picture))
    if selection.full:
        parts.append(_columns(_notes(report, selection), ""))
    else:
        parts.append(_columns(_notes(report, selection), picture))
    style = f"border:{_RULE};border-radius:6px;overflow:hidden;line-height:1.45;text-align:left"
    return f'<div class="{_CLASSES}" style="{style}">{"".join(parts)}</div>'


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _prose(prose: str) -> str:
    return "".join(
        f'<code style="{_CODE}">{_escape(text)}</code>' if is_code else _escape(text)
        for text, is_code in pieces(prose)
    )


def _labelled(label: str, prose: str) -> str:
    return f"<b>{_escape(labelled(label))}</b>{_prose(prose)}"


def _div(content: str, style: str) -> str:
    return f'<div style="{style}">{content}</div>' if content else ""


def _heading(headline: str, summary: str, colour: str) -> str:
    text = _div(f"<b>{_prose(headline)}</b>", "font-size:1.1em")
    text += _div(_prose(summary), _MUTED)
    return _div(text, f"border-left:5px solid {colour};padding:10px 14px;background-color:{_TINT}")


def _columns(*contents: str) -> str:
    style = "flex-grow:1;flex-basis:360px;min-width:0;padding:0 14px"
    return _div("".join(_div(part, style) for part in contents), "display:flex;flex-wrap:wrap")


def _block(content: str) -> str:
    return _div(content, "margin:8px 0")


def _paragraph(content: str, style: str = "margin:0") -> str:
    return f'<p style="{style}">{content}</p>' if content else ""


def _details(summary: str, content: str, *, unfolded: bool = False) -> str:
    if not content:
        return ""
    title = f'<summary style="cursor:pointer"><b>{_escape(summary)}</b></summary>'
    return _block(f"<details{' open' if unfolded else ''}>{title}{content}</details>")


def _bullets(items: list[str]) -> str:
    rows = "".join(f"<li>{item}</li>" for item in items)
    return f'<ul style="margin:2px 0">{rows}</ul>' if rows else ""


def _code_line(content: str, style: str = f"padding:4px 8px;background-color:{_TINT}") -> str:
    return f'<pre style="{_PRE};{style}">{content}</pre>' if content else ""


def _caption(text: str) -> str:
    return _div(f"<small>{_escape(text)}</small>", _MUTED)


def _finding(report: Report, finding: Finding) -> str:
    values = "".join(
        _div(_escape(label), _MUTED) + _code_line(_escape(printed))
        for label, printed in story.kept_values(finding)
    )
    chain = [_prose(link["text"]) + _where(report, link["site"]) for link in finding["alias_chain"]]
    warnings = [_prose(labelled(w["remedy"], w["why"])) for w in finding["warnings"]]
    return "".join(
        [
            _div(_prose(paragraph(finding.get("effect", []))), _CALLOUT),
            *(_place(report, finding, place) for place in finding["places"]),
            _details(say("text.values"), values, unfolded=True),
            _paragraph(_prose(paragraph(finding["explanation"])), "margin:8px 0"),
            _details(say("text.alias_chain"), _bullets(chain), unfolded=True),
            _details(
                say("text.innocent"), _bullets([*map(_prose, finding["innocent"])]), unfolded=True
            ),
            *(
                _fix(report, story.fix_label(finding, index), fix)
                for index, fix in enumerate(finding["fixes"])
            ),
            _details(say("text.warnings"), _bullets(warnings)),
            _details(say("text.pytorch_message"), _code_line(_escape(finding.get("message", "")))),
        ]
    )


def _where(report: Report, site: Site | None) -> str:
    if site is None:
        return ""
    return f' <span style="{_MUTED}">({_escape(story.location(report, site))})</span>'


def _place(report: Report, finding: Finding, place: Place) -> str:
    colour = PLACE_COLOURS[place["role"]]
    badge = (
        '<b style="display:inline-block;width:20px;line-height:20px;border-radius:10px;'
        f'text-align:center;color:#fff;background-color:{colour}">{place["number"]}</b>'
    )
    parts = [_paragraph(f"{badge} <b>{_escape(place['title'])}</b> {_prose(place['text'])}")]
    excerpts, more = story.excerpts(finding, place)
    for excerpt in excerpts:
        where = " · ".join(filter(None, (story.location(report, excerpt.site), excerpt.remark)))
        style = f"font-weight:inherit;border-bottom:2px solid {colour}"
        marked = f'<b style="{style}">{_escape(excerpt.marked)}</b>'
        code = _escape(excerpt.before) + marked + _escape(excerpt.after) if excerpt.marked else ""
        quoted = _code_line(code) + _caption(where)
        parts.append(_div(quoted, "margin:3px 0 0 24px"))
    if more:
        parts.append(_div(say("text.more_writes", count=more), f"margin-left:24px;{_MUTED}"))
    return _block("".join(parts))


def _fix(report: Report, label: str, fix: Fix) -> str:
    parts = [_paragraph(_labelled(label, fix["title"])), _div(_prose(fix["effect"]), _MUTED)]
    for changes in diff(fix):
        parts.append(_div(_caption(story.diff_location(report, changes)), "margin-top:4px"))
        lines = "".join(map(_diff_line, changes["lines"]))
        parts.append(_code_line(lines, "padding:0;background-color:transparent"))
    parts.append(_code_line(_escape("\n".join(story.sketch_lines(fix)))))
    return _block("".join(parts))


def _diff_line(line: DiffLine) -> str:
    number = f'<span style="{_MUTED}">{line.get("line", ""):>4}</span>'
    text = _escape(f"{story.DIFF_SIGNS[line['change']]} {line['text']}")
    tint = _DIFF_TINTS.get(line["change"], _TINT)
    # A hanging indent, so that a wrapped line does not look like two.
    style = f"display:block;padding:1px 8px 1px 6em;text-indent:-6em;background-color:{tint}"
    return f'<span style="{style}">{number} {text}\n</span>'


def _notes(report: Report, selection: story.ShownFindings) -> str:
    notes = [_labelled(say("text.notice"), notice) for notice in report["notices"]]
    notes += [_labelled(finding["kind_label"], finding["headline"]) for finding in selection.quiet]
    if selection.left_out:
        notes.append(say("text.more_findings", count=selection.left_out))
    paragraphs = "".join(_paragraph(note, "margin:8px 0") for note in notes)
    return paragraphs + _operations(report, unfolded=not selection.full)


def _operations(report: Report, *, unfolded: bool) -> str:
    operations = sorted(report["operations"], key=lambda operation: operation["harmless"])
    items = []
    for operation in operations[:_MAX_OPERATIONS]:
        site = report["sites"][operation["site"]] if "site" in operation else None
        count = operation["count"]
        runs = say("text.writes_inside" if operation.get("inner") else "summary.times", count=count)
        times = say("punctuation.comma") + runs if count > 1 else ""
        name = f'<code style="{_CODE}">{_escape(operation["label"])}</code>'
        items.append(labelled(f"{name}{_where(report, site)}{times}", _prose(operation["verdict"])))
    if (more := len(operations) - _MAX_OPERATIONS) > 0:
        items.append(say("text.more_operations", count=more))
    title = say("text.operations", count=len(operations))
    return _details(title, _bullets(items), unfolded=unfolded)


def _picture(report: Report, max_bytes: int) -> str:
    if not report["nodes"] or find_dot() is None:
        return ""
    try:
        encoded = base64.b64encode(to_svg(report, timeout=DOT_SECONDS).encode()).decode()
    except ReportError as error:
        return _no_picture(str(error))
    if len(encoded) > max_bytes:
        return _no_picture(say("drawing.too_large"))
    description = _escape(say("drawing.description", headline=plain(report["headline"])))
    image = (
        f'<img alt="{description}" style="max-width:100%;border-radius:6px" '
        f'src="data:image/svg+xml;base64,{encoded}">'
    )
    return _div(image, "margin:8px 0;text-align:center")


def _no_picture(reason: str) -> str:
    return _div(_escape(say("drawing.missing", reason=reason)), f"margin:8px 0;{_MUTED}")
