"""A checkpointed attention layer appends to its cache again when it is recomputed, so the shapes
differ."""

# expect: related
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.ask, self.key = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, cache):
        keys = self.key(x)
        if cache is not None:
            cache.append(keys)
            keys = torch.cat(cache)  # @write
        return (self.ask(x) @ keys.T).softmax(-1) @ keys


layer = Attend()
checkpoint(layer, torch.randn(4, 3), [], use_reentrant=False).sum().backward()
