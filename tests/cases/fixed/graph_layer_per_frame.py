"""The results go into a separate tensor."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 4))

    def forward(self, nodes, links):
        return links @ torch.matmul(nodes, self.kernel)


class SpaceTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.spread, self.after = nn.Linear(2, 4), Spread(), nn.Linear(4, 1)

    def forward(self, clips, links):
        frames = self.before(clips)
        spread = torch.zeros_like(frames)
        for i in range(frames.size(0)):
            for j in range(frames.size(1)):
                spread[i][j] = self.spread(frames[i][j], links)
        return self.after(spread.relu())


block = SpaceTime()
block(torch.randn(2, 3, 5, 2), torch.rand(5, 5)).square().mean().backward()
