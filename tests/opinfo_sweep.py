"""Watch every op of PyTorch's OpInfo database. `make opinfo` runs all of it.

For each sample: watching must change no result or gradient. Then each input and result is written
to in turn, and gradwatch must name that write exactly when PyTorch raises.
"""

import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

import gradwatch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES_PER_OP = 3
UNINITIALISED = ("empty", "new_empty")


class Values:
    """Equal bit for bit on the CPU. A GPU may add in any order."""

    def __init__(self, tensors):
        self._copies = [tensor.detach().to_dense().clone() for tensor in tensors]

    def __eq__(self, other):
        if DEVICE == "cpu":
            return self._printed() == other._printed()
        forms = [[(one.shape, one.dtype) for one in side._copies] for side in (self, other)]
        near = partial(torch.allclose, atol=1e-6, equal_nan=True)
        return forms[0] == forms[1] and all(map(near, self._copies, other._copies))

    def _printed(self):
        return repr([one.tolist() for one in self._copies])


class Outcome(NamedTuple):
    results: Values
    grads: Values
    victims: int
    error: str | None


def ops():
    from torch.testing._internal.common_methods_invocations import op_db

    runnable = (op for op in op_db if DEVICE == "cuda" or not op.name.startswith("jiterator"))
    return [op for op in runnable if torch.float32 in op.supported_dtypes(DEVICE)]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copied(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def spoil(tensor):
    tensor.detach().zero_()


def run(op, sample, context, victim=None):
    arguments = tree_map(copied, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results, grads, error = [], [], None
    with context:
        try:
            results = tensors(op(arguments[0], *arguments[1], **arguments[2]))
            parts = [result for result in results if result.requires_grad]
            loss = sum(part.to_dense().sum().real for part in parts)
            if victim is not None:
                spoil((tensors(arguments) + results)[victim])
            if parts:
                leaves = [leaf for leaf in tensors(arguments) if leaf.requires_grad]
                grads = tensors(torch.autograd.grad(loss, leaves, allow_unused=True))
        except (RuntimeError, IndexError) as caught:
            error = str(caught)
    count = len(tensors(arguments) + results) if grads else 0
    return Outcome(Values(results), Values(grads), count, error)


def sweep(op):
    """A count of checks, and a description of each failure."""
    counts, failures = Counter(), []
    for sample in islice(
        op.sample_inputs(DEVICE, torch.float32, op.supports_autograd), SAMPLES_PER_OP
    ):
        plain, watcher = run(op, sample, nullcontext()), gradwatch.watch()
        watched = run(op, sample, watcher)
        counts["samples"] += 1
        if op.name.startswith(UNINITIALISED) or plain != run(op, sample, nullcontext()):
            counts["samples that differ between plain runs"] += 1
        elif watched != plain or watcher.alarmed:
            failures.append("watching changed the outcome, or raised an alarm")
        for victim in range(plain.victims):
            spoiled, watcher = run(op, sample, nullcontext(), victim), gradwatch.watch()
            watched = run(op, sample, watcher, victim)
            counts["writes"] += 1
            if (watched.error, watched.grads) != (spoiled.error, spoiled.grads):
                failures.append(f"watching changed the outcome of write {victim}")
            elif "modified" in (spoiled.error or ""):
                counts["writes that PyTorch refuses"] += 1
                if not names_the_write(watcher.report):
                    failures.append(f"write {victim} was not named")
            elif spoiled.grads != plain.grads and not spoiled.error:
                counts[f"writes that silently change the gradient of {op.name}"] += 1
                if not names_the_write(watcher.report):
                    failures.append(f"silent write {victim} was not named")
            elif watcher.alarmed:
                failures.append(f"false alarm for write {victim}")
    return counts, failures


def names_the_write(report):
    finding = report.alarms[0] if report.alarms else None
    site = finding and finding["writes"][0]["site"]
    return bool(site) and site.get("function") == "spoil" and finding["node"]["id"] is not None


def main(every=1, first=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    total, failed = Counter(), 0
    for op in ops()[first::every]:
        counts, failures = sweep(op)
        total += counts + Counter(ops=1)
        failed += bool(failures)
        for failure in dict.fromkeys(failures):
            print(f"{op.name} {op.variant_test_name}: {failure}", flush=True)
    print(
        f"torch {torch.__version__}, {DEVICE}: "
        + ", ".join(f"{n} {what}" for what, n in total.items())
    )
    print(f"{total['ops'] - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
