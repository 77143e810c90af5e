"""Making a quiz of a report: its answer, and why each prediction is right or wrong."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gradwatch.format.types import CellOutput, Finding, Prediction, Quiz, QuizLine, Report, Site
from gradwatch.wording import code, paragraph, say, shorten

MOST_WRITES_EXPLAINED = 3
_ANSWERS: dict[str, Prediction] = {
    "clean": "fine",
    "error": "error",
    "related": "error",
    "silent": "silent",
}

Line = tuple[int, int]
"""A source, and a line's number in it."""


def make_quiz(report: Report, outputs: list[CellOutput]) -> Quiz | None:
    """None if the run had none of the three outcomes, as when a typo stopped it."""
    status = report["status"]
    answer = _ANSWERS.get(status)
    if answer is None or (answer == "fine" and not report["backwards"]):
        return None
    if any(map(_is_let_off, report["findings"])):
        return None
    alarms = [finding for finding in report["findings"] if not finding.get("quiet")]
    evidence = _harm(report, alarms[0]) if alarms else _harmless_writes(report)

    def feedback(prediction: Prediction) -> str:
        return say(f"quiz.{status}.{prediction}", evidence=evidence).strip()

    guilty = _blamed(alarms)
    reasons = _alibis(report, alarms) | guilty
    for line, sibling in _siblings(report, guilty):
        if sibling not in reasons:
            reasons[sibling] = guilty[sibling] = guilty[line]
    other = say("quiz.line.other" if alarms else "quiz.line.none")
    lines: list[QuizLine] = [
        {"site": site, "guilty": line in guilty, "why": reasons.get(line, other)}
        for line, site in sorted(_choices(report).items())
    ]
    return {
        "answer": answer,
        "feedback": {
            "fine": feedback("fine"),
            "error": feedback("error"),
            "silent": feedback("silent"),
        },
        "lines": lines,
        "outputs": outputs,
    }


def _is_let_off(finding: Finding) -> bool:
    """Then the report's status does not tell whether plain PyTorch gave the right gradient."""
    is_excused = finding.get("excuse") in ("tolerated", "ignored")
    return finding.get("rescued", False) or is_excused or finding["kind"] == "unreached"


def _line_of(site: Site) -> Line:
    return site["source"], site["line"]


def _harm(report: Report, finding: Finding) -> str:
    tensor, version = finding["tensor"], finding["saved"]["version"]
    site = finding["writes"][0]["site"] if finding["writes"] else None
    if finding["kind"] == "related" or tensor is None or version is None or site is None:
        return finding["headline"]
    return say(
        "quiz.harm",
        node=code(finding["node"]["name"]),
        tensor=code(report["tensors"][tensor]["name"]),
        version=version,
        write=code(finding["writes"][0]["label"]),
    )


def _harmless_writes(report: Report) -> str:
    writes = dict.fromkeys(
        say("quiz.harmless", write=code(shorten(site["code"])), verdict=verdict)
        for site, verdict in _harmless(report)
    )
    return paragraph(list(writes)[:MOST_WRITES_EXPLAINED])


def _harmless(report: Report) -> Iterator[tuple[Site, str]]:
    for operation in report["operations"]:
        if operation["harmless"] and "site" in operation and not operation.get("inner"):
            yield report["sites"][operation["site"]], operation["verdict"]


def _blamed(alarms: list[Finding]) -> dict[Line, str]:
    """The lines that wrote, those that called them, and all of an unseen write's window."""
    roles: dict[Line, str] = {}
    for finding in alarms:
        for place in (place for place in finding["places"] if place["role"] == "write"):
            if window := place.get("between"):
                (source, first), (last_source, last) = map(_line_of, window)
                lines = range(first, (last if last_source == source else first) + 1)
                roles |= {(source, line): "window" for line in lines}
            roles |= {_line_of(site): "caller" for site in place.get("callers", ())}
            writes = finding["writes"] if finding["kind"] != "related" else []
            sites = [place["site"], *(write["site"] for write in writes)]
            roles |= {_line_of(site): "write" for site in sites if site}
    return {line: say(f"quiz.line.{role}") for line, role in roles.items()}


def _siblings(report: Report, lines: Iterable[Line]) -> list[tuple[Line, Line]]:
    """Each of these with the lines of its statement, if it is in a cell."""
    pairs = []
    for source, line in lines:
        text = re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", report["sources"][source].get("text", ""))
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                    own = range(node.lineno, (node.end_lineno or 0) + 1)
                    pairs += [((source, line), (source, other)) for other in own if line in own]
    return pairs


def _alibis(report: Report, alarms: list[Finding]) -> dict[Line, str]:
    reasons = {
        _line_of(site): say("quiz.line.harmless", verdict=verdict)
        for site, verdict in _harmless(report)
    }
    for finding in alarms:
        for edit in (edit for fix in finding["fixes"][:1] for edit in fix["edits"] if edit["old"]):
            reasons[edit["source"], edit["line"]] = say("quiz.line.involved")
        for place in finding["places"]:
            if place["site"] and place["role"] != "write":
                # In a related error, the other places may have saved or needed nothing.
                role = "involved" if finding["kind"] == "related" else place["role"]
                reasons[_line_of(place["site"])] = say(f"quiz.line.{role}")
    return reasons


def _choices(report: Report) -> dict[Line, Site]:
    """The lines that called PyTorch, and the rest of their cells, whether or not it ran."""
    seen = [operation for operation in report["operations"] if not operation.get("unseen")]
    stacks = {
        *(node.get("stack") for node in report["nodes"]),
        *(operation.get("stack") for operation in seen),
        *(backward.get("stack") for backward in report["backwards"]),
    }
    called = [
        report["sites"][site]
        for stack in stacks
        if stack is not None
        for site in report["stacks"][stack]
    ]
    choices: dict[Line, Site] = {
        _line_of(site): {"source": site["source"], "line": site["line"], "code": site["code"]}
        for site in called
        if not site.get("library")
    }
    for source in {source for source, _ in choices}:
        for line, text in enumerate(report["sources"][source].get("text", "").split("\n"), 1):
            if text.strip() and not text.lstrip().startswith(("#", "%")):
                choices[source, line] = {"source": source, "line": line, "code": text}
    return choices
