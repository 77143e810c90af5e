"""Real torchrun jobs: two ranks of DistributedDataParallel, with gloo on loopback."""

import json
import signal
import socket
from pathlib import Path

import pytest
import torch.distributed

import gradwatch
from gradwatch.hosts.cli.ranks import path_for_rank
from processes import gloo_on_loopback, run_python, run_warm
from reporting import write_program

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")

TRAINING = """
import json, sys, time
import torch
import torch.distributed as dist
from torch import nn

bug, out = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sigmoid())
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    opt.zero_grad()
    scores = model(torch.randn(8, 4))
    if bug == "error":
        scores *= 2
    if bug == "silent" and rank == 1:
        scores.data.clamp_(max=0.5)
    scores.sum().backward()
    opt.step()
collectives = dist.group.WORLD._get_sequence_number_for_group()
state = {name: value.tolist() for name, value in net.state_dict().items()}
with open(f"{out}{rank}.json", "w") as file:
    json.dump({"collectives": collectives, "state": state}, file)
dist.barrier()
dist.destroy_process_group()
time.sleep(1)  # a gloo thread that frees its last tensor as Python exits can abort the process
"""


def torchrun(folder, *arguments):
    write_program(folder, TRAINING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return run_warm(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", *arguments),
        cwd=folder,
        **gloo_on_loopback(),
    )


def reports(folder):
    return [gradwatch.load(folder / f"run.rank{rank}.json") for rank in (0, 1)]


def test_each_rank_reports_for_itself_with_no_extra_collective(tmp_path):
    plain = torchrun(tmp_path, "train.py", "silent", "plain")
    watched = torchrun(tmp_path, "-m", "gradwatch", "--save=run.json", "train.py", "silent", "seen")
    assert (plain.returncode, watched.returncode) == (0, 0), plain.stderr + watched.stderr
    for rank in (0, 1):
        expected = json.loads((tmp_path / f"plain{rank}.json").read_text())
        assert expected["collectives"] >= 3
        assert json.loads((tmp_path / f"seen{rank}.json").read_text()) == expected
    healthy, spoiled = reports(tmp_path)
    healthy.assert_clean()
    [finding] = spoiled.alarms
    assert (finding.kind, finding.count) == ("silent", 3)
    quoted = [line for line in watched.stderr.splitlines() if "│ scores.data.clamp_" in line]
    assert quoted
    assert all(line.startswith("[rank1]: ") for line in quoted)


def test_an_error_on_every_rank_leaves_a_report_for_each(tmp_path):
    result = torchrun(tmp_path, "-m", "gradwatch", "--save=run.json", "train.py", "error", "seen")
    assert result.returncode != 0
    for report in reports(tmp_path):
        assert report.findings[0].writes[0].site.code.strip() == "scores *= 2"
    assert result.stderr.count("│ scores *= 2") == 1
    assert result.stderr.count("another rank has told the same finding") == 1


@pytest.mark.parametrize(
    ("name", "rank", "expected"),
    [
        ("out/run.html", 1, "out/run.rank1.html"),
        ("run.gradwatch.json", 0, "run.rank0.gradwatch.json"),
        ("run.json", None, "run.json"),
    ],
)
def test_file_names(name, rank, expected):
    assert path_for_rank(Path(name), rank) == Path(expected)


def test_termination_waits_for_the_report_and_then_happens(tmp_path):
    source = """
        import signal
        from gradwatch.hosts.cli.ranks import TerminationDelay
        delay = TerminationDelay()
        delay.hold()
        signal.raise_signal(signal.SIGTERM)
        print("report", flush=True)
        delay.release()
        print("too late")
        """
    result = run_python(write_program(tmp_path, source), cwd=tmp_path)
    assert result.stdout == "report\n"
    assert result.returncode in (-signal.SIGTERM, 3)  # 3 on Windows
