"""Early stopping of the recomputation is switched off."""

# expect: clean
# options: --deep
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)  # uninitialised memory is NaN, so runs repeat

stage = nn.Sequential(nn.Linear(3, 4), nn.RReLU(0.1, 0.9))
x = torch.randn(5, 3)
with set_checkpoint_early_stop(False):
    y = checkpoint(stage, x, use_reentrant=False)
y.sum().backward()
print(stage[0].bias.grad)
