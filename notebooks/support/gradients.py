"""Comparing a gradient with one that is known to be right."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def gradient_of(model: nn.Module) -> torch.Tensor:
    """Every `.grad` of the model as one vector, with zeros where there is none."""
    return parameters_to_vector(
        torch.zeros_like(weight) if weight.grad is None else weight.grad
        for weight in model.parameters()
    )


@torch.no_grad()
def measured_gradient(
    loss: Callable[[], torch.Tensor], model: nn.Module, nudge: float = 1e-6
) -> torch.Tensor:
    """The gradient without autograd: nudge each weight both ways, and see how the loss moves.

    The model must be in float64, or rounding drowns so small a nudge.
    """
    weights = parameters_to_vector(model.parameters())

    def loss_at(values: torch.Tensor) -> torch.Tensor:
        vector_to_parameters(values, model.parameters())
        return loss()

    nudges = nudge * torch.eye(len(weights), dtype=weights.dtype)
    rises = torch.stack([loss_at(weights + step) - loss_at(weights - step) for step in nudges])
    vector_to_parameters(weights, model.parameters())
    return rises / (2 * nudge)


def relative_error(gradient: torch.Tensor, truth: torch.Tensor) -> float:
    """The length of the difference, as a share of the true gradient's length."""
    return float((gradient - truth).norm() / truth.norm())
