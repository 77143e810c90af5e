"""Reports of large models: whole, small, and honest about what is left out past the limit."""

import json
from contextlib import suppress

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.diagnose.picture import selection
from gradwatch.format.types import MIME_TYPE
from gradwatch.render.bundle import notebook_bytes, to_bundle


def watch_decoder(layers):
    """The report, and how many nodes PyTorch's own graph has."""
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), layers)
    decoder.layers[-2].dropout.inplace = True
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        loss = decoder(torch.randn(2, 1, 4), torch.randn(2, 1, 4)).sum()
        loss.backward()
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    return watcher.report, len(nodes)


@pytest.fixture(scope="module")
def large():
    return watch_decoder(160)


def test_twenty_thousand_nodes_are_kept_within_a_megabyte(large):
    report, count = large
    data = report.to_dict()
    assert len(data["nodes"]) == count > 20_000
    assert (data["notices"], data.get("left_out")) == ([], None)
    layers = [group for group in data["groups"] if "DecoderLayer ·" in group["detail"]]
    assert sum(layer["kind"] == "module" for layer in layers) == 160
    bundle = to_bundle(data)
    assert notebook_bytes(bundle) < 1_000_000
    assert bundle[MIME_TYPE]["findings"] == data["findings"]


def test_a_packed_file_loads_as_it_was(large, tmp_path):
    path = large[0].save(tmp_path / "large.json")
    assert path.stat().st_size < 1_000_000
    assert json.loads(path.read_bytes())["schema"] == 2
    assert gradwatch.load(path).to_dict() == large[0].to_dict()


def test_a_widget_checks_its_selection_against_the_whole_report(large):
    widget = large[0].widget()
    widget.selection = {"kind": "node", "id": 20_000}
    assert len(json.dumps(widget.get_state()["_report"])) < 1_000_000


def test_past_the_limit_each_box_says_what_it_lacks(monkeypatch):
    whole, count = watch_decoder(6)
    monkeypatch.setattr(selection, "MOST_NODES", 300)
    cut = watch_decoder(6)[0].to_dict()
    assert cut["left_out"] == count - len(cut["nodes"]) > 0
    assert f"{count} nodes" in cut["notices"][0]

    def sizes(data):
        groups, held = data["groups"], {}
        for node in data["nodes"]:
            group = node.get("group")
            while group is not None:
                held[group] = held.get(group, 0) + 1
                group = groups[group].get("parent")
        return {
            groups[i]["label"]: (n, groups[i])
            for i, n in held.items()
            if groups[i]["kind"] == "module"
        }

    totals, partial = sizes(whole.to_dict()), 0
    for label, (kept, group) in sizes(cut).items():
        total = totals[label][0]
        assert group.get("left_out", 0) == total - kept
        assert (f"{kept} of {total} nodes kept" in group["detail"]) == (kept < total)
        partial += kept < total
    assert partial > 1
