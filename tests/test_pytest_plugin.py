"""`pytest --gradwatch`, run on a small suite in a process of its own."""

from importlib import metadata
from xml.etree import ElementTree

import pytest

from processes import run_python, run_warm
from reporting import write_program

SUITE = """
import unittest

import pytest
import torch


def activation():
    return torch.ones(3, requires_grad=True).exp()


def break_backward():
    y = activation()
    y += 1
    y.sum().backward()


def spoil_gradient():
    y = activation()
    y.data.add_(1)
    y.sum().backward()


@pytest.fixture
def saved():
    with torch.device("cpu"):  # a function mode that outlives the set-up
        yield torch.ones(3, requires_grad=True).sigmoid()


def test_error():
    break_backward()


def test_silent():
    spoil_gradient()


def test_healthy():
    activation().sum().backward()


def test_forward_in_fixture(saved):
    saved *= 2
    saved.sum().backward()


def test_expected_error():
    with pytest.raises(RuntimeError):
        break_backward()


def test_unrelated_failure():
    assert activation().sum() == 0


def test_silent_then_assertion():
    spoil_gradient()
    assert 1 == 2


@pytest.mark.xfail(strict=True)
def test_known_silent():
    spoil_gradient()


@pytest.mark.no_gradwatch
def test_opted_out():
    assert torch._C._len_torch_function_stack() == 0
    spoil_gradient()


class Legacy(unittest.TestCase):
    def test_unittest_error(self):
        break_backward()

    def test_unittest_silent(self):
        spoil_gradient()
"""


def run_pytest(folder, *options, run=run_warm):
    plugin = ["-p", "gradwatch.hosts.pytest.plugin", "--strict-markers"]
    return run("-m", "pytest", *plugin, *options, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    write_program(folder, SUITE, "test_suite.py")
    result = run_pytest(folder, "--gradwatch", "--junitxml=results.xml")
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return result, {case.get("name"): {part.tag: part.text for part in case} for case in cases}


@pytest.mark.parametrize(
    ("name", "quoted"),
    [
        ("test_error", ["y += 1"]),
        ("test_silent", ["y.data.add_(1)"]),
        ("test_forward_in_fixture", ["sigmoid()", "saved *= 2"]),
        ("test_silent_then_assertion", ["y.data.add_(1)"]),
        ("test_unittest_error", ["y += 1"]),
        ("test_unittest_silent", ["y.data.add_(1)"]),
    ],
)
def test_the_failure_carries_the_diagnosis(session, name, quoted):
    _, _, diagnosis = session[1][name]["failure"].partition("- gradwatch -")
    assert diagnosis.count("[2] ") == 1
    assert all(code in diagnosis for code in quoted)


def test_other_tests_keep_their_outcome(session):
    _, outcomes = session
    for name in ("test_healthy", "test_expected_error", "test_opted_out"):
        assert outcomes[name] == {}
    assert list(outcomes["test_known_silent"]) == ["skipped"]
    assert "- gradwatch -" not in outcomes["test_unrelated_failure"]["failure"]
    assert "assert 1 == 2" in outcomes["test_silent_then_assertion"]["failure"]


def test_the_terminal_shows_it_too(session):
    result, _ = session
    assert "7 failed, 3 passed, 1 xfailed" in result.stdout
    assert "│ y += 1" in result.stdout


def test_deep_implies_watching_and_finds_a_write_by_outside_code(tmp_path):
    source = """
        import ctypes, torch
        def test_kernel():
            y = torch.ones(3, requires_grad=True).exp()
            ctypes.memset(y.data_ptr(), 0, 4)
            y.sum().backward()
        """
    write_program(tmp_path, source, "test_deep.py")
    result = run_pytest(tmp_path, "--gradwatch-deep")
    assert "1 failed" in result.stdout
    assert "- gradwatch -" in result.stdout


def test_without_the_flag_nothing_heavy_is_imported(tmp_path):
    source = """
        import sys, pytest
        @pytest.mark.no_gradwatch
        def test_imports():
            assert "gradwatch.hosts.pytest.plugin" in sys.modules
            assert not {"torch", "numpy", "IPython", "graphviz", "jsonschema"} & set(sys.modules)
        """
    write_program(tmp_path, source, "test_light.py")
    result = run_pytest(tmp_path, run=run_python)
    assert "1 passed" in result.stdout, result.stdout


def test_installing_the_package_registers_the_plugin():
    try:
        entry_points = metadata.distribution("gradwatch").entry_points
    except metadata.PackageNotFoundError:
        pytest.skip("gradwatch is on the path but not installed")
    [plugin] = entry_points.select(group="pytest11")
    assert hasattr(plugin.load(), "pytest_addoption")


def test_a_nan_fails_its_test_under_its_option(tmp_path):
    suite = "import torch\ndef test_root(): torch.zeros(1, requires_grad=True).sqrt().backward()"
    write_program(tmp_path, suite, "test_suite.py")
    result = run_pytest(tmp_path, "--gradwatch-nan")
    assert "1 failed" in result.stdout
    assert "SqrtBackward0" in result.stdout
