"""A target network's output is made once with gradients on, and the target is then synchronised."""

# expect: error
# node: AddmmBackward0
import copy

import torch
from torch import nn

torch.manual_seed(0)
online = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
target = copy.deepcopy(online)
opt = torch.optim.SGD(online.parameters(), 0.1)
x = torch.randn(5, 4)
future = target(x + 1)  # @saved
for _ in range(2):
    loss = (online(x) - future).square().mean()
    opt.zero_grad()
    loss.backward(retain_graph=True)  # @backward
    opt.step()
    target.load_state_dict(online.state_dict())  # @write
