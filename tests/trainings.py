"""Judging a repaired program by the gradients that its optimizers step with."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from programs import edited, gradients, run, tensors

MOST_ROUNDS = 3


@dataclass
class Training:
    error: BaseException | None
    steps: dict
    """The gradients of each step, by the optimizer's kind and the shapes of its weights."""
    last_gradients: dict

    def is_like(self, other):
        if self.error or other.error:
            return False
        if other.steps and self.steps:
            return self.starts_with(other) and other.starts_with(self) and self._ends_like(other)
        return not (self.steps or other.steps) and self._ends_like(other)

    def _ends_like(self, other):
        names = self.last_gradients.keys() & other.last_gradients.keys()
        return all(_close(self.last_gradients[n], other.last_gradients[n]) for n in names)

    def starts_with(self, other):
        return all(
            len(self.steps.get(key, ())) >= len(steps)
            and all(all(map(_close, *pair)) for pair in zip(self.steps[key], steps, strict=False))
            for key, steps in other.steps.items()
        )

    @property
    def learners(self):
        """The weights that ever got a gradient, by their optimizer and their place in it."""
        steps = ((key, step) for key, taken in self.steps.items() for step in taken)
        return {(key, at) for key, step in steps for at, grad in enumerate(step) if grad.any()}


def _close(one, other):
    return torch.allclose(one, other, rtol=1e-3, atol=1e-5)


def train(program, copying=False):
    """With `copying`, every tensor is copied as it is saved."""
    steps, keys, grads_at_step = defaultdict(list), {}, {}

    def note(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        start = (*(w.shape for w in weights), type(optimizer), optimizer.defaults["lr"])
        key = keys.setdefault(optimizer, (start, sum(known[0] == start for known in keys.values())))
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        steps[key].append([grad.detach().clone() for grad in grads])
        grads_at_step.update(dict.fromkeys(weights))

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone)
    with register_optimizer_step_pre_hook(note), hooks if copying else torch.enable_grad():
        outcome = run(program, watched=False)
    stepped = {name for name, tensor in tensors(outcome.namespace) if tensor in grads_at_step}
    left = {name: grad for name, grad in gradients(outcome).items() if name not in stepped}
    return Training(outcome.error, dict(steps), left)


def apply(program, outcome, index=0):
    fix = outcome.alarms[0]["fixes"][index]
    assert fix["edits"], f"no edit: {fix['title']}"
    report = next(report for report in outcome.reports if outcome.alarms[0] in report["findings"])
    return edited(program, fix["edits"], report)


def repaired(program, outcome=None, index=0):
    """The program after that fix, and then after the first fix of each error that follows."""
    outcome = outcome or run(program)
    for choice in (index, *[0] * (MOST_ROUNDS - 1)):
        program = apply(program, outcome, choice)
        outcome = run(program)
        if not outcome.alarms:
            assert outcome.error is None
            return program
    raise AssertionError(f"still broken: {outcome.alarms[0]['headline']}")
