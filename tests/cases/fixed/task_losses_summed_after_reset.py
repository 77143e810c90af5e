"""First-order MAML: each task's query gradient is taken before the weights are reloaded."""

# expect: clean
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
        loss = F.mse_loss(self.body(batch[:, :2]), batch[:, 2:])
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
    per_task = []
    for task in torch.randn(3, 3, 4, 3):
        score = adapt_and_score(learner, task[:2], task[2])
        per_task.append(torch.autograd.grad(score / 3, list(learner.parameters())))
        learner.load_state_dict(start)
    outer_opt.zero_grad()
    for weight, pieces in zip(learner.parameters(), zip(*per_task, strict=False), strict=False):
        weight.grad = sum(pieces)
    outer_opt.step()
