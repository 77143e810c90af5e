"""The backward returns a new tensor."""

# expect: clean
import torch
from torch import nn

torch.manual_seed(0)


class LeanSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        shares = scores.softmax(-1)
        ctx.save_for_backward(shares)
        return shares

    @staticmethod
    def backward(ctx, grad):
        (shares,) = ctx.saved_tensors
        return (grad - (grad * shares).sum(-1, keepdim=True)) * shares


prior, scorer = nn.Linear(3, 4), nn.Linear(3, 4)
x = torch.randn(2, 3)
attention = prior(x) + LeanSoftmax.apply(scorer(x))
(attention * torch.randn(2, 4)).sum().backward()
print(prior.bias.grad)
