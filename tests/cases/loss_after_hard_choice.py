"""Coordinates are decoded with argmax before the loss, so the loss has no graph."""

# expect: related
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def decode(scores):
    bins = torch.stack([axis.argmax(dim=1) for axis in scores.split(8, dim=1)], dim=1)  # @write
    bins[bins == 7] = 0
    return 2 * bins.float() / 6 - 1


net = nn.Linear(4, 16)
truth = torch.randint(7, (3, 2))
scores = net(torch.randn(3, 4))
loss = F.l1_loss(decode(scores), 2 * truth / 6 - 1)
loss.backward()
