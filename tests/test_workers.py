"""The command line follows the processes that a program starts, and says which it did not."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

import gradwatch
from gradwatch.hosts.cli.ranks import current_rank
from processes import run_warm
from reporting import write_program

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")

STEP = """
import multiprocessing, os, sys, time, torch
def step(bug):
    y = torch.ones(3, requires_grad=True).exp()
    if bug == "error":
        y += 1
    if bug == "silent":
        y.data.mul_(5)
    y.sum().backward()
def work(rank, bugs):
    step(bugs[rank])
def spawn(*bugs, how="fork"):
    torch.multiprocessing.start_processes(work, (bugs,), len(bugs), start_method=how)
fork = multiprocessing.get_context("fork")
"""
FORKING_RUNNER = """
import os, sys, gradwatch.record.recorder
from gradwatch.hosts.cli import main
gradwatch.watch().start().stop()  # what a first watch sets up is shared too
for run in sys.argv[1:]:
    if not os.fork():
        name, _, task = run.partition(".rank")
        if task:
            step = dict(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_NTASKS="2")
            os.environ.update(step, SLURM_PROCID=task)
        os.dup2(os.open(f"{run}.err", os.O_WRONLY | os.O_CREAT), 2)
        os._exit(main(["--fail-on-silent", f"--save={name}.json", f"{name}.py"]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
PROGRAMS = {
    "spawned": "spawn('silent', how='spawn')",
    "healthy": "spawn(None, None)\nlist(torch.utils.data.DataLoader(range(4), num_workers=1))",
    "same": "spawn('silent', 'silent', None)",
    "error": "spawn(None, 'error')",
    "ignored": "p = fork.Process(target=step, args=['error']); p.start(); p.join()",
    "killed": "p = fork.Process(target=lambda: (step(None), os._exit(0)), name='A')\n"
    "p.start(); p.join(); step(None)",
    "pool": "with fork.Pool(1) as pool: pool.map(abs, [1])\nstep(None)",
    "srun.rank0": "step('silent')",
    "srun.rank1": "step('silent')",
    "other_error": "torch.multiprocessing.start_processes(chr, (2,), 1, start_method='fork')",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each program's exit status, standard error and report. They share one import of torch."""
    folder = tmp_path_factory.mktemp("workers")
    for name, main in PROGRAMS.items():
        guarded = "if __name__ == '__main__':\n    " + main.replace("\n", "\n    ")
        write_program(folder, STEP + guarded, f"{name.partition('.')[0]}.py")
    (folder / "temporary").mkdir()
    runner = write_program(folder, FORKING_RUNNER, "runner.py")
    result = run_warm(runner, *PROGRAMS, cwd=folder, TMPDIR=f"{folder}/temporary")
    assert result.returncode == 0, result.stderr
    assert [path.name for path in folder.glob("temporary/gradwatch*")] == ["gradwatch-slurm-7-0-0"]
    runs = {
        name: (
            int(status),
            (folder / f"{name}.err").read_text(),
            gradwatch.load(folder / f"{name}.json"),
        )
        for name, status in zip(PROGRAMS, result.stdout.split(), strict=True)
    }
    return runs | {"folder": folder}


@needs_fork
def test_a_spawned_workers_finding_is_the_jobs(runs):
    status, printed, report = runs["spawned"]
    assert (status, report.status) == (3, "silent")
    assert "│ y.data.mul_(5)" in printed


@needs_fork
def test_healthy_workers_are_named_and_each_saves_its_own_report(runs):
    status, _, report = runs["healthy"]
    assert (status, report.status) == (0, "clean")
    assert report.notices[0].endswith("the main process, rank 0 and rank 1.")
    for rank in (0, 1):
        assert gradwatch.load(runs["folder"] / f"healthy.rank{rank}.json").to_dict()["backwards"]


@needs_fork
def test_the_same_finding_on_several_ranks_is_told_once(runs):
    status, printed, report = runs["same"]
    assert (status, printed.count("│ y.data.mul_(5)")) == (3, 1)
    assert report.notices[0] == "Found in rank 0 and rank 1."


@needs_fork
def test_the_diagnosis_follows_the_workers_traceback(runs):
    status, printed, report = runs["error"]
    assert (status, report.status, report.notices[0]) == (1, "error", "Found in rank 1.")
    assert printed.index("ProcessRaisedException") < printed.index("│ y += 1")
    assert "No problems" not in printed
    assert "observer.py" not in printed


@needs_fork
def test_a_failure_that_the_parent_ignores_still_counts(runs):
    status, printed, report = runs["ignored"]
    assert (status, report.status, printed.count("│ y += 1")) == (1, "error", 1)


@needs_fork
def test_a_worker_that_trained_and_left_no_report_spoils_the_all_clear(runs):
    status, _, report = runs["killed"]
    assert (status, report.status) == (0, "incomplete")
    assert report.headline.endswith("nothing is known of `A`.")
    assert runs["pool"][2].status == "clean"


@needs_fork
def test_a_workers_other_error_is_named(runs):
    status, _, report = runs["other_error"]
    assert (status, report.status) == (1, "incomplete")
    assert "TypeError" in report.headline


@needs_fork
def test_tasks_under_srun_keep_their_own_files_and_tell_a_finding_once(runs):
    statuses, printed, reports = zip(runs["srun.rank0"], runs["srun.rank1"], strict=True)
    assert statuses == (3, 3)
    assert [report.status for report in reports] == ["silent", "silent"]
    assert [text.count("│ y.data.mul_(5)") for text in printed] == [1, 0]


def test_a_watch_says_which_processes_it_did_not_cover():
    def start_others():
        subprocess.run([sys.executable, "-Sc", "pass"], check=True)
        if sys.platform == "linux":
            worker = multiprocessing.get_context("fork").Process(target=int, name="Actor")
            worker.start()
            worker.join()

    with gradwatch.watch() as idle:
        start_others()
    with gradwatch.watch() as training:
        start_others()
        torch.ones(1, requires_grad=True).sum().backward()
    assert (idle.report.status, training.report.status) == ("incomplete", "clean")
    assert "-Sc pass`" in idle.report.headline
    assert training.report.notices == idle.report.notices


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_STEP_ID=0 ENVIRONMENT=BATCH", 3),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", None),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=9 WORLD_SIZE=16", 9),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4", 2),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, variables, rank):
    monkeypatch.setattr("os.environ", dict(pair.split("=") for pair in variables.split()))
    assert current_rank() == rank
