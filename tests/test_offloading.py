"""A saved tensor whose storage is shrunk after the forward pass, and filled again for backward."""

import pytest
import torch

from processes import run_python
from programs import check, gradients, parse, run

PROGRAM = """
# expect: {expect}
def offload(tensor, until, factor):
    host, size = tensor.detach() * factor, tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    @until.register_hook
    def fetch(grad):
        tensor.untyped_storage().resize_(size)
        tensor.untyped_storage().fill_(127)  # whatever the allocator left there
        tensor.data[:2] = host[:2]
        tensor.data[2:] = host[2:]
first, second = nn.Linear(3, 4), nn.Linear(4, 3)
for step in range({steps}):
    hidden = first(torch.randn(5, 3)).tanh()
    out = second(hidden)
    offload({tensor}, out, {factor})
    out.square().sum().backward()
"""


@pytest.mark.parametrize("options", ["", "--keep-going", "--deep"])
@pytest.mark.parametrize("tensor", ["hidden", "second.weight"])
def test_the_same_values_put_back_are_no_change(tensor, options):
    check(PROGRAM.format(expect="clean", steps=30, tensor=tensor, factor=1), options)


@pytest.mark.parametrize("tensor", ["hidden", "second.weight"])
def test_other_values_put_back_are_measured_against_those_that_were_saved(tensor):
    def program(factor):
        return parse(PROGRAM.format(expect="silent", steps=1, tensor=tensor, factor=factor))

    finding = check(program(2))
    assert (finding["cause"], finding.get("gradient_error")) == ("storage_refilled", None)
    assert check(program(2), "--deep")["gradient_error"] > 0.99
    right, rescued = gradients(run(program(1))), gradients(run(program(2), "--keep-going"))
    torch.testing.assert_close(rescued, right)


@pytest.mark.parametrize(("factor", "expect"), [(1, "clean"), (2, "silent")])
def test_a_refill_through_the_storage_itself_is_checked(factor, expect):
    check(f"""
        # expect: {expect}
        x = torch.randn(4, requires_grad=True)
        y = x.exp()
        loss, host = y.sum(), (y.detach() * {factor}).untyped_storage()
        y.untyped_storage().resize_(np.int64(0))
        y.untyped_storage().resize_(16)
        y.untyped_storage().copy_(host)
        loss.backward()
        """)


def test_an_emptied_tensor_is_never_read(tmp_path):
    source = """if True:
        import gradwatch, torch
        from torch.utils.checkpoint import checkpoint
        used, idle = torch.nn.Linear(300, 300), torch.nn.Linear(300, 300)
        optimizer = torch.optim.SGD([used.bias, idle.weight, used.weight])
        idle.weight.untyped_storage().resize_(0)
        def block(x):
            return used(x)[:len(idle.weight.data)]
        with gradwatch.watch(deep=True, nan=True) as watcher:
            checkpoint(block, torch.randn(2, 300), use_reentrant=False).sum().backward()
            optimizer.step()
            idle.weight.data.resize_(300 * 300)
            used.weight.untyped_storage().resize_(0)
        print(watcher.report.to_dict()["status"])
    """
    result = run_python("-c", source, cwd=tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["clean"])
