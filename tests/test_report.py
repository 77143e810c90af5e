"""The report object: its findings, its verdict and saving it."""

import json
import os
import pickle
import typing

import pytest
import torch

import gradwatch
from gradwatch.errors import ReportError
from gradwatch.format.types import MIME_TYPE
from gradwatch.report import Report, check_save_path
from reporting import BROKEN, HEALTHY, SILENT, Markup, needs_dot, watch_source


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return watch_source(tmp_path_factory.mktemp("broken"), BROKEN)


def test_a_finding_reads_by_attribute_and_by_key(broken):
    [finding] = broken.alarms
    assert finding.kind == finding["kind"] == broken.status == "error"
    assert finding.node.name == finding["node"]["name"] == "ExpBackward0"
    lines = finding.saved.site.line, finding.writes[0].site.line, finding.backward.site.line
    assert lines == (3, 4, 5)
    assert "modified by an inplace operation" in finding.message
    assert not finding.quiet
    assert "fixes" in dir(finding)
    assert finding.to_dict() == broken.to_dict()["findings"][0]
    with pytest.raises(AttributeError, match="no field 'culprit'"):
        _ = finding.culprit


def test_a_findings_attributes_have_types(broken):
    finding = broken.findings[0]
    hints = typing.get_type_hints(type(finding))
    assert set(finding) <= set(hints)
    (write,) = typing.get_args(hints["writes"])
    site, _ = typing.get_args(typing.get_type_hints(write)["site"])
    assert typing.get_type_hints(site)["line"] is type(finding.writes[0].site.line)


def test_a_report_cannot_be_changed_by_accident(broken):
    before = broken.to_dict()
    finding = broken.findings[0]
    with pytest.raises(AttributeError):
        finding.kind = "latent"
    with pytest.raises(TypeError):
        finding["saved"]["version"] = 7
    finding.writes.clear()
    broken.to_dict()["findings"].clear()
    assert broken.to_dict() == before


def test_reports_and_findings_pickle(broken):
    assert pickle.loads(pickle.dumps(broken)).to_dict() == broken.to_dict()
    assert pickle.loads(pickle.dumps(broken.findings)) == broken.findings


def test_kept_values_are_a_field_and_not_a_method(tmp_path):
    saved = watch_source(tmp_path, BROKEN, values=True).findings[0].saved
    assert "2.7" in saved.values
    assert "3.7" in saved.found_values


def test_a_latent_finding_is_no_alarm():
    with gradwatch.watch() as watcher:
        y = torch.ones(3, requires_grad=True).exp()
        y.sum().backward(retain_graph=True)
        y += 1
    report = watcher.report
    assert [finding.kind for finding in report.findings] == ["latent"]
    assert report.alarms == []
    report.assert_clean()


@pytest.mark.parametrize(("source", "line"), [(BROKEN, "y += 1"), (SILENT, "y.data.add_(1)")])
def test_assert_clean_fails_with_the_diagnosis(tmp_path, source, line):
    with pytest.raises(AssertionError) as failure:
        watch_source(tmp_path, source).assert_clean()
    assert line in str(failure.value)


def test_assert_clean_does_not_vouch_for_a_recording_with_a_hole(tmp_path):
    healthy = watch_source(tmp_path, HEALTHY)
    healthy.assert_clean()
    incomplete = Report(healthy.to_dict() | {"status": "incomplete"})
    incomplete.assert_clean(allow_incomplete=True)
    with pytest.raises(AssertionError):
        incomplete.assert_clean()


def test_ipython_displays_a_report_in_three_forms(broken):
    from IPython.core.formatters import DisplayFormatter

    data, _ = DisplayFormatter().format(broken)
    assert data[MIME_TYPE] == broken.to_dict()
    assert data["text/plain"] == str(broken)
    assert "y += 1" in Markup(data["text/html"]).text


def test_json_round_trip(broken, tmp_path):
    path = broken.save(tmp_path / "报告 1.gradwatch.JSON")
    assert gradwatch.load(path).to_dict() == broken.to_dict()
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.dot", "digraph"),
        ("a.html", "<!doctype html"),
        pytest.param("a.svg", "<svg", marks=needs_dot),
    ],
)
def test_save_chooses_the_format_by_extension(broken, tmp_path, name, start):
    text = broken.save(str(tmp_path / name)).read_text(encoding="utf-8")
    assert text.lower().startswith(start)
    assert "ExpBackward0" in text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("report.png", "must end in .json, .html, .svg or .dot"),
        ("report", "must end in"),
        ("nowhere/report.json", "nowhere does not exist"),
        (".", "is a folder"),
    ],
)
def test_a_bad_path_is_refused_with_its_reason(broken, tmp_path, name, reason):
    for attempt in (check_save_path, broken.save):
        with pytest.raises(ReportError, match=reason):
            attempt(tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_only_svg_needs_the_dot_program(broken, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ReportError, match="dot program"):
        check_save_path(tmp_path / "a.svg")
    assert broken.save(tmp_path / "a.dot").exists()


@pytest.mark.parametrize(
    ("mishap", "raised"),
    [
        (OSError(28, "No space left on device"), ReportError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_keeps_the_old_file(broken, tmp_path, monkeypatch, mishap, raised):
    def fail(descriptor):
        raise mishap

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        broken.save(path)
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["report.json"]


def test_an_undecodable_file_name_survives_saving(broken, tmp_path):
    data = broken.to_dict()
    data["sources"][0]["label"] = b"caf\xe9.py".decode("utf-8", "surrogateescape")
    path = Report(data).save(tmp_path / "a.json")
    assert json.loads(path.read_bytes()) == data
    assert r"caf\udce9.py" in str(gradwatch.load(path))


def test_a_private_file_stays_private_when_it_is_saved_over(broken, tmp_path):
    (path := tmp_path / "private.json").touch(0o600)
    broken.save(path)
    assert (path.stat().st_mode & 0o777, gradwatch.load(path).status) == (0o600, "error")
