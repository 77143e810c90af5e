"""A cut that strands weights may have a second job. Then no edit takes it out."""

import textwrap

import pytest

from programs import parse, run
from trainings import apply, repaired, train

SETUP = """\
net, other = (nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2))
opt = torch.optim.SGD([*net.parameters(), *other.parameters()], 0.1)
x, y = torch.randn(6, 1), torch.randn(6, 1)
def descend(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
VALIDATION = "with torch.no_grad():\n    checked = net(x + 1).sum()\ndescend(checked)"


def program(source):
    return parse(SETUP + textwrap.dedent(source))


def finding_of(source):
    (finding,) = run(program(source)).reports[0]["findings"]
    return finding


@pytest.mark.parametrize(
    ("before", "is_edited"),
    [("descend((net(x) + other(x)).sum())", False), ("net.eval()", False), ("other.eval()", True)],
)
def test_validation_is_not_made_to_train(before, is_edited):
    (fix,) = finding_of(f"{before}\n{VALIDATION}")["fixes"]
    assert (bool(fix["edits"]), "validation" in fix["title"]) == (is_edited, not is_edited)


@pytest.mark.parametrize(
    ("loss", "is_edited"),
    [("(other(x) * cut).sum() + cut.square().sum()", False), ("(other(x) * cut).sum()", True)],
    ids=["an advantage", "a gate"],
)
def test_a_cut_that_also_holds_a_factor_still_stays(loss, is_edited):
    finding = finding_of(f"for _ in range(3):\n    cut = y - net(x).detach()\n    descend({loss})")
    assert bool(finding["fixes"][0]["edits"]) == is_edited


@pytest.mark.parametrize(("old", "is_edited"), [("score()", False), ("y", True)])
def test_a_helper_that_also_makes_the_target_keeps_its_cut(old, is_edited):
    source = (
        f"def score():\n    return net(x).detach()\nold = {old}\ndescend((score() - old).sum())"
    )
    assert bool(finding_of(source)["fixes"][0]["edits"]) == is_edited


def test_plain_data_is_not_said_to_cut_a_way_back():
    source = """
        with torch.no_grad():
            value = net(x)
            target = other(x + 1)
        descend(F.mse_loss(value, target))
        """
    assert "`x + 1`" not in " ".join(finding_of(source)["explanation"])


def test_a_residuals_gradient_is_blamed_before_its_target():
    source = """
        x.requires_grad_()
        wanted = torch.tensor(x.detach().numpy() ** 2)
        descend(F.mse_loss(torch.autograd.grad(net(x).sum(), x)[0], wanted))
        """
    assert finding_of(source)["cause"] == "gradient_without_graph"


EQUATION = """
    x = torch.linspace(0, 1, 6)[:, None]{mark}
    for _ in range(3):
        slope = torch.autograd.grad(net(x).sum(), x{first})[0]
        curve = torch.autograd.grad(slope.sum(), x{second})[0]
        descend((curve + 1).square().mean() + net(y).sum() + other(y).sum())
    """


@pytest.mark.parametrize("missing", [("mark", "first", "second"), ("first", "second")])
def test_a_gradient_that_was_refused_gets_a_graph_if_the_loss_needs_it(missing):
    graph = ", create_graph=True"
    whole = {"mark": ".requires_grad_()", "first": graph, "second": graph}
    broken = program(EQUATION.format(**whole | dict.fromkeys(missing, "")))
    assert train(repaired(broken)).is_like(train(program(EQUATION.format(**whole))))


@pytest.mark.parametrize(
    ("loss", "needs_graph"),
    [
        ("net(image + slope()).sum()", False),
        ("scored(image + step)", False),
        ("step.detach().sum() * scored(x)", False),
        ("scored(image + slope())", False),
        ("size(step) + scored(x)", True),
        ("size(slope()) + scored(x)", True),
    ],
)
@pytest.mark.parametrize("ending", ["loss = {}; descend(loss)", "descend({})", "({}).backward()"])
def test_one_that_is_meant_as_a_constant_gets_none(loss, needs_graph, ending):
    broken = program(f"""
        image = torch.randn(6, 1)
        def scored(given):
            return net(given).sum()
        def size(given):
            return given.square().sum() + other(y).sum()
        def slope():
            return torch.autograd.grad(scored(image), image)[0]
        {"step = slope()" * ("step" in loss)}
        {ending.format(loss)}
        """)
    assert ("create_graph" in str(apply(broken, run(broken)).cells)) == needs_graph


@pytest.mark.parametrize(
    "source",
    [
        """
        own = torch.optim.SGD(net.parameters())
        own.step()
        with torch.no_grad():
            loss = net(other(x)).sum()
        descend(loss)
        """,
        """
        net.eval()
        x.requires_grad_()
        with torch.no_grad():
            loss = net(x).sum()
        loss.backward()
        """,
        """
        class Twin(nn.Module):
            def forward(self, given):
                return net(given).detach()
        twin = Twin()
        descend((twin(x) - twin(y)).sum())
        """,
        """
        for _ in range(3):
            hidden = net(x).detach()
            descend(other(hidden * other(hidden).sigmoid()).sum())
        """,
    ],
    ids=["a generator", "an attack", "a layer that runs twice", "a gate between layers"],
)
def test_a_cut_with_no_second_job_is_taken_out(source):
    assert finding_of(source)["fixes"][0]["edits"]


def test_a_constraint_is_not_lost_to_a_new_leaf():
    source = "w = torch.zeros(3, requires_grad=True).softmax(0)\ntorch.optim.SGD([w], 0.1)"
    (fix,) = finding_of(source)["fixes"]
    assert (fix["title"].startswith("Give the optimizer the leaf"), fix["edits"]) == (True, [])


@pytest.mark.parametrize(
    ("source", "is_told"),
    [
        ("p = net(x).softmax(0)\np.data.mul_(y)\n(p * y).sum().backward()", True),
        ("loss = net(x).sum()\nx.data.mul_(2)\nloss.backward()", False),
    ],
)
def test_a_write_to_a_results_data_is_said_to_stay_out_of_the_gradient(source, is_told):
    assert ("without `.data`" in " ".join(finding_of(source)["explanation"])) == is_told


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("target = x.detach().cos()\nloss = (x.grad - target).square()", "gradient_without_graph"),
        ("x = x.detach() - 0.1 * x.grad\nloss = x.square()", "weight_replaced"),
    ],
)
def test_a_residual_on_grad_is_told_from_an_update_by_hand(then, cause):
    (finding,) = run(f"""\
net, x = nn.Linear(1, 1), torch.rand(8, 1, requires_grad=True)
opt = torch.optim.SGD(net.parameters(), 0.1)
net(x).tanh().sum().backward()
{then}
loss.mean().backward()
""").alarms
    assert finding["cause"] == cause
