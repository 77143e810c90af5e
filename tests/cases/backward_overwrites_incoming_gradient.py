"""A hand-written softmax stores its result in the incoming gradient, which an addition also handed
to another branch."""

# expect: silent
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
        grad.sub_((grad * shares).sum(-1, keepdim=True)).mul_(shares)  # @write
        return grad


prior, scorer = nn.Linear(3, 4), nn.Linear(3, 4)
x = torch.randn(2, 3)
attention = prior(x) + LeanSoftmax.apply(scorer(x))
(attention * torch.randn(2, 4)).sum().backward()  # @backward
print(prior.bias.grad)
