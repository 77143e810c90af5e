"""The critic's method steps and returns its TD error with the graph attached; the actor weights its
loss by it."""

# expect: error
# node: AddmmBackward0
import torch
from torch import nn

torch.manual_seed(0)


class TwoLayers(nn.Module):
    def __init__(self, n_out):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 5), nn.Linear(5, n_out)

    def forward(self, x):
        x = self.inner(x).relu()
        return self.outer(x)  # @saved


class Chooser:
    def __init__(self):
        self.net = TwoLayers(2)
        self.opt = torch.optim.Adam(self.net.parameters())

    def update(self, seen, choice, surprise):
        log_chance = self.net(seen).softmax(1)[0, choice].log()
        gain = torch.mean(log_chance * surprise)
        cost = -gain
        self.opt.zero_grad()
        cost.backward(retain_graph=True)  # @backward
        self.opt.step()


class Appraiser:
    def __init__(self):
        self.net = TwoLayers(1)
        self.opt = torch.optim.Adam(self.net.parameters())

    def update(self, seen, reward, seen_next):
        now, later = self.net(seen), self.net(seen_next)
        surprise = reward + 0.9 * later - now
        cost = surprise**2
        self.opt.zero_grad()
        cost.backward(retain_graph=True)
        self.opt.step()  # @write
        return surprise


chooser, appraiser = Chooser(), Appraiser()
here = torch.randn(1, 4)
for tick in range(3):
    there = torch.randn(1, 4)
    td = appraiser.update(here, 1.0, there)
    chooser.update(here, tick % 2, td)
    here = there
