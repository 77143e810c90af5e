"""Code that backward runs again, and gradients that two branches share."""

import textwrap
from itertools import permutations, product

import pytest
import torch

from gradwatch import StaleWriteError
from gradwatch.record.torch.entrances import NATIVE_APPLY
from gradwatch.record.torch.tensors import COUNTS_HOLDERS
from programs import check, edited, gradients, parse, run

SETUP = """\
from torch.utils.checkpoint import checkpoint
class Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)
    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.function(x)
        y.backward(grad)
        return None, x.grad
x = torch.randn(4, 3, requires_grad=True)
"""
WAYS = {
    "plain": "def again(function, x): return function(x)",
    "checkpoint": "def again(function, x): return checkpoint(function, x, use_reentrant=False)",
    "reentrant": "def again(function, x): return checkpoint(function, x, use_reentrant=True)",
    "function": "again = Again.apply",
}
ALL = ("checkpoint", "reentrant", "function")
CHECKPOINTS = ALL[:2]
OTHER_INPUTS, OTHER_VALUES = "recomputed_with_other_inputs", "recomputed_other_values"


def program(source, way="plain", expect=None):
    made = parse(f"{SETUP}{WAYS[way]}\n{textwrap.dedent(source).strip()}")
    made.expect = expect
    return made


def agree(one, other):
    return one.keys() == other.keys() and all(
        torch.allclose(one[name], other[name], atol=1e-5) for name in one
    )


def is_right(source, way):
    """PyTorch with no recomputation is the oracle."""
    return agree(*(gradients(run(program(source, one), watched=False)) for one in (way, "plain")))


def assert_first_fix_trains_as_without(source, way, cause):
    outcome = run(broken := program(source, way))
    finding = outcome.findings[0]
    assert finding["cause"] == cause
    mended = run(edited(broken, finding["fixes"][0]["edits"], outcome.reports[-1]))
    assert (mended.error, mended.findings) == (None, [])
    assert agree(gradients(mended), gradients(run(program(source), watched=False)))
    return finding


# Each has its cause, the ways in which it goes wrong, a part of its headline, and its source.
WRONG = {
    "adapter": (
        OTHER_INPUTS,
        ALL,
        "with `net.heads.b.weight`, where the forward pass had used `net.heads.a.weight`",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleDict({name: nn.Linear(3, 3) for name in "ab"})
            def forward(self, x):
                return self.heads[self.active](x).tanh()  # @write
        net = Net()
        net.active = "a"
        y = again(net, x)
        net.active = "b"
        y.sum().backward()  # @backward
    """,
    ),
    "loop over layers": (
        OTHER_INPUTS,
        CHECKPOINTS,
        "`layers.1.weight`",
        """
        layers, h = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), x
        for layer in layers:
            h = again(lambda h: layer(h).sin(), h)  # @write
        h.sum().backward()
    """,
    ),
    "loop over the rows of one tensor": (
        OTHER_INPUTS,
        ALL,
        "another part of `masks`",
        """
        masks, h = torch.rand(3, 3), x
        for i in range(3):
            h = again(lambda h: h * masks[i], h)  # @write
        h.sum().backward()
    """,
    ),
    "loop over numbers": (
        OTHER_INPUTS,
        CHECKPOINTS,
        "with `3.0`, where the forward pass had passed `2.0`",
        """
        h = x
        for scale in (2.0, 3.0):
            h = again(lambda h: (h * scale).sin(), h)  # @write
        h.sum().backward()
    """,
    ),
    "loop over slices of the argument": (
        OTHER_INPUTS,
        CHECKPOINTS,
        "with `[:, 1:3]`, where the forward pass had passed `[:, 0:2]`",
        """
        loss = 0
        for i in range(2):
            loss = loss + again(lambda h: h[:, i : i + 2].sin(), x).sum()  # @write
        loss.backward()
    """,
    ),
    "loop over paddings": (
        OTHER_INPUTS,
        CHECKPOINTS,
        "(0, 1)`, where the forward pass had passed",
        """
        h = x
        for sides in ((1, 0), (0, 1)):
            h = again(lambda h: F.pad(h, sides).sin(), h)  # @write
        (h * torch.arange(5)).sum().backward()
    """,
    ),
    "loop over the slopes of the last call": (
        OTHER_INPUTS,
        ["reentrant"],
        "0.5`, where the forward pass had passed",
        """
        h = x
        for slope in (0.1, 0.5):
            h = again(lambda h: F.leaky_relu(h, slope), h)  # @write
        h.sum().backward()
    """,
    ),
    "loop over activations": (
        OTHER_INPUTS,
        ["checkpoint"],
        "ran `act(h)`",
        """
        h = x
        for act in (torch.tanh, torch.sigmoid):
            h = again(lambda h: act(h), h)  # @write
        h.sum().backward()
    """,
    ),
    "average that the function updates and then uses": (
        None,
        ALL,
        "changed `mean`",
        """
        mean = torch.zeros(3)
        def block(h):
            mean.lerp_(h.detach().mean(0), 0.5)  # @write
            return (h - mean).sin()
        again(block, x).sum().backward()
    """,
    ),
    "state of a call whose last result is unused": (
        None,
        CHECKPOINTS,
        "changed `state`",
        """
        lstm, state = nn.LSTM(3, 3), torch.rand(1, 3)
        y = again(lambda h: lstm(h, (state, state))[0], x)
        state.mul_(3)  # @write
        y.sum().backward()
    """,
    ),
    "tensor that an unused branch reads first": (
        None,
        ALL,
        "changed `shift`",
        """
        shift, logged = torch.rand(3), []
        def block(h):
            logged.append(h + shift)
            return (h + shift).sin()
        y = again(block, x)
        shift.mul_(3)  # @write
        y.sum().backward()
    """,
    ),
    "weight of a layer whose result is detached": (
        None,
        CHECKPOINTS,
        "changed `net.bias`",
        """
        net = nn.Linear(3, 3)
        y = again(lambda h: h * net(h).detach(), x)
        net.bias.data.add_(1)  # @write
        y.sum().backward()
    """,
    ),
    "first column written after the first row was read": (
        None,
        CHECKPOINTS,
        "changed `table`",
        """
        table = torch.rand(3, 3)
        y = again(lambda h: (h + table[0] + table[:, 0]).sin(), x)
        table[1].mul_(3)  # @write
        y.sum().backward()
    """,
    ),
    "weight rebound that is read in slices": (
        None,
        CHECKPOINTS,
        "changed `weight`",
        """
        weight = nn.Parameter(torch.rand(2, 3))
        y = again(lambda h: (h + weight[1]).sin(), x)
        weight.data = weight.data * 3  # @write
        y.sum().backward()
    """,
    ),
    "row that is assigned to a slice": (
        None,
        CHECKPOINTS,
        "changed `table`",
        """
        table = torch.rand(2, 3)
        def block(h):
            out = h.clone()
            out[0] = table[0]
            return out.softmax(0)
        y = again(block, x)
        table.mul_(3)  # @write
        (y * y).sum().backward()
    """,
    ),
    "factor of a write to a slice": (
        None,
        CHECKPOINTS,
        "changed `factor`",
        """
        factor = torch.rand(3)
        def block(h):
            out = h.clone()
            out[:2] *= factor + 1
            return out
        y = again(block, x)
        factor.data.mul_(3)  # @write
        y.sum().backward()
    """,
    ),
    "second of two rows written": (
        None,
        CHECKPOINTS,
        "changed",
        """
        table = torch.rand(2, 3)
        first, second = table
        y = again(lambda h: (h + first + second).sin(), x)
        second.mul_(3)  # @write
        y.sum().backward()
    """,
    ),
    "mask that is replaced and freed": (
        OTHER_INPUTS,
        ALL,
        "`mask`",
        """
        def block(h):
            return (h + mask).softmax(-1)  # @write
        loss = 0
        for _ in range(3):
            mask = torch.randn(3)
            loss = loss + again(block, x).square().sum()
        loss.backward()
    """,
    ),
    "state that the function replaces": (
        OTHER_INPUTS,
        CHECKPOINTS,
        "ran `h + cell.state` again",
        """
        class Cell(nn.Module):
            def forward(self, h):
                y = (h + cell.state).tanh()  # @write
                self.state = y.detach() * 1
                return y
        cell = Cell()
        cell.state = torch.ones(3)
        again(cell, x).sum().backward()
    """,
    ),
    "eval before backward": (
        OTHER_INPUTS,
        ["reentrant"],
        "`training=False`",
        """
        net = nn.Sequential(nn.Dropout(), nn.Linear(3, 3))
        y = again(net, x)
        net.eval()
        y.sum().backward()
    """,
    ),
    **{
        f"adapter turned {now}": (
            OTHER_INPUTS,
            ["reentrant"],
            words,
            f"""
        base, extra, state = nn.Linear(3, 3), nn.Linear(3, 3), "{then}"
        def block(h):
            return base(h) + extra(h) if state == "on" else base(h)  # @write
        y = again(block, x)
        state = "{now}"
        y.sum().backward()
        """,
        )
        for then, now, words in [
            ("on", "off", "left out `extra(h)`"),
            ("off", "on", "ran `extra(h)`"),
        ]
    },
    "buffer written": (
        None,
        ALL,
        "`net.gain.mul_(3)` changed `net.gain`",
        """
        class Net(nn.Module):
            def forward(self, h):
                return (h * self.gain).sin()  # @saved
        net = Net()
        net.register_buffer("gain", torch.ones(3))
        net.gain = net.gain + 1
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            y = again(net, x)
        net.gain.mul_(3)  # @write
        y.sum().backward()  # @backward
    """,
    ),
    "weights stepped": (
        None,
        ALL,
        "`opt.step()` changed `net.weight`",
        """
        net = nn.Linear(3, 3)
        opt = torch.optim.SGD(net.parameters(), lr=1)
        again(net, x).sum().backward()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            y = again(net, x)
        opt.step()  # @write
        y.sum().backward()  # @backward
    """,
    ),
    "result overwritten inside": (
        "hooks_skip_check",
        ["checkpoint"],
        "`y`",
        """
        def block(h):
            y = h.exp()  # @saved
            y[0] += 1  # @write
            return y.sin()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            z = again(block, x)
        z.sum().backward()
    """,
    ),
}


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize(("name", "way"), [(name, way) for name in WRONG for way in WRONG[name][1]])
def test_a_recomputation_that_differs_is_found(name, way):
    cause, _, words, source = WRONG[name]
    finding = check(program(source, way, "silent"), plain_too=False)
    written = "backward_runs_again" if way == "function" else "checkpoint_recomputed"
    assert finding["cause"] == (cause or written)
    assert words in finding["headline"]
    assert not is_right(source, way)


OBSERVED = """
observer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize(averaging_constant=0.5)
net = nn.Sequential(nn.Linear(3, 3), observer, {})
net(x)
observer.{}()
again(net, 5 * x).square().sum().backward()
"""


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("way", CHECKPOINTS)
@pytest.mark.parametrize("after", ["nn.Linear(3, 1)", ""])
@pytest.mark.parametrize("switch", ["enable_observer", "disable_observer", "disable_fake_quant"])
def test_one_kernel_that_moves_a_range_and_uses_it_is_followed(way, after, switch):
    source = OBSERVED.format(after, switch)
    alarms = run(program(source, way)).alarms
    assert is_right(source, way) == (not alarms) == switch.startswith("disable")
    assert all("out of the checkpoint" in one["fixes"][0]["title"] for one in alarms)


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_range_that_its_first_use_resizes_is_the_same_tensor(way):
    source = """
from torch.ao import quantization
observer = quantization.FusedMovingAvgObsFakeQuantize(
    quantization.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine
)
net = nn.Sequential(nn.Linear(3, 3), observer, nn.Linear(3, 1))
again(net, x).square().sum().backward()
"""
    assert is_right(source, way)
    assert not run(program(source, way)).alarms


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_queue_that_grows_before_backward_is_another_tensor(way):
    source = """
net = nn.Linear(3, 3)
net.register_buffer("queue", torch.rand(2, 3))
y = again(lambda h: (net(h) @ net.queue.t()).logsumexp(-1), x)
net.queue.resize_(4, 3)[2:] = 5
y.sum().backward()
"""
    assert run(program(source, way)).alarms


GROWING = """
net, features = nn.Linear(3, 3), [x]
h = x
for _ in range({turns}):
    h = again(lambda h, given={given}: net(h + {joined}).tanh(), h)
    features.append(h.detach())
h.sum().backward()
"""


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("way", CHECKPOINTS)
@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("joined", ["torch.stack(given).mean(0)", "sum(given)"])
@pytest.mark.parametrize("given", ["features", "[*features]"])
def test_a_list_that_grows_before_backward_is_an_alarm(way, turns, joined, given):
    source = GROWING.format(turns=turns, given=given, joined=joined)
    alarms = run(program(source, way)).alarms
    assert is_right(source, way) == (not alarms) == (given != "features")
    assert all("number of tensors" in one["headline"] for one in alarms)
    assert not alarms or isinstance(
        run(program(source, way), "--keep-going").error, StaleWriteError
    )


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_history_that_only_serves_a_statistic_is_quiet(way):
    source = """
history = []
def block(h):
    history.append(h.norm())
    torch.stack(history).square().mean().item()
    return h.sin()
again(block, again(block, x)).sum().backward()
"""
    assert is_right(source, way) and not run(program(source, way)).findings


def test_a_list_that_grows_is_named_when_the_checkpoint_raises():
    source = GROWING.format(turns=2, given="features", joined="torch.cat(given).sin().sum(0)")
    outcome = run(program(source, "checkpoint"))
    assert outcome.alarms[0]["cause"] == "checkpoint_error"
    assert "one by one" in outcome.alarms[0]["fixes"][0]["title"]


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_an_update_on_a_later_line_of_the_function_is_moved_out_of_it(way):
    source = """
bias = torch.zeros(3)
def route(h):
    scores = (h + bias).exp()
    bias.add_(0.5)
    return scores.sin()
again(route, x).sum().backward()
"""
    assert "out of the checkpoint" in run(program(source, way)).alarms[0]["fixes"][0]["title"]


RANDOM = {
    "own generator": """
        dice = torch.Generator().manual_seed(1)
        def block(h):
            return (h * torch.rand(3, generator=dice)).sin()  # @write
        again(block, x).sum().backward()
    """,
    "path dropped with an own generator": """
        dice = torch.Generator().manual_seed(1)
        def block(h):
            keep = h.new_empty(4, 3).bernoulli_(0.5, generator=dice)  # @write
            return h * keep
        again(block, x).sum().backward()
    """,
}


@pytest.mark.parametrize("way", ALL)
@pytest.mark.parametrize("name", RANDOM)
def test_deep_finds_other_values(name, way):
    assert check(program(RANDOM[name], way, "silent"), "--deep")["cause"] == OTHER_VALUES
    assert not is_right(RANDOM[name], way)


@pytest.mark.parametrize(
    "call",
    [
        "Again.apply(net, x)",
        *(
            f"checkpoint(net, x, use_reentrant={r}, preserve_rng_state=False)"
            for r in (True, False)
        ),
    ],
)
def test_deep_finds_dropout_whose_random_state_is_not_restored(call):
    source = f"net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())\n{call}.sum().backward()"
    assert "`dropout`" in check(program(source, expect="silent"), "--deep")["headline"]


HOOKED = """
net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
def steer(module, inputs, output):
    return output * 2  # @write
{before}
y = again(net, x)
{after}
y.square().sum().backward()
"""


@pytest.mark.parametrize(("way", "layer"), [*product(CHECKPOINTS, (0, 1)), ("reentrant", 2)])
@pytest.mark.parametrize("is_removed", [True, False])
def test_deep_finds_a_call_without_weights_that_only_one_run_makes(way, layer, is_removed):
    hook = f"handle = net[{layer}].register_forward_hook(steer)"
    before, after = (hook, "handle.remove()") if is_removed else ("", hook)
    source = HOOKED.format(before=before, after=after)
    finding = check(program(source, way, "silent"), "--deep")
    assert ("left out" in finding["headline"]) == is_removed
    assert "hooks" in finding["fixes"][0]["title"]
    assert not is_right(source, way)


@pytest.mark.parametrize("rest", ["h = again(block, h)", "h = h * memory"])
@pytest.mark.parametrize("watched_late", [False, True])
def test_reentrant_checkpoints_that_share_a_graph_get_the_other_kind(rest, watched_late, request):
    if watched_late:
        request.getfixturevalue("lazily")
    source = f"""
        encoder, layer = nn.Linear(3, 3), nn.Linear(3, 3)
        memory, h = encoder(x).tanh(), x
        def block(h):
            return layer(h + memory)
        {rest}
        again(block, h).sum().backward()
    """
    finding = assert_first_fix_trains_as_without(source, "reentrant", "checkpoints_share_graph")
    assert "`memory`" in finding["headline"]
    built, freed, _ = (place["site"]["code"] for place in finding["places"])
    assert (built.startswith("memory"), "use_reentrant=True" in freed) == (True, True)


def test_a_custom_backwards_own_pass_is_not_kept_from_the_weights():
    source = """
        encoder, layer = nn.Linear(3, 3), nn.Linear(3, 3)
        memory, h = encoder(x).tanh(), x
        for _ in range(2):
            h = again(lambda h: layer(h * memory), h)
        h.sum().backward()
    """
    assert_first_fix_trains_as_without(source, "function", "backward_twice")


@pytest.mark.parametrize(
    "block",
    [
        "block = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 3))",
        "def block(h):\n    h[:, 0] = 0\n    return layer(h)",
        "def block(h):\n    h += layer(h.sin().detach())\n    return h * 2",
    ],
)
def test_a_write_to_a_reentrant_checkpoints_argument_stays_in_the_graph(block):
    source = f"layer = nn.Linear(3, 3)\n{block}\nagain(block, x * 2).sum().backward()"
    finding = assert_first_fix_trains_as_without(source, "reentrant", "checkpoint_input_written")
    assert finding["places"][0]["text"] == "and then given to the checkpoint"


def test_a_graph_that_an_earlier_step_freed_is_not_put_down_to_the_checkpoint():
    source = """
        memory = nn.Linear(3, 3)(x).tanh()
        for _ in range(2):
            again(lambda h: h * memory, x).sum().backward()
    """
    assert check(program(source, "reentrant", "related"))["cause"] == "backward_twice"


HEALTHY = {
    "a gradient that the function takes on its way": (
        CHECKPOINTS,
        """
        net = nn.Linear(3, 3)
        def block(h):
            with torch.enable_grad():
                place = h.detach().requires_grad_()
                force, = torch.autograd.grad(place.sin().sum(), place)
            return net(h * force)
        again(block, x).sum().backward()
    """,
    ),
    "a layer that runs under no_grad": (
        ALL[:2],
        """
        net, teacher = nn.Linear(3, 3), nn.Linear(3, 3)
        def block(h):
            with torch.no_grad():
                gate = teacher(h)
            return net(h) * gate
        again(block, x).sum().backward()
    """,
    ),
    "a changed tensor that only a logged value uses": (
        CHECKPOINTS[:1],
        """
        target, logged = torch.rand(3), []
        def block(h):
            logged.append((h * target).sum())
            return h.sin()
        y = again(block, x)
        target.mul_(2)
        y.sum().backward()
    """,
    ),
    "another way to the same values": (
        CHECKPOINTS[1:],
        """
        net = nn.Linear(3, 3)
        def gate(h):
            return h * h.sigmoid() if torch.is_grad_enabled() else F.silu(h)
        again(lambda h: gate(net(gate(h))), x).sum().backward()
    """,
    ),
    "scratch memory made by the first run": (
        CHECKPOINTS,
        """
        scratch = []
        def block(h):
            if not scratch:
                scratch.append(torch.zeros(4, 3))
            scratch[0][:] = 2
            return (h + scratch[0]).sin()
        again(block, x).sum().backward()
    """,
    ),
    "dropout, norms and writes": (
        CHECKPOINTS,
        """
        net = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None), nn.ReLU(True), nn.Dropout(),
            nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.LayerNorm(3),
        )
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            (again(net, x) * again(net, x * 2)).sum().backward()
            opt.step()
    """,
    ),
    "autocast and attention": (
        CHECKPOINTS,
        """
        net = nn.TransformerEncoderLayer(3, 1, 4, batch_first=True)
        for mode in (True, False):
            with torch.autocast("cpu"):
                y = again(net.train(mode), x[None])
            y.float().square().sum().backward()
    """,
    ),
    "recurrent layer": (
        ALL,
        """
        net = nn.LSTM(3, 3)
        again(lambda h: net(h)[0], x).sum().backward()
    """,
    ),
    "nested": (
        ALL,
        """
        one, two = nn.Linear(3, 3), nn.Linear(3, 3)
        def outer(h):
            h = checkpoint(lambda h: one(h).sin(), h.cos(), use_reentrant=False)
            return checkpoint(two, again(one, h.tanh()), use_reentrant=True).exp()
        again(outer, x).sum().backward()
    """,
    ),
    "cache filled by the first run": (
        ALL,
        """
        table, net, cache = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3), {}
        def block(h):
            if not cache:
                cache["rows"] = table(torch.ones(3)) * 2
            return (net(h) * cache["rows"] * 3).sin()
        y = again(block, x)
        y.sum().backward()
    """,
    ),
    "table that grows, with the same values": (
        ALL,
        """
        class Turn(nn.Module):
            table = torch.zeros(0)
            def forward(self, h):
                if len(h) > len(self.table):
                    self.table = torch.arange(len(h))[:, None].cos()
                return (h * self.table[: len(h)]).sin()
        net = Turn()
        net(x[:2])
        (again(net, x[:2]).sum() + again(net, x).sum()).backward()
    """,
    ),
    "equal mask made anew": (
        ALL,
        """
        loss = 0
        for _ in range(3):
            mask = torch.ones(4, 3).tril()
            loss = loss + again(lambda h: (h * mask).sin(), x).sum()
        loss.backward()
    """,
    ),
    "replaced term that no gradient depends on": (
        ALL,
        """
        h = x
        for shift in (torch.ones(3), torch.zeros(3)):
            h = again(lambda h: h.sin() + shift, h)
        h.sum().backward()
    """,
    ),
    "statistics kept on the side": (
        ALL,
        """
        seen, net = [torch.zeros(())], nn.Linear(3, 3)
        def block(h):
            y = net(h)
            seen.append(seen[-1] + y.detach().mean() / len(seen) + y.detach()[len(seen) % 4, 0])
            return y.sin()
        again(block, again(block, x)).sum().backward()
    """,
    ),
    "buffer whose next row each step fills": (
        ALL,
        """
        rows, h = torch.ones(4, 3), x
        for t in range(3):
            h = again(lambda h, t=t: (h + rows[t]).sin(), h)
            rows[t + 1] = h.detach().mean(0)
        h.sum().backward()
    """,
    ),
    "update that a second run leaves as it is": (
        CHECKPOINTS,
        """
        shift, mask = torch.rand(3), torch.tensor([1, 0, 1])
        def block(h):
            shift.mul_(mask)
            return (h + shift).sin()
        again(block, again(block, x)).sum().backward()
    """,
    ),
    **{
        f"scratch memory refilled by {refill}": (
            ALL,
            f"""
        scratch = torch.zeros(2, 3)
        def block(h):
            scratch.{refill}(h.detach().mean())
            return (h + scratch[0]).sin()
        again(block, again(block, x)).sum().backward()
        """,
        )
        for refill in ("data.copy_", "view(-1)[:3].fill_", "mul_(0).add_")
    },
    "same op by another line": (
        CHECKPOINTS,
        """
        runs = []
        def block(h):
            runs.append(None)
            if len(runs) == 1:
                return h.tanh()
            return torch.tanh(h)
        again(block, x).sum().backward()
    """,
    ),
    "blank that is filled": (
        ALL,
        """
        def block(h):
            y = torch.empty(4, 3)
            y[:2], y[2:] = h[2:], h[:2]
            return y.sin()
        again(block, x).sum().backward()
    """,
    ),
    "arguments offloaded, and two passes": (
        CHECKPOINTS,
        """
        net = nn.Linear(3, 3)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            y = again(lambda h: net(h) * h, x * 2)
        y.sum().backward(retain_graph=True)
        y.sum().backward()
    """,
    ),
    "gradient taken inside": (
        ["checkpoint"],
        """
        net = nn.Linear(3, 1)
        def block(h):
            return torch.autograd.grad(net(h).sin().sum(), h, create_graph=True)[0].square()
        again(block, x).sum().backward()
    """,
    ),
}


@pytest.mark.parametrize("options", ["", "--deep"])
@pytest.mark.parametrize(
    ("name", "way"), [(name, way) for name in HEALTHY for way in HEALTHY[name][0]]
)
@pytest.mark.usefixtures("lazily")
def test_a_faithful_recomputation_is_quiet(name, way, options):
    source = HEALTHY[name][1]
    (report,) = run(program(source, way), options).reports
    assert (report["status"], report["findings"]) == ("clean", []), report["headline"]
    assert options or is_right(source, way)


@pytest.mark.parametrize("leftover", ["1e10", "np.inf", "np.nan"])
def test_what_a_blank_held_before_it_was_filled_does_not_count(leftover):
    source = f"""
        import ctypes
        def block(h):
            y = torch.empty(4, 3)
            junk = [{leftover}] * 6 + [*np.random.randn(6) * 100]
            (ctypes.c_float * 12).from_address(y.data_ptr())[:] = junk
            y[:2], y[2:] = h[2:], h[:2]
            return y.sin()
        again(block, x).sum().backward()
    """
    assert run(program(source, "reentrant"), "--deep").findings == []


def test_a_backward_that_differentiates_a_stand_in_is_quiet():
    source = """
        exact, smooth = nn.Linear(3, 3), nn.Linear(3, 3)
        def block(h):
            if torch.is_grad_enabled():
                return smooth(h)
            return exact(h).round()
        again(block, x).sum().backward()
    """
    check(program(source, "function", "clean"), "--deep")


def test_a_large_tensor_that_is_gone_gets_a_notice_and_is_compared_from_then_on(lazily):
    source = """
        for step in range(2):
            mask = torch.rand(10_000, 4, 3)
            y = again(lambda h: h * mask, x)
            mask = torch.rand(10_000, 4, 3)
            y.sum().backward()
    """
    (report,) = run(program(source, "checkpoint")).reports
    assert [finding["count"] for finding in report["findings"]] == [1]
    assert any("could not be compared that once" in notice for notice in report["notices"])


ADJOINT = """
    from torchdiffeq import odeint_adjoint
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        def forward(self, t, y):
            return self.net(y) * self.gain * t
    field = Field()
    field.gain = torch.ones(3)
    y = odeint_adjoint(field, x, torch.tensor([0.0, 1.0]), rtol=1e-2, atol=1e-2)
    {}
    y.sum().backward()
"""


@pytest.mark.parametrize(
    ("change", "options", "causes"),
    [
        ("", "", []),
        ("", "--deep", []),
        ("field.gain *= 2", "", ["backward_runs_again"]),
        ("field.gain = field.gain * 2", "", [OTHER_INPUTS]),
    ],
)
def test_adjoint_solver(change, options, causes):
    pytest.importorskip("torchdiffeq")
    outcome = run(program(ADJOINT.format(change)), options)
    assert (outcome.error, [finding["cause"] for finding in outcome.findings]) == (None, causes)


UNSEEN_MAKERS = {
    "grad": "torch.autograd.grad(d.sum(), z, create_graph=True)[0]",
    "kept grad": "kept[:] = torch.autograd.grad(d.sum(), z, create_graph=True); j = kept[0]",
    "jacobian": "torch.autograd.functional.jacobian(lambda u: net(u).sum(0), z, True).sum(0)",
    "from_numpy": "torch.from_numpy(np.sin(z.detach().numpy()))",
    "constructor": "torch.Tensor(z.tolist())",
}


@pytest.mark.parametrize("maker", UNSEEN_MAKERS)
@pytest.mark.parametrize("change", ["", "gain = torch.from_numpy(np.zeros(3, 'f'))"])
def test_what_a_solvers_function_makes_unseen_is_not_from_outside(maker, change):
    pytest.importorskip("torchdiffeq")
    made = UNSEEN_MAKERS[maker]
    source = f"""
        from torchdiffeq import odeint_adjoint
        net, kept = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
        gain = torch.from_numpy(np.ones(3, "f"))
        @torch.enable_grad()
        def field(t, y):
            d = net(z := y.clone().requires_grad_())
            {made if "j = " in made else f"j = {made}"}
            return d * j.tanh() * gain
        times, weights = torch.tensor([0.0, 1.0]), net.parameters()
        y = odeint_adjoint(field, x, times, method="rk4", adjoint_params=weights)
        {change}
        y.sum().backward()
    """
    outcome = run(program(source))
    headlines = [finding["headline"] for finding in outcome.findings]
    assert outcome.error is None
    assert ["`gain`" in headline for headline in headlines] == [True] * bool(change)


REFUSED = {
    "another branch": (
        "ran `h.exp()` during backward",
        """
        def block(h):
            if warm:
                h = h.exp()  # @write
            return h.sin()[:2].cos()
        warm = False
        y = again(block, x)
        warm = True
    """,
    ),
    "a branch left out": (
        "left out `h.exp()`",
        """
        def block(h):
            if warm:
                h = h.exp()  # @write
            return h.sin()
        warm = True
        y = again(block, x)
        warm = False
    """,
    ),
    "eval": (
        "`training=False`",
        """
        net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        y = again(net, x)
        net.eval()
    """,
    ),
    **{
        f"another kernel, {first}": (
            "PyTorch computed it in another way",
            f"""
            from torch.nn.attention import SDPBackend, sdpa_kernel
            def block(h):
                q = h.sin()[None, None]
                with sdpa_kernel(kernel):
                    return F.scaled_dot_product_attention(q, q, q)  # @write
            kernel = SDPBackend.{first}
            y = again(block, x)
            kernel = SDPBackend.{second}
        """,
        )
        for first, second in permutations(["MATH", "FLASH_ATTENTION"])
    },
    "frozen": (
        "`net.weight` had been set to `requires_grad=False`",
        """
        net = nn.Linear(3, 3)
        y = again(net, x)
        net.requires_grad_(False)
    """,
    ),
    "a cache that no longer fits a mask": (
        "on another number of tensors",
        """
        cache, mask = [], torch.ones(4, 3)
        def block(h):
            cache.append(h * 2)
            keys = torch.cat(cache)  # @write
            return (keys + mask).sin()
        y = again(block, x)
    """,
    ),
}


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize("name", REFUSED)
def test_a_failed_recomputation_is_explained_by_the_first_call_that_differed(name):
    words, source = REFUSED[name]
    source = textwrap.dedent(source) + "y.sum().backward()  # @backward"
    finding = check(program(source, "checkpoint", "related"))
    assert finding["cause"] == "checkpoint_error"
    assert words in finding["headline"]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "h = checkpoint(lambda h: layer(h) * k, h, use_reentrant={})",
        "def block(*given):\n        return layer(*given) * k\n"
        "    h = checkpoint(block, h, use_reentrant={})",
    ],
)
def test_the_edit_binds_the_variables_of_the_loop(body, reentrant):
    source = "net, h = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), x\n"
    source += (
        f"for k, layer in enumerate(net, 1):\n    {body.format(reentrant)}\nh.sum().backward()"
    )
    broken = program(source)
    (report,) = run(broken).reports
    repaired = run(edited(broken, report["findings"][0]["fixes"][0]["edits"], report))
    assert repaired.findings == []
    found = gradients(repaired)
    plain = program("checkpoint = lambda f, h, **_: f(h)\n" + source)
    assert agree(found, gradients(run(plain, watched=False)))


HALVE = """
    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h / 2
        @staticmethod
        def backward(ctx, grad):
            grad.view(-1).div_(2)  # @write
            return grad
    def hooked(h):
        h = h * 1
        h.register_hook(lambda grad: grad.div_(2))
        return h
    def renewed(h):
        h.register_hook(torch.clone)
        return h
    a, b, halve = x.sin(), x.cos(), Halve.apply
    for _ in range(2):
        (({}) * torch.rand(4, 3)).sum().backward(retain_graph=True)
"""


@pytest.mark.usefixtures("lazily")
@pytest.mark.parametrize(
    "expression",
    [
        "a + halve(a)",
        "a - b + halve(b)",
        "a + halve(b.view(12)).view(4, 3)",
        "a + (halve(b) + 1)",
        "halve(b) + a.view(12).view(4, 3)",
        "a + hooked(b)",
        "halve(a)",
        "halve(a) + b * 2",
        "x + halve(b)",
        "a + halve(b) * 2",
        "a[0] + halve(b)",
        "a + renewed(halve(b))",
        "torch.cat([a[:2], halve(b[:2])])",
        "(lambda h: a + h + h)(halve(b))",
    ],
)
def test_a_write_into_an_incoming_gradient_is_an_alarm_just_where_it_does_harm(expression):
    source = HALVE.format(expression)
    right = source.replace("grad.div_(2)", "grad / 2").replace(
        "grad.view(-1).div_", "grad = grad.div"
    )
    expected = gradients(run(program(right), watched=False))
    outcome = run(program(source))
    is_wrong = not agree(gradients(outcome), expected)
    if is_wrong and not COUNTS_HOLDERS:
        assert "the write was not checked" in str(outcome.reports)
        return
    assert [finding["cause"] for finding in outcome.findings] == ["shared_gradient"] * is_wrong
    if is_wrong and "hooked" not in expression:
        (report,) = outcome.reports
        repaired = edited(program(source), outcome.findings[0]["fixes"][0]["edits"], report)
        assert agree(gradients(run(repaired, watched=False)), expected)


def test_a_write_among_pytorchs_own_modules_in_a_checkpoint_is_found():
    check("""
        # expect: silent
        net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Dropout(0.5, True), nn.Linear(4, 4))
        y = torch.utils.checkpoint.checkpoint(net, torch.randn(2, 4), use_reentrant=False)
        y.sum().backward()  # @backward
    """)


def test_a_recomputation_is_never_called_clean_for_an_apply_that_was_named_earlier():
    """From torch 2.16, such an `apply` passes no wrapper."""
    outcome = run(f"""# %% plain
{SETUP}
again = Again.apply
# %%
for layer in nn.Linear(3, 3), nn.Linear(3, 3):
    x = again(lambda h: layer(h).tanh(), x)
x.sum().backward()
""")
    (report,) = outcome.reports
    if NATIVE_APPLY:
        assert report["status"] == "incomplete"
        assert "given a name before" in report["notices"][0]
    else:
        assert [alarm["cause"] for alarm in outcome.alarms] == [OTHER_INPUTS]


@pytest.mark.parametrize("way", ALL)
def test_a_layer_that_is_gone_is_not_taken_for_the_next_one(way):
    source = """
        for layer in nn.Linear(3, 3), nn.Linear(3, 3):
            x = again(lambda h: layer(h).tanh(), x)
        x.sum().backward()
    """
    assert [alarm["cause"] for alarm in run(program(source, way)).alarms] == [OTHER_INPUTS]


def test_a_recomputation_that_could_not_be_compared_is_not_called_clean(lazily):
    source = """
        mask = torch.rand(10_000, 4, 3)
        y = again(lambda h: h * mask, x)
        mask = torch.rand(10_000, 4, 3)
        y.sum().backward()
    """
    (report,) = run(program(source, "checkpoint")).reports
    assert (report["status"], report["findings"]) == ("incomplete", [])
    assert "No problems" not in report["headline"]


SCALED = """
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer, given):
            ctx.layer = layer
            {forward}
        @staticmethod
        def backward(ctx, grad):
            return {backward}, None, None
    layer = nn.LayerNorm(3).requires_grad_(False)
    for step in range({steps}):
        x.grad, weight = None, layer.weight.clone()
        y = Scale.apply(x, layer, {given})
        if step == {steps} - 1:
            {write}  # @write
        y.sum().backward()  # @backward
"""


def scaled(steps, expect, **parts):
    usual = {
        "forward": "return x * layer.weight",
        "backward": "grad * ctx.layer.weight",
        "write": "layer.weight.add_(1)",
        "given": "None",
    }
    return program(SCALED.format(steps=steps, **usual | parts), expect=expect)


@pytest.mark.parametrize("steps", [1, 100])
def test_a_backward_that_reads_a_changed_weight_from_its_module(steps):
    made = scaled(steps, "silent")
    plain = run(made, watched=False).namespace
    assert not torch.equal(plain["x"].grad[0], plain["weight"])
    assert check(made)["cause"] == "backward_runs_again"


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize(
    "parts",
    [
        {"backward": "grad"},
        {"backward": "grad if ctx.layer.weight.sum() > 0 else None"},
        {"backward": "grad * ctx.layer.bias", "write": "layer.bias.add_(1)"},
        {"write": "layer.weight.add_(0)"},
        {"forward": "return x * layer.weight.copy_(layer.weight * 0.99)", "write": "pass"},
    ],
    ids=["not read", "only looked at", "meant for backward", "same values", "updated before use"],
)
def test_a_modules_state_that_does_no_harm_to_a_backward(parts, steps):
    check(scaled(steps, "clean", **parts))


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"forward": "return x * given", "given": "layer.weight"}, "backward_runs_again"),
        (
            {"forward": "ctx.w = layer.weight; return x * ctx.w", "backward": "grad * ctx.w"},
            "kept_on_ctx",
        ),
    ],
    ids=["an argument too", "on ctx too"],
)
def test_a_weight_that_a_backward_reads_and_that_was_also_handed_over(parts, cause, steps):
    assert check(scaled(steps, "silent", **parts))["cause"] == cause


WEIGHTS_AS_ARGUMENTS = """
    class Block(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x, *weights):
            ctx.function = function
            ctx.save_for_backward(x)
            return function(x)
        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                ctx.function(x).backward(grad)
            return None, x.grad, *[None] * 4
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    for step in range({steps}):
        active = 0
        y = Block.apply(lambda h: layers[active](h).tanh(), x, *layers.parameters())
        if step == {steps} - 1:
            {change}
        y.sum().backward()
"""


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize(
    ("change", "causes"),
    [
        ("nn.init.ones_(layers[0].weight)", ["backward_runs_again"]),
        ("nn.init.ones_(layers[1].weight)", []),
        ("active = 1", [OTHER_INPUTS]),
    ],
)
def test_weights_that_a_function_is_given_only_for_their_gradients(change, causes, steps):
    outcome = run(program(WEIGHTS_AS_ARGUMENTS.format(change=change, steps=steps)))
    assert (outcome.error, [finding["cause"] for finding in outcome.findings]) == (None, causes)


def test_an_argument_that_is_kept_in_an_object_on_ctx():
    source = """
        from types import SimpleNamespace
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                state = SimpleNamespace(h=h)
                ctx.state = state
                return h * h
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.state.h
        h = x * 2
        y = Square.apply(h)  # @saved
        h += 1  # @write
        y.sum().backward()  # @backward
    """
    made = program(source, expect="silent")
    assert check(made)["cause"] == "kept_on_ctx"
    outcome = run(made)
    repaired = run(edited(made, outcome.alarms[0]["fixes"][0]["edits"], outcome.reports[0]))
    assert not (repaired.error or repaired.alarms)
    torch.testing.assert_close(repaired.namespace["x"].grad, 8 * repaired.namespace["x"].detach())


@pytest.mark.skipif(not COUNTS_HOLDERS, reason="this PyTorch can only give a notice")
@pytest.mark.parametrize("join, expect", [("+", "silent"), ("*", "clean")])
@pytest.mark.parametrize(
    ("layer", "hook", "way"),
    [
        ("Linear", "pre_hook", ""),
        ("Linear", "pre_hook", ".data"),
        ("Linear", "pre_hook", ".detach()"),
        ("Identity", "hook", ""),
    ],
)
def test_a_modules_hook_that_writes_to_its_gradient(join, expect, layer, hook, way):
    source = f"""
        net, other = nn.{layer}(3, 3), nn.Linear(3, 3)
        def halve(module, gradients, *_):
            gradients[0]{way}.mul_(0.5)  # @write
        net.register_full_backward_{hook}(halve)
        side = other(x)
        (net(x) {join} side).square().sum().backward()  # @backward
    """
    finding = check(program(source, expect=expect))
    assert expect == "clean" or finding["cause"] == "shared_gradient"


@pytest.mark.usefixtures("lazily")
def test_a_checkpoints_argument_is_named_though_its_first_use_is_left_out():
    source = """
        h = x * 2
        _, y = again(lambda h: (h + 1, h.sin()), h)
        h.mul_(3)  # @write
        y.sum().backward()  # @backward
    """
    assert "`h`" in check(program(source, "checkpoint", "error"))["headline"]


@pytest.mark.parametrize("way", CHECKPOINTS)
@pytest.mark.parametrize("write", ["scale.data.mul_(3)", "scale.data = scale.data * 3"])
def test_a_tensor_that_is_both_saved_and_read_again_is_one_finding(way, write):
    source = f"""
        scale = torch.rand(3)
        def block(h):
            h = h + scale
            return (h * scale).sin()
        y = again(block, x)
        {write}
        y.sum().backward()
    """
    (finding,) = run(program(source, way)).findings
    assert finding["writes"][0]["site"]["code"] == write


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_keep_going_stops_at_a_recomputed_write_to_a_slice(way):
    source = WRONG["factor of a write to a slice"][-1]
    outcome = run(program(source, way), "--keep-going")
    assert isinstance(outcome.error, StaleWriteError)
    (notice,) = outcome.reports[-1]["notices"]
    assert "could not give backward the right values" in notice


def test_a_hook_on_a_functions_result_is_not_taken_for_its_backward():
    source = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.h = h
                return h * h
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.h
        h = x * 2
        y = Square.apply(h)  # @saved
        @y.register_hook
        def reuse(grad):
            h.data.zero_()  # @write
        y.sum().backward()  # @backward
    """
    assert check(program(source, expect="silent"))["cause"] == "kept_on_ctx"


STEPPED_IN_BACKWARD = """
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)]
    def descend(weight):
        weight.data.sub_(weight.grad)  # @write
        weight.grad = None
    for weight in nn.ModuleList(blocks).parameters():
        weight.register_post_accumulate_grad_hook(descend)
    again(blocks[{outer}], {inner}).sum().backward()
"""


@pytest.mark.parametrize("way", ["reentrant", "function"])
@pytest.mark.parametrize(("outer", "expect"), [(0, "silent"), (1, "clean")])
def test_a_write_in_an_inner_pass_reaches_what_the_outer_one_has_yet_to_read(way, outer, expect):
    source = STEPPED_IN_BACKWARD.format(outer=outer, inner="again(blocks[0], x)")
    right, got = (gradients(run(program(source, one), watched=False)) for one in ("plain", way))
    assert agree(right, got) == (expect == "clean")
    check(program(source, way, expect))


@pytest.mark.parametrize("way", ["reentrant", "function"])
def test_a_write_in_an_inner_pass_reaches_an_ordinary_save_of_the_outer_one(way):
    source = STEPPED_IN_BACKWARD.format(outer=0, inner="blocks[0](x)")
    assert check(program(source, way, "silent"))["gradient_error"] > 0.01


def test_a_sum_that_a_backward_keeps_for_itself_is_no_change_to_the_outer_pass():
    source = """
        class Tally(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h, largest):
                ctx.largest = largest
                return h.clone()
            @staticmethod
            def backward(ctx, grad):
                ctx.largest.copy_(torch.maximum(ctx.largest, grad.abs().max()))
                return grad, None
        largest = torch.zeros(())
        def block(h):
            return 5 * Tally.apply(h.sin(), largest)
        again(block, again(block, block(x))).sum().backward()
    """
    check(program(source, "reentrant", "clean"))


@pytest.mark.parametrize("inplace", [False, True])
def test_slopes_that_their_own_kernel_fills_after_saving_them_are_no_write(inplace):
    source = f"""
        net = nn.Sequential(nn.Linear(3, 4), nn.RReLU(inplace={inplace}), nn.Linear(4, 1))
        checkpoint(net, x, use_reentrant=False).sum().backward()
    """
    outcome = run(program(source), "--deep")
    assert (outcome.error, outcome.findings) == (None, [])


def test_a_last_call_that_gets_another_index_is_found():
    source = """
        layer, orders = nn.Linear(3, 4), [[0, 1, 2, 3], [3, 2, 1, 0]]
        y = checkpoint(lambda h: layer(h)[:, np.array(orders.pop())], x, use_reentrant=False)
        (y * torch.arange(4)).sum().backward()
    """
    assert [alarm["kind"] for alarm in run(program(source), "--deep").alarms] == ["silent"]


def test_the_input_of_a_kernel_with_buffers_of_its_own_is_still_checked():
    source = "h = x * 1; y = torch.rrelu(input=h); h.data.neg_(); y.sum().backward()"
    assert [alarm["cause"] for alarm in run(program(source)).alarms] == ["data_write"]
