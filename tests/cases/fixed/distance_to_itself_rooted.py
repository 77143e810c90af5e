"""A small constant goes under the root."""

# expect: clean
# options: --nan
import torch
from torch import nn

torch.manual_seed(0)
embed = nn.Linear(3, 3)
points = embed(torch.randn(4, 3))
squares = (points[:, None] - points[None]).square().sum(-1)
distances = (squares + 1e-12).sqrt()
distances.mean().backward()
