"""PPO sums the policy and value losses, and runs backward on that total once for each optimizer."""

# expect: error
# node: AddmmBackward0
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def ratio_of(policy, seen, done, old_log):
    return (-(policy(seen) - done).square().sum(1, keepdim=True) - old_log).exp()


def fit(policy, value, policy_opt, value_opt, seen, done, returns):
    edge = returns - value(seen).detach()
    old_log = -(policy(seen) - done).square().sum(1, keepdim=True)
    for _ in range(2):
        for rows in torch.randperm(8).split(4):
            guess = value(seen[rows])  # @saved
            value_loss = F.mse_loss(guess, returns[rows])
            ratio = ratio_of(policy, seen[rows], done[rows], old_log.detach()[rows])
            policy_loss = -torch.min(ratio * edge[rows], ratio.clamp(0.8, 1.2) * edge[rows]).mean()
            total = policy_loss + 0.5 * value_loss

            value_opt.zero_grad()
            total.backward(retain_graph=True)
            value_opt.step()  # @write

            policy_opt.zero_grad()
            total.backward()  # @backward
            policy_opt.step()


pi = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
vf = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
opts = torch.optim.Adam(pi.parameters()), torch.optim.Adam(vf.parameters())
fit(pi, vf, *opts, torch.randn(8, 3), torch.randn(8, 2), torch.randn(8, 1))
