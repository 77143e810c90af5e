"""Gradient descent by hand on a chunk of activations updates the leaf with gradients on."""

# expect: related
import torch

torch.manual_seed(0)


def refine(gates, goal, rate=0.1):
    for start in range(0, 4, 2):
        part = gates[:, start : start + 2].clone().requires_grad_()
        for _ in range(3):
            misfit = (part.sigmoid() - goal[:, start : start + 2]).square().sum()
            misfit.backward()
            part -= rate * part.grad  # @write
            part.grad.zero_()
        gates[:, start : start + 2] = part.detach()
    return gates


refined = refine(torch.randn(3, 4), torch.rand(3, 4))
