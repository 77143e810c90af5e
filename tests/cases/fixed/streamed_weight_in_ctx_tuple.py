"""The weight is unpacked inside the checkpoint and multiplied natively."""

# expect: clean
import itertools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Streamed(nn.Module):
    def __init__(self, ring):
        super().__init__()
        self.ring, self.stored = ring, torch.randint(-50, 50, (3, 3), dtype=torch.int8)
        self.adapter = nn.Linear(3, 3)

    def forward(self, x):
        slot = next(self.ring)
        slot.copy_(self.stored)
        return (x @ (slot.float() / 50) + self.adapter(x)).tanh()


window = itertools.cycle([torch.empty(3, 3, dtype=torch.int8) for _ in range(2)])
layers = nn.ModuleList(Streamed(window) for _ in range(3))
h = torch.randn(2, 3)
for layer in layers:
    h = checkpoint(layer, h, use_reentrant=False)
h.sum().backward()
print(layers[0].adapter.bias.grad)
