"""The painter goes first, and the judge's gradients are cleared before its own backward."""

# expect: clean
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Judge(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.top = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 1, 3)

    def forward(self, picture):
        texture = F.leaky_relu(self.low(picture), 0.2)
        return self.top(texture).sigmoid(), texture


class HoleFiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.painter = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 1, 1))
        self.judge = Judge()
        self.painter_opt = torch.optim.Adam(self.painter.parameters())
        self.judge_opt = torch.optim.Adam(self.judge.parameters())

    def losses(self, picture, holes):
        self.painter_opt.zero_grad()
        self.judge_opt.zero_grad()
        filled = self.painter(torch.cat([picture * (1 - holes), holes], dim=1))
        true_score, true_texture = self.judge(picture)
        false_score, _ = self.judge(filled.detach())
        judge_loss = -(true_score.log().mean() + (1 - false_score).log().mean()) / 2
        score, texture = self.judge(filled)
        painter_loss = -score.log().mean()
        painter_loss += F.l1_loss(texture, true_texture.detach())
        return painter_loss, judge_loss

    def apply_losses(self, painter_loss, judge_loss):
        painter_loss.backward()
        self.painter_opt.step()
        self.judge_opt.zero_grad()
        judge_loss.backward()
        self.judge_opt.step()


filler = HoleFiller()
for batch in torch.rand(2, 2, 1, 6, 6):
    first, second = filler.losses(batch, (torch.rand_like(batch) > 0.7).float())
    filler.apply_losses(first, second)
