"""The Graphviz picture, and the recorded graph against torchviz's reading of the real one."""

import json
import re
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch
import torchviz
from torch import nn

import gradwatch
from gradwatch.render.dot import to_graphviz
from gradwatch.render.palette import BLUE, RED
from gradwatch.render.svg import to_svg
from reporting import BROKEN, case_report, needs_dot, watch_source


def laid_out(data):
    """The boxes by name and the edges, as Graphviz itself reads them."""
    graph = json.loads(to_graphviz(data).pipe("json0"))
    boxes = {box["_gvid"]: box for box in graph["objects"] if "pos" in box}
    edges = {(boxes[edge["tail"]]["name"], boxes[edge["head"]]["name"]) for edge in graph["edges"]}
    return {box["name"]: box for box in boxes.values()}, edges


@needs_dot
def test_the_saver_the_writer_and_the_tensor_are_marked(tmp_path):
    report = watch_source(tmp_path, BROKEN)
    finding = report.findings[0]
    boxes, edges = laid_out(report.to_dict())
    saver, writer = f"n{finding.node.id}", f"n{finding.writes[0].node}"
    assert (boxes[saver]["color"], boxes[writer]["color"]) == (BLUE, RED)
    assert re.findall(r"<b>(\w+)</b>", boxes[saver]["label"]) == ["1", "3", "ExpBackward0"]
    assert re.findall(r"<b>(\w+)</b>", boxes[writer]["label"]) == ["2", "AddBackward0"]
    assert {(saver, "tensor"), ("tensor", writer), (saver, writer)} <= edges


@needs_dot
def test_a_writer_outside_the_graph_has_a_box():
    boxes, edges = laid_out(case_report("physics_loss_after_step").to_dict())
    assert "opt.step()" in boxes["writer"]["label"]
    assert ("tensor", "writer") in edges


@needs_dot
def test_closed_groups_and_leaves_are_folded_but_never_the_fault():
    data = case_report("residual_add_after_relu").to_dict()
    boxes, _ = laid_out(data)
    texts = [box["label"] for box in boxes.values()]
    assert sum("ReluBackward0" in text for text in texts) == 1
    assert any("net.0" in text and "holds a stale tensor" in text for text in texts)
    assert not any("AccumulateGrad" in text for text in texts)


@needs_dot
@pytest.mark.parametrize("name", ['<b>"q" & &lt;信号', "back\\slash \\N \\n \\G\\", "a]>;{|}'"])
def test_users_names_appear_as_typed(name):
    data = case_report("residual_add_after_relu").to_dict()
    data["tensors"][data["findings"][0]["tensor"]]["name"] = f"t {name}"
    for group in data["groups"]:
        group.update(label=f"g {name}", open=True)
    for node in data["nodes"]:
        node["label"] = f"n {name}"
    texts = {text.strip() for text in ElementTree.fromstring(to_svg(data)).itertext()}
    assert {f"t {name}", f"g {name}", f"→ n {name}"} <= texts


def test_a_report_with_no_graph_says_so(tmp_path):
    assert (
        "No autograd graph was recorded." in watch_source(tmp_path, "x = 1\n").to_graphviz().source
    )


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)),
    "conv": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.MaxPool1d(2)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "gru": lambda: nn.GRU(4, 3),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_the_recorded_graph_is_the_one_that_torchviz_sees(kind):
    model = MODELS[kind]()
    with gradwatch.watch() as watcher:
        loss = model(torch.randn(2, 3, 4))[0].sum()
        loss.backward()
    source = torchviz.make_dot(loss).source
    names = dict(re.findall(r"^\t(\d+) \[label=(\w+)\]$", source, re.MULTILINE))
    links = re.findall(r"^\t(\d+) -> (\d+)$", source, re.MULTILINE)
    expected = Counter((names[a], names[b]) for a, b in set(links) if a in names and b in names)

    nodes = watcher.report.to_dict()["nodes"]
    recorded = Counter(
        (nodes[index]["name"], node["name"])
        for node in nodes
        for index in set(node.get("inputs", []))
    )
    assert Counter(node["name"] for node in nodes) == Counter(names.values())
    assert recorded == expected
