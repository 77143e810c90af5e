"""A fix's edits as a diff for each cell or file."""

import difflib
from collections.abc import Iterator

from gradwatch.diagnose.display.clipping import clip
from gradwatch.format.types import Change, Diff, DiffLine, Edit, Fix, present

CONTEXT_LINES = 2


def diff(fix: Fix) -> list[Diff]:
    sources = dict.fromkeys(edit["source"] for edit in fix["edits"])
    return [
        {"source": source, "lines": _lines([e for e in fix["edits"] if e["source"] == source])}
        for source in sources
    ]


def _lines(edits: list[Edit]) -> list[DiffLine]:
    texts = [text for edit in edits for text in (*_split(edit["old"]), *_split(edit["new"]))]
    indent = min((len(text) - len(text.lstrip()) for text in texts if text.strip()), default=0)
    lines: list[DiffLine] = []
    reached = None
    for edit in sorted(edits, key=lambda edit: edit["line"]):
        old, new = ([text[indent:] for text in _split(code)] for code in (edit["old"], edit["new"]))
        if reached is not None and reached < edit["line"]:
            lines.append(_line("gap", ""))
        lines += _compare(old, new, int(edit["line"]))
        reached = edit["line"] + len(old)
    return lines


def _split(code: str) -> list[str]:
    return code.split("\n") if code else []


def _compare(old: list[str], new: list[str], first: int) -> Iterator[DiffLine]:
    matcher = difflib.SequenceMatcher(a=old, b=new, autojunk=False)
    for position, hunk in enumerate(matcher.get_grouped_opcodes(CONTEXT_LINES)):
        if position:
            yield _line("gap", "")
        for tag, old_start, old_end, new_start, new_end in hunk:
            before, after = old[old_start:old_end], new[new_start:new_end]
            numbers = range(first + old_start, first + old_end)
            for index, text in enumerate(before):
                change: Change = "kept" if tag == "equal" else "removed"
                yield _line(change, _clipped(text, after[index : index + 1]), numbers[index])
            for index, text in enumerate(() if tag == "equal" else after):
                number = numbers[index] if index < len(numbers) else None
                yield _line("added", _clipped(text, before[index : index + 1]), number)


def _line(change: Change, text: str, number: int | None = None) -> DiffLine:
    return {"change": change, "text": text, **present(line=number)}


def _clipped(text: str, counterpart: list[str]) -> str:
    """A very long line, from where it starts to differ from the one that it is compared with."""
    pairs = enumerate(zip(text, "".join(counterpart), strict=False))
    start = next((index for index, (own, other) in pairs if own != other), 0)
    return clip(text, start, len(text))[0]
