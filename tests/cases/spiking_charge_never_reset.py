"""Spiking layers keep their charge on self between batches, and retain_graph was added to quiet the
first error."""

# expect: error
# node: AddmmBackward0
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess >= 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].square())


class Neurons(nn.Module):
    def __init__(self):
        super().__init__()
        self.charge = 0.0

    def forward(self, current):
        self.charge = self.charge + current
        spikes = Fire.apply(self.charge - 0.3)
        self.charge = (1 - spikes) * self.charge
        return spikes


def run_epoch(net, opt, batches):
    for x, wanted in batches:
        opt.zero_grad()
        rate = sum(net(x) for _ in range(3)) / 3  # @saved
        F.mse_loss(rate, wanted).backward(retain_graph=True)  # @backward
        opt.step()  # @write


snn = nn.Sequential(nn.Linear(3, 4), Neurons(), nn.Linear(4, 2), Neurons())
data = [(torch.randn(2, 3), torch.rand(2, 2)) for _ in range(3)]
run_epoch(snn, torch.optim.SGD(snn.parameters(), lr=0.1), data)
