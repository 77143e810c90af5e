"""The checkpoint is not reentrant."""

# expect: clean
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

torch.manual_seed(0)

net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
opt = torch.optim.Adam(net.parameters())
guess = checkpoint_sequential(net, 2, torch.randn(2, 4), use_reentrant=False)
guess.square().mean().backward()
opt.step()
print(net[0].bias.grad)
