"""A harmless, ignored or earlier write must not hide the one that spoils a gradient."""

import textwrap

import pytest
import torch

from programs import gradients, parse, run

SETUP = """\
from torch.utils.checkpoint import checkpoint
first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)
"""
CONSTRAINED = """
    def block(h):
        {constraint}
        return second(h).tanh()
    loss = checkpoint(block, first(x), use_reentrant={is_reentrant}).sum()
    second.weight.data.mul_(0.5)  # guilty
    loss.backward()
    """
CONSTRAINTS = {
    "clamp": "second.weight.data.clamp_(-1, 1)",
    "mask": "second.weight.data.masked_fill_(torch.eye(4) > 0, 0)",
}
SPOILED = {
    **{
        f"{name} in a checkpoint, {is_reentrant}": CONSTRAINED.format(
            constraint=constraint, is_reentrant=is_reentrant
        )
        for name, constraint in CONSTRAINTS.items()
        for is_reentrant in (False, True)
    },
    "a step as small as bfloat16's rounding": """
        wide = nn.Linear(128, 128).bfloat16()
        given = torch.randn(3, 128).bfloat16()
        loss = checkpoint(lambda h: wide(h).tanh(), given, use_reentrant=False).sum()
        wide.weight.data.add_(2e-4)  # guilty
        loss.backward()
        """,
    "another slice is ignored": """
        both = first(x)
        query, key = both[:, :2], both[:, 2:]
        loss = (query * key).sum()
        key.data.mul_(0.999)  # gradwatch: ignore
        query.data.zero_()  # guilty
        loss.backward()
        """,
    "another input of a checkpoint is ignored": """
        mask = torch.zeros(3, 4)
        block = lambda h: (second(h) + mask).softmax(-1)
        loss = checkpoint(block, first(x), use_reentrant=False).square().sum()
        second.weight.data.mul_(0.999)  # gradwatch: ignore
        mask[:, 2:] = -1e9  # guilty
        loss.backward()
        """,
    "many rebindings that change nothing": """
        conv = nn.Conv1d(3, 2, 3)
        loss = conv(first(x)).sum()
        for _ in range(9):
            conv.weight.data = conv.weight.data.clone()
        conv.weight.data.mul_(0.5)  # guilty
        loss.backward()
        """,
    "a ring buffer with a clamp that changes nothing": """
        ring, loss = torch.zeros(10, 4), 0
        for step in range(12):
            ring.data[step % 10] = torch.randn(4)  # guilty
            ring.data.clamp_(-50, 50)  # gradwatch: ignore
            loss = loss + (first.bias * ring[step % 10]).sum()
        loss.backward()
        """,
    "many updates of one flat buffer during backward": """
        net = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(10)))
        flat = nn.utils.parameters_to_vector(net.parameters()).detach()
        nn.utils.vector_to_parameters(flat, net.parameters())
        def descend(weight):
            weight.data.sub_(weight.grad.sign(), alpha=0.1)  # guilty
        for weight in net.parameters():
            weight.register_post_accumulate_grad_hook(descend)
        net(F.linear(first(x), net[0].weight.detach())).square().sum().backward()
        """,
    "a shared gradient under saved-tensor hooks": """
        class Clip(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                return values.clone()
            @staticmethod
            def backward(ctx, gradient):
                gradient.clamp_(-0.1, 0.1)  # guilty
                return gradient
        with torch.autograd.graph.save_on_cpu():
            h = first(x)
            (h + Clip.apply(second(h))).square().sum().backward()
        """,
    "NumPy just before a clamp, late in a run": """
        wide = nn.Linear(4, 1 << 16)
        array = wide.weight.detach().numpy()
        for step in range(22):
            loss = wide(first(x)).mean()
            if step >= 20:
                array[:] *= 0.5  # guilty
            wide.weight.data.clamp_(-5, 5)  # gradwatch: ignore
            loss.backward()
        """,
}


def program(source):
    return parse(SETUP + textwrap.dedent(source))


@pytest.mark.parametrize("name", SPOILED)
def test_the_guilty_write_raises_the_alarm(name):
    if "shared gradient" in name and not hasattr(torch._C, "_storage_Use_Count"):
        pytest.skip("this PyTorch cannot tell who holds a gradient")
    (guilty,) = (line for line in SPOILED[name].splitlines() if line.endswith("# guilty"))
    spoiled = run(program(SPOILED[name]))
    headlines = " ".join(finding["headline"] for finding in spoiled.alarms)
    assert guilty.split("#")[0].strip()[:16] in headlines
    assert "clamp_(-5" not in headlines
    healthy = run(program(SPOILED[name].replace(guilty, guilty.split(guilty.strip())[0] + "pass")))
    assert not healthy.alarms
    got, right = gradients(spoiled), gradients(healthy)
    assert any(not torch.equal(got[name], right[name]) for name in right)


def test_a_write_that_changes_nothing_does_not_undo_an_ignore_comment():
    outcome = run(program("""
        loss = second(first(x)).sum()
        second.weight.data.mul_(0.999)  # gradwatch: ignore
        second.weight.data.clamp_(-50, 50)
        loss.backward()
        """))  # fmt: skip
    assert [finding["excuse"] for finding in outcome.findings] == ["ignored"]


@pytest.mark.parametrize("comment", ["", "# gradwatch: ignore"])
def test_a_late_numpy_write_is_not_taken_for_the_write_that_ends_its_range(comment):
    outcome = run(program(f"""
        array = np.ones((3, 4), "f")
        for step in range(21):
            loss = second(first(torch.from_numpy(array))).sum()
            if step == 20:
                array[:] = 7
            second.weight.data.mul_(0.9999)  {comment}
            loss.backward()
        """))  # fmt: skip
    assert len(outcome.findings) == 2
    assert any("could not see" in finding["headline"] for finding in outcome.alarms)


def test_each_step_of_a_function_that_keeps_one_tensor_is_measured():
    (finding,) = run("""
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, scale):
        ctx.scale = scale
        return values * scale
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None
weight, scale, loss = torch.ones(4, requires_grad=True), torch.ones(4), 0
for _ in range(5):
    loss = loss + Scale.apply(weight, scale).sum()
    scale.mul_(0.5)
loss.backward()
""").alarms
    assert (finding["count"], finding["gradient_error"]) == (5, pytest.approx(1 - 0.5**5))


def test_noise_that_is_taken_off_again_in_16_bits_is_only_rounding():
    outcome = run(program("""
        wide, noise = nn.Linear(4, 64).bfloat16(), torch.randn(64, 4).bfloat16() / 20
        loss = checkpoint(lambda h: wide(h).tanh(), x.bfloat16(), use_reentrant=False).sum()
        wide.weight.data.add_(noise)
        wide.weight.data.sub_(noise)
        loss.backward()
        """))  # fmt: skip
    assert [finding["excuse"] for finding in outcome.findings] == ["rounding"]


REFILLS = [
    "second.weight.data[:] = bank[turn]",
    "nn.init.constant_(second.weight, turn / 4)",
    "h = h + table(torch.tensor(turn))",
    "second.weight.data[:2] = bank[turn, :2]; second.weight.data[2:] = turn",
    "second.weight.data[0] = bank[turn, 0]",
    "second.weight.data[torch.tensor([0, 2])] = bank[turn, :2]",
    "bank[:] = turn; h = h + bank.sum(); bank[:] = 0.5; h = h + bank.mean()",
    "bank[turn] = h.detach().mean(); h = h * bank[: turn + 1].sum()",
]


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("refill", REFILLS)
def test_a_checkpoint_may_fill_what_it_reads_anew_in_each_call(refill, is_reentrant):
    outcome = run(program(f"""
        bank, table = torch.randn(3, 4, 4), nn.Embedding(3, 4, max_norm=1)
        def block(h, turn):
            {refill}
            return (h + second.weight.sum(0)).tanh()
        h = first(x)
        for turn in range(3):
            h = checkpoint(block, h, turn, use_reentrant={is_reentrant})
        h.sum().backward()
        """))  # fmt: skip
    assert (outcome.error, outcome.findings) == (None, [])


PARTLY_REFILLED = """
    bank = torch.randn(3, 4)
    def block(h, turn):
        {refill}
        return (h @ bank.T @ bank).tanh()
    h = first(x)
    for turn in range(2):
        h = {run}
    {write}
    h.sum().backward()
"""


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    ("refill", "write"),
    [
        ("bank[0] = turn", "bank[1:] = 1"),
        ("bank[0] = turn", "bank[0] = 5"),
        ("bank[0] = turn", "bank.mul_(2)"),
        ("bank[0] = turn; bank[1:] = 0", "bank.zero_()"),
        ("bank[torch.arange(3)] = turn", "bank.zero_()"),
        ("bank[:2] = turn; bank[2:] = 1", "bank.mul_(2)"),
        ("bank[torch.tensor([0])] = turn", "bank.mul_(2)"),
        ("bank.index_fill_(0, torch.tensor([0]), turn)", "bank[1] = 1"),
        ("bank.index_fill_(0, torch.tensor([0]), turn)", "pass"),
    ],
)
def test_a_checkpoint_that_fills_a_part_of_a_tensor_still_needs_the_rest(
    refill, write, is_reentrant
):
    recomputed = f"checkpoint(block, h, turn, use_reentrant={is_reentrant})"
    source = PARTLY_REFILLED.format(refill=refill, write=write, run=recomputed)
    copied = source.replace(recomputed, "block(h, turn)").replace(
        "bank.T @ bank", "(b := bank + 0).T @ b"
    )
    got, right = run(program(source)), run(program(copied))
    is_wrong = not torch.allclose(*(one.namespace["first"].weight.grad for one in (got, right)))
    assert bool(got.alarms) == is_wrong
    going_on = run(program(source), "--keep-going")
    assert (going_on.error is not None) == is_wrong


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    ("refill", "read", "write"),
    [
        ("bank[turn % 2] = turn", "bank.sum(0)", "pass"),
        ("bank[0] = turn", "bank.sum(0)", "pass"),
        ("bank[0] = 1", "bank[torch.tensor([1, 0])].sum(0)", "bank[1:] = 5"),
        ("bank[0] = 1", "bank[torch.tensor([1, 0])].sum(0)", "bank[2] = 5"),
        ("bank[0] = 1; bank[torch.tensor([0])]", "bank[torch.tensor([1])][0]", "bank[1] = 5"),
        ("bank[turn] = turn", "bank[torch.tensor([turn])][0]", "bank.zero_()"),
        ("bank[turn] = h.to(bank).detach()[0]", "torch.ones_like(bank)", "pass"),
        ("bank.index_add_(0, torch.tensor([turn]), torch.ones(1, 4)); bank.sum()", "2", "pass"),
    ],
)
def test_a_wrong_gradient_from_a_partly_filled_tensor_is_never_called_clean(
    refill, read, write, is_reentrant
):
    recomputed = f"checkpoint(block, h, turn, use_reentrant={is_reentrant})"
    source = f"""
        bank = torch.randn(3, 4)
        def block(h, turn):
            {refill}
            scale = {read}  # @save
            return (h * scale / 4).tanh()
        h = first(x)
        for turn in range(3):
            h = {recomputed}
        {write}
        h.sum().backward()
    """
    got, right = run(program(source)), run(program(source.replace(recomputed, "block(h, turn)")))
    is_right = torch.allclose(*(one.namespace["first"].weight.grad for one in (got, right)))
    (report,) = got.reports
    assert report["status"] == ("clean" if is_right else "incomplete")
    line, _ = program(source).marks["save"]
    assert [f"line {line} " in notice for notice in report["notices"]] == [True] * (not is_right)
