"""The checks of the exercises. Each prints its verdict and never raises, so Run All goes on.

The right gradients are worked out by hand here, so reading this file gives no repair away.
"""

from collections.abc import Callable

import numpy as np
import torch

Exercise = Callable[..., object]


class NotYet(Exception):
    """What is still wrong with an answer."""


def _verdict(check: Callable[..., None]) -> Callable[..., None]:
    def report(*answers: object) -> None:
        try:
            check(*answers)
        except NotYet as reason:
            print(f"✗ Not yet. {reason}")
        except Exception as error:
            if "modified by an inplace operation" in str(error):
                print("✗ Not yet. Backward raised the in-place error. %%gradwatch shows where.")
            else:
                print(f"✗ Not yet. Your code raised {type(error).__name__}: {error}")
        else:
            print("✓ Solved.")

    return report


def _rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 3) for value in values.flatten().tolist()]


def _expect(what: str, got: object, right: torch.Tensor) -> None:
    if not isinstance(got, torch.Tensor):
        raise NotYet(f"The {what} is {got!r}, and should be a tensor.")
    if got.shape != right.shape or not torch.allclose(got, right, atol=1e-5):
        raise NotYet(f"No error, but the {what} is {_rounded(got)}, not {_rounded(right)}.")


def _outcome(program: Exercise) -> str:
    try:
        program(torch.tensor([0.5, 1.0, 2.0], requires_grad=True))
    except RuntimeError:
        return "error"
    return "fine"


@_verdict
def predictions(answers: dict[Exercise, str]) -> None:
    given = {key.__name__: word for key, word in answers.items()}
    if blank := [name for name in "abcde" if given.get(name) not in ("fine", "error")]:
        raise NotYet(f'Answer "fine" or "error" for {", ".join(blank)}.')
    if wrong := [key.__name__ for key, word in answers.items() if _outcome(key) != word]:
        raise NotYet(f"Think again about {', '.join(wrong)}: which tensor is saved?")


@_verdict
def attention(attend: Exercise) -> None:
    start, values = torch.tensor([0.5, 1.0, 2.0]), torch.tensor([3.0, -1.0, 2.0])
    scores = start.clone().requires_grad_()
    output = attend(scores, values)

    shares, counted = start.softmax(0), values * torch.tensor([0.0, 1.0, 1.0])
    _expect("output", output, shares @ counted)
    _expect("gradient", scores.grad, shares * (counted - shares @ counted))


@_verdict
def tour(visit_all: Exercise) -> None:
    start = torch.tensor([0.5, 1.0, 2.0])
    scores = start.clone().requires_grad_()
    loss = visit_all(scores, [2, 0, 1])

    first, second = start.softmax(0), torch.cat([start[:2].softmax(0), torch.zeros(1)])
    _expect("loss", loss, -first[2].log() - second[0].log())
    _expect("gradient", scores.grad, first + second - torch.tensor([1.0, 0.0, 1.0]))


@_verdict
def actor_critic(update: Exercise) -> None:
    actor, critic = torch.tensor(1.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    optimizers = torch.optim.SGD([actor], lr=0.1), torch.optim.SGD([critic], lr=0.1)
    loss = update(actor, critic, *optimizers)

    # The critic's slope is 2 (2 - 5) = -6, and the actor's is minus the updated critic.
    _expect("critic after its step", critic, torch.tensor(2.6))
    _expect("actor after its step", actor, torch.tensor(1.26))
    # With `.data`, backward reads the updated critic although the forward pass did not.
    _expect("actor's loss", loss, torch.tensor(-2.6))


@_verdict
def falling_ball(simulate: Exercise) -> None:
    weight, state = torch.ones(2, requires_grad=True), np.array([10.0, 0.0], dtype=np.float32)
    simulate(weight, state)

    _expect("caller's state", torch.from_numpy(state), torch.tensor([7.0, -3.0]))
    _expect("gradient", weight.grad, torch.tensor([10.0 + 10.0 + 9.0, 0.0 - 1.0 - 2.0]))
