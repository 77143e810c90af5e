"""Pairwise distances take the root of the zeros on the diagonal."""

# expect: nan
# options: --nan
import torch
from torch import nn

torch.manual_seed(0)
embed = nn.Linear(3, 3)
points = embed(torch.randn(4, 3))
squares = (points[:, None] - points[None]).square().sum(-1)
distances = squares.sqrt()  # @write
distances.mean().backward()  # @backward
