"""The judge learns from a detached fake, and scores the live one after its step."""

# expect: clean
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))
judge = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
maker_opt, judge_opt = (torch.optim.Adam(net.parameters()) for net in (maker, judge))
for _ in range(2):
    fake = maker(torch.randn(5, 2))
    fake_score = judge(fake.detach())
    judge_loss = F.softplus(fake_score).mean() + F.softplus(-judge(torch.randn(5, 3))).mean()
    judge_opt.zero_grad()
    judge_loss.backward()
    judge_opt.step()

    maker_opt.zero_grad()
    F.softplus(-judge(fake)).mean().backward()
    maker_opt.step()
