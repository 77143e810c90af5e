"""Checkpointed layers stream their weights through a ring of buffers, and a custom Function keeps
its buffer in a tuple on ctx."""

# expect: silent
# node: PackedProductBackward
import itertools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        ctx.operands = (None, packed)
        return x @ (packed.float() / 50)

    @staticmethod
    def backward(ctx, grad):
        _, packed = ctx.operands
        return grad @ (packed.float() / 50).T, None


class Streamed(nn.Module):
    def __init__(self, ring):
        super().__init__()
        self.ring, self.stored = ring, torch.randint(-50, 50, (3, 3), dtype=torch.int8)
        self.adapter = nn.Linear(3, 3)

    def forward(self, x):
        slot = next(self.ring)
        slot.copy_(self.stored)  # @write
        return (PackedProduct.apply(x, slot) + self.adapter(x)).tanh()  # @saved


window = itertools.cycle([torch.empty(3, 3, dtype=torch.int8) for _ in range(2)])
layers = nn.ModuleList(Streamed(window) for _ in range(3))
h = torch.randn(2, 3)
for layer in layers:
    h = checkpoint(layer, h, use_reentrant=False)
h.sum().backward()  # @backward
print(layers[0].adapter.bias.grad)
