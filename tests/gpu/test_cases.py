"""The cases, with their tensors on the device."""

import re

import pytest
import torch

import programs
from gpu import stand_in

ONLY_ON_THE_CPU = {
    "saved_tensor_hooks_skip_check": "save_on_cpu copies a GPU's tensors, so there is no bug",
    "worker_thread_steps_shared_model": "its thread makes tensors on the CPU",
}
NOT_ON_THE_STAND_IN = {
    "lstm_output_dropped_in_place": "the stand-in has no fused LSTM",
    "hidden_state_kept_with_graph": "the stand-in has no fused GRU cell",
    "random_slopes_under_checkpoint": "the stand-in's unwritten memory differs from run to run",
    "task_losses_summed_after_reset": "the stand-in's storages cannot be deep-copied",
}
OTHER_NODES = {
    "hidden_state_kept_with_graph": "ThnnFusedGruCellBackward0",
    "lstm_output_dropped_in_place": "CudnnRnnBackward0",
}


def as_on_this_device(name):
    program = programs.case(name)
    program.node = OTHER_NODES.get(name, program.node)
    if name == "teacher_averaged_before_backward":
        torch._foreach_lerp_([weight := torch.zeros(1)], [torch.ones(1)], 0.5)
        program.expect = "error" if weight._version else "silent"
    if name == "batchnorm_stats_moved_after_eval" and not stand_in.IS_NEEDED:
        program.expect = "clean"  # that kernel keeps copies, as test_kernels.py shows
    return program


@pytest.mark.parametrize("name", programs.case_names())
def test_case_is_diagnosed_exactly(name):
    program = as_on_this_device(name)
    left_out = ONLY_ON_THE_CPU | (NOT_ON_THE_STAND_IN if stand_in.IS_NEEDED else {})
    if reason := left_out.get(name.removeprefix("fixed/")):
        pytest.skip(reason)
    if any(re.search(r"numpy|np\.", line) for cell in program.cells for line in cell):
        pytest.skip("NumPy shares no memory with a GPU")
    programs.check(program)
