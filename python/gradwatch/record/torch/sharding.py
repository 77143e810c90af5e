"""The parts of FSDP2 that gather a weight from its shards, and of DDP that broadcast buffers."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

BUFFER_SYNC = (nn.parallel.DistributedDataParallel, "_sync_buffers")
"""The broadcast within it bumps the versions, and newer releases then set them back."""
_GROUPS = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_GROUPS_IN_2_5 = "torch.distributed._composable.fsdp._fsdp_param_group"


class GatheredWeight(NamedTuple):
    module: nn.Module
    name: str
    shards: list[Tensor]
    """This rank's part, as the parameter and as the plain tensor within it."""
    copies: list[Tensor]
    """The memory that holds the whole weight while it is in use."""


def gathering() -> list[tuple[type, str]]:
    """The method that fills the copies, where this PyTorch has it. `torch._dynamo` imports it."""
    home = sys.modules.get(_GROUPS) or sys.modules.get(_GROUPS_IN_2_5)
    group = getattr(home, "FSDPParamGroup", None)
    return [(group, "wait_for_unshard")] if group and hasattr(group, "wait_for_unshard") else []


def is_about_to_fill(group: Any) -> bool:
    return bool(group._all_gather_result)


def weights_of(group: Any) -> list[GatheredWeight]:
    return [
        GatheredWeight(
            one._module_info.module,
            one._module_info.param_name,
            [one.sharded_param, one.sharded_param._local_tensor],
            one.all_gather_outputs,
        )
        for one in group.fsdp_params
    ]


def synced_buffers(model: Any) -> list[Tensor]:
    model._assign_modules_buffers()  # as the broadcast does first: one may have been replaced
    return list(model.modules_buffers)
