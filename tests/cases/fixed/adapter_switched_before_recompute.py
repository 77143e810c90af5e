"""The adapter's name is an argument of the checkpointed call."""

# expect: clean
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 3).requires_grad_(False)
        self.extras = nn.ModuleDict({"photo": nn.Linear(3, 3), "sketch": nn.Linear(3, 3)})
        self.chosen = "photo"

    def choose(self, name):
        self.chosen = name

    def forward(self, x, name):
        return (self.base(x) + self.extras[name](x)).tanh()


layer = Adapted()
features = []
for kind in ("photo", "sketch"):
    layer.choose(kind)
    features.append(checkpoint(layer, torch.randn(2, 3), kind, use_reentrant=False))
(features[0] - features[1]).square().sum().backward()
print(layer.extras["photo"].bias.grad)
