"""The adversary scores a detached code for its own loss."""

# expect: clean
import torch
from torch import nn
from torch.nn.functional import cross_entropy

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
adversary = nn.Linear(3, 2)
encoder_opt = torch.optim.Adam(encoder.parameters())
adversary_opt = torch.optim.Adam(adversary.parameters())
labels = torch.zeros(4, dtype=torch.long)

code = encoder(torch.randn(4, 6))
logits = adversary(code)
encoder_loss = code.square().mean() + 6 * cross_entropy(logits, labels + 1)
encoder_opt.zero_grad()
encoder_loss.backward()
encoder_opt.step()

logits = adversary(code.detach())
prior_logits = adversary(torch.randn(4, 3))
adversary_loss = cross_entropy(logits, labels) + cross_entropy(prior_logits, labels + 1)
adversary_opt.zero_grad()
adversary_loss.backward()
adversary_opt.step()
