"""Where `retain_graph=True` would end the error, and add one gradient twice."""

import textwrap

import pytest

from programs import parse, run
from trainings import repaired, train

SETUP = """\
client = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
server = nn.Linear(4, 2)
near, far = (torch.optim.SGD(net.parameters(), 0.1) for net in (client, server))
"""
STAGES = {
    "in a loop": """
        for _ in range(3):
            near.zero_grad()
            far.zero_grad()
            out = client(torch.randn(5, 3))
            sent = out.clone(){cut}
            sent.retain_grad()
            server(sent).square().mean().backward()
            far.step()
            grad = sent.grad.clamp(-0.01, 0.01)
            out.backward(gradient=grad)
            near.step()
        """,
    "in methods": """
        class Client:
            def send(self, x):
                near.zero_grad()
                self.out = client(x)
                return self.out.clone(){cut}.requires_grad_()
            def receive(self, grad):
                self.out.backward(grad)
                near.step()
        def serve(sent):
            far.zero_grad()
            sent.retain_grad()
            server(sent).square().mean().backward()
            far.step()
            return sent.grad.clone()
        one = Client()
        for _ in range(3):
            sent = one.send(torch.randn(5, 3))
            one.receive(serve(sent))
        """,
}
ADVERSARIAL = """
    for _ in range(3):
        x = torch.randn(5, 3, requires_grad=True)
        near.zero_grad()
        clean = client(x).square().mean()
        clean.backward({retain})
        moved = (x + 0.3 * x.grad.sign()).detach()
        {clear}
        (clean + client(moved).square().mean()).backward()
        near.step()
    """


def program(source, **gaps):
    return parse(SETUP + textwrap.dedent(source).format(**gaps))


def first_fix(made):
    return run(made).alarms[0]["fixes"][0]


@pytest.mark.parametrize("name", STAGES)
def test_a_gradient_that_is_handed_back_is_counted_once(name):
    broken = program(STAGES[name], cut="")
    (finding,) = run(broken).alarms
    assert len(finding["fixes"]) == 1
    assert "would get both" in finding["warnings"][0]["why"]
    right = train(program(STAGES[name], cut=".detach().requires_grad_()"))
    assert train(repaired(broken)).is_like(right)


@pytest.mark.parametrize("model", ["client", "helper"])
def test_a_backward_for_an_inputs_gradient_leaves_the_weights_alone(model):
    source = "    def helper(x): return client(x)" + ADVERSARIAL.replace("client", model)
    right = train(program(source, retain="retain_graph=True", clear="near.zero_grad()"))
    for clear in ("", "near.zero_grad()"):
        assert train(repaired(program(source, retain="", clear=clear))).is_like(right)


@pytest.mark.parametrize(
    ("rest", "is_for_inputs"),
    [
        ("print(x.grad); total = first + out.sum()", True),
        ("penalty = x.grad.square().sum(); total = first + penalty", False),
        (
            "penalty = x.grad.sum(); other = client(x * 2).sum(); total = first + other + penalty",
            False,
        ),
    ],
    ids=["only printed", "a penalty", "a penalty beside a new forward pass"],
)
def test_a_penalty_is_not_taken_for_a_perturbation(rest, is_for_inputs):
    source = """
        x = torch.randn(5, 3, requires_grad=True)
        out = client(x)
        first = out.square().mean()
        first.backward()
        {rest}
        total.backward()
        near.step()
        """
    (edit,) = first_fix(program(source, rest=rest.replace("; ", "\n")))["edits"]
    assert ("inputs=[x]" in edit["new"]) == is_for_inputs


@pytest.mark.parametrize(
    "between",
    [
        "given = out.grad.clone(); near.zero_grad()",
        "print(out.grad); given = torch.ones(5, 4)",
        "given = x.grad.sum().expand(5, 4)",
    ],
)
def test_a_second_pass_that_repeats_nothing_keeps_the_graph(between):
    source = """
        x = torch.randn(5, 3, requires_grad=True)
        out = client(x)
        out.retain_grad()
        server(out).square().mean().backward()
        {between}
        out.backward(given)
        near.step()
        """
    (edit,) = first_fix(program(source, between=between))["edits"]
    assert edit["new"].endswith(".backward(retain_graph=True)")


@pytest.mark.parametrize(("second", "is_twice"), [("one + other", True), ("other", False)])
def test_a_retained_loss_that_is_also_a_term_is_said_to_count_twice(second, is_twice):
    source = """
        out = client(torch.randn(5, 3))
        one, other = out.sum(), out.square().sum()
        one.backward()
        total = {second}
        total.backward()
        near.step()
        """
    assert ("`.grad` twice" in first_fix(program(source, second=second))["effect"]) == is_twice


@pytest.mark.parametrize(
    ("loss", "is_limited"),
    [
        ("(clean + client(moved(x)).sum()) / 2", True),
        ("(client(moved(x)).sum() - clean).square()", False),
        ("clean + x.grad.square().sum()", False),
    ],
)
def test_inputs_are_limited_only_for_a_term_and_a_perturbation(loss, is_limited):
    source = """
        def moved(image):
            return (image + image.grad.sign()).detach()
        x = torch.randn(5, 3, requires_grad=True)
        clean = client(x).square().mean()
        clean.backward()
        loss = {loss}
        loss.backward()
        near.step()
        """
    (edit,) = first_fix(program(source, loss=loss))["edits"]
    assert ("inputs=[x]" in edit["new"]) == is_limited


@pytest.mark.parametrize("sent", ["send(out)", "out"])
def test_stages_with_no_copy_of_their_own_get_advice(sent):
    source = """
        def send(tensor):
            return tensor.clone()
        out = client(torch.randn(5, 3))
        sent = {sent}
        sent.retain_grad()
        F.cross_entropy(server(sent), send(torch.ones(5).long())).backward()
        out.backward(sent.grad)
        near.step()
        """
    fix = first_fix(program(source, sent=sent))
    assert (fix["title"].startswith("Hand the next stage"), fix["edits"]) == (True, [])
