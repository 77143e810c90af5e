"""Watch every differentiable op of PyTorch's OpInfo database. `make opinfo` runs all of it.

For each sample: watching must change no result or gradient. Then each input and result is written
to in turn, and gradwatch must name that write exactly when PyTorch raises.
"""

import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map

import gradwatch

SAMPLES_PER_OP = 3
UNINITIALISED = ("empty", "new_empty")


def ops():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copied(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def spoil(tensor):
    tensor.detach().zero_()


def run(op, sample, context, victim=None):
    """Returns the values that came out, how many tensors there are to write to, and the error."""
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
    values = repr([tensor.to_dense().clone().tolist() for tensor in results + grads])
    return values, len(tensors(arguments) + results) if grads else 0, error


def sweep(op):
    """A count of checks, and a description of each failure."""
    counts, failures = Counter(), []
    for sample in islice(
        op.sample_inputs("cpu", torch.float32, op.supports_autograd), SAMPLES_PER_OP
    ):
        plain, watcher = run(op, sample, nullcontext()), gradwatch.watch()
        watched = run(op, sample, watcher)
        counts["samples"] += 1
        if op.name.startswith(UNINITIALISED) or plain != run(op, sample, nullcontext()):
            counts["samples that differ between plain runs"] += 1
        elif watched != plain or watcher.alarmed:
            failures.append("watching changed the outcome, or raised an alarm")
        for victim in range(plain[1]):
            error, watcher = run(op, sample, nullcontext(), victim)[2], gradwatch.watch()
            raised = "modified by an inplace operation" in (error or "")
            counts["writes"] += 1
            counts["writes that PyTorch refuses"] += raised
            if run(op, sample, watcher, victim)[2] != error:
                failures.append(f"watching changed the error of write {victim}")
            elif raised and not names_the_write(watcher.report):
                failures.append(f"write {victim} was not named")
            elif not raised and watcher.alarmed:
                counts["silent alarms"] += 1
                failures.append(f"write {victim}: {watcher.report.headline}")
    return counts, failures


def names_the_write(report):
    finding = report.alarms[0] if report.alarms else None
    site = finding and finding.kind == "error" and finding["writes"][0]["site"]
    return bool(site) and site.get("function") == "spoil" and finding["node"]["id"] is not None


def main(every=1):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    total, failed = Counter(), 0
    for op in ops()[::every]:
        counts, failures = sweep(op)
        total += counts + Counter(ops=1)
        failed += bool(failures)
        for failure in dict.fromkeys(failures):
            print(f"{op.name} {op.variant_test_name}: {failure}", flush=True)
    print(f"torch {torch.__version__}: " + ", ".join(f"{n} {what}" for what, n in total.items()))
    print(f"{total['ops'] - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
