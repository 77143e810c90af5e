"""The activation is built out of place."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


class Dense(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.map, self.act = nn.Linear(n_in, n_out), nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x):
        return self.act(self.map(x))


class Unit(nn.Module):
    def __init__(self, n_in, n_out, kind=None, act_first=False):
        super().__init__()
        self.conv, self.act_first, self.act = nn.Conv2d(n_in, n_out, 1), act_first, None
        if kind == "relu":
            self.act = nn.ReLU(inplace=True)
        elif kind == "leaky":
            self.act = nn.LeakyReLU(0.2)

    def forward(self, x):
        if self.act and self.act_first:
            x = self.act(x)
        x = self.conv(x)
        return self.act(x) if self.act and not self.act_first else x


class Widen(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.shortcut = Unit(n_in, n_out)
        self.one, self.two = Unit(n_in, n_in, "leaky", True), Unit(n_in, n_out, "leaky", True)

    def forward(self, x):
        side = self.shortcut(x)
        return side + self.two(self.one(x))


judge = nn.Sequential(Unit(1, 2), Widen(2, 3), nn.Flatten(), Dense(12, 1))
judge(torch.randn(2, 1, 2, 2)).mean().backward()
