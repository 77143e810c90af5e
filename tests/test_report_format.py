"""Reading reports: the first release's file, files as Windows saves them, and damaged ones."""

import json
import runpy
from pathlib import Path

import jsonschema
import pytest

import gradwatch
from gradwatch.errors import ReportError
from gradwatch.format.files import schema
from gradwatch.render.bundle import to_bundle
from gradwatch.render.prose import plain
from reporting import SAVED_REPORT, Markup, first_release_reports


@pytest.fixture
def data():
    return json.loads(SAVED_REPORT.read_bytes())


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "report.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return gradwatch.load(path)

    return load


def test_a_version_1_report_still_opens():
    """Never regenerate this file: users have ones like it."""
    report = gradwatch.load(SAVED_REPORT)
    [finding] = report.alarms
    assert finding.node.name == "ReluBackward0"
    assert finding.writes[0].site.code.strip().startswith("mixed += signal")
    assert all("mixed += signal" in str(form) for form in to_bundle(report.to_dict()).values())
    assert "ReluBackward0" in report.to_graphviz().source


@pytest.mark.parametrize("saved", first_release_reports(), ids=lambda saved: saved["status"])
def test_the_first_releases_reports_open_whole(load, saved):
    report = load(saved)
    assert report.to_dict() == saved
    bundle = to_bundle(report.to_dict())
    for text in (bundle["text/plain"], Markup(bundle["text/html"]).text):
        assert plain(saved["headline"]) in " ".join(plain(text).split())
        for finding in report.alarms:
            sites = [part.site for part in (*finding.places, *finding.writes) if part.site]
            edited = [edit.new for fix in finding.fixes for edit in fix.edits]
            for code in [site.code for site in sites] + "\n".join(edited).split("\n"):
                assert code.strip() in text
    for finding in report.alarms[:1]:
        assert finding.captions.writer_detail in report.to_graphviz().source


def test_a_version_2_report_still_opens():
    """Never regenerate this file either."""
    data = gradwatch.load(SAVED_REPORT.with_name("version2.gradwatch.json")).to_dict()
    assert data["schema"] == 1
    assert data["nodes"][data["findings"][0]["node"]["id"]]["name"] == "ExpBackward0"


def test_the_generated_files_are_current():
    pytest.importorskip("pydantic", "2.9")  # older ones spell the same schema differently
    pytest.importorskip("ruff")
    root = Path(__file__).parents[1]
    if not (root / "labext/node_modules").exists():
        pytest.skip("the viewer's packages are not installed")
    generated = runpy.run_path(str(root / "scripts/generate_format.py"))["generated_files"]()
    stale = [path.name for path, text in generated.items() if path.read_text("utf-8") != text]
    assert generated and not stale, "Run python scripts/generate_format.py"


def test_the_schema_works_in_any_validator(data):
    jsonschema.Draft202012Validator.check_schema(schema())
    jsonschema.validate(data, schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data | {"status": "fine"}, schema())


def test_added_fields_are_kept(data, load):
    data["mood"] = data["findings"][0]["mood"] = data["nodes"][0]["mood"] = "calm"
    assert load(data).findings[0].mood == "calm"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_windows_saves_them(data, load, encoding):
    text = json.dumps(data, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert load(text.encode(encoding)).to_dict() == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_cut_anywhere_is_called_truncated(load, encoding):
    text = '{"schema": 1, "a": [true, false, null, -1.5, "信\\u00e9\\n"], "b": {"c": []}}'
    content = text.encode(encoding)
    for length in range(4, len(content)):
        with pytest.raises(ReportError, match="is truncated"):
            load(content[:length])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"epoch 1: loss 0.3", "not JSON: expecting value at line 1, column 1"),
        (b'{"schema": 1}{"schema": 1}', "not JSON: extra data"),
        (b"<!doctype html><p>", "looks like HTML"),
        (b"PK\x03\x04\xff\xfe\x80", "not JSON in UTF-8"),
        (b"[" * 100_000, "not a gradwatch report|not JSON"),
        ([1, 2], "not a gradwatch report"),
        ({"schema": "1"}, "not a gradwatch report"),
        ({"schema": 1, "tables": []}, 'it has no "findings"'),
        ({"nbformat": 4, "cells": []}, "is a notebook"),
        ({"schema": 3}, "format 3, which is newer.*Upgrade gradwatch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_for_what_it_is(load, content, reason):
    with pytest.raises(ReportError, match=rf"report\.json .*({reason})"):
        load(content)


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(ReportError, match=r"gone\.json: no such file"):
        gradwatch.load(tmp_path / "gone.json")
    with pytest.raises(ReportError, match="it is a folder"):
        gradwatch.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda d: d.pop("nodes"), "'nodes' is a required property"),
        (lambda d: d["findings"][0].update(count="two"), r"findings\[0\].count.*'two'"),
        (lambda d: d["findings"][0]["node"].update(id=999), r"node.id, it points to nodes\[999\]"),
        (lambda d: d["findings"][0]["saved"]["site"].update(source=9), r"sources\[9\]"),
        (lambda d: d["nodes"][1].update(inputs=[-1]), r"nodes\[1\].inputs\[0\]"),
        (lambda d: d["nodes"][1].update(inputs=[0.0]), "not an index"),
        (lambda d: d["groups"][0].update(parent=0), "does not come after its parent"),
        (lambda d: d["findings"][0]["saved"]["site"].update(span=[1]), "span.*at least 2 items"),
        (lambda d: d.update(schema=2, packed="AAAA"), "cannot be unpacked"),
        (lambda d: d.update(opening_backward=5), r"backwards\[5\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_located(data, load, damage, reason):
    damage(data)
    with pytest.raises(ReportError, match=f"damaged report: .*{reason}"):
        load(data)
