"""Writes to a DTensor's memory by each way into it, on one rank and so on every release."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradwatch
from processes import gloo_on_loopback

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")

WRITES = {
    "data": lambda y: y.data.mul_(2),
    "a view of data": lambda y: y.data.view(-1).mul_(2),
    "the local part": lambda y: y.to_local().mul_(2),
    "a row of the local part": lambda y: y.to_local()[1].zero_(),
    "no change": lambda y: y.data.clamp_(0, 1),
    "no change to the local part": lambda y: y.to_local().clamp_(0, 1),
}
MAKERS = {
    "a result": lambda x, mesh: DTensor.from_local(x, mesh, [Shard(0)]).sigmoid(),
    "wrapped": lambda x, mesh: DTensor.from_local(x.sigmoid() * 1, mesh, [Shard(0)]),
}


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in gloo_on_loopback().items():
            patch.setenv(name, value)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def gradient(mesh, make, write):
    x = torch.ones(4, 4, requires_grad=True)
    y = make(x, mesh)
    loss = y.sin().to_local().sum()
    with torch.no_grad():
        write(y)
    loss.backward()
    return x.grad


@pytest.mark.parametrize("is_late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_an_alarm_just_where_it_changes_the_gradient(
    mesh, name, maker, is_late, request
):
    make, write = MAKERS[maker], WRITES[name]
    if is_late:
        request.getfixturevalue("lazily")
    with gradwatch.watch() as watcher:
        watched = gradient(mesh, make, write)
    assert torch.equal(watched, gradient(mesh, make, write))
    is_harmed = not torch.equal(watched, gradient(mesh, make, lambda _: None))
    assert is_harmed != name.startswith("no change")

    findings = watcher.report.to_dict()["findings"]
    told = {(one["kind"], one["writes"][0]["site"]["line"]) for one in findings}
    assert told == ({("silent", write.__code__.co_firstlineno)} if is_harmed else set())
