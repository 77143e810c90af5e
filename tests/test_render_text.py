"""The compiler-style diagnostic."""

import re

import pytest
from wcwidth import wcswidth

from gradwatch.render.prose import pieces
from gradwatch.render.story import MAX_FINDINGS
from gradwatch.render.terminal import WIDTH
from gradwatch.render.text import to_text
from reporting import BROKEN, HEALTHY, SILENT, case_report, watch_source

WIDE = """\
import torch
输入 = torch.ones(3, requires_grad=True)
for _ in range(1):
\t结果 = 输入.exp()
\t结果 += 1
结果.sum().backward()
"""


def underlined(text, code):
    """The part of the quoted line `code` that stands above the marks, on a terminal."""
    lines = text.split("\n")
    index = next(i for i, line in enumerate(lines) if line.endswith((f"│ {code}", f"| {code}")))
    line, marks = lines[index], re.search(r"[-^]+", lines[index + 1])
    return "".join(
        c for i, c in enumerate(line) if marks.start() <= wcswidth(line[:i]) < marks.end()
    )


def test_the_three_places_come_in_order_with_their_lines(tmp_path):
    text = str(watch_source(tmp_path, BROKEN))
    story = ["Error:", "[1] ", "train.py:3", "[2] ", "train.py:4", "[3] ", "train.py:5"]
    story += ["4 - y += 1", "4 + y = y + 1"]
    assert re.search(".*".join(map(re.escape, story)), text, re.DOTALL), text
    assert underlined(text, "y = x.exp()") == "x.exp()"
    assert underlined(text, "y += 1") == "y += 1"


def test_underlines_allow_for_wide_characters_and_tabs(tmp_path):
    data = watch_source(tmp_path, WIDE).to_dict()
    assert underlined(to_text(data), "结果 = 输入.exp()") == "输入.exp()"
    escaped = to_text(data, encoding="ascii")
    assert escaped.isascii()
    assert underlined(escaped, r"\u7ed3\u679c = \u8f93\u5165.exp()") == r"\u8f93\u5165.exp()"


def test_colour_changes_nothing_else():
    data = case_report("discriminator_steps_before_generator").to_dict()
    coloured = to_text(data, colour=True)
    assert "\x1b[1;31m[2]" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == to_text(data)


def test_prose_is_wrapped_and_nothing_is_lost():
    report = case_report("physics_loss_after_step")
    text, finding = str(report), report.findings[0]
    prose = [line for line in text.split("\n") if not re.match(r" +(\d+ [-+│]|│|-->)", line)]
    assert max(map(wcswidth, prose)) <= WIDTH
    sentences = [*finding.explanation, *finding.innocent, *(w.why for w in finding.warnings)]
    assert finding.innocent
    for sentence in sentences + [fix.effect for fix in finding.fixes]:
        assert sentence in " ".join(text.split())


def test_an_unobserved_write_is_shown_as_a_window(tmp_path):
    data = watch_source(tmp_path, BROKEN).to_dict()
    saved, write, needed = data["findings"][0]["places"]
    write.update(site=None, between=[saved["site"], needed["site"]])
    window = to_text(data, recap=True).partition("[2] ")[2]
    assert "3 │ y = x.exp()\n        │ ^^^^^^^^^^^ no earlier than this line" in window
    assert "5 │ y.sum().backward()\n        │ ^^^^^^^^^^^^^^^^^^ no later than this line" in window
    assert "Look at" not in window
    write["between"] = [needed["site"]] * 2
    assert to_text(data).count("while this line ran") == 1


def test_every_line_that_wrote_is_quoted(tmp_path):
    text = str(watch_source(tmp_path, BROKEN.replace("y += 1", "y += 1\ny *= 2")))
    assert underlined(text, "y += 1") == "y += 1"
    assert underlined(text, "y *= 2") == "y *= 2"


def test_the_alias_chain_is_listed(tmp_path):
    report = watch_source(tmp_path, BROKEN.replace("y += 1", "head = y[:1]\nhead += 1"))
    chain = report.findings[0].alias_chain
    assert chain
    assert all(link.text in " ".join(str(report).split()) for link in chain)


def test_values_are_shown_when_kept(tmp_path):
    text = str(watch_source(tmp_path, SILENT, values=True))
    assert re.search(r"saved │ .*2\.7.*\n +found │ .*3\.7", text)


def test_an_all_clear_is_short_and_keeps_its_notices(tmp_path):
    data = watch_source(tmp_path, HEALTHY).to_dict()
    assert len(to_text(data).split("\n")) <= 3
    assert to_text(data | {"notices": ["A `hook` ran."]}).endswith("Notice: A `hook` ran.")


def test_findings_beyond_the_limit_are_counted(tmp_path):
    data = watch_source(tmp_path, BROKEN).to_dict()
    text = to_text(data | {"findings": data["findings"] * (MAX_FINDINGS + 4)})
    assert text.count("[2] ") == MAX_FINDINGS
    assert "Findings not shown here: 4." in text


def test_source_text_cannot_drive_the_terminal(tmp_path):
    text = str(watch_source(tmp_path, BROKEN.replace("y += 1", "y += 1  # \x1b[2J")))
    assert "\x1b" not in text
    assert r"# \x1b[2J" in text


@pytest.mark.parametrize(
    ("prose", "expected"),
    [
        ("a `b` c", [("a ", False), ("b", True), (" c", False)]),
        ("``f('`')``", [("f('`')", True)]),
        ("`` `x` ``", [("`x`", True)]),
        ("one ` only", [("one ` only", False)]),
    ],
)
def test_code_spans(prose, expected):
    assert list(pieces(prose)) == expected
