"""A saved tensor whose storage is shrunk after the forward pass, and filled again for backward."""

import pytest
import torch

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

    assert check(program(2)).get("gradient_error") is None
    assert check(program(2), "--deep")["gradient_error"] == pytest.approx(1)
    right, rescued = gradients(run(program(1))), gradients(run(program(2), "--keep-going"))
    torch.testing.assert_close(rescued, right)
