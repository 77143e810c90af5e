"""FSDP2, DTensor and DDP on two gloo ranks. All the scenarios share one job."""

import inspect
import json
import sys
from pathlib import Path

import pytest
import torch

from processes import gloo_on_loopback, run_warm

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked"),
    pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 needs a GPU"),
]

HIDES_BROADCAST = "preserve_version" in inspect.getsource(torch.nn.parallel.distributed)
"""Newer releases set the versions back after DDP's broadcast of buffers."""
HEALTHY = [
    *("fsdp none", "fsdp two-forwards", "fsdp-kept two-forwards", "fsdp-checkpointed none"),
    *("fsdp-bfloat16 none", "dtensor none", "ddp two-forwards", "ddp-masked none"),
    *("fsdp-columns none", "dtensor no-op"),
    *(["ddp-masked two-forwards"] if HIDES_BROADCAST else []),
    "ddp-unsynced own-mask",
    "fsdp-kept early-step",  # backward has the copy that the forward pass used
]
BROKEN = {
    **{f"{model} error": ("error", "gate += 1") for model in ("fsdp", "dtensor", "ddp")},
    **{f"{model} silent": ("silent", "gate.data.mul_(2)") for model in ("fsdp", "dtensor", "ddp")},
    "fsdp early-step": ("silent", "opt.step()"),
    "fsdp-checkpointed early-step": ("silent", "opt.step()"),
    "dtensor local": ("silent", "gate.to_local().mul_(2)"),
    "dtensor early-step": ("error", "opt.step()"),
    "ddp early-step": ("error", "opt.step()"),
    "ddp-masked own-mask": (
        "silent" if HIDES_BROADCAST else "error",
        "loss = loss + model(torch.randn(4, 8), bug).mean()",
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, job = tmp_path_factory.mktemp("job"), Path(__file__).with_name("sharded_job.py")
    result = run_warm(job, folder, *HEALTHY, *BROKEN, cwd=folder, **gloo_on_loopback())
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("scenario", HEALTHY)
def test_healthy_training_is_clean_and_unchanged(outcomes, scenario):
    outcome = outcomes[scenario]
    assert (outcome["report"]["status"], outcome["report"]["findings"]) == ("clean", [])
    assert len(outcome["plain"]) == 12
    assert outcome["watched"] == outcome["plain"]


def test_a_collective_that_returns_a_new_tensor_is_no_write(outcomes):
    operations = outcomes["dtensor none"]["report"]["operations"]
    assert operations and not [one for one in operations if one["op"] == "all_reduce"]


@pytest.mark.parametrize("scenario", BROKEN)
def test_a_planted_bug_is_the_only_alarm(outcomes, scenario):
    outcome = outcomes[scenario]
    alarms = [one for one in outcome["report"]["findings"] if one["kind"] != "latent"]
    told = {(one["kind"], one["writes"][0]["site"]["code"].strip()) for one in alarms}
    assert told == {BROKEN[scenario]}
    assert outcome["watched"] == outcome["plain"]


def test_a_step_before_fsdp_gathers_again_really_changes_the_gradient(outcomes):
    stale, right = outcomes["fsdp early-step"], outcomes["fsdp-kept early-step"]
    assert stale["plain"][:6] == right["plain"][:6]
    assert stale["plain"][6:] != right["plain"][6:]
    finding = stale["report"]["findings"][0]
    assert finding["cause"] == "shards_updated"
    assert ".last.weight` after" in finding["headline"]


def test_a_buffer_that_ddp_broadcasts_again_gets_the_argument_that_cures_it(outcomes):
    finding = outcomes["ddp-masked own-mask"]["report"]["findings"][0]
    assert finding["cause"] == "buffers_broadcast"
    assert "forward_sync_buffers=False" in finding["fixes"][0]["title"]
