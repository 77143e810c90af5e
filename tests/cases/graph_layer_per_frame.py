"""A graph convolution is applied to each frame of each clip, and its result is stored over its
input."""

# expect: error
# node: MmBackward0
import torch
from torch import nn

torch.manual_seed(0)


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 4))

    def forward(self, nodes, links):
        return links @ torch.matmul(nodes, self.kernel)  # @saved


class SpaceTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.spread, self.after = nn.Linear(2, 4), Spread(), nn.Linear(4, 1)

    def forward(self, clips, links):
        frames = self.before(clips)
        for i in range(frames.size(0)):
            for j in range(frames.size(1)):
                frames[i][j] = self.spread(frames[i][j], links)  # @write
        return self.after(frames.relu())


block = SpaceTime()
block(torch.randn(2, 3, 5, 2), torch.rand(5, 5)).square().mean().backward()  # @backward
