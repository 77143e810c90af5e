"""Two gloo ranks that train under FSDP2, DTensor and DDP, healthy and with planted bugs.

Usage: sharded_job.py FOLDER "MODEL BUG"... Rank 1 writes what gradwatch said of each, and what
PyTorch did with it unwatched.
"""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # once, before the ranks are forked
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gradwatch


class Net(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.gate, self.last = (nn.Linear(8, 8) for _ in range(3))
        self.call = partial(checkpoint, use_reentrant=False) if checkpointed else nn.Module.__call__

    def forward(self, x, bug):
        gate = self.call(self.gate, self.first(x).tanh()).sigmoid()
        if bug == "error":
            gate += 1
        if bug == "silent":
            gate.data.mul_(2)
        if bug == "no-op":
            gate.data.clamp_(0, 1)
        if bug == "local":
            with torch.no_grad():
                gate.to_local().mul_(2)
        return self.last(gate * 2)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(8))
        self.norm = nn.BatchNorm1d(8, affine=False)

    def forward(self, x, bug):
        if bug == "own-mask":  # the next broadcast puts rank 0's values in its place
            self.mask = torch.full((8,), 1.0 + dist.get_rank())
        return super().forward(self.norm(x.requires_grad_()), bug) * self.mask


def fsdp(mesh, checkpointed=False, **options):
    model = Net(checkpointed)
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh, **options)
    return model


def tensor_parallel(mesh):
    plan = {"gate": ColwiseParallel(use_local_output=False), "last": RowwiseParallel()}
    return parallelize_module(Net(), mesh, plan)


UNSYNCED = {"forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False}
MODELS = {
    "fsdp": fsdp,
    "fsdp-kept": partial(fsdp, reshard_after_forward=False),
    "fsdp-checkpointed": partial(fsdp, checkpointed=True),
    "fsdp-bfloat16": partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "fsdp-columns": partial(fsdp, shard_placement_fn=lambda weight: Shard(weight.ndim - 1)),
    "dtensor": tensor_parallel,
    "ddp": lambda mesh: nn.parallel.DistributedDataParallel(Net()),
    "ddp-masked": lambda mesh: nn.parallel.DistributedDataParallel(Masked()),
    "ddp-unsynced": lambda mesh: nn.parallel.DistributedDataParallel(Masked(), **UNSYNCED),
}


def train(model, bug, gradients):
    opt = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(2):
        loss = model(torch.randn(4, 8), bug).square().mean()
        if bug in ("two-forwards", "own-mask"):
            loss = loss + model(torch.randn(4, 8), bug).mean()
        if bug == "early-step" and step:
            opt.step()
        opt.zero_grad()
        loss.backward()
        for grad in (weight.grad for weight in model.parameters()):
            gradients.append((grad.to_local() if isinstance(grad, DTensor) else grad).tolist())
        if bug != "early-step":
            opt.step()


def outcome(mesh, name, bug):
    plain, watched = [], []
    torch.manual_seed(0)
    with suppress(RuntimeError):
        train(MODELS[name](mesh), bug, plain)
    torch.manual_seed(0)
    model = MODELS[name](mesh)
    with suppress(RuntimeError), gradwatch.watch() as watcher:
        train(model, bug, watched)
    return {"plain": plain, "watched": watched, "report": watcher.report.to_dict()}


def work(rank, folder, scenarios):
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))
    outcomes = {scenario: outcome(mesh, *scenario.split()) for scenario in scenarios}
    if rank == 1:
        (folder / "outcomes.json").write_text(json.dumps(outcomes))
    dist.barrier()
    os._exit(0)  # a gloo thread that frees its last tensor as Python exits can abort the process


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), sys.argv[2:]
    torch.multiprocessing.start_processes(work, arguments, nprocs=2, start_method="fork")
