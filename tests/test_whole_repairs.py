"""Edits that must mend more than the blamed expression, or mend it in another way than most."""

import textwrap

import pytest
import torch

from programs import parse, run
from trainings import apply, repaired, train

NET = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)
        self.cell = nn.LSTMCell(4, 4)
    def forward(self, x):
{}
net, data = Net(), torch.randn(3, 4)
mask = torch.tensor([1.0, 0.0, 1.0, 0.0])
opt = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(3):
    opt.zero_grad()
    net(data).square().mean().backward()
    opt.step()
"""


def with_forward(*lines):
    return parse(NET.format(textwrap.indent("\n".join(lines), " " * 8)))


def assert_trains_like(mended, expert):
    assert train(mended).is_like(train(expert))


@pytest.mark.parametrize(
    "write, meant",
    [
        ("h.data.mul_(mask)", "h = h * mask"),
        ("h.data *= 2", "h = h * 2"),
        ("h.data.mul_(0.5).add_(0.5)", "h = h * 0.5 + 0.5"),
        ("h.data.mul_(mask.data)", "h = h * mask"),
        ("h.data += self.cell(x)[0]", "h = h + self.cell(x)[0]"),
        ("F.dropout(h.data, 0.5, inplace=True)", "h = F.dropout(h, 0.5)"),
        ("h.data[:, 1::2] = 0", "h = h * mask"),
        ("h.data.masked_fill_(mask == 0, 0)", "h = h * mask"),
    ],
)
def test_a_mask_through_data_goes_into_the_gradient(write, meant):
    broken, expert = (
        with_forward("h = self.first(x).sigmoid()", line, "return self.last(h)")
        for line in (write, meant)
    )
    assert_trains_like(repaired(broken), expert)


@pytest.mark.parametrize(
    "rounding",
    [
        "h.data.mul_(4).round_()",
        "on = h > 0.5; h.data[on] = 1; h.data[~on] = 0",
        "h.data.zero_()[:, 0] = 1",
        "gap = h.round() - h; h.data += gap",
        "h.data += (h.round() - h).data",
    ],
)
def test_rounding_through_data_stays_out_of_the_gradient(rounding):
    broken = with_forward("h = self.first(x).sigmoid()", rounding, "return self.last(h)")
    assert train(repaired(broken)).is_like(train(broken, copying=True))


@pytest.mark.parametrize(
    "write",
    [
        "h.data /= h.data.norm()",
        "h.data /= h.norm()",
        "h.data += h.neg().add(h.round())",
    ],
)
def test_a_write_whose_operand_would_change_or_miss_the_gradient_gets_no_edit(write):
    lines = "h = self.first(x).sigmoid()", write, "return self.last(h)"
    (fix,) = run(with_forward(*lines)).alarms[0]["fixes"]
    assert "without `.data`" in fix["title"] and not fix["edits"]


@pytest.mark.parametrize(
    "lines",
    [
        ["x[:, 0] = self.first(x)[:, 0]", "return self.last(x)"],
        ["y = self.last(x)", "x[:, -1] = y[:, 0]", "return y + self.last(x)"],
    ],
)
def test_a_model_that_assigns_to_its_input_leaves_the_data_as_it_was(lines):
    mended = run(repaired(with_forward(*lines))).namespace
    assert torch.equal(mended["data"], run(with_forward("return self.last(x)")).namespace["data"])


def test_so_does_a_solver_that_adds_to_a_slice_of_its_start():
    source = """
        def simulate(k, u):
            for _ in range(3):
                u[1:-1] += k * (u[2:] - u[:-2])
            return u
        k, start = torch.tensor(0.2, requires_grad=True), torch.rand(6)
        opt = torch.optim.SGD([k], 0.1)
        for _ in range(3):
            opt.zero_grad()
            simulate(k, {}).square().mean().backward()
            opt.step()
        """
    assert_trains_like(repaired(parse(source.format("start"))), parse(source.format("start * 1")))


def test_a_memory_that_gets_another_slot_in_each_step_is_filled():
    source = """
        class Net(nn.Linear):
            def forward(self, memory, slot):
                memory[slot] = super().forward(torch.randn(3)).tanh()
                return memory.sum()
        net, memory = Net(3, 3), torch.zeros(4, 3)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for slot in range(4):
            net(memory, slot).backward()
            opt.step()
        """
    assert run(repaired(parse(source))).namespace["memory"].all()


def test_data_that_gets_another_part_masked_in_each_step_is_not_detached():
    lines = "rows = torch.rand(3) < 0.7", "x[rows] = self.first.bias.exp()", "return self.last(x)"
    (fix,) = run(with_forward(*lines)).alarms[0]["fixes"]
    assert "`.clone()`" in fix["title"] and not fix["edits"]


def test_both_lines_of_a_residual_block_are_mended_at_once():
    source = """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.mix, self.lift = nn.Linear(4, 4), nn.Linear(4, 4)
            def forward(self, x):
                x += self.mix(x)
                x += self.lift(x)
                return x
        net = nn.Sequential(nn.Linear(4, 4), Block())
        net(torch.randn(3, 4)).square().sum().backward()
        """
    broken = parse(source)
    assert_trains_like(apply(broken, run(broken)), parse(source.replace("+=", "= x +")))


def test_so_are_the_in_place_layers_of_one_sequence():
    source = """
        net = nn.Sequential(
            nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5, inplace=True),
            nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5, inplace=True),
        )
        net(torch.randn(3, 4)).sum().backward()
        """
    broken = parse(source)
    assert_trains_like(apply(broken, run(broken)), parse(source.replace("True", "False")))


def test_an_in_place_call_within_the_saving_one_is_not_merely_copied():
    broken = with_forward("x = self.first(x)", "x += self.last(x.relu_())", "return x")
    assert run(apply(broken, run(broken))).error is None


def test_an_expanded_weight_is_added_to_out_of_place():
    broken, expert = (
        with_forward("token = self.first.bias.expand(3, -1)", add, "return self.last(token)")
        for add in ("token += x", "token = token + x")
    )
    assert_trains_like(apply(broken, run(broken)), expert)


def test_the_views_in_a_tuple_of_states_are_copied():
    broken = with_forward(
        "h, c = torch.zeros(4, 1, 4), torch.zeros(4, 1, 4)",
        "for t in range(3):",
        "    h[t + 1], c[t + 1] = self.cell(x[t, None], (h[t], c[t]))",
        "return self.last(h)",
    )
    assert train(apply(broken, run(broken))).is_like(train(broken, copying=True))


def test_they_get_advice_if_a_list_keeps_one_of_them_again_and_again():
    broken = with_forward(
        "h, c, outs = torch.zeros(1, 1, 4), torch.zeros(1, 1, 4), []",
        "for t in range(3):",
        "    h[0], c[0] = self.cell(x[t, None], (h[0], c[0]))",
        "    outs.append(h[0])",
        "return self.last(torch.stack(outs))",
    )
    fix = run(broken).alarms[0]["fixes"][0]
    assert "`outs`" in fix["title"] and not fix["edits"]


BANK = """
    net, bank = nn.Linear(4, 3), torch.zeros(6, 3){whole}
    opt = torch.optim.SGD(net.parameters(), 0.1)
    def train_epoch({given}):
        for rows in torch.arange(6).split(2):
            bank[rows] = made = net(torch.randn(2, 4)).tanh()
            opt.zero_grad()
            (made - bank.mean(0)).square().mean().backward()
            opt.step()
            {end}
    for epoch in range(2):
        train_epoch({given})
    """


@pytest.mark.parametrize("given", ["", "bank"])
def test_a_bank_that_a_function_only_writes_into_is_detached_in_place(given):
    broken, expert = (
        parse(BANK.format(whole="", given=given, end=end)) for end in ("", "bank.detach_()")
    )
    assert_trains_like(apply(broken, run(broken)), expert)


def test_a_bank_that_is_a_view_gets_no_such_edit():
    fixes = run(BANK.format(whole="[:]", given="", end="")).alarms[0]["fixes"]
    assert not any(fix["edits"] for fix in fixes)


FOLLOWED = """
    net, teacher = (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(2))
    teacher.requires_grad_(False)
    opt = torch.optim.SGD(net.parameters(), 0.1)
    def follow():
        for own, other in zip(teacher.parameters(), net.parameters()):
            {}
    for _ in range(4):
        x = torch.randn(5, 3)
        opt.zero_grad()
        (net(x) - teacher(x)).square().mean().backward()
        opt.step()
        follow()
    """


@pytest.mark.parametrize(
    "average", ["own.mul_(0.9).add_(other, alpha=0.1)", "own.copy_(0.9 * own + 0.1 * other)"]
)
def test_a_frozen_follower_is_updated_under_no_grad(average):
    broken = parse(FOLLOWED.format(average))
    expert = parse(FOLLOWED.format(f"with torch.no_grad(): {average}"))
    assert_trains_like(apply(broken, run(broken)), expert)


def test_a_frozen_weight_that_is_the_only_way_to_its_twin_keeps_that_way():
    source = """
        net, dense = nn.Linear(3, 3).requires_grad_(False), nn.Parameter(torch.randn(3, 3))
        opt = torch.optim.SGD([dense], 0.1)
        for _ in range(3):
            net.weight.copy_(dense.tanh())
            opt.zero_grad()
            net(torch.randn(5, 3)).square().mean().backward()
            opt.step()
            {}
        """
    broken, expert = (parse(source.format(end)) for end in ("", "net.weight.detach_()"))
    assert_trains_like(apply(broken, run(broken)), expert)


def test_a_frozen_weight_that_is_computed_from_several_is_no_follower():
    fixes = run(FOLLOWED.format("own.copy_(other * net[2].bias.exp().sum())")).alarms[0]["fixes"]
    assert not any("no_grad" in fix["title"] for fix in fixes)


BY_HAND = """
    x = torch.randn(8, 2)
    w, b = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    for _ in range(3):
        (x @ w + b).square().mean().backward()
        {}
        w.grad.zero_()
        b.grad.zero_()
    """
IN_PLACE = ["w -= 0.1 * w.grad", "b -= 0.1 * b.grad"]


def by_hand(*lines):
    return parse(BY_HAND.format("\n        ".join(lines)))


@pytest.mark.parametrize(
    "lines",
    [
        IN_PLACE,
        ["w.sub_(0.1 * w.grad)", "b[0] -= 0.1 * b.grad[0]"],
        ["with torch.no_grad():", "    w = w - 0.1 * w.grad", "    b = b - 0.1 * b.grad"],
    ],
)
def test_one_edit_mends_the_update_of_each_weight(lines):
    broken = by_hand(*lines)
    got = run(apply(broken, run(broken)))
    right = run(by_hand("with torch.no_grad():", *(f"    {line}" for line in IN_PLACE)))
    assert got.error is None
    for name in "wb":
        torch.testing.assert_close(got.namespace[name], right.namespace[name])


def test_a_weight_whose_old_values_have_a_name_is_not_written_into():
    lines = "before = w", "with torch.no_grad():", "    w = w - 0.1 * w.grad"
    assert not any(fix["edits"] for fix in run(by_hand(*lines)).alarms[0]["fixes"])


def test_a_write_that_reads_another_weight_stays_out_of_that_block():
    (edit,) = run(by_hand(IN_PLACE[0], "b += w.sum()")).alarms[0]["fixes"][0]["edits"]
    assert "b +=" not in edit["old"]


def test_the_forward_pass_is_said_to_follow_the_line_that_moves_the_weights():
    source = """
        net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        out = net(torch.randn(5, 3))
        out.sum().backward()
        with torch.no_grad():
            nudges = [0.1 * p.grad for p in net.parameters()]
            for p in net.parameters():
                p.add_(nudges.pop(0))
        out.square().sum().backward()
        """
    assert "for p in" in run(source).alarms[0]["fixes"][0]["title"]
