"""`gradwatch --fix` on programs of every shape, and on runs that go wrong."""

import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil
import pytest

from gradwatch.hosts.cli.repair import processes, search
from repairing import Project

BUG = """
x = torch.randn(3, requires_grad=True)
y = x.exp()
y += 1
y.sum().backward()
"""
MODEL = """
class Net(nn.Linear):
    def forward(self, x):
        y = super().forward(x).sigmoid()
        y += 1
        return y
"""
LOOP = """
net = Net(3, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(STEPS):
    opt.zero_grad()
    net(torch.randn(4, 3)).sum().backward()
    opt.step()
"""


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path, monkeypatch, capsys)


def test_one_error_after_another_becomes_one_edit_across_files(project):
    model = project.write(MODEL, "model.py")
    project.write(f"from model import Net\nSTEPS = 2{LOOP}{BUG}")
    outcome = project.fix()
    assert outcome.status == 0
    assert "y = y + 1" in outcome.text
    assert "y = y + 1" in model.read_text()
    order = ["several times", "Run 1", "Next alarm", "--- a/model.py", "--- a/train.py", "Checked"]
    assert sorted(order, key=outcome.printed.index) == order
    assert outcome.printed.endswith("gradwatch: Repaired model.py and train.py.\n")


def test_nothing_is_written_if_the_next_error_has_no_fix(project):
    project.write(BUG + "z = x.tanh()\nz *= 2\nz.sum().backward()\n")
    project.offer(project.candidate(("y += 1", "y = y + 1")))
    outcome = project.fix()
    assert (outcome.status, outcome.untouched) == (1, True)
    assert "+y = y + 1" in outcome.printed
    assert "│ z *= 2" in outcome.printed


def test_a_module_gets_its_arguments(project):
    check = "import sys; assert sys.argv[1:] == ['--fix', '3']"
    module = project.write(check + BUG, "app/__main__.py")
    assert project.fix("--fix", "-m", "app", "--fix", "3").status == 0
    assert "y = y + 1" in module.read_text()


def test_a_run_stops_a_few_steps_past_the_failure_and_saves_nothing(project):
    loop = LOOP + "    open('step', 'w').write(str(step))\n"
    guarded = f"try:{textwrap.indent(loop, '    ')}finally:\n    open('saved', 'a').write('.')\n"
    project.write(f"{MODEL}STEPS = 10**9\n{guarded}")
    outcome = project.fix()
    assert (outcome.status, outcome.says("The rest of the program")) == (0, True)
    assert 5 < int(Path("step").read_text()) < 20
    assert Path("saved").read_text() == "."  # by the original, as it failed


@pytest.mark.parametrize("handler", ["pass", "raise SystemExit(1)", "import os; os._exit(0)"])
def test_a_program_may_catch_the_error(project, handler):
    backward = "net(torch.randn(4, 3)).sum().backward()"
    loop = LOOP.replace(backward, f"try: {backward}\n    except BaseException: {handler}")
    project.write(f"{MODEL}STEPS = 10**9{loop}")
    assert "y = y + 1" in project.fix().text


def test_an_edit_that_fails_unseen_does_not_hold(project):
    project.write(f"try:{textwrap.indent(BUG, '    ')}except Exception:\n    pass\n")
    project.offer(project.candidate(("y += 1", "y = y + missing")))
    outcome = project.fix()
    assert (outcome.status, outcome.untouched) == (1, True)


def test_a_later_fault_of_the_program_is_not_held_against_the_fix(project):
    project.write(BUG + "open('no/such/folder', 'w')\n")
    outcome = project.fix()
    assert (outcome.status, outcome.says("goes on to fail with `FileNotFoundError")) == (0, True)


def test_a_program_that_can_run_only_once_is_told_so(project):
    project.write(f"import os; os.mkdir('results'){BUG}")
    outcome = project.fix()
    assert (outcome.status, outcome.untouched) == (2, True)
    assert outcome.says("fails early with `FileExistsError")


@pytest.mark.parametrize(
    "line",
    [
        "torch.compile(torch.sin, backend='aot_eager')(w).sum().backward()",
        "torch.autograd.functional.jacobian(torch.sin, w, vectorize=True)",
        "torch.func.vmap(torch.func.grad(torch.sin))(w)",
    ],
    ids=["compile", "jacobian", "vmap"],
)
def test_a_program_may_differentiate_tensors_that_have_no_values(project, line):
    project.write(f"w = torch.ones(2, requires_grad=True)\n{line}{BUG}")
    outcome = project.fix()
    assert "y = y + 1" in outcome.text, outcome.printed


def test_a_program_may_start_workers_its_own_way(project):
    workers = """
import multiprocessing
multiprocessing.set_start_method("fork")
batches = list(torch.utils.data.DataLoader(torch.randn(4, 3), num_workers=1))"""
    project.write(workers + BUG)
    assert project.fix().status == 0


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        (BUG.replace("y += 1", ""), 0, "There is no alarm to fix."),
        ("print('loading'); input()", 1, "loading Traceback"),
        ("raise SystemExit(4)", 1, "failed with `exit(4)`"),
        ("import os; os.kill(os.getpid(), 9)", 1, "killed by a signal"),
    ],
)
def test_a_program_with_no_alarm_runs_once(project, source, status, words):
    project.write(source)
    outcome = project.fix()
    assert (outcome.status, outcome.untouched, outcome.says("Run 2")) == (status, True, False)
    assert outcome.says(words)


def test_a_run_that_hangs_or_crashes_is_ended_and_the_next_fix_is_tried(project, monkeypatch):
    monkeypatch.setattr(processes, "LEAST_PATIENCE", 3)
    monkeypatch.setattr(processes, "_PATIENCE_PER_PAUSE", 2)
    project.write(f"import os, subprocess, time{BUG}")
    hang = "open('pid', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)); time.sleep(99)"
    news = (hang, "os.kill(os.getpid(), 9)", "y = y + 1")
    project.offer(*(project.candidate(("y += 1", new)) for new in news))
    outcome = project.fix()
    assert outcome.says("no step and no backward pass")
    assert outcome.says("killed by a signal")
    assert "y = y + 1" in outcome.text
    assert has_ended(int(Path("pid").read_text()))


def test_the_search_has_an_end(project, monkeypatch):
    monkeypatch.setattr(search, "MOST_RUNS", 3)
    project.write(BUG)
    project.offer(*(project.candidate(("y += 1", f"y += {n}")) for n in range(2, 9)))
    outcome = project.fix()
    assert (outcome.status, outcome.says("after 3 runs"), outcome.says("Run 4")) == (1, True, False)


def test_it_works_where_there_is_no_fork(project, monkeypatch):
    monkeypatch.setattr(processes, "START_METHOD", "spawn")
    # An IPython shell in an earlier test may have put its own module there.
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    project.write(BUG)
    assert "y = y + 1" in project.fix().text


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_gradwatch_stops_the_program_and_writes_nothing(project, number, status):
    wait = "import os, time; open('.pid', 'w').write(str(os.getpid())); os.rename('.pid', 'pid')"
    before = project.write(f"{BUG}{wait}; time.sleep(999)\n").read_bytes()

    def run_command():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tempfile.tempdir = os.getcwd()
        outcome = project.fix()
        sys.exit(outcome.status if outcome.says("Interrupted. Nothing was written.") else 0)

    command = multiprocessing.get_context("fork").Process(target=run_command)
    command.start()
    while not Path("pid").exists() and command.is_alive():
        time.sleep(0.05)
    os.kill(command.pid, number)
    command.join()
    assert (command.exitcode, project.script.read_bytes()) == (status, before)
    assert has_ended(int(Path("pid").read_text()))


def test_a_healthy_program_keeps_what_it_wrote_to_a_file_that_it_left_open(project):
    project.write("log = open('results.csv', 'w'); log.write('0.25')\n")
    assert project.fix().status == 0
    assert Path("results.csv").read_text() == "0.25"


def test_an_ignored_write_is_not_held_against_a_fix(project):
    project.write("""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        opt = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
        for _ in range(30):
            h = body(torch.randn(8, 4)).relu()
            h += 1
            loss = head(h).square().mean()
            head.weight.data.clamp_(-0.1, 0.1)  # gradwatch: ignore
            opt.zero_grad()
            loss.backward()
            opt.step()
        """)
    assert "h = h + 1" in project.fix().text
