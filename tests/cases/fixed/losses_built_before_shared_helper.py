"""The actor's loss is built after the critic's step."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


def descend(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


def learn(states):
    critic_loss = critic(states).square().mean()
    descend(critic_opt, critic_loss)
    actor_loss = -critic(actor(states)).mean()
    descend(actor_opt, actor_loss)


actor = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
actor_opt, critic_opt = (torch.optim.Adam(net.parameters()) for net in (actor, critic))
for _ in range(2):
    learn(torch.randn(5, 4))
