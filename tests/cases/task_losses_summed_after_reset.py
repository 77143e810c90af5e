"""Meta-learning adapts one model to each task, keeps the query loss, reloads the start weights, and
runs backward on the sum."""

# expect: error
# node: AddmmBackward0
import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))
        self.quick_opt = torch.optim.SGD(self.parameters(), lr=0.1)

    def run_batch(self, batch, learn=True):
        self.quick_opt.zero_grad()
        loss = F.mse_loss(self.body(batch[:, :2]), batch[:, 2:])  # @saved
        if learn:
            loss.backward()
            self.quick_opt.step()
        return loss


def adapt_and_score(learner, support, query):
    for batch in support:
        learner.run_batch(batch)
    return learner.run_batch(query, learn=False)


learner = Learner()
outer_opt = torch.optim.Adam(learner.parameters())
for _ in range(2):
    start = copy.deepcopy(learner.state_dict())
    total = 0
    for task in torch.randn(3, 3, 4, 3):
        total += adapt_and_score(learner, task[:2], task[2])
        learner.load_state_dict(start)  # @write
    outer_opt.zero_grad()
    total /= 3
    total.backward()  # @backward
    outer_opt.step()
