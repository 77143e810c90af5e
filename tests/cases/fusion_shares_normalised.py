"""A feature pyramid passes two tables of fusion shares through ReLU and normalises each with /=."""

# expect: error
# node: ReluBackward0
import torch
from torch import nn

torch.manual_seed(0)


class Fuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.down_shares = nn.Parameter(torch.rand(2, 3))
        self.up_shares = nn.Parameter(torch.rand(3, 1))
        self.positive, self.smooth = nn.ReLU(), nn.Linear(4, 4)

    def forward(self, levels):
        down = self.positive(self.down_shares)
        down /= down.sum(dim=0) + 1e-4
        up = self.positive(self.up_shares)  # @saved
        up /= up.sum(dim=0) + 1e-4  # @write
        mixed = list(levels)
        for i in (2, 1):
            mixed[i - 1] = self.smooth(down[0, i] * mixed[i - 1] + down[1, i] * mixed[i])
        return up[0, 0] * mixed[0] + up[1, 0] * mixed[1] + up[2, 0] * levels[1]


pyramid = Fuse()
pyramid(list(torch.randn(3, 2, 4))).square().mean().backward()  # @backward
