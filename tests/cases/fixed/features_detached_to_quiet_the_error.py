"""The features keep their graph."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)
trunk, head = nn.Linear(3, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*trunk.parameters(), *head.parameters()])
for _ in range(3):
    features = trunk(torch.randn(5, 3)).relu()
    opt.zero_grad()
    head(features).square().mean().backward()
    opt.step()
