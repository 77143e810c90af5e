"""Two inputs go through a checkpointed layer under different adapters, and both are recomputed
under the last one."""

# expect: silent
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

    def forward(self, x):
        return (self.base(x) + self.extras[self.chosen](x)).tanh()


layer = Adapted()
features = []
for kind in ("photo", "sketch"):
    layer.choose(kind)
    features.append(checkpoint(layer, torch.randn(2, 3), use_reentrant=False))
(features[0] - features[1]).square().sum().backward()  # @backward
print(layer.extras["photo"].bias.grad)
