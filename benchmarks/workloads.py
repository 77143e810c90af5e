"""The training steps that the benchmarks run."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], None]


def adam_step(model: nn.Module, inputs: Tensor, targets: Tensor) -> Step:
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def mlp() -> Step:
    layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)]
    return adam_step(nn.Sequential(*layers), torch.randn(32, 64), torch.randn(32, 64))


def conv_net() -> Step:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    shape = (16, 32, 32, 32)
    return adam_step(
        nn.Sequential(*(block() for _ in range(8))), torch.randn(shape), torch.randn(shape)
    )


def transformer() -> Step:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    shape = (8, 128, 256)
    return adam_step(nn.TransformerEncoder(layer, 4), torch.randn(shape), torch.randn(shape))


WORKLOADS = {"mlp": mlp, "conv_net": conv_net, "transformer": transformer}
