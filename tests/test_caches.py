"""A layer keeps what it computed from its weights. Only a true cache may be dropped."""

from textwrap import indent

import pytest

from programs import parse, run
from test_step_fixes import SETUP
from trainings import apply, train

TABLE = "self.table(torch.arange({})).tanh()"
FRESH = TABLE.format(4)
KEPT = "if self.kept is None:\n    self.kept = {}\nplaces = {}"


def cached(forward, methods="", loss="net(batch).square().sum()"):
    return parse(f"""{SETUP}
import functools
class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.table, self.kept, self.by_length = nn.Embedding(4, 2), None, {{}}
{indent(methods, "    ")}
    def forward(self, batch):
{indent(forward, "        ")}
        return super().forward(batch + places)
net = Net()
opt = sgd(net)
for batch in torch.randn(3, 4, 2):
    opt.zero_grad()
    {loss}.backward()
    opt.step()""")


@pytest.mark.parametrize(
    "layer",
    [
        ("places = self.places", f"@functools.cached_property\ndef places(self): return {FRESH}"),
        ("places = self.places()", f"@functools.cache\ndef places(self): return {FRESH}"),
        (
            "places = self.places(len(batch))",
            f"@functools.lru_cache(8)\ndef places(self, n): return {TABLE.format('n')}",
        ),
        (KEPT.format(TABLE.format("len(batch)"), "self.kept"),),
        (
            "n = len(batch)\nif n not in self.by_length:\n"
            f"    self.by_length[n] = {TABLE.format('n')}\nplaces = self.by_length[n]",
        ),
    ],
)
def test_the_first_fix_trains_as_a_layer_with_no_cache_does(layer):
    program = cached(*layer)
    outcome = run(program)
    assert "cach" in outcome.alarms[0]["fixes"][0]["title"]
    assert train(apply(program, outcome)).is_like(train(cached(f"places = {FRESH}")))


@pytest.mark.parametrize(
    "layer",
    [
        (KEPT.format(f"{FRESH} * batch", "self.kept"),),
        (KEPT.format(f"{FRESH} * torch.randn(4, 2)", "self.kept"),),
        (
            KEPT.format(FRESH, FRESH),
            "",
            f"(net(batch).sum() + F.mse_loss({FRESH.replace('self', 'net')}, net.kept))",
        ),
        (
            KEPT.format("self.weight.tanh()", FRESH),
            "",
            "(net(batch).sum() + (net.weight.tanh() - net.kept).square().sum())",
        ),
        (
            f"places = {FRESH}\nself.drift = F.mse_loss(places, self.first)",
            f"@functools.cached_property\ndef first(self): return {FRESH}",
            "(net(batch).sum() + net.drift)",
        ),
        (
            "self.places.cache_info()\nplaces = self.places()",
            f"@functools.cache\ndef places(self): return {FRESH}",
        ),
    ],
    ids=[
        "from the first batch",
        "random",
        "a reference",
        "an anchor",
        "a cached reference",
        "a cache that is asked about",
    ],
)
def test_what_is_meant_to_stay_is_not_dropped(layer):
    fixes = run(cached(*layer)).alarms[0]["fixes"]
    assert fixes
    assert not any("cach" in fix["title"] for fix in fixes)
