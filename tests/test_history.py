"""The version history and the replay of small programs, against PyTorch's own numbers."""

from collections import Counter

import pytest

from programs import run

EXP = "x = torch.zeros(2, requires_grad=True)\ny = x.exp()\n"
TRAINING = """
    net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    state = {{name: value.clone() for name, value in net.state_dict().items()}}
    X = torch.randn(60, 4)
    for i in range({steps}):
        opt.zero_grad()
        net({batch}).square().mean().backward()
        opt.step()
    {after}
"""


def report_of(source, options=""):
    return run(source, options).reports[-1]


def code(report, located):
    return report["sites"][located["site"]]["code"].strip()


def lane(report, name):
    (index,) = (at for at, tensor in enumerate(report["tensors"]) if tensor["name"] == name)
    return index


def versions(report, name):
    writes = [write for write in report["writes"] if write["tensor"] == lane(report, name)]
    return [(w["before"], w["after"]) for w in sorted(writes, key=lambda write: write["step"])]


def saves(report, name):
    saved = (saved for node in report["nodes"] for saved in node.get("saved", ()))
    return [one for one in saved if one["tensor"] == lane(report, name)]


def step_texts(report, phase):
    return [step["text"] for step in report["steps"] if step["phase"] == phase]


def test_top_level_writes_of_one_form_get_a_row_each():
    report = report_of(EXP + "y += 1\nunused = x.tanh()\nunused += 2\ny.sum().backward()")
    rows = [(code(report, row), row["count"], row["harmless"]) for row in report["operations"]]
    assert rows == [("y += 1", 1, False), ("unused += 2", 1, True)]


def test_top_level_backwards_and_steps_are_kept_apart():
    twice = "loss = x.exp().sum()\nloss.backward()\nopt.step()\n" * 2
    report = report_of(EXP + "opt = torch.optim.SGD([x], lr=0.1)\n" + twice)
    for table, lines in (("backwards", [6, 9]), ("operations", [7, 10])):
        found = [(report["sites"][row["site"]]["line"], row["count"]) for row in report[table]]
        assert found == [(line, 1) for line in lines]
    assert versions(report, "x") == [(0, 1), (1, 2)]


def test_a_saved_view_has_its_own_shape():
    report = report_of(TRAINING.format(steps=2, batch="X[6 * i : 6 * i + 6]", after=""))
    for name, whole, saved in (("X", [60, 4], [6, 4]), ("net.2.weight", [1, 3], [3, 1])):
        assert report["tensors"][lane(report, name)]["shape"] == whole
        assert [one["shape"] for one in saves(report, name)] == [saved]


def test_a_flattened_tensor_is_saved_in_its_flat_shape():
    report = report_of("""
        images = torch.randn(5, 2, 3)
        nn.Sequential(nn.Flatten(), nn.Linear(6, 1))(images).sum().backward()
    """)
    assert [one["shape"] for one in saves(report, "images")] == [[5, 6]]


@pytest.mark.parametrize(("steps", "after"), [(6, "net.load_state_dict(state)"), (200, "")])
def test_weights_end_at_their_true_versions(steps, after):
    outcome = run(TRAINING.format(steps=steps, batch="X", after=after))
    report = outcome.reports[-1]
    for name, weight in outcome.namespace["net"].named_parameters("net"):
        assert report["tensors"][lane(report, name)]["version"] == weight._version
        assert versions(report, name)[-1] == (weight._version - 1, weight._version)


def test_a_write_through_data_leaves_the_version_alone():
    report = report_of(EXP + "y.data.add_(1)\ny.sum().backward()")
    assert versions(report, "y") == [(0, 0)]
    assert report["tensors"][lane(report, "y")]["version"] == 0
    assert "version" not in step_texts(report, "write")[0]


def test_a_write_through_data_has_the_version_of_its_own_moment():
    report = report_of(EXP + "y.data.add_(1)\ny += 1\ny.data.add_(1)\ny.sum().backward()")
    assert versions(report, "y") == [(0, 0), (0, 1), (1, 1)]


def test_each_write_keeps_its_own_result():
    report = report_of(EXP + "y += 1\ny *= 10\ny.sum().backward()", "--values")
    (saved,) = saves(report, "y")
    changes = [
        (code(report, report["steps"][one["step"]]), one["values"]) for one in saved["changes"]
    ]
    assert changes == [("y += 1", "[2, 2]"), ("y *= 10", "[20, 20]")]
    assert (saved["values"], saved["found_values"]) == ("[1, 1]", "[20, 20]")
    assert versions(report, "y") == [(0, 1), (1, 2)]
    arrows = report["findings"][0]["drawing"]["arrows"]
    assert [arrow["label"] for arrow in arrows] == ["saves", "writes v0 → v1", "v1 → v2"]


@pytest.mark.parametrize(
    "writes",
    [
        "array += 1\narray += 1\nloss.backward()",
        "array += 2\nloss.backward(retain_graph=True)\nrows.data.add_(5)",
    ],
)
def test_the_found_values_are_those_that_backward_read(writes):
    source = "array = np.ones(2, 'f')\nrows = torch.from_numpy(array)\nloss = (x * rows).sum()\n"
    outcome = run(EXP + source + writes, "--values")
    assert outcome.namespace["x"].grad.tolist() == [3, 3]
    assert outcome.alarms[0]["saved"]["found_values"] == "[3, 3]"
    assert saves(outcome.reports[-1], "rows")[0]["found_values"] == "[3, 3]"


def test_a_small_change_to_a_large_value_shows():
    source = "h = torch.full([2], 1e4)\nloss = (x * h).sum()\nh += 1\nloss.backward()"
    saved = run(EXP + source, "--values").alarms[0]["saved"]
    assert (saved["values"], saved["found_values"]) == ("[10000, 10000]", "[10001, 10001]")


def test_an_inplace_layer_is_named_as_itself():
    report = report_of("""
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True))
        net(torch.randn(3, 4)).sum().backward()
    """)
    modules = {node["name"]: node.get("module") for node in report["nodes"]}
    assert (modules["NativeBatchNormBackward0"], modules["ReluBackward0"]) == ("net.1", "net.2")
    assert report["tensors"][lane(report, "result of relu")]["within"] == "net.2"
    assert "`net.2`" in step_texts(report, "write")[-1]


def test_a_numpy_write_has_its_line_late_in_a_loop():
    outcome = run("""
        w, array = torch.ones(2, requires_grad=True), np.ones(2, "f")
        for step in range(100):
            y = (w * torch.from_numpy(array)).exp()
            if step == 99:
                y.detach().numpy()[0] += 1
            y.sum().backward()
    """)
    assert outcome.alarms[0]["writes"][0]["site"]["code"].strip() == "y.detach().numpy()[0] += 1"


@pytest.mark.parametrize("steps", [1, 3])
def test_a_replay_of_one_pass_among_several_says_so(steps):
    report = report_of(TRAINING.format(steps=steps, batch="X", after=""))
    is_said = f"only pass {steps} of `net(X).square()" in report.get("replay_notice", "")
    assert is_said == (steps > 1)


def test_a_replay_of_both_passes_of_a_line_leaves_none_out():
    report = report_of("""
        def scaled(x):
            scale = torch.ones(2)
            y = x * scale
            scale.data.mul_(2)
            return y
        torch.autograd.functional.jvp(scaled, torch.ones(2), torch.ones(2))
    """)
    assert len(report["backwards"]) == 2
    assert "replay_notice" not in report


def test_writes_within_one_call_of_a_library_are_not_called_its_runs():
    report = report_of(TRAINING.format(steps=2, batch="X", after="net.load_state_dict(state)"))
    counts = Counter()
    for row in report["operations"]:
        counts[row["label"], row.get("inner", False)] += row["count"]
    assert counts["net.load_state_dict(state)", True] == 4
    assert ("opt.step()", False) in counts


def test_a_step_that_spans_lines_does_not_credit_them_to_its_first():
    report = report_of(EXP + "for _ in range(300):\n    y = y.sin()\n    y = y.cos()")
    texts = step_texts(report, "forward")
    assert len(texts) > 100
    assert texts[1] == "`y = y.cos()` and what follows it add 4 nodes"


def test_the_replay_has_no_stray_write_from_an_earlier_turn():
    report = report_of("""
        x, y = torch.zeros(2, requires_grad=True), torch.ones(2)
        for i in range(3):
            x.exp().sum().backward()
            if i < 2:
                y.mul_(2)
    """)
    assert step_texts(report, "write") == []
    assert [row.get("tensors") for row in report["operations"] if row["count"] == 2] == [["y"]]


def test_a_gradient_that_is_zeroed_in_place_has_backwards_sums_too():
    loop = "for _ in range(3):\n    x.grad.zero_()\n    x.sum().backward()"
    outcome = run(EXP + "y.sum().backward()\n" + loop)
    report, version = outcome.reports[-1], outcome.namespace["x"].grad._version
    assert report["tensors"][lane(report, "x.grad")]["version"] == version
    assert versions(report, "x.grad")[-2:] == [(version - 2, version - 1), (version - 1, version)]


def test_a_parameter_made_in_a_function_has_its_variables_name():
    report = report_of("""
        def main():
            scale = nn.Parameter(torch.rand(2) + 1)
            scale.square().sum().backward()
        main()
    """)
    assert [tensor["name"] for tensor in report["tensors"]] == ["scale"]


def test_a_long_loop_replays_one_turn_and_its_last_update():
    report = report_of(TRAINING.format(steps=100, batch="X", after=""))
    drawn = report["backwards"][0].get("number", 100)
    assert f"only pass {drawn} of" in report["replay_notice"]
    for name in ("net.0.bias", "net.2.weight"):
        assert set(versions(report, name)) == {(drawn, drawn + 1), (100, 101)}
    assert step_texts(report, "write")[-1].startswith("after turns" if drawn < 100 else "`opt")


def test_values_that_their_own_op_overwrote_are_not_shown_as_saved():
    outcome = run(EXP + "z = y + 1\nz.mul_(z)\nz.sum().backward()", "--values")
    assert outcome.alarms[0]["saved"].get("values", "[2, 2]") == "[2, 2]"


def test_a_custom_function_saves_after_the_writes_within_it():
    report = report_of("""
        class Shifted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                shifted = values.clone()
                shifted += 1
                ctx.save_for_backward(shifted)
                return shifted.exp()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0].exp()

        Shifted.apply(torch.zeros(2, requires_grad=True)).sum().backward()
    """)
    (write,), (node,) = report["writes"], (one for one in report["nodes"] if one.get("saved"))
    assert node["saved"][0]["version"] == write["after"] == 1
    assert node["step"] > write["step"]


@pytest.mark.parametrize(
    ("use", "name"),
    [
        ("actor.forward(x)", "actor.layers.0.weight"),
        ("actor.sample(x)", "actor.layers.0.weight"),
        ("Agent(actor).act(x)", "policy.layers.0.weight"),
        ("[actor][0].sample(x)", "Actor.layers.0.weight"),
    ],
)
def test_a_layer_is_named_for_the_module_whose_method_called_it(use, name):
    report = report_of(f"""
        class Actor(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(2, 2)])
            def forward(self, x):
                return sum([layer(x) for layer in self.layers])
            def sample(self, x):
                return self.forward(x)
        class Agent:
            def __init__(self, policy):
                self.policy = policy
            def act(self, x):
                return self.policy.sample(x)
        def main(actor, x):
            {use}.sum().backward()
        main(Actor(), torch.ones(1, 2, requires_grad=True))
    """)
    assert name in [tensor["name"] for tensor in report["tensors"]]


def test_a_write_in_a_hook_is_replayed_before_the_node_that_reads_it():
    report = report_of("""
        h = torch.randn(3, requires_grad=True).exp()
        out = h * 2
        @out.register_hook
        def double(grad):
            h.data.mul_(2)
        out.sum().backward()
    """)
    *_, write, read = report["steps"]
    assert write["phase"] == "write"
    assert "`ExpBackward0`, which reads `h`" in read["text"]
