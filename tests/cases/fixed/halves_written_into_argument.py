"""The result starts as a copy."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


class CrossHalves(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        mixed = self.mix(torch.cat([x[:, :, :2], x[:, :, 2:]], dim=1))
        result = x.clone()
        result[:, :, :2] = mixed[:, :2]
        result[:, :, 2:] = mixed[:, 2:]
        return result


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.cross = nn.Conv2d(2, 2, 3, padding=1), CrossHalves()

    def forward(self, x):
        content = x + self.main(x)
        return content * self.cross(x).sigmoid()


net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(inplace=True), Gated(), Gated())
net(torch.randn(1, 1, 4, 4)).abs().mean().backward()
