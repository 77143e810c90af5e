"""A position table is first built during validation under inference_mode, and training then uses
the cached copy."""

# expect: related
import torch
from torch import nn

torch.manual_seed(0)


class Turn(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.arange(len(x)).float().cos()[:, None]  # @write
        return x * self.table[: len(x)]


net = nn.Sequential(nn.Linear(3, 3), Turn())
with torch.inference_mode():
    net(torch.randn(6, 3))
net(torch.randn(4, 3)).sum().backward()
