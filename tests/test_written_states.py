"""States and leaves that a step renews in several places train as an expert's repair would."""

import pytest
import torch

from programs import parse, run
from trainings import apply, repaired, train


def check_repair(source, broken, expert):
    """Returns the variables of the repaired program."""
    program = repaired(parse(source.format(broken)))
    assert train(program).is_like(train(parse(source.format(expert))))
    return run(program).namespace


def test_a_state_is_detached_after_its_last_renewal():
    source = """
        cell, h = nn.GRUCell(3, 4), torch.zeros(1, 4)
        opt = torch.optim.SGD(cell.parameters(), 0.1)
        for _ in range(3):
            h = h.to("cpu")
            following = cell(torch.randn(1, 3), h)
            opt.zero_grad()
            following.square().sum().backward()
            opt.step()
            h = following{}
    """
    check_repair(source, "", ".detach()")


def test_a_state_keeps_its_gradient_until_that_is_read():
    source = """
        net, x = nn.Linear(4, 4), torch.randn(4)
        for _ in range(3):
            x = x.requires_grad_()
            clean = x - net(x).tanh()
            clean.logsumexp(0).backward()
            x = (clean - x.grad){}
    """
    check_repair(source, "", ".detach()")


QUANTIZING = """
        encoder, quantizer = nn.Linear(4, 4), Quantizer()
        opt = torch.optim.SGD(encoder.parameters(), 0.1)
        for _ in range(4):
            opt.zero_grad()
            quantizer(encoder(torch.randn(4))).square().sum().backward()
            opt.step()
    """


@pytest.mark.parametrize("count", ["self.size.add_(1)", "self.size = self.size + 1"])
def test_a_codebook_is_detached_with_the_average_behind_it(count):
    source = f"""
        class Quantizer(nn.Module):
            def __init__(self):
                super().__init__()
                self.codes, self.size, self.mean = torch.randn(4), torch.ones(4), torch.zeros(4)
            def forward(self, z):
                gap = z - self.codes * 2
                {count}
                self.mean = self.mean * 0.9 + z{{}}
                self.codes = self.mean / self.size
                return gap
    """
    source += QUANTIZING
    assert "codes`" in run(source.format("")).alarms[0]["headline"]
    assert check_repair(source, "", ".detach()")["quantizer"].mean.grad_fn is None


def test_so_is_one_whose_averages_are_buffers_that_change_in_place():
    source = """
        class Quantizer(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("codes", torch.randn(4))
                self.register_buffer("mean", torch.zeros(4))
            def forward(self, z):
                gap = z - self.codes * 2
                self.mean.mul_(0.9).add_(z{})
                self.codes = self.mean / 2
                return gap
    """
    source += QUANTIZING
    assert check_repair(source, "", ".detach()")["quantizer"].mean.grad_fn is None


@pytest.mark.parametrize("size", [1, 2])
def test_a_simulation_by_gradients_still_trains_its_force(size):
    source = f"""
        def simulate(x):
            for _ in range(3):
                (slope,) = torch.autograd.grad((x**4).sum(), x, create_graph=True)
                {{}} 0.1 * (force - slope)
            return x
        force = nn.Parameter(torch.ones({size}))
        opt = torch.optim.SGD([force], 0.1)
        for _ in range(3):
            opt.zero_grad()
            end = simulate(torch.zeros(2, requires_grad=True))
            ((end - 1).square().sum() + force.square().sum()).backward()
            opt.step()
    """
    check_repair(source, "x +=", "x = x +")


FOLLOWER = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4)
        def forward(self, x):
            for own, other in zip(self.key.parameters(), self.query.parameters()):
                {}
            return self.query(x) * self.key(x).detach()
    pair = Pair()
    opt = torch.optim.SGD(pair.query.parameters(), 0.1)
    for _ in range(3):
        opt.zero_grad()
        pair(torch.randn(4)).sum().backward()
        opt.step()
"""


@pytest.mark.parametrize(
    "average",
    [
        "own.mul_(0.9).add_(0.1 * other)",
        "own.lerp_(other, 0.1)",
        "own.copy_(0.9 * own + 0.1 * other)",
    ],
)
def test_a_moving_average_in_a_forward_pass_goes_under_no_grad(average):
    after = check_repair(FOLLOWER, average, f"with torch.no_grad(): {average}")
    assert isinstance(after["pair"].key.weight, torch.nn.Parameter)


def test_a_weight_that_is_made_from_another_does_not():
    fixes = run(FOLLOWER.format("own.copy_(other * 2)")).alarms[0]["fixes"]
    assert "no_grad" not in fixes[0]["title"]


def test_a_batch_that_is_written_into_is_not_merely_bound_anew():
    (fix,) = run("""
        patch, batches = torch.rand(2, requires_grad=True), [torch.rand(4), torch.rand(4)]
        def paste(x):
            x[:2] = patch.exp()
            return x
        for _ in range(3):
            for x in batches:
                paste(x).square().sum().backward()
    """).alarms[0]["fixes"]
    assert fix["title"].startswith("Write into a `.clone()` of `x`")


def test_only_the_entry_with_a_graph_is_named_of_several_that_a_line_stores():
    (alarm,) = run("""
        def store(t, seen, value):
            inputs[t], values[t] = seen, value
        net, inputs, values = nn.Linear(3, 1), torch.zeros(2, 3), torch.zeros(2, 1)
        for t, seen in enumerate(torch.randn(2, 3)):
            store(t, seen, net(seen))
        for _ in range(2):
            (net(inputs) * values[:]).sum().backward()
    """).alarms
    assert "the graph of `values`" in alarm["headline"]


@pytest.mark.parametrize(
    "late",
    [
        "if turn % 2 == 0: continue\n            h = torch.zeros_like(h)",
        "h = torch.where(torch.tensor([True, False] * 2), first, h)",
    ],
)
def test_a_state_is_detached_before_it_is_started_anew(late):
    source = f"""
        cell, first, h = nn.GRUCell(3, 4), nn.Parameter(torch.ones(4)), torch.zeros(4)
        opt = torch.optim.SGD([*cell.parameters(), first], 0.1)
        for turn in range(4):
            h = cell(torch.randn(3), h)
            opt.zero_grad()
            h.square().sum().backward()
            opt.step()
            {{}}
            {late}
    """
    check_repair(source, "pass", "h = h.detach()")


@pytest.mark.parametrize("added", ["made", "self.query(x)", "self.query.bias * other"])
def test_fast_weights_that_are_computed_from_trained_ones_stay_in_the_graph(added):
    source = FOLLOWER.format(f"made = self.query(x); own.mul_(0.9).add_({added})")
    assert not any("no_grad" in fix["title"] for fix in run(source).alarms[0]["fixes"])


def test_a_blank_jacobian_needs_no_requires_grad():
    source = """
        net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(2, requires_grad=True)
        y, rows = net(x), torch.zeros(2, 2{})
        for at in range(2):
            rows[at] = torch.autograd.grad(y[at], x, create_graph=True)[0]
        rows.square().sum().backward()
    """
    check_repair(source, ", requires_grad=True", "")


def test_a_graph_stays_retained_for_the_gradient_that_is_taken_next():
    source = """
        net, mean = nn.Sequential(nn.Linear(3, 1), nn.Tanh()), torch.ones(())
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            out = net(x := torch.randn(3, requires_grad=True)).sum()
            opt.zero_grad()
            out.square().backward(retain_graph=True)
            size = torch.autograd.grad(out, x, create_graph=True)[0].norm()
            mean = 0.9 * mean + 0.1 * size
            (size / mean).backward()
            opt.step()
    """
    program = parse(source)
    outcome = run(apply(program, run(program)))
    assert not (outcome.error or outcome.alarms)


def test_a_snapshot_stays_before_the_step_that_it_measures():
    program = parse("""
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
        opt = torch.optim.SGD(net.parameters(), 0.1)
        start = net[0].weight.clone()
        out = net(torch.ones(3)).sum()
        out.backward(retain_graph=True)
        opt.step()
        distance = (net[0].weight - start).square().sum()
        (out.abs() + distance).backward()
        opt.step()
    """)
    assert run(repaired(program)).namespace["distance"] > 0


def test_heads_that_share_a_graph_get_their_in_place_layer_switched_off():
    source = """
        heads = [nn.Linear(4, 1), nn.Sequential(nn.ReLU({}), nn.Linear(4, 1))]
        encoder = nn.Linear(3, 4)
        z = encoder(torch.randn(5, 3)).tanh()
        for head in heads:
            head(z).sum().backward(retain_graph=True)
    """
    check_repair(source, "inplace=True", "")


def test_a_state_is_detached_before_a_helper_may_drop_it():
    source = """
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.h, self.speed = nn.GRUCell(3, 4), None, 0
            def forward(self, x):
                self.speed = self.speed * 0.5 + self.cell(x)
                self.h = self.speed.sin() if self.h is None else self.h * self.speed
                return self.h
            def end(self, loss, turn):
                self.last = loss.item()
                if turn == 2:
                    self.h, self.speed = None, 0
        agent = Agent()
        opt = torch.optim.SGD(agent.parameters(), 0.1)
        for turn in range(5):
            opt.zero_grad()
            loss = agent(torch.randn(3)).sum()
            loss.backward()
            opt.step()
            agent.end(loss, turn)
    """
    assert run(repaired(parse(source))).error is None


@pytest.mark.parametrize(
    ("update", "is_gathered"),
    [
        ("state = 0.9 * state + 0.1 * z", True),
        ("state[turn] = z[0]", True),
        ("state = net(state + z)", False),
    ],
)
def test_a_state_that_only_gathers_results_is_said_to_pass_their_gradient(update, is_gathered):
    fix, *_ = run(f"""
        net, state = nn.Linear(4, 4), torch.ones(3, 4)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for turn in range(3):
            z = net(torch.randn(3, 4))
            {update}
            opt.zero_grad()
            (z @ state.T).square().mean().backward()
            opt.step()
    """).alarms[0]["fixes"]
    assert ("only a statistic or a bank" in fix["effect"]) == is_gathered


def test_a_patch_whose_gradient_is_read_is_not_first_pasted_under_no_grad():
    fix, *_ = run("""
        net, image = nn.Linear(4, 1), torch.randn(3, 4, requires_grad=True)
        patch = torch.randn(3, 2, requires_grad=True)
        image[:, :2] = patch
        net(image).sum().backward()
        print(image.grad, patch.grad)
    """).alarms[0]["fixes"]
    assert fix["title"].startswith("To learn through this update")
