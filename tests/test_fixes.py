"""Each fix is applied and run, and the explanations are held to the truth."""

from pathlib import Path

import pytest
import torch

from gradwatch.diagnose.causes.catalogue import CAUSES
from gradwatch.diagnose.source import edits
from gradwatch.wording import entry
from programs import case, edited, gradients, parse, run
from test_errors import PROGRAMS, RELATED
from test_silent import WRONG

BROKEN = {name: parse(source) for name, source in (PROGRAMS | WRONG).items()}
# PyTorch allows no saved-tensor hooks in these, or does not send all their saves through them.
NO_REFERENCE = (
    "inside torch.func.grad",
    "a custom Function under vmap",
    "uncounted_write before the pullback",
    "hooks_skip_check",
    "checkpoint_recomputed",
    "kept_on_ctx",
)


def reference(program):
    """The gradients if every tensor had been copied as it was saved."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone):
        return gradients(run(program, watched=False))


@pytest.mark.parametrize("name", RELATED)
def test_edit_for_a_related_error_makes_it_run(name):
    program = parse(RELATED[name])
    repaired, fix = with_fix(program, run(program))
    assert not fix["keeps_result"]
    assert (run(repaired).error is None) == bool(fix["edits"])


def with_fix(program, outcome, index=0):
    fix = outcome.alarms[0]["fixes"][index]
    return edited(program, fix["edits"], outcome.reports[-1]), fix


@pytest.mark.parametrize("name", BROKEN)
def test_every_edit_repairs_and_keeps_its_promise(name):
    program = BROKEN[name]
    outcome = run(program)
    fixes = outcome.alarms[0]["fixes"]
    assert fixes
    for index in (index for index, fix in enumerate(fixes) if fix["edits"]):
        repaired, fix = with_fix(program, outcome, index)
        result = run(repaired)
        assert (result.error, result.alarms) == (None, []), fix["title"]
        if fix["keeps_result"] and not name.startswith(NO_REFERENCE):
            found = gradients(result)
            for key, expected in reference(program).items():
                torch.testing.assert_close(found[key], expected, rtol=1e-3, atol=1e-5)


START = "w = torch.randn(3, requires_grad=True)\n"
SHARED = {
    "another name": "y = w.exp()\nz = y\ny += 1\n(z * z).sum().backward()",
    "a list": "y = w.exp()\nkept = [y]\ny += 1\nkept[0].square().sum().backward()",
    "a growing list": "y, all = w.exp(), []\nall += [y]\ny *= 3\n(all[0] * y).sum().backward()",
    "an op that returns its input": "y = w.exp()\nz = y.float()\ny *= 3\n(z * y).sum().backward()",
    "a module that is called twice": """
relu = nn.ReLU(inplace=True)
a = w * 2
b = relu(a)
y = (a + b).tanh()
y = relu(y)
y.sum().backward()""",
    "a view": "y = w.exp()\nhead = y[:2]\ny *= 3\n(head.sum() + y.sum()).backward()",
    "an object": """
class Box:
    def keep(self, t):
        self.t = t
box = Box()
y = w.exp()
box.keep(y)
y *= 3
box.t.square().sum().backward()""",
    "an object, from a function": """
class Box:
    def keep(self, t):
        self.t = t
def loss(box):
    y = w.exp()
    box.keep(y)
    y *= 3
    return box.t.square().sum()
loss(Box()).backward()""",
    "an object that is read after the function": """
class Box:
    def keep(self, t):
        self.t = t
def make(box):
    y = w.exp()
    box.keep(y)
    y *= 3
box = Box()
make(box)
box.t.square().sum().backward()""",
    "the caller": "def grow(t):\n    t *= 3\ny = w.exp()\ngrow(y)\ny.square().sum().backward()",
    "the caller, by another name": """
def grown(t):
    return t.mul_(3)
y = w.exp()
z = y
z = grown(z)
(y * z).sum().backward()""",
    "a forward hook": """
act, seen = nn.Tanh(), []
act.register_forward_hook(lambda m, i, out: seen.append(out))
def loss():
    y = act(w)
    y *= 3
    return seen[0].square().sum()
loss().backward()""",
    "an in-place module's input": """
relu = nn.ReLU(inplace=True)
y = w.tanh()
z = relu(y)
(y + z).sum().backward()""",
    "no_grad": "y = w.exp()\nwith torch.no_grad():\n    y *= 3\ny.square().sum().backward()",
    "a narrower dtype": "y = w.half().exp()\ny += w * 1e3\n(y @ y.new_ones(3)).backward()",
    "precedence": "y = w.exp()\ny -= w - 2 * w\ny *= w + 1\ny.sum().backward()",
    "text that is not ASCII": "y = w.exp()\n标签 = '←'; y /= 2  # 注释\ny.sum().backward()",
}


@pytest.mark.parametrize("name", SHARED)
def test_first_fix_minds_whoever_else_sees_the_write(name):
    program = repaired = parse(START + SHARED[name].strip())
    repaired, fix = with_fix(repaired, run(repaired))
    result = run(repaired)
    if name == "a forward hook":  # no edit is sure to be right
        assert fix["edits"] == []
        return
    assert fix["keeps_result"]
    assert result.error is None
    torch.testing.assert_close(gradients(result), reference(program))


def first_edit(source):
    (edit,) = run(source).alarms[0]["fixes"][0]["edits"]
    return edit["line"], edit["new"]


def test_module_is_edited_where_it_was_built_even_in_an_unwatched_cell():
    assert first_edit("""
        # %% plain
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.before = nn.ReLU(inplace=True)
                self.after = nn.ReLU(True)
            def forward(self, x):
                x = self.before(x * 2).sigmoid()
                x = self.after(x)
                return x
        # %%
        Block()(torch.randn(3, requires_grad=True)).sum().backward()
    """) == (6, "        self.after = nn.ReLU(False)")


def test_operand_in_the_list_of_an_einsum_is_copied():
    assert first_edit("""
        q, queue = torch.randn(2, requires_grad=True), torch.randn(2, 3)
        loss = torch.einsum("c,ck->k", [q, queue.detach()]).sum()
        queue[:, 0] = 1
        loss.backward()
    """) == (3, 'loss = torch.einsum("c,ck->k", [q, queue.detach().clone()]).sum()')


def titles(source):
    return [(fix["title"], bool(fix["edits"])) for fix in run(source).alarms[0]["fixes"]]


@pytest.mark.parametrize(
    ("product", "is_copied"),
    [
        ("torch.Tensor.mul(a, b)", True),
        ("times(a, b)", True),
        ("operator.mul(a, b)", False),
        ("functools.partial(torch.mul, a)(b)", False),
        ("functools.reduce(torch.mul, [a, b])", False),
        ("math.prod([b, a])", False),
        ("list(map(torch.sin, [a]))[0]", False),
        ("list(map(nn.PReLU(), [a]))[0]", False),
    ],
)
def test_only_the_expression_that_passed_the_tensor_is_copied(product, is_copied):
    program = parse(f"""import functools, math, operator
{START}a, b, times = w * 1, w * 2, torch.mul
y = {product}
a.add_(1)
y.sum().backward()""")
    outcome = run(program)
    fixes = [fix for fix in outcome.alarms[0]["fixes"] if fix["edits"]]
    assert [fix["title"] for fix in fixes if "Copy" in fix["title"]] == [
        "Copy `a` at the line that saves it"
    ] * is_copied
    for fix in fixes:
        assert run(edited(program, fix["edits"], outcome.reports[0])).error is None


def test_a_number_that_a_sum_starts_from_is_not_taken_for_the_tensor():
    outcome = run(f"""{START}def train():
    penalty = w.square().sum()
    for _ in range(2):
        loss = 0.0
        loss += penalty
        loss.backward()
train()""")
    assert "the graph of `penalty`" in outcome.alarms[0]["headline"]


def test_parameter_written_in_a_forward_is_not_updated_for_good():
    assert first_edit("""
        class Token(nn.Module):
            def forward(self, shift):
                token = self.token
                token += shift
                return token
        module = Token()
        module.token = nn.Parameter(torch.ones(2))
        module(torch.ones(2))
    """) == (5, "        token = token + shift")


def test_write_that_is_made_for_others_to_see_is_not_made_out_of_place():
    offers = titles("""
        out = torch.randn(2, 2, requires_grad=True) * 1
        for row in out:
            row -= 1
        out.sum().backward()
    """)
    assert [has_edit for _, has_edit in offers] == [False]


@pytest.mark.parametrize(
    ("use", "keep", "name"),
    [
        ("center", "center = 0.9 * center + 0.1 * h.mean()", "center"),
        ("memory[-1].sum()", "memory.insert(0, h); memory = memory[:1] * 40", "memory"),
    ],
)
def test_carrier_is_not_the_name_that_has_gone_to_a_newer_tensor(use, keep, name):
    finding = run(f"""
        net, center, memory = nn.Linear(2, 2), torch.zeros(()), [torch.zeros(2)]
        for _ in range(2):
            h = net(torch.ones(2))
            (h * {use}).sum().backward()
            {keep}
    """).alarms[0]
    assert f"the graph of `{name}" in finding["headline"]


@pytest.mark.parametrize("arguments", ["", ", create_graph=False", ",\n", ", retain_graph=False"])
def test_gradient_in_a_loss_gets_create_graph(arguments):
    source = START + "u = w.sin().sum()\n(slope,) = torch.autograd.grad(u, w{})\n"
    source += "(slope - u).square().sum().backward()"
    program = parse(source.format(arguments))
    repaired, _ = with_fix(program, run(program))
    found = gradients(run(repaired))
    torch.testing.assert_close(found, gradients(run(source.format(", create_graph=True"))))


@pytest.mark.parametrize(
    "uses",
    [
        "torch.autograd.grad(y[0], w)[0].numpy()\ny.backward(torch.ones(3))",
        "for row in range(3):\n    torch.autograd.grad(y[row], w)[0].numpy()",
    ],
)
def test_gradient_that_is_no_part_of_the_loss_gets_retain_graph(uses):
    program = parse(START + "y = w.sin()\n" + uses)
    repaired, fix = with_fix(program, run(program))
    assert "retain_graph=True" in fix["edits"][0]["new"]
    assert run(repaired).error is None


@pytest.mark.parametrize(
    "write",
    [
        "(z - 1).square().sum().backward()\nz -= 0.1 * (z.grad + 0.01 * z)",
        "(g,) = torch.autograd.grad(z.exp().sum(), z, create_graph=True)\nz -= g",
        "z[:] = w\nopt = torch.optim.Adam([z])",
        "z = nn.Parameter(z)\nz.copy_(w)",
    ],
)
def test_leaf_that_is_trained_is_written_under_no_grad(write):
    program = parse(START + "z = torch.zeros(3, requires_grad=True)\n" + write)
    repaired, fix = with_fix(program, run(program))
    assert fix["title"] == "Write under `no_grad`"
    assert run(repaired).error is None


HELPER = """
def prepare(image):
    {write}
    return image
opt = torch.optim.SGD([w], 0.1)
for _ in range(3):
    opt.zero_grad()
    prepare(w).square().sum().backward()
    opt.step()
"""


@pytest.mark.parametrize("write", ["image *= 2", "image.mul_(2)"])
def test_helper_that_computes_with_a_trained_leaf_leaves_it_as_it_is(write):
    program = parse(START + HELPER.format(write=write))
    repaired, _ = with_fix(program, run(program))
    right = run(START + HELPER.format(write="image = image * 2")).namespace["w"]
    torch.testing.assert_close(run(repaired).namespace["w"], right)


@pytest.mark.parametrize(
    "forward",
    [
        "out = w\nout += 1",
        "out = w[:2]\nout *= 10",
        "out = 0\nfor _ in range(3):\n    w -= 0.1 * w\n    out = out + w",
    ],
)
def test_write_within_a_forward_pass_is_not_put_under_no_grad(forward):
    offers = titles(START + forward + "\nout.square().sum().backward()")
    assert offers
    assert not any("no_grad" in title for title, _ in offers)


@pytest.mark.parametrize(
    "use",
    [
        "slope = torch.autograd.functional.jacobian(energy, w)",
        "slope = torch.func.grad(energy)(w)",
        "(slope,) = torch.autograd.grad(energy(w), w)",
        "torch.autograd.functional.jacobian(energy, w)\nslope = torch.func.grad(energy)(w)",
    ],
)
def test_entry_that_a_function_fills_in_before_it_computes_gets_no_gradient(use):
    program = parse(START + "def energy(u):\n    u[0] = 1\n    return u.square().sum()\n" + use)
    repaired, _ = with_fix(program, run(program))
    names = run(repaired).namespace
    torch.testing.assert_close(names["slope"], 2 * names["w"].detach() * torch.arange(3).sign())


@pytest.mark.parametrize("rest", ["u[1] = 2\n    return u", "return torch.optim.SGD([u], 0.1)"])
def test_helper_that_only_fills_a_leaf_in_writes_under_no_grad(rest):
    source = START + f"def prepare(u):\n    u[0] = 1\n    {rest}\nmade = prepare(w)"
    assert titles(source) == [("Write under `no_grad`", True)]


def test_part_of_a_trained_leaf_is_computed_with_out_of_place():
    source = START + "opt = torch.optim.SGD([w], 0.1)\npart = w[:2]\n"
    source += "part *= 10\npart.sum().backward()"
    assert first_edit(source) == (5, "part = part * 10")


def test_weight_that_is_set_under_a_second_name_is_written_under_no_grad():
    source = START + "own = w\nown *= 0.1\nown.add_(1)\nprint(own, own.shape)"
    assert titles(source) == [("Write under `no_grad`", True)]


@pytest.mark.parametrize(("used", "has_edit"), [("whole", False), ("left * whole.ndim", True)])
def test_part_is_not_copied_if_the_whole_is_read_on(used, has_edit):
    source = START + "whole = w * 1\nleft, right = whole.split(2)\nleft *= 2\n"
    assert titles(source + f"({used}).sum().backward()")[0][1] == has_edit


FOR_THE_CALLER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.hooked = nn.Linear(3, 6), nn.Linear(3, 3)
        self.hooked.register_full_backward_hook(lambda *_: None)
        self.act = nn.ReLU(inplace=True)
    def adjust(self, t):
        {write}
        self.peak = t.max().item()
    def forward(self, x):
        h = {made}
        self.adjust(h)
        return h.sin().sum()
net = Net()
net(w).backward()
"""


@pytest.mark.parametrize("made", ["self.wide(x).chunk(2)[0]", "self.hooked(x)", "self.wide.bias"])
@pytest.mark.parametrize(
    "write", ["t *= 2", "t = self.act(t)", "for i in (0, 1): t[i] = 0", "u = t; u -= 1"]
)
def test_refused_write_that_a_helper_makes_for_its_caller_still_reaches_it(made, write):
    program = parse(START + FOR_THE_CALLER.format(made=made, write=write))
    right = gradients(run(START + FOR_THE_CALLER.format(made=f"{made}.clone()", write=write)))
    repaired, fix = with_fix(program, run(program))
    if fix["edits"]:
        torch.testing.assert_close(gradients(run(repaired)), right)
    else:
        assert write.startswith("u = t")


@pytest.mark.parametrize(
    "rest", ["skip = h\nh *= 2\nloss = h + skip", "skip = h\nloss = act(h) + skip"]
)
def test_second_name_for_a_refused_view_is_not_left_with_the_old_values(rest):
    start = "layer, act = nn.Linear(3, 3), nn.ReLU(inplace=True)\n"
    start += "layer.register_full_backward_hook(lambda *_: None)\nh = layer(w)\n"
    (fix,) = run(START + start + rest).alarms[0]["fixes"]
    assert (fix["edits"], "`skip`" in fix["effect"]) == ([], True)


def test_update_on_the_line_of_its_condition_goes_under_no_grad():
    source = START + "w.sum().backward()\nif w.grad is not None: w -= w.grad"
    assert first_edit(source)[1] == "with torch.no_grad():\n    if w.grad is not None: w -= w.grad"


def test_helper_that_sets_a_weight_writes_under_no_grad():
    helper = "def shrink(weight):\n    weight *= 0.1\n    return weight\n"
    assert titles(START + helper + "shrink(w)") == [("Write under `no_grad`", True)]
    assert "no_grad" not in titles(START + HELPER.format(write="image[0] = image[0] * 2"))[0][0]


def test_update_with_a_learned_rate_is_not_first_put_under_no_grad():
    source = START + "rate = torch.tensor(0.1, requires_grad=True)\n"
    source += "w.sum().backward()\nw -= rate * w.grad"
    first, second = titles(source)
    assert first[0].startswith("To learn through this update")
    assert second == ("Write under `no_grad`", True)


@pytest.mark.parametrize(
    ("later", "title"),
    [("", "Move the update of `layer.weight_u`"), ("layer.weight_u.data.mul_(2)", "Move `layer")],
)
def test_layer_that_updates_itself_is_to_leave_its_checkpoint(later, title):
    source = f"""
from torch.utils.checkpoint import checkpoint
layer = nn.utils.spectral_norm(nn.Linear(3, 3)).train({not later})
out = checkpoint(layer, w, use_reentrant=False)
{later}
out.square().sum().backward()
"""
    assert titles(START + source)[0][0].startswith(title)


def test_list_that_a_hook_fills_is_to_be_emptied():
    source = """
        net, kept = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), []
        net[1].register_forward_hook(lambda module, given, out: kept.append(out))
        for _ in range(2):
            loss = net(torch.ones(2)).sum() + sum(one.abs().mean() for one in kept)
            loss.backward()
        """
    assert titles(source)[0][0].startswith("Empty `kept` for each step")


def test_update_that_takes_its_own_gradient_is_not_put_under_no_grad():
    offers = titles(START + "w -= torch.autograd.grad(w.exp().sum(), w)[0]")
    assert offers == [("Write under `no_grad`", False)]


def test_array_that_is_written_for_the_tensors_sake_is_not_copied():
    source = START + "x = torch.ones(3)\ny = w * x\nnp.copyto(x.numpy(), 2)\ny.sum().backward()"
    assert first_edit(source) == (4, "y = w * x.clone()")


def test_blank_tensor_that_is_filled_with_results_needs_no_requires_grad():
    source = START + "out = torch.zeros(2, 3, requires_grad=True)\nout[0] = w * 2"
    assert first_edit(source) == (3, "out = torch.zeros(2, 3)")


@pytest.mark.parametrize(
    "clearing", ["w.grad = u.grad = None", "del w.grad", "w.grad.data.zero_()"]
)
def test_write_is_not_moved_past_backward_along_with_a_clearing(clearing):
    program = parse(f"""
        w, u = torch.randn(3), torch.randn(3)
        w.requires_grad_().grad = torch.zeros(3)
        y = u.requires_grad_() * w
        w.detach().add_(1)
        {clearing}
        y.sum().backward()
    """)
    outcome = run(program)
    edited_by = [fix["edits"] for fix in outcome.alarms[0]["fixes"] if fix["edits"]]
    assert edited_by
    for one in edited_by:
        assert gradients(run(edited(program, one, outcome.reports[-1])))["w"].any()


def test_item_of_a_list_is_replaced():
    source = START + "levels = [layer(w) for layer in (nn.Sequential(nn.Tanh()), nn.Tanh())]\n"
    source += "levels[0] += levels[1]\nlevels[0].sum().backward()"
    program = parse(source)
    repaired, _ = with_fix(program, run(program))
    torch.testing.assert_close(gradients(run(repaired)), reference(program))


def test_update_of_a_lists_items_is_not_sent_to_a_copy():
    offers = titles("""
        fast = [torch.randn(2, requires_grad=True) * 1]
        grads = torch.autograd.grad(fast[0].pow(3).sum(), fast, create_graph=True)
        for weight, grad in zip(fast, grads):
            weight -= 0.1 * grad
        fast[0].sum().backward()
    """)
    assert offers == [("Make new tensors, and put them in the place of the old", False)]


def test_array_that_was_made_for_a_plot_is_copied():
    program = parse(START + "y = w.exp()\nplot = y.detach().numpy()\nplot *= 9\ny.sum().backward()")
    outcome = run(program)
    repaired, _ = with_fix(program, outcome)
    assert "plot = y.detach().numpy().copy()" in repaired.cells[0]
    assert outcome.alarms[0]["alias_chain"][-1]["site"]["line"] == 4
    torch.testing.assert_close(gradients(run(repaired)), reference(program))


def test_write_from_a_second_call_is_told_as_such():
    program = parse("""
        u, v, w = torch.rand(2), torch.rand(2), torch.randn(2, 2, requires_grad=True)
        def norm():
            v.data = F.normalize(w.data.t() @ u, dim=0)
            u.data = F.normalize(w.data @ v, dim=0)
            return u.dot(w.mv(v))
        (norm() + norm()).backward()
    """)
    outcome = run(program)
    finding = outcome.alarms[0]
    assert "in a later call" in finding["explanation"][-1]
    assert finding["innocent"] == []
    assert finding["fixes"][0]["edits"][0]["new"] == "    return u.clone().dot(w.mv(v))"


def test_detach_whose_result_is_dropped_is_pointed_out():
    finding = run("""
        cell, state = nn.GRUCell(2, 2), torch.zeros(1, 2)
        for _ in range(2):
            state = cell(torch.ones(1, 2), state)
            state.detach()
            state.sum().backward()
    """).alarms[0]
    assert finding["warnings"][0]["remedy"] == "`state.detach()`"


def test_module_from_a_factory_is_edited_if_it_is_the_only_one():
    assert first_edit("""
        layers = [nn.Tanh()]
        layers.append(nn.Dropout(0.2, inplace=True))
        nn.Sequential(*layers)(torch.ones(3, requires_grad=True)).sum().backward()
    """) == (3, "layers.append(nn.Dropout(0.2, inplace=False))")


def test_one_fix_mends_every_stale_tensor_on_the_graph():
    program = parse(START + "y = w\n" + "y = y.tanh()\ny += w\n" * 5 + "y.sum().backward()")
    repaired, fix = with_fix(program, run(program))
    assert fix["title"].startswith("Make 5 edits")
    torch.testing.assert_close(gradients(run(repaired)), reference(program))


def test_write_in_installed_code_gets_no_edit_of_the_line_that_called_it(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "doubler.py").write_text("def double(leaf):\n    leaf *= 2\n")
    monkeypatch.syspath_prepend(folder)
    assert titles(START + "import doubler\ndoubler.double(w)") == [("Write under `no_grad`", False)]


@pytest.mark.parametrize("comment", ["# print(z.grad)", "# torch.optim.SGD([z])", "'z.grad'"])
def test_comment_changes_no_fix(comment):
    source = START + "z = torch.zeros(3, requires_grad=True)\nz[:] = w * 2\n"
    assert titles(source + comment) == titles(source)


def test_tensor_on_ctx_goes_to_save_for_backward():
    program = parse("""
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x
                return x * x
            @staticmethod
            def backward(ctx, grad):
                return 2 * ctx.x * grad
        w = torch.randn(3, requires_grad=True)
        h = w * 1
        y = Square.apply(h)
        h += 1
        y.sum().backward()
    """)
    repaired, _ = with_fix(program, run(program))
    assert "ctx.save_for_backward(x" in "".join(repaired.cells[0])
    outcome = run(repaired)
    assert outcome.alarms == []
    torch.testing.assert_close(gradients(outcome)["w"], 2 * outcome.namespace["w"].detach())


def test_fault_in_one_rewrite_costs_only_that_fix(monkeypatch):
    monkeypatch.delenv("GRADWATCH_STRICT")
    monkeypatch.setattr(edits, "spell_out", lambda *_: 1 / 0)
    (report,) = run(START + "y = w.exp()\ny += 1\ny.sum().backward()").reports
    assert report["status"] == "error"
    assert report["findings"][0]["fixes"][0]["title"].startswith("Copy the result")
    assert "ZeroDivisionError" in report["notices"][0]


def test_write_in_another_class_is_not_said_to_have_run_again():
    finding = run(case("halves_written_into_argument")).alarms[0]
    assert not any("later call" in sentence for sentence in finding["explanation"])


def test_view_of_a_leaf_is_not_called_the_leaf():
    finding = run(case("picture_rows_spliced_into_leaf")).alarms[0]
    assert "a view of `states`, a leaf" in finding["headline"]
    assert finding["explanation"][0].startswith("`states` is a leaf")
    assert finding["explanation"][1].startswith("`rows` is a view of it")


@pytest.mark.parametrize(
    ("name", "line"),
    {
        "halves_written_into_argument": "result = x.clone()",
        "heatmap_border_cleared": "heat = heat.clone()",
        "activation_first_after_shortcut": "self.act = nn.LeakyReLU(0.2, inplace=False)",
    }.items(),
)
def test_argument_that_no_caller_reads_again_is_mended_at_the_write(name, line):
    (edit,) = run(case(name)).alarms[0]["fixes"][0]["edits"]
    assert line in map(str.strip, edit["new"].splitlines())


def test_installed_code_is_never_edited(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "spoiler.py").write_text("def f(x):\n    y = x.exp()\n    y += 1\n    return y\n")
    monkeypatch.syspath_prepend(folder)
    finding = run("""
        import spoiler
        spoiler.f(torch.randn(3, requires_grad=True)).sum().backward()
    """).alarms[0]
    assert finding["writes"][0]["site"]["line"] == 3
    assert [fix["edits"] for fix in finding["fixes"]] == [[]]


def founding(name):
    finding = run(case(name)).alarms[0]
    remedies = {warning["remedy"]: warning["why"] for warning in finding["warnings"]}
    return finding, " ".join(finding["explanation"]), " ".join(finding["innocent"]), remedies


def why_not(remedies, word):
    return next(why for remedy, why in remedies.items() if word in remedy)


def test_truth_of_zeros_convolved_then_filled():
    finding, explanation, innocent, _ = founding("zeros_convolved_then_filled")
    assert "needs no gradient" in explanation
    assert "Both writes count: they took it from version 0 to 2" in explanation
    assert [(write["before"], write["after"]) for write in finding["writes"]] == [(0, 1), (1, 2)]
    assert "`odds`" in innocent
    assert "harmless" in innocent


def test_truth_of_meta_step_then_old_loss():
    finding, _, innocent, remedies = founding("meta_step_then_old_loss")
    assert finding["writes"][0]["label"] == "scaler.step(inner)"
    assert "(LayerNorm), which anomaly mode names, is not the cause" in innocent
    assert "no longer adds any gradient" in why_not(remedies, "detaching")


def test_truth_of_discriminator_steps_before_generator():
    finding, _, _, remedies = founding("discriminator_steps_before_generator")
    assert (finding["writes"][0]["label"], finding["writes"][0]["op"]) == (
        "judge_opt.step()",
        "addcdiv_",
    )
    assert "only hid the wrong gradient" in why_not(remedies, "downgrading")
    assert "mix" in why_not(remedies, "`inputs=`")
    again, first = finding["fixes"]
    assert "updated weights" in again["effect"]
    assert "from before the update" in first["effect"]
    assert "inputs=list(upscale.parameters())" in first["edits"][0]["new"]


def test_truth_of_physics_loss_after_step():
    finding, _, innocent, _ = founding("physics_loss_after_step")
    assert finding["headline"].startswith("`opt.step()` changed `head.weight`")
    assert "`zero_grad` is not the cause" in innocent
    assert "Freezing is not the cause" in innocent


def test_truth_of_stacked_codes_keep_their_graph():
    finding, explanation, _, remedies = founding("stacked_codes_keep_their_graph")
    assert "`first` was computed earlier and still carries its graph" in explanation
    assert "swaps one error for another" in why_not(remedies, "retain_graph")
    assert "first = first.detach()" in finding["fixes"][0]["edits"][-1]["new"]


@pytest.mark.parametrize(
    ("name", "cause"),
    {
        "residual_add_after_relu": "activation_overwritten",
        "inplace_dropout_after_activation": "inplace_module",
        "coupling_other_half_shifted": "view_or_alias",
        "visited_mask_updated": "buffer_reused",
        "teacher_averaged_before_backward": "weights_updated",
        "hidden_state_kept_with_graph": "graph_carried_over",
        "cells_update_cell_run_twice": "graph_carried_over",
        "gradient_hook_steps_tied_weight": "write_during_backward",
        "grad_accumulated_into_saved_grad": "grad_accumulated",
        "softmax_under_forward_mode": "inside_pytorch",
        "fused_step_before_actor_backward": "fused_optimizer",
        "batchnorm_stats_moved_after_eval": "running_statistics",
    }.items(),
)
def test_cause(name, cause):
    finding = run(case(name)).alarms[0]
    assert finding["cause"] == cause
    assert 2 <= len(finding["explanation"]) <= 3


def test_write_to_another_view_shows_the_chain_and_that_no_value_changed():
    finding = run(case("coupling_other_half_shifted")).alarms[0]
    assert [link["text"].split("`")[1] for link in finding["alias_chain"]] == [
        "state",
        "kept",
        "moved",
    ]
    assert "did not even change" in finding["explanation"][-1]


@pytest.mark.parametrize("cause", [cause.name for cause in CAUSES])
def test_cause_has_wording_and_a_section_in_the_docs(cause):
    assert entry(f"cause.{cause}.text") is not None
    manual = (Path(__file__).parents[1] / "docs" / "causes.md").read_text(encoding="utf-8")
    assert f"### `{cause}`" in manual


@pytest.mark.parametrize(
    "writing",
    [
        "for part in [y]:\n    part *= 2\nloss = sum(part.sum() for part in [y])",
        "part = y[:1]\npart *= 2\nloss = y.sum()",
    ],
)
def test_a_write_whose_only_use_is_through_another_name_is_not_dropped(writing):
    source = f"y = torch.ones(2, requires_grad=True).exp()\n{writing}\nloss.backward()"
    fixes = run(source).alarms[0]["fixes"]
    assert fixes
    assert all(fix["keeps_result"] for fix in fixes)


def test_a_fix_names_the_line_that_would_no_longer_see_the_write():
    source = """
y = torch.ones(2, requires_grad=True).exp()
part = y[:1]
part *= 2
total = y.sum()
(total + part.sum()).backward()"""
    unsure = run(source).alarms[0]["fixes"][-1]
    assert unsure["effect"].startswith("The same memory is used again at line 5,")
