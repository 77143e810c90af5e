"""The command line, in real processes, with plain Python as the oracle."""

import io
import json
import os
import re
import sys

import pytest

import gradwatch
from gradwatch.hosts.cli.run import main
from gradwatch.hosts.console import Console
from processes import run_python, run_warm
from reporting import BROKEN, HEALTHY, SAVED_REPORT, SILENT, write_program

INTROSPECTION = """
import atexit, pickle, sys
import __main__

class Local: ...

# Some releases of torch add a folder to the end of the path when they are imported.
print(sys.argv, sys.path[:4], __name__, __file__, __package__, __spec__ and __spec__.name)
print(type(__builtins__), type(__loader__), vars(__main__) is globals())
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Local())))))
sys.exit(7)
"""


def run(*arguments, cwd, **environment):
    return run_warm("-m", "gradwatch", *arguments, cwd=cwd, **environment)


@pytest.mark.parametrize("target", [["app/__main__.py"], ["-m", "app"], ["app"]], ids=" ".join)
def test_a_program_sees_what_python_would_show_it(tmp_path, target):
    write_program(tmp_path, INTROSPECTION, "app/__main__.py")
    write_program(tmp_path, "import sys; print(sys.argv)", "app/__init__.py")
    command = [*target, "--quiet", "-m", "--", "--save", "数据", "-h"]
    plain = run_python(*command, cwd=tmp_path)
    watched = run_python("-m", "gradwatch", "--quiet", *command, cwd=tmp_path)
    assert plain.returncode == 7
    assert (watched.returncode, watched.stdout, watched.stderr) == (7, plain.stdout, "")


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    raise ValueError('no data')\nf()\n",
        "x = (\n",
        "raise SystemExit('giving up')\n",
        "raise KeyboardInterrupt\n",
    ],
    ids=["exception", "syntax", "message", "interrupt"],
)
def test_a_program_ends_as_it_would_in_python(tmp_path, source):
    write_program(tmp_path, source)
    plain, watched = run_python("train.py", cwd=tmp_path), run("--quiet", "train.py", cwd=tmp_path)
    assert plain.returncode != 0
    assert (watched.returncode, watched.stderr) == (plain.returncode, plain.stderr)


def test_an_error_gives_the_traceback_then_the_diagnosis_and_the_files(tmp_path):
    write_program(tmp_path, f"import os; os.chdir('..'); {BROKEN}")
    result = run("--values", "--save", "a.json", "--save=a.html", "train.py", cwd=tmp_path)
    traceback, _, diagnosis = result.stderr.partition("\nError: ")
    assert (result.returncode, result.stdout) == (1, "")
    assert "modified by an inplace operation" in traceback
    assert os.path.dirname(gradwatch.__file__) not in traceback
    assert "4 │ y += 1" in diagnosis
    assert re.search(r"Look at .*train\.py:4: y \+= 1", diagnosis)
    assert "\x1b" not in diagnosis
    finding = gradwatch.load(tmp_path / "a.json").findings[0]
    assert (finding.writes[0].site.line, "2.7" in finding.saved.values) == (4, True)
    assert "ExpBackward0" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_silent_alarm_is_printed_when_it_happens_and_only_once(tmp_path):
    write_program(tmp_path, f"{SILENT}import sys; print('hours later', file=sys.stderr)\n")
    result = run("train.py", cwd=tmp_path)
    early, marker, late = result.stderr.partition("hours later")
    assert (result.returncode, bool(marker)) == (0, True)
    assert "4 │ y.data.add_(1)" in early
    assert "y.data.add_(1)" in late
    assert "[2]" not in late


def test_a_flag_makes_a_silent_alarm_fail_the_run_even_on_a_legacy_console(tmp_path):
    write_program(tmp_path, SILENT.replace("add_(1)", "add_(1)  # 加一"))
    command = ["-m", "gradwatch", "--fail-on-silent", "--quiet", "train.py"]
    result = run_python(*command, cwd=tmp_path, PYTHONIOENCODING="cp1252")
    assert result.returncode == 3
    assert r"4 | y.data.add_(1)  # \u52a0\u4e00" in result.stderr


def test_a_healthy_run_passes_with_an_all_clear(tmp_path):
    write_program(tmp_path, HEALTHY)
    result = run("--fail-on-silent", "--save", "a.json", "train.py", cwd=tmp_path)
    report = gradwatch.load(tmp_path / "a.json")
    assert (result.returncode, report.status) == (0, "clean")
    assert str(report) in result.stderr


def test_break_raises_at_the_write(tmp_path):
    write_program(tmp_path, BROKEN)
    result = run("--break", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert 'train.py", line 4' in result.stderr
    assert 'train.py", line 5' not in result.stderr


def test_deep_finds_a_write_by_outside_code(tmp_path):
    write = "import ctypes; ctypes.memset(y.data_ptr(), 0, 4)"
    write_program(tmp_path, BROKEN.replace("y += 1", write))
    assert run("--deep", "--fail-on-silent", "train.py", cwd=tmp_path).returncode == 3


def test_nan_names_the_node(tmp_path):
    write_program(tmp_path, "import torch\ntorch.zeros(1, requires_grad=True).sqrt().backward()")
    result = run("--nan", "--fail-on-silent", "train.py", cwd=tmp_path)
    assert result.returncode == 3
    assert "SqrtBackward0" in result.stderr


def test_a_save_that_fails_at_the_end_keeps_the_diagnosis(tmp_path):
    (tmp_path / "out").mkdir()
    write_program(tmp_path, f"import os; os.rmdir('out'); {BROKEN}")
    result = run("--save", "out/a.json", "train.py", cwd=tmp_path)
    assert result.returncode == 1
    assert "4 │ y += 1" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("gradwatch: error: Cannot save")


def test_a_missing_module_is_one_line(tmp_path):
    result = run("-m", "no_such.module", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "gradwatch: error: no module named no_such.module\n"


def test_a_missing_torch_is_one_line(tmp_path):
    write_program(tmp_path, "print('ran')")
    code = (
        "import sys; sys.modules['torch'] = None; import gradwatch.hosts.cli as c; exit(c.main())"
    )
    result = run_python("-c", code, "train.py", cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert "torch" in line.lower()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "name a script"),
        (["-m"], "-m needs a module"),
        (["gone.py"], "cannot open gone.py: no such file"),
        (["--brake", "train.py"], "unrecognized arguments: --brake"),
        (["--save"], "expected one argument"),
        (["--color", "red", "train.py"], "invalid choice"),
        (["--save", "a.png", "train.py"], "must end in"),
        (["--save", "gone/a.json", "train.py"], "does not exist"),
        (["cut.json"], "is truncated"),
        (["--diff", "train.py", "train.py"], "name the patch first"),
        (["--diff", "gone/a.patch", "train.py"], "its folder does not exist"),
        (["--diff", ".", "train.py"], "it is a folder"),
        (["--fix", "--save", "a.json", "train.py"], "do not go with --save"),
        (["--fix", "cut.json"], "do not go with a saved report"),
        (["--fix", "--timeout", "soon", "train.py"], "not a number of seconds"),
        (["--timeout", "5", "train.py"], "goes with --fix"),
    ],
)
def test_a_bad_command_is_one_line_and_runs_nothing(
    tmp_path, monkeypatch, capsys, arguments, reason
):
    write_program(tmp_path, "print('ran')")
    write_program(tmp_path, '{"schema": 1, "find', "cut.json")
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert line.startswith("gradwatch: error: ")
    assert reason in line
    assert printed.out == ""


def test_a_saved_report_is_printed_and_converted(tmp_path, capsys):
    assert main(["--color", "never", "--save", str(tmp_path / "a.dot"), str(SAVED_REPORT)]) == 0
    assert "mixed += signal" in capsys.readouterr().err
    assert "ReluBackward0" in (tmp_path / "a.dot").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("choice", "terminal", "variable", "coloured"),
    [
        ("auto", True, None, True),
        ("auto", False, None, False),
        ("auto", True, "NO_COLOR", False),
        ("auto", False, "FORCE_COLOR", True),
        ("always", False, "NO_COLOR", True),
        ("never", True, None, False),
    ],
)
def test_when_there_is_colour(monkeypatch, choice, terminal, variable, coloured):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    for name in ("NO_COLOR", "FORCE_COLOR", "TERM"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "1")
    Console(choice).show(json.loads(SAVED_REPORT.read_bytes()))
    assert ("\x1b[" in stream.getvalue()) == coloured
