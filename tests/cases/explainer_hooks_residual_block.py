"""An explainer puts full backward hooks on every layer of a residual block that uses += and an in-
place ReLU."""

# expect: related
import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.act(self.a(x))  # @write
        y = self.b(y)
        y += x
        return self.act(y)


def attribute(net, x):
    for layer in net.modules():
        if not list(layer.children()):
            layer.register_full_backward_hook(lambda module, g_in, g_out: None)
    return torch.autograd.grad(net(x).sum(), x)[0]


credit = attribute(Block(), torch.randn(2, 3, requires_grad=True))
