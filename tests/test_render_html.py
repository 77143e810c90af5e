"""The static HTML, and the output that carries it."""

import base64
import re
import subprocess

import pytest

from gradwatch.format.types import MIME_TYPE
from gradwatch.render import html, svg
from gradwatch.render.bundle import to_bundle
from reporting import BROKEN, HEALTHY, Markup, needs_dot, watch_source

AWKWARD = r"""<script>alert("信号")</script> &amp; \N \" ' $x$"""


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    source = BROKEN.replace("y += 1", f"y += 1  # {AWKWARD}")
    return watch_source(tmp_path_factory.mktemp("html"), source, "训练 & 'co'.py").to_dict()


def test_users_text_stays_text(broken):
    page = Markup(html.to_html(broken))
    assert f"y += 1  # {AWKWARD}" in page.text
    assert "训练 & 'co'.py:4" in page.text
    assert "script" not in page.tags


def test_it_uses_only_what_jupyterlabs_sanitiser_keeps(broken):
    page = Markup(html.to_html(broken))
    blocks = {"div", "p", "pre", "ul", "li", "details", "summary"}
    assert page.tags <= blocks | {"span", "b", "small", "code", "img"}
    used = {name for _, attributes in page.elements for name in attributes}
    assert used <= {"style", "class", "open", "src", "alt"}
    assert not any("background:" in attributes.get("style", "") for _, attributes in page.elements)


def test_the_elements_alone_keep_code_and_marks_apart_as_github_needs(broken):
    bare = re.sub(r' style="[^"]*"', "", html.to_html(broken))
    blocks = re.findall(r"<pre>(.*?)</pre>", bare, re.DOTALL)
    assert blocks[0] == "y = <b>x.exp()</b>"
    removed, added = Markup(blocks[3]).text.splitlines()
    assert (removed.split()[:4], added.split()[:4]) == (["4", "-", "y", "+="], ["4", "+", "y", "="])


@needs_dot
def test_the_picture_is_an_image_with_a_description(broken):
    [image] = [attrs for tag, attrs in Markup(html.to_html(broken)).elements if tag == "img"]
    kind, _, encoded = image["src"].partition(",")
    assert kind == "data:image/svg+xml;base64"
    assert "ExpBackward0" in Markup(base64.b64decode(encoded).decode()).text
    assert "ExpBackward0" in image["alt"]


def test_without_dot_there_is_no_picture_and_no_complaint(broken, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    page = Markup(html.to_html(broken))
    assert "img" not in page.tags
    assert "y += 1" in page.text
    assert "No picture" not in page.text


@needs_dot
@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (subprocess.TimeoutExpired("dot", 3), "did not finish within 3 s"),
        (PermissionError("denied"), "could not be started"),
        (subprocess.CompletedProcess("dot", -11, b"", b""), "exit status -11"),
        (subprocess.CompletedProcess("dot", 1, b"", b"Error: no <plugin>\nmore"), "no <plugin>"),
    ],
)
def test_a_failing_dot_costs_only_the_picture(broken, monkeypatch, outcome, reason):
    def run(*args, timeout, **kwargs):
        assert timeout == html.DOT_SECONDS
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(svg.subprocess, "run", run)
    page = Markup(html.to_html(broken))
    assert "y += 1" in page.text
    assert reason in page.text


@needs_dot
def test_the_picture_gives_way_to_a_large_report(broken):
    bundle = to_bundle(broken | {"padding": "x" * 950_000})
    assert "too large" in bundle["text/html"]
    assert "<img" not in bundle["text/html"]


def test_a_healthy_report_says_why_each_write_was_harmless(tmp_path):
    data = watch_source(tmp_path, HEALTHY).to_dict()
    [operation] = data["operations"]
    assert operation["verdict"] in Markup(html.to_html(data)).text


def test_each_view_has_its_forms(broken):
    assert set(to_bundle(broken, "auto")) == {MIME_TYPE, "text/html", "text/plain"}
    assert set(to_bundle(broken, "static")) == {"text/html", "text/plain"}
    assert set(to_bundle(broken, "text")) == {"text/plain"}
    with pytest.raises(ValueError, match="'fancy'"):
        to_bundle(broken, "fancy")


@needs_dot
def test_an_nbconvert_page_shows_the_finding_and_the_picture(broken):
    nbconvert, v4 = pytest.importorskip("nbconvert"), pytest.importorskip("nbformat.v4")
    cell = v4.new_code_cell(outputs=[v4.new_output("display_data", to_bundle(broken))])
    page, _ = nbconvert.HTMLExporter().from_notebook_node(v4.new_notebook(cells=[cell]))
    assert f"y += 1  # {AWKWARD}" in Markup(page).text
    assert 'src="data:image/svg+xml;base64,' in page
