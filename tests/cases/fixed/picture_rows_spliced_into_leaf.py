"""The rows are replaced out of place, and the result is what goes on."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 4).requires_grad_(False)
        self.eye, self.head = nn.Linear(3, 4), nn.Linear(4, 6)

    def forward(self, ids, patches):
        states = self.table(ids)
        slots = (ids.flatten() == 5).nonzero().flatten()
        rows = states.view(-1, 4)
        states = rows.index_copy(0, slots, self.eye(patches)).view_as(states)
        return self.head(states)


model = Talker()
model.table.register_forward_hook(lambda module, args, out: out.requires_grad_(True))
model(torch.tensor([[1, 5, 5, 2]]), torch.randn(2, 3)).square().mean().backward()
