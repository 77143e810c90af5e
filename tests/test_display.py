"""What is decided once for every rendering: diffs, quoted lines, and the words on boxes."""

import re

import pytest

from gradwatch.diagnose.display.diffs import diff
from gradwatch.render.html import to_html
from gradwatch.render.text import to_text
from reporting import BROKEN, Markup, watch_source


def edit(line, old, new, source=0):
    return {"source": source, "line": line, "old": old, "new": new}


def rows(*edits):
    [changes] = diff({"edits": edits})
    return [(line["change"], line.get("line"), line["text"]) for line in changes["lines"]]


def renderings(data):
    return to_text(data), Markup(to_html(data, max_picture_bytes=0)).text


def test_a_diff_keeps_unchanged_lines_and_relative_indentation():
    assert rows(edit(7, "    if a:\n        b += 1", "    if a:\n        b = b + 1")) == [
        ("kept", 7, "if a:"),
        ("removed", 8, "    b += 1"),
        ("added", 8, "    b = b + 1"),
    ]


def test_edits_come_in_order_with_one_indentation_and_a_gap_between():
    moved = edit(9, "    last()", "    last()\n    step()"), edit(3, "        step()", "")
    assert rows(*moved) == [
        ("removed", 3, "    step()"),
        ("gap", None, ""),
        ("kept", 9, "last()"),
        ("added", None, "step()"),
    ]


def test_a_long_edit_skips_the_lines_far_from_a_change():
    body = [f"line{number}()" for number in range(2, 16)]
    shown = rows(edit(1, "\n".join(["step()", *body]), "\n".join([*body, "step()"])))
    assert [number for _, number, _ in shown] == [1, 2, 3, None, 14, 15, None]
    assert [change for change, *_ in shown].count("gap") == 1


def test_each_source_of_a_fix_is_named(tmp_path):
    data = watch_source(tmp_path, BROKEN).to_dict()
    data["sources"].append({"kind": "cell", "label": "In [7]"})
    cell = len(data["sources"]) - 1
    data["findings"][0]["fixes"][0]["edits"] = [edit(4, "y += 1", ""), edit(2, "a", "b", cell)]
    for text in renderings(data):
        assert re.search(r"train\.py:4\s+4 - y \+= 1[\s>-]*In \[7\], line 2\s+2 - a\s+2 \+ b", text)


def test_callers_are_quoted_under_their_place(tmp_path):
    data = watch_source(tmp_path, BROKEN).to_dict()
    write = data["findings"][0]["places"][1]
    write["callers"] = [
        {"source": 0, "line": 20, "code": "    descend(opt, loss)", "function": "update"},
        {"source": 0, "line": 30, "code": "update()"},
    ]
    for text in renderings(data):
        assert re.search(r"y \+= 1.*descend\(opt, loss\).*update\(\).*Needed", text, re.DOTALL)
        assert "train.py:20, in update" in text
        assert text.count("called from here") == 2


@pytest.mark.parametrize("numbers", [200, 20_000])
@pytest.mark.parametrize("write", ["y += 1", "y.data.mul_(2)"])
def test_a_very_long_line_is_cut_around_what_matters(tmp_path, write, numbers):
    table = f"t = {list(range(numbers))}"
    source = BROKEN.replace("y += 1", f"{table}; {write}; {table}")
    data = watch_source(tmp_path, source).to_dict()
    site = data["findings"][0]["writes"][0]["site"]
    assert site["code"][slice(*site["span"])] == write
    for text in (*renderings(data), to_text(data, recap=True)):
        assert len(text) < 8000
        assert f"{numbers - 1}]; {write}; t = [0" in text


def test_later_writes_are_quoted_or_counted(tmp_path):
    writes = "\n".join(f"y += {number}" for number in range(1, 7))
    data = watch_source(tmp_path, BROKEN.replace("y += 1", writes)).to_dict()
    quotes = data["findings"][0]["places"][1]["quotes"]
    assert [quote["site"]["code"] for quote in quotes] == writes.split("\n")
    assert [quote["role"] for quote in quotes] == ["site", *["again"] * 3, *["unlisted"] * 2]
    assert all("lines that wrote later: 2 more" in text for text in renderings(data))


def test_a_layer_of_one_node_names_itself(tmp_path):
    report = watch_source(
        tmp_path,
        """
        import torch
        from torch import nn
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(True), nn.Tanh())
        net(torch.randn(3, 2)).sum().backward()
        """,
    )
    nodes = {node["name"].removesuffix("Backward0"): node for node in report.to_dict()["nodes"]}
    modules = [nodes[op].get("module") for op in ("Addmm", "Relu", "Tanh", "Sum")]
    assert modules == ["net.0", "net.2", "net.3", None]
    assert nodes["Relu"]["note"] == "net.2"
    [result] = nodes["Relu"]["saved"]
    assert report.to_dict()["tensors"][result["tensor"]]["within"] == "net.2"
    assert "net.2" in report.to_graphviz().source


def test_a_loops_turns_are_counted_across_its_fault(tmp_path):
    data = watch_source(
        tmp_path,
        """
        import torch
        cell, state = torch.nn.Linear(2, 2), torch.zeros(1, 2)
        for turn in range(1, 13):
            state = cell(state).tanh()
            if turn == 6:
                state *= 2
            state = state.sin()
        state.sum().backward()
        """,
    ).to_dict()
    groups, turns = data["groups"], {}
    for node in data["nodes"]:
        if (
            node["name"] == "AddmmBackward0"
            and (turn := groups[node["group"]].get("parent")) is not None
        ):
            turns[node["module"]] = groups[turn]["label"]
    assert turns == {f"cell #{n}": f"turn {n}" for n in range(1, 13) if n != 6}


def test_blocks_that_are_only_alike_are_named_by_their_layers(tmp_path):
    data = watch_source(
        tmp_path,
        """
        import torch
        from torch import nn
        net = nn.Sequential(*[one for _ in range(4) for one in (nn.Linear(2, 2), nn.Tanh())])
        net(torch.randn(3, 2)).sum().backward()
        """,
    ).to_dict()
    runs = [group["label"] for group in data["groups"] if group["kind"] == "run"]
    assert runs == [f"net.{n} … net.{n + 1}" for n in (0, 2, 4, 6)]
