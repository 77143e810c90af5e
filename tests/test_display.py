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


def loop_boxes(tmp_path, body):
    source = f"""
        import torch
        cell, state, x = torch.nn.Linear(2, 2), torch.zeros(1, 2), torch.ones(1, 2)
        for turn in range(6):
            {body}
        state.sum().backward()
        """
    return watch_source(tmp_path, source).to_dict()


def test_a_turn_starts_at_the_top_of_its_loop_though_the_first_has_no_node_there(tmp_path):
    lines = ["joined = state + x", "scores = cell(joined)", "state = scores.tanh()"]
    data = loop_boxes(tmp_path, "\n            ".join(lines))
    turns = {}
    for node in data["nodes"]:
        if node["name"] in ("AddBackward0", "TanhBackward0") and "group" in node:
            turns.setdefault(data["groups"][node["group"]]["label"], []).append(node["name"])
    assert turns == {f"turn {n}": ["AddBackward0", "TanhBackward0"] for n in range(2, 7)}


def test_turns_keep_their_numbers_where_a_line_joins_late(tmp_path):
    lines = ["if turn > 2: state = state.cos()", "state = cell(state).tanh()"]
    data = loop_boxes(tmp_path, "\n            ".join(lines))
    late = (node for node in data["nodes"] if node["name"] == "CosBackward0")
    labels = [data["groups"][node["group"]]["label"] for node in late]
    assert labels == ["turn 4", "turn 5", "turn 6"]


def test_blocks_of_several_turns_are_not_counted_as_turns(tmp_path):
    data = loop_boxes(tmp_path, "h = cell(state); state = h.sin() if turn % 2 else h.cos()")
    [repeat] = [group for group in data["groups"] if group["kind"] == "repeat"]
    assert repeat["detail"].startswith("3 like blocks")


REPEATED = """
    import torch
    y = torch.ones(3, requires_grad=True).exp()
    y.data.mul_(2)
    for _ in range({count}):
        y += 1
    y.neg_()
    y.sum().backward()
    """


def test_the_arrows_of_a_repeated_write_follow_on_from_each_other(tmp_path):
    finding = watch_source(tmp_path, REPEATED.format(count=3)).to_dict()["findings"][0]
    labels = [arrow["label"] for arrow in finding["drawing"]["arrows"] if arrow["kind"] == "writes"]
    assert labels == ["writes v0 → v1", "v1 → v2", "v2 → v3", "v3 → v4"]


@pytest.mark.parametrize("count", [1, 20])
def test_no_write_to_the_tensor_of_an_error_is_called_harmless(tmp_path, count):
    operations = watch_source(tmp_path, REPEATED.format(count=count)).to_dict()["operations"]
    assert [operation["harmless"] for operation in operations] == [False] * 3


LOST = """
    import torch
    trunk, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()])
    for _ in range(30):
        head(trunk(torch.ones(2)).detach()).sum().backward()
        optimizer.step()
    """


def test_the_replay_of_a_lost_gradient_is_one_turn_whose_backward_stops_at_the_cut(tmp_path):
    data = watch_source(tmp_path, LOST).to_dict()
    visited = [data["nodes"][node] for step in data["steps"] for node in step.get("visits", ())]
    assert {node.get("module") for node in visited} == {None, "head"}
    assert sum(step["phase"] == "write" for step in data["steps"]) == 2
    assert data["replay_notice"].startswith("only pass 2 ")


def test_a_line_that_ran_once_is_not_said_to_have_run_twice(tmp_path):
    page = watch_source(tmp_path, LOST)._repr_mimebundle_()["text/html"]
    assert "2 writes inside" in page and ", 2 times" not in page


@pytest.mark.parametrize("column", [0, 1])
def test_a_column_is_said_to_be_overwritten_only_if_it_was(tmp_path, column):
    source = f"""
        import torch
        boxes = torch.rand(4, 3, requires_grad=True) + 1
        width = boxes[:, 0]
        boxes[:, {column}] *= width
        boxes.sum().backward()
        """
    finding = watch_source(tmp_path, source).to_dict()["findings"][0]
    assert ("overwrote" in finding["headline"]) == (column == 0)
    assert column == 0 or finding["captions"]["node"] == "saved its input"
