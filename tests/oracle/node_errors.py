"""How wrong each node's gradient is in a plain run, found with no help from gradwatch."""

from contextlib import contextmanager
from unittest import mock

import torch

from oracle.copied_saves import execute


class NodeErrors:
    """Runs a program as PyTorch would, and each node once more on copies of what it saved."""

    def __init__(self, source):
        self.errors = []
        self._gives_copies = False
        execute(source, self._running())

    @contextmanager
    def _running(self):
        engine = torch.autograd._engine_run_backward

        def run_backward(outputs, *args, **kwargs):
            handles = [self._hook(node) for node in _under(outputs)]
            try:
                return engine(outputs, *args, **kwargs)
            finally:
                for handle in handles:
                    handle.remove()

        with (
            torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack),
            mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
        ):
            yield

    def _pack(self, tensor):
        kept = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        return kept, tensor.detach().clone(), tensor._version

    def _unpack(self, packed):
        kept, copy, version = packed
        if kept._version != version:
            raise RuntimeError("a stale tensor")
        return copy if self._gives_copies else kept

    def _hook(self, node):
        def compare(grads):
            got, right = (self._passed_on(node, grads, copies) for copies in (False, True))
            wrong = [pair for pair in zip(got, right, strict=True) if not torch.equal(*pair)]
            if wrong:
                self.errors.append(max(float((a - b).norm() / b.norm()) for a, b in wrong))

        return node.register_prehook(compare)

    def _passed_on(self, node, grads, copies):
        self._gives_copies = copies
        results = node(*grads)
        self._gives_copies = False
        results = results if isinstance(results, tuple) else (results,)
        return [
            result.sum_to_size(source._input_metadata[at].shape).double()
            for result, (source, at) in zip(results, node.next_functions, strict=True)
            if result is not None and source
        ]


def _under(outputs):
    found = [output.grad_fn for output in outputs]
    for node in found:
        found += {source for source, _ in node.next_functions if source and source not in found}
    return [node for node in found if not hasattr(node, "variable")]
