"""Watched code that ends in an exception which is not autograd's."""

import gc
import sys
import weakref
from contextlib import suppress

import pytest
import torch

import gradwatch
from processes import run_warm
from reporting import BROKEN, HEALTHY, SILENT, write_program

SHAPE_ERROR = "torch.ones(2) + torch.ones(3)\n"
WHY = "RuntimeError: The size of tensor a (2) must match"


def report_of(source, **options):
    with suppress(BaseException), gradwatch.watch(**options) as watcher:
        exec(source, {"sys": sys})
    return watcher.report


@pytest.mark.parametrize(
    ("last_line", "why"),
    [
        (SHAPE_ERROR, WHY),
        ("x[7]", "IndexError: index 7 is out of bounds"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("sys.exit('no data')", "SystemExit: no data"),
        ("eval('1 +')", "SyntaxError: invalid syntax"),
        ("raise ValueError('long ' * 9999 + '\\nmore')", "ValueError: long long"),
        ("class Odd(Exception): __str__ = None\nraise Odd", "Odd"),
    ],
)
def test_the_headline_says_that_it_stopped_and_why(last_line, why):
    report = report_of(HEALTHY + last_line)
    assert report.status == "incomplete"
    assert f"stopped with `{why}" in report.headline
    assert len(report.headline) < 300
    assert report.notices == []


@pytest.mark.parametrize("last_line", ["sys.exit()", "sys.exit(0)", "try: x[7]\nexcept: pass"])
def test_a_normal_end_is_no_crash(last_line):
    report_of(HEALTHY + last_line).assert_clean()


def test_an_alarm_keeps_the_headline_and_the_crash_is_a_notice():
    report = report_of(SILENT + SHAPE_ERROR)
    assert report.status == "silent"
    assert [WHY in notice for notice in report.notices] == [True]


@pytest.mark.parametrize("options", [{}, {"break_on_write": True}])
def test_the_error_that_a_finding_explains_is_not_told_twice(options):
    report = report_of(BROKEN, **options)
    assert report.status in ("error", "stopped")
    assert report.notices == []


def test_the_watcher_keeps_nothing_of_the_exception_alive():
    def crash():
        tensor = torch.ones(3)
        raise ValueError(weakref.ref(tensor))

    try:
        with gradwatch.watch() as watcher:
            crash()
    except ValueError as error:
        (tensor,) = error.args
    gc.collect()
    assert tensor() is None
    assert "ValueError" in watcher.report.headline


def test_cells_tests_and_scripts(tmp_path):
    write_program(tmp_path, f"def test_it(): exec({SILENT + SHAPE_ERROR!r})", "test_it.py")
    write_program(tmp_path, HEALTHY + "x[7]", "script.py")
    program = f"""
        import gradwatch, pytest
        from IPython.core.interactiveshell import InteractiveShell
        pytest.main(["--gradwatch", "test_it.py"])
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext gradwatch")
        for last_line in ({SHAPE_ERROR!r}, "raise SystemExit(0)"):
            shell.run_cell("%%gradwatch\\n" + {HEALTHY!r} + last_line)
            print("cell:", gradwatch.last().status, gradwatch.last().headline)
        from gradwatch.hosts.cli import main
        main(["script.py"])
    """
    result = run_warm(write_program(tmp_path, program), cwd=tmp_path)
    assert "gradwatch: The code stopped with `IndexError: index 7" in " ".join(
        result.stderr.split()
    )
    printed = result.stdout
    assert f"Notice: The code stopped with `{WHY}" in " ".join(printed.split())
    assert f"cell: incomplete The code stopped with `{WHY}" in printed
    assert "cell: clean" in printed
