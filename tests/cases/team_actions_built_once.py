"""Every agent's action is computed once, and the agents then step one after another on the joint
action."""

# expect: error
# node: AddmmBackward0
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.first, self.last = nn.Linear(n_in, 6), nn.Linear(6, n_out)
        self.opt = torch.optim.Adam(self.parameters(), lr=0.01)

    def forward(self, *parts):
        hidden = F.relu(self.first(torch.cat(parts, dim=1)))
        return self.last(hidden)  # @saved


class Player:
    def __init__(self, size):
        self.policy, self.slow_policy = Net(3, 2), Net(3, 2)
        self.value, self.slow_value = Net(5 * size, 1), Net(5 * size, 1)


class Team:
    def __init__(self, size):
        self.players = [Player(size) for _ in range(size)]

    def improve(self, views, played, payoff, next_views):
        world, next_world = torch.cat(list(views), 1), torch.cat(list(next_views), 1)
        next_moves, moves = [], []
        for i, player in enumerate(self.players):
            next_moves.append(player.slow_policy(next_views[i]).softmax(1))
            moves.append(player.policy(views[i]).softmax(1))
        next_joint = torch.cat(next_moves, dim=1)
        joint = torch.cat(moves, dim=1)
        for i, player in enumerate(self.players):
            goal = payoff[:, i] + 0.9 * player.slow_value(next_world, next_joint).flatten()
            value_loss = F.mse_loss(goal, player.value(world, played).flatten())
            player.value.opt.zero_grad()
            value_loss.backward(retain_graph=True)
            player.value.opt.step()

            policy_loss = -player.value(world, joint).mean()
            player.policy.opt.zero_grad()
            policy_loss.backward(retain_graph=True)  # @backward
            player.policy.opt.step()  # @write


team = Team(3)
for _ in range(2):
    team.improve(torch.randn(3, 4, 3), torch.rand(4, 6), torch.randn(4, 3), torch.randn(3, 4, 3))
