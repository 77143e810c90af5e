"""Whole reports against what plain PyTorch had at each line, in cells and in functions."""

import copy
import os

import pytest
import torch

import programs
from oracle import generator, running, training
from oracle.comparing import ASPECTS, Comparison

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"),
    reason="this PyTorch cannot show what a node saved without unpacking it",
)

BEYOND_THE_ORACLE = {
    "compiled_region_weight_changed": "the compiler runs passes of its own",
    "checkpointed_block_masks_softmax": "a reentrant checkpoint runs a pass within a pass",
    "worker_thread_steps_shared_model": "it follows one thread",
    "angle_table_cached_in_validation": "inference tensors have no version to follow",
    "backward_overwrites_incoming_gradient": "it knows no harm but that to a saved tensor",
    "key_cache_grows_on_recompute": "a recomputation fails, and no node does",
    "loss_after_hard_choice": "backward has no graph to start from",
    "features_detached_to_quiet_the_error": "a cut is drawn, for which PyTorch has no node",
    "first_segment_gets_no_gradient": "a cut is drawn, for which PyTorch has no node",
}


def cases(pattern):
    names = programs.case_names(pattern)
    followed = [name for name in names if name.removeprefix("fixed/") not in BEYOND_THE_ORACLE]
    return {name: programs.case(name) for name in followed}


def random_programs():
    sources = [generator.straight(seed) for seed in generator.seeds(18)]
    sources += [generator.loop(seed, 2) for seed in generator.seeds(9)]
    return {source: programs.parse(source) for source in sources}


def training_loops():
    return {name: programs.parse(source) for name, source in training.LOOPS.items()}


GROUPS = {
    "cases from a to l": lambda: cases("[a-l]*.py"),
    "cases from m to z": lambda: cases("[m-z]*.py"),
    "random programs": random_programs,
    "training loops": training_loops,
}
if "GRADWATCH_SEEDS" in os.environ:
    GROUPS["repaired cases"] = lambda: cases("fixed/*.py")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("run", [running.in_cells, running.late_in_a_function])
def test_the_report_is_what_pytorch_had(run, group, tmp_path):
    found = [
        f"{name}\n  {aspect}: {text}"
        for name, program in GROUPS[group]().items()
        for comparison in run(program, tmp_path)
        for aspect, text in comparison.differences
    ]
    assert not found, "\n".join(found[:20])


def first_saved(report):
    return next(node for node in report["nodes"] if "saved" in node)["saved"][0]


FALSEHOODS = {
    "passes": lambda report: report["backwards"][0].update(count=2),
    "nodes": lambda report: report["nodes"][1].update(shape=[3]),
    "saves": lambda report: first_saved(report).update(version=1),
    "lanes": lambda report: report["tensors"][0].update(version=3),
    "writes": lambda report: report["writes"].pop(),
    "operations": lambda report: report["operations"][0].update(harmless=True),
    "steps": lambda report: report["steps"][-2]["visits"].clear(),
    "values": lambda report: first_saved(report).update(found_values="[2, 2]"),
}


@pytest.mark.parametrize("aspect", ASPECTS)
def test_the_oracle_notices_a_falsehood(aspect, tmp_path):
    source = "y = torch.zeros(2, requires_grad=True).exp()\ny += 1\ny *= 10\ny.sum().backward()"
    (true,) = running.in_a_function(programs.parse(source), tmp_path)
    assert true.differences == []
    report = copy.deepcopy(true.report)
    FALSEHOODS[aspect](report)
    assert aspect in dict(Comparison(report, true.truth, 0).differences)
