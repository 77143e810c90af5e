"""RReLU saves its slopes before it fills them, and a checkpoint stops recomputing at that save."""

# expect: silent
# options: --deep
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)  # uninitialised memory is NaN, so runs repeat

stage = nn.Sequential(nn.Linear(3, 4), nn.RReLU(0.1, 0.9))
x = torch.randn(5, 3)
y = checkpoint(stage, x, use_reentrant=False)
y.sum().backward()  # @backward
print(stage[0].bias.grad)
