"""`--fail-on-silent`, pytest and `ignore` give the right verdict, whatever the program does."""

import pytest

import gradwatch
from gradwatch.diagnose import report
from gradwatch.settings import read_settings
from processes import run_python, run_warm
from reporting import BROKEN, SILENT, watch_source, write_program
from test_pytest_plugin import run_pytest

BREAK_THE_REPORT = """
import os, gradwatch.diagnose.report
os.environ["GRADWATCH_STRICT"] = ""
gradwatch.diagnose.report.Tables = None
"""
AROUND_THE_BUG = {
    "a working folder that is gone": """
        import os, tempfile
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            import bug
        """,
    "a thread that outlives the script": """
        import threading
        def train():
            threading.main_thread().join()
            import bug
        threading.Thread(target=train).start()
        """,
    "an executor that is left open": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)
        pool.submit(__import__, "bug")
        """,
    "more caught errors than a report holds": "import torch\n"
    + "try: (y := torch.ones(3).requires_grad_().exp()).add_(1); y.sum().backward()\n"
    "except RuntimeError: pass\n" * report.MOST_FINDINGS + "import bug",
    "a report that cannot be built": BREAK_THE_REPORT + "import bug",
}


@pytest.mark.parametrize("source", AROUND_THE_BUG.values(), ids=AROUND_THE_BUG)
def test_a_silent_bug_fails_the_run(tmp_path, source):
    write_program(tmp_path, SILENT, "bug.py")
    write_program(tmp_path, source)
    result = run_python("-m", "gradwatch", "--fail-on-silent", "train.py", cwd=tmp_path)
    assert result.returncode == 3, result.stderr


def test_an_exception_hook_that_exits_loses_no_report(tmp_path):
    write_program(tmp_path, "import sys\nsys.excepthook = lambda *_: sys.exit(9)\n" + BROKEN)
    result = run_warm("-m", "gradwatch", "--save", "run.json", "train.py", cwd=tmp_path)
    assert result.returncode == 9
    assert gradwatch.load(tmp_path / "run.json").status == "error"


def test_a_note_after_the_first_alarm_is_printed(tmp_path):
    write_program(tmp_path, SILENT + SILENT.replace("add_(1)", "mul_(3)  # gradwatch: ignore"))
    assert "marked as ignored" in " ".join(
        run_warm("-m", "gradwatch", "train.py", cwd=tmp_path).stderr.split()
    )


def test_pytest_fails_a_test_that_mocks_open_and_explains_a_subtest(tmp_path):
    write_program(tmp_path, SILENT, "bug.py")
    write_program(tmp_path, BROKEN, "broken.py")
    suite = """
        import unittest, unittest.mock
        def test_mocked(monkeypatch):
            monkeypatch.setattr("builtins.open", unittest.mock.mock_open(read_data="lr: 1"))
            import bug
        class Parts(unittest.TestCase):
            def test_part(self):
                with self.subTest():
                    import broken
        """
    write_program(tmp_path, suite, "test_suite.py")
    printed = run_pytest(tmp_path, "--gradwatch").stdout
    assert "2 failed" in printed
    assert "y.data.add_(1)" in printed
    assert printed.count("- gradwatch -") == 2


def test_pytest_names_a_passing_test_that_was_not_wholly_watched(tmp_path):
    suite = """
        import torch
        def test_faulty(monkeypatch):
            monkeypatch.setenv("GRADWATCH_STRICT", "")
            monkeypatch.setattr("gradwatch.record.torch.tensors.survey", None)
            torch.ones(3)
        """
    write_program(tmp_path, suite, "test_suite.py")
    printed = run_pytest(tmp_path, "--gradwatch").stdout
    assert "1 passed" in printed
    assert "test_suite.py::test_faulty: " in printed


@pytest.mark.parametrize(
    ("pattern", "file", "is_ignored"),
    [
        ("ema.py", "project/sub/ema.py", True),
        ("./ema.py", "project/sub/ema.py", False),
        ("./ema.py", "project/ema.py", True),
        ("./", "project/sub/ema.py", True),
        ("sub/*.py", "project/sub/ema.py", True),
        ("ema.py", "project/.venv/site-packages/library/ema.py", False),
        ("library/", "project/.venv/site-packages/library/ema.py", True),
        ("../shared/", "shared/ema.py", True),
        ("linked/", "project/linked/ema.py", True),
        ("ema.py", "shared/ema.py", False),
    ],
)
def test_an_entry_of_ignore_names_just_its_files(tmp_path, pattern, file, is_ignored):
    write_program(tmp_path, f"[tool.gradwatch]\nignore = [{pattern!r}]", "project/pyproject.toml")
    (tmp_path / "shared").mkdir()
    (tmp_path / "project/linked").symlink_to(tmp_path / "shared")
    assert read_settings(tmp_path / "project").ignores(str(tmp_path / file), [1], "") == is_ignored


def test_a_watch_finds_its_projects_settings_from_another_working_folder(tmp_path):
    write_program(tmp_path, '[tool.gradwatch]\nignore = ["bug.py"]', "project/pyproject.toml")
    write_program(tmp_path, SILENT, "project/bug.py")
    source = "import gradwatch\nwith gradwatch.watch() as w: import bug\nprint(w.report.status)"
    write_program(tmp_path, source, "project/train.py")
    assert run_python("project/train.py", cwd=tmp_path).stdout == "clean\n"


@pytest.mark.parametrize("start", [0, 20])
def test_an_ignored_numpy_write_in_a_helper_stays_a_note_in_a_long_loop(tmp_path, start):
    source = f"""
        import numpy as np, torch
        def jitter(batch):
            batch += 1  # gradwatch: ignore
        weight = torch.ones(3, requires_grad=True)
        def log(loss):
            return loss.item()
        for step in range(40):
            batch = np.ones(3, "f")
            loss = (weight * torch.from_numpy(batch)).sum()
            if step >= {start}:
                jitter(batch)
            log(loss)
            loss.backward()
        """
    found = watch_source(tmp_path, source)
    assert found.findings
    assert found.alarms == []


def test_an_error_in_on_alarm_is_shown_as_the_users_own(tmp_path, capsys):
    with gradwatch.watch(on_alarm=lambda report: 1 / 0) as watcher:
        exec(compile(SILENT, write_program(tmp_path, SILENT), "exec"), {})
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert (watcher.report.status, watcher.faulted) == ("silent", False)


def test_an_ignored_numpy_write_excuses_no_later_one_to_another_array(tmp_path):
    source = """
        import numpy as np, torch
        def jitter(batch):
            batch += 1  # gradwatch: ignore
        weight = torch.ones(3, requires_grad=True)
        for step in range(40):
            batch, scale = np.ones(3, "f"), np.ones(3, "f")
            loss = (weight * torch.from_numpy(batch)).sum()
            loss = loss + (weight * torch.from_numpy(scale)).sum()
            if step < 3:
                jitter(batch)
            if step == 30:
                scale[:] = 100
            loss.backward()
        """
    assert watch_source(tmp_path, source).status == "silent"
