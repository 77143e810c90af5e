"""Seeded random programs of ops, views, writes of every kind, optimizer steps and backwards."""

import os
from random import Random

SETUP = [
    "w = torch.nn.Parameter(torch.rand(2, 2) + 1)",
    "u = torch.nn.Parameter(torch.rand(2, 2) + 1)",
    "sgd = torch.optim.SGD([w], lr=0.01)",
    "adam = torch.optim.Adam([u], lr=0.01, foreach=True)",
    "fused = torch.optim.AdamW([w, u], lr=0.01, fused=True)",
    "array = torch.rand(2, 2).numpy().copy()",
    "(w * u).sum().backward()",
]
WARM_UP = """import functools, torch
functools.reduce(torch.Tensor.view_as, [torch.ones(1, requires_grad=True)] * 210).backward()"""
"""Gradwatch records a watch's first nodes in full. This uses them up."""
FORWARD = "t = [w * 1, u + 1, torch.from_numpy(array), w.exp()]"
SAVES_ALL = "kept = t[0] * t[1] @ w + t[2] * u"
LAST = "(sum(t) + w).sum().backward()"

OPS = [
    "t[{a}].exp()",
    "t[{a}].tanh()",
    "t[{a}].sin()",
    "t[{a}] * t[{b}]",
    "t[{a}] + t[{b}]",
    "t[{a}] @ w",
    "t[{a}] @ u.t()",
    "t[{a}].clone()",
    "t[{a}].softmax(0)",
    "t[{a}] * w",
    "t[{a}][1] * u",
    "t[{a}].sort().values",
    "(t[{a}] + w).relu_()",
    "(t[{a}] * w).add_(t[{b}]).tanh_()",
]
SPOILT_OPS = ["t[{a}].exp().add_(t[{b}])", "(t[{a}] - w).sigmoid_().mul_(t[{b}])"]
VIEWS = ["t[{a}].t()", "t[{a}].view(2, 2)", "t[{a}].detach()", "t[{a}][:]", "t[{a}].data"]
COUNTED_WRITES = [
    "t[{a}] += t[{b}]",
    "t[{a}].mul_(t[{b}])",
    "t[{a}][0] = 0.5",
    "t[{a}].sigmoid_()",
    "t[{a}][:, 1].mul_(t[{b}][0])",
    "t[{a}].detach().add_(1)",
    "t[{a}].t_()",
    "torch._foreach_add_([t[{a}].detach()], 1)",
    "with torch.no_grad(): w.mul_(0.9)",
    "sgd.step()",
    "adam.step()",
]
UNCOUNTED_WRITES = [
    "t[{a}].data.add_(0.25)",
    "t[{a}].data[0] -= 0.125",
    "t[{a}].detach().numpy()[1] += 0.5",
    "array *= 0.75",
    "array[0] += 0.25",
    "w.data.mul_(0.9)",
    "u.data = u.data * 0.9",
    "fused.step()",
]
WRITES = UNCOUNTED_WRITES + COUNTED_WRITES
KEEPING_BACKWARDS = [
    "(t[{a}] + w).sum().backward(retain_graph=True)",
    "torch.autograd.grad((t[{a}] + w).sum(), w, retain_graph=True)",
]
FREEING_BACKWARD = "(t[{a}] * t[{b}] + w).sum().backward()"


def seeds(count):
    """Set GRADWATCH_SEEDS=10 to try ten times as many programs."""
    return range(count * int(os.environ.get("GRADWATCH_SEEDS", "1")))


def _lines(random, forms, least, most):
    return [
        random.choice(forms).format(**{slot: random.randrange(4) for slot in "abc"})
        for _ in range(random.randint(least, most))
    ]


def _assignments(values):
    return [f"t[{{c}}] = {value}" for value in values]


def _writes(random):
    """Few programs with counted writes get as far as a silent bug, so some have none."""
    return random.choice([COUNTED_WRITES, UNCOUNTED_WRITES * 2, WRITES])


def straight(seed):
    """A program with no loop."""
    random = Random(seed)
    forms = _assignments(OPS * 2 + SPOILT_OPS + VIEWS) + _writes(random)
    forms += [*KEEPING_BACKWARDS, FREEING_BACKWARD]
    return "\n".join([*SETUP, FORWARD, *_lines(random, forms, 2, 10), LAST])


def loop(seed, steps):
    """A healthy training loop, but for a write in its last step. The seeds try each in turn."""
    random = Random(seed)
    healthy = _assignments(OPS + VIEWS) + KEEPING_BACKWARDS
    write = _lines(random, [WRITES[seed % len(WRITES)]], 1, 1)[0]
    from_numpy = "array" in write or random.random() < 0.25
    forward = FORWARD if from_numpy else FORWARD.replace("from_numpy(array)", "rand(2, 2)")
    body = [forward, SAVES_ALL, *_lines(random, healthy, 1, 4)]
    body.insert(random.choice([2, len(body)]), f"if step == last:\n        {write}")
    updates = ["sgd.step()", "adam.step()", "fused.step()", "w.data.clamp_(-2, 2)", "array *= 0.99"]
    body += ["(sum(t) + kept).sum().backward()", *random.sample(updates, random.randint(1, 3))]
    body.insert(0, "w.grad.zero_(); u.grad.zero_()")
    head = [*SETUP, f"last = {steps - 1}", "for step in range(last + 1):"]
    return "\n    ".join(["\n".join(head), *body])
