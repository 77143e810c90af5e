"""`--nan` names where values that are not finite began, and passes over the harmless ones."""

import re
import textwrap

import pytest
import torch

import gradwatch
import programs
from gradwatch.format.files import validate
from gradwatch.render.palette import PURPLE, RED
from reporting import watch_source

MODEL = """\
net, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randn(5, 2)
opt = torch.optim.SGD(net.parameters(), 0.1)

def train(loss_at, steps=3, scaler=torch.amp.GradScaler("cpu", enabled=False)):
    for step in range(steps):
        opt.zero_grad()
        scaler.scale(loss_at(step)).backward()
        scaler.step(opt)
        scaler.update()
"""

# Each has its cause, words of its explanation and of its remedy, and the program.
SPOILED = {
    "root_of_zero": ("nan_in_backward", "`squares` is 0 in 5 of 25 values", "base above 0", """
        class Spread(nn.Module):
            def forward(self, points):
                squares = (points[:, None] - points).square().sum(-1)
                return squares.sqrt().mean()  # @write
        train(lambda step: Spread()(net(x)))
        """),
    "square_that_overflows": ("nan_in_forward", "too large for its dtype", "learning rate", """
        opt.param_groups[0]["lr"] = 1000
        def loss_at(step):
            return ((net(x) - y) ** 2).mean()  # @write
        train(loss_at, 20)
        """),
    "quotient_that_overflows": ("nan_in_forward", "too large for its dtype", "scale the values", """
        scores = (net(x).relu() * 1e3).half()
        sharp = scores / 1e-3  # @write
        sharp.sum().backward()
        """),
    "zero_that_is_no_divisor": ("nan_in_forward", "softmax is 0 / 0", "Leave one entry", """
        scores = net(x).relu().masked_fill(torch.arange(5)[:, None] == 1, -torch.inf) / 8
        scores.softmax(1).square().sum().backward()  # @write
        """),
    "mask_as_divisor": ("nan_in_forward", "`kept` is 0", "divisor", """
        kept = y > 0
        (net(x) * kept / kept).sum().backward()  # @write
        """),
    "beside_a_missing_label": ("nan_in_forward", "`y` is negative", "argument above 0", """
        y[0, 0] = float("nan")
        known = ~y.isnan()
        logs = y.log()  # @write
        F.mse_loss(net(x)[known], logs[known]).backward()
        """),
    "arc_at_the_edge": ("nan_in_backward", "at or beyond ±1", "argument inside", """
        cosine = (net(x) * 100).tanh()
        cosine.acos().sum().backward()  # @write
        """),
    "masked_too_late": ("nan_in_forward", "`out` is negative", "base above 0", """
        out = net(x)
        root = out.sqrt()  # @write
        torch.where(out > 0, root, 0).sum().backward()
        """),
    **{
        f"through_{name}": ("nan_in_forward", "`out` is negative", "argument above 0", f"""
        out = net(x)
        logs = out.log()  # @write
        ({onward} * y).sum().backward()
        """)
        for name, onward in [
            ("complex_numbers", "torch.fft.ifft(torch.fft.fft(logs)).real"),
            ("a_sparse_tensor", "logs.to_sparse().to_dense()"),
            ("a_compressed_tensor", "logs.to_sparse_csr().to_dense()"),
            ("vmap", "torch.vmap(torch.tanh)(logs)"),
        ]
    },
    "under_vmap": ("nan_in_forward", "`row` is negative", "argument above 0", """
        def score(row):
            return row.log()  # @write
        torch.vmap(score)(net(x)).square().sum().backward()
        """),
    "log_of_zero": ("nan_in_forward", "`chances` is 0", "argument above 0", """
        def entropy(scores):
            chances = (scores * 1e4).softmax(1)
            logs = chances.log()  # @write
            return -(chances * logs).sum()
        train(lambda step: entropy(net(x)))
        """),
    "empty_mask": ("nan_in_forward", "`mask.sum()` is 0", "divisor", """
        def loss_at(step):
            mask = torch.full((5, 2), float(step < 7))
            return (net(x) * mask).sum() / mask.sum()  # @write
        train(loss_at, 9)
        """),
    "last_batch_of_one": ("nan_in_forward", "one value has no spread", "too few values", """
        def loss_at(step):
            out = net(x.split(2)[step])
            spread = out.std(0)  # @write
            return (out / (spread + 1e-5)).sum()
        train(loss_at)
        """),
    "mean_of_nothing": ("nan_in_forward", "`chosen` is empty", "too few values", """
        chosen = net(x)[y > 100]
        level = chosen.mean()  # @write
        (net(x) * level).sum().backward()
        """),
    "mask_by_a_product": ("nan_in_forward", "NaN for 0 × ∞", "`masked_fill`", """
        mask = torch.eye(5, 2) * -torch.inf  # @write
        (net(x) + mask).softmax(1).square().sum().backward()
        """),
    "entropy_under_a_mask": ("nan_in_forward", "`logs` is infinite in 2", "`masked_fill`", """
        logs = net(x).masked_fill(torch.eye(5, 2) > 0, -torch.inf).log_softmax(1)
        terms = logs.exp() * logs  # @write
        terms.sum().backward()
        """),
    "equal_eigenvalues": ("nan_in_backward", "of a tensor within `linalg_eigh`", "apart", """
        _, vectors = torch.linalg.eigh(torch.eye(2) + 0 * net(x)[:2])  # @write
        (vectors * y[:2]).sum().backward()
        """),
    "target_too_long": ("nan_in_forward", "cannot fit", "zero_infinity", """
        logs = net(x)[:, None].log_softmax(2)
        loss = F.ctc_loss(logs, torch.ones(1, 4, dtype=torch.long), [5], [4])  # @write
        loss.backward()
        """),
    "inside_a_library": ("nan_in_forward", "An input of `div` is 0", "divisor", """
        normal = torch.distributions.Normal(net(x), 0.0, validate_args=False)
        logs = normal.log_prob(y)  # @write
        logs.sum().backward()
        """),
    "overflow": ("nan_in_forward", "`exp` overflows", "Bound the argument", """
        weights = (net(x) * 1e3).exp()  # @write
        (weights / weights.sum()).square().sum().backward()
        """),
    "row_of_padding": ("nan_in_forward", "masked with −∞ throughout", "unmasked", """
        padding = torch.arange(5)[:, None] == 4
        scores = net(x).masked_fill(padding, -torch.inf)
        attention = scores.softmax(1)  # @write
        (attention * y).sum().backward()
        """),
    "missing_value": ("nan_in_forward", "already holds NaN, in 1 of 15", "Check the data", """
        table = np.ones((5, 3), "f")
        table[2, 1] = np.nan
        out = net(torch.from_numpy(table))  # @write
        F.mse_loss(out, y).backward()
        """),
    "adam_in_half": ("nan_in_update", "finite before this step", "float32", """
        net.half()
        opt = torch.optim.Adam(net.parameters())
        for _ in range(2):
            net(torch.eye(3)[0].half()).square().sum().backward()
            opt.step()  # @write
        """),
    "gradient_over_its_norm": ("nan_in_update", "is 0 in 1 of 1", "divisor", """
        for _ in range(2):
            (net(x) * 0).sum().backward()
            net.bias.grad /= net.bias.grad.norm()  # @write
            opt.step()
        """),
    "step_by_hand": ("nan_in_update", "is 0 in 1 of 1", "divisor", """
        for _ in range(2):
            (net(x) * 0).sum().backward()
            with torch.no_grad():
                direction = net.bias.grad / net.bias.grad.norm()  # @write
                net.bias -= 0.1 * direction
        """),
    "step_through_data": ("nan_in_update", "put into the weights", "divisor", """
        for _ in range(2):
            (net(x) * 0).sum().backward()
            net.bias.data -= net.bias.grad / net.bias.grad.norm()  # @write
        """),
    "direction_of_an_attack": ("nan_in_update", "A later forward pass", "divisor", """
        (net(x.requires_grad_()) * 0).sum().backward()
        direction = x.grad / x.grad.norm()  # @write
        net(x.detach() + direction).sum().backward()
        """),
    "factor_from_a_gradient": ("nan_in_update", "`length` is 0", "divisor", """
        (slope,) = torch.autograd.grad((net(x) * 0).sum(), net.bias)
        with torch.no_grad():
            length = slope.square().sum().sqrt()
            balance = 1 / length  # @write
        (balance * net(x).sum()).backward()
        """),
    "step_of_a_plain_tensor": ("nan_in_update", "A later forward pass", "divisor", """
        point = torch.ones(3, requires_grad=True)
        for _ in range(2):
            (point.square() * 0).sum().backward()
            with torch.no_grad():
                point -= point.grad / point.grad.norm()  # @write
        """),
    "teacher_of_an_attack": ("nan_in_forward", "is negative", "above 0", """
        class Teacher(nn.Module):
            def forward(self, batch):
                return batch.log()  # @write
        net(x.requires_grad_()).sum().backward()
        target = Teacher()(x.detach() + x.grad.sign())
        F.mse_loss(net(x), target[:, :2]).backward()
        """),
    "pole_beside_a_dropped_one": ("nan_in_backward", "`hidden * 0` is 0", "base above 0", """
        hidden = net(x)
        flat = (hidden * 0).sqrt()  # @write
        (flat + hidden.relu().sqrt()).sum().backward()
        """),
    "result_of_grad_above_a_relu": ("nan_in_backward", "`hidden` is 0", "base above 0", """
        hidden = net(x).relu()
        total = hidden.sqrt().sum()  # @write
        torch.autograd.grad(torch.amp.GradScaler("cpu").scale(total), hidden)
        """),
    "pole_in_the_second_part": ("nan_in_backward", "is 0", "base above 0", """
        roots = (net(x) * 0).sqrt()  # @write
        cut = roots.detach().requires_grad_()
        torch.amp.GradScaler("cpu").scale(cut.sum()).backward()
        roots.backward(cut.grad)
        """),
    **{
        f"padding_that_the_loss_ignores{name}": ("nan_in_forward", "masked with", "unmasked", f"""
        def loss_at(step):
            scores = net(x).masked_fill(torch.arange(5)[:, None] == 4, -torch.inf)
            attention = scores.softmax(1)  # @write
            logits = (attention[None] * net(x)).flatten(0, 1)
            return F.cross_entropy(logits, torch.tensor([0, 1, 0, 1, -100]))
        train(loss_at, scaler=torch.amp.GradScaler("cpu", enabled={bool(name)}))
        """)
        for name in ("", "_under_a_scaler")
    },
    "sigmoid_that_rounds_to_one": ("nan_in_forward", "infinite at −1", "above −1", """
        chances = (net(x) + 50).sigmoid()
        torch.log1p(-chances).sum().backward()  # @write
        """),
    "result_of_grad": ("nan_in_backward", "is 0", "base above 0", """
        length = (net(x) * 0).square().sum().sqrt()  # @write
        torch.autograd.grad(length, net.weight)
        """),
    "under_a_scaler": ("nan_in_backward", "is 0", "base above 0", """
        def root(out):
            return (out - out.detach()).square().sum().sqrt()  # @write
        train(lambda step: root(net(x)), scaler=torch.amp.GradScaler("cpu"))
        """),
    "in_a_checkpoint": ("nan_in_backward", "", "base above 0", """
        from torch.utils.checkpoint import checkpoint
        def length(out):
            return (out * 0).square().sum().sqrt()  # @write
        checkpoint(length, net(x), use_reentrant=False).backward()
        """),
    "in_a_reentrant_checkpoint": ("nan_in_backward", "is 0", "base above 0", """
        from torch.utils.checkpoint import checkpoint
        def length(out):
            return (out * 0).square().sum().sqrt()  # @write
        checkpoint(length, net(x), use_reentrant=True).backward()
        """),
    "overflow_in_place": ("nan_in_forward", "range from", "Check the values", """
        def loss_at(step):
            hidden = net(x).half() + 4e4
            hidden += torch.full_like(hidden, 4e4)  # @write
            return F.layer_norm(hidden.float(), [2]).square().sum()
        train(loss_at)
        """),
    "list_divided_in_place": ("nan_in_forward", "plain number, and it is 0", "divisor", """
        parts = [net(x), net(x)]
        torch._foreach_div_(parts, 0.0)  # @write
        torch.cat(parts).softmax(1).square().sum().backward()
        """),
    "count_of_zero": ("nan_in_forward", "plain number, and it is 0", "divisor", """
        loss = net(x).relu().sum() / len(y[y > 100])  # @write
        loss.backward()
        """),
    "number_over_zero": ("nan_in_forward", "is 0 in 10 of 10", "divisor", """
        inverse = 0 / (net(x) * 0)  # @write
        inverse.sum().backward()
        """),
    "weight_from_numpy": ("nan_in_forward", "number that `mul` was given is NaN", "the data", """
        balance = np.float32(0) / np.float32(0)
        loss = F.mse_loss(net(x), y) * balance  # @write
        loss.backward()
        """),
    "data_scaled_in_place": ("nan_in_forward", "already holds NaN", "Check the data", """
        batch = torch.from_numpy(np.where(np.eye(5, 3), np.nan, 1).astype("f"))
        batch -= 0.5
        net(batch).square().sum().backward()  # @write
        """),
    "buffer_that_was_cleaned": ("nan_in_forward", "is 0", "divisor", """
        scale = (-y.abs()).log()
        scale.fill_(1)
        scale /= y * 0  # @write
        (net(x) * scale).sum().backward()
        """),
    "overflow_that_is_not_skipped": ("nan_in_update", "must be skipped", "Skip a step", """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(net(x).float(), y)
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            opt.step()  # @write
            scaler.update()
        """),
    "in_a_checkpoint_under_a_scaler": ("nan_in_backward", "", "base above 0", """
        from torch.utils.checkpoint import checkpoint
        def length(out):
            return (out * 0).square().sum().sqrt()  # @write
        scaler = torch.amp.GradScaler("cpu")
        train(lambda step: checkpoint(length, net(x), use_reentrant=False), scaler=scaler)
        """),
    "labels_all_ignored": ("nan_in_forward", "A mean needs one value", "too few values", """
        loss = F.cross_entropy(net(x), torch.full((5,), -100))  # @write
        loss.backward()
        """),
    "logarithms_as_a_target": ("nan_in_forward", "`teacher` is negative", "as the target", """
        teacher = y.log_softmax(1)
        loss = F.kl_div(net(x).log_softmax(1), teacher, reduction="sum")  # @write
        loss.backward()
        """),
    "root_within_a_call": ("nan_in_backward", "A tensor within `length` is 0", "base", """
        @torch.overrides.wrap_torch_function(lambda out: (out,))
        def length(out):
            return (out * 0).square().sum().sqrt()
        length(net(x)).backward()  # @write
        """),
    "smoothing_over_a_mask": ("nan_in_forward", "`scores` is infinite in 2", "masked entries", """
        scores = net(x).masked_fill(torch.eye(5, 2) > 0, -torch.inf)
        labels = torch.tensor([1, 0, 0, 0, 0])
        loss = F.cross_entropy(scores, labels, label_smoothing=0.1)  # @write
        (loss / 2 + net.bias.sum()).backward()
        """),
    "divisor_after_a_mask": ("nan_in_forward", "`heat` is 0", "divisor", """
        scores, heat = net(x) + torch.ones(5, 2).tril().log(), torch.zeros(())
        cooled = scores / heat  # @write
        cooled.softmax(1)[:, 0].sum().backward()
        """),
    "padding_after_a_mask": ("nan_in_forward", "masked with −∞ throughout", "unmasked", """
        scores = net(x) + torch.ones(5, 2).tril().log()
        padded = scores + torch.zeros(5, 1).masked_fill(torch.arange(5)[:, None] == 4, -torch.inf)
        attention = padded.softmax(1)  # @write
        (attention * y).sum().backward()
        """),
    "logarithm_before_a_padded_divisor": ("nan_in_forward", "is negative", "above 0", """
        logs = (net(x)[:, 0] * 0 + torch.tensor([-1.0, 1, 1, 1, 1])).log()  # @write
        (logs / torch.tensor([1.0, 1, 1, 1, 0]))[:4].sum().backward()
        """),
    "underflow_before_a_softmax": ("nan_in_forward", "`density` is 0", "above 0", """
        density = (-(net(x) - 100 * torch.eye(5, 1)).square()).exp()
        logs = density.log()  # @write
        (logs.softmax(1) * y).sum().backward()
        """),
    "mask_from_a_table": ("nan_in_forward", "is infinite in 2", "masked entries", """
        allowed = torch.zeros(3, 2)
        allowed[1, 1] = -torch.inf
        scores = net(x[:2]) + allowed[torch.tensor([1, 1])]
        loss = F.cross_entropy(scores, torch.tensor([0, 1]))  # @write
        loss.backward()
        """),
    "zero_in_xlogy": ("nan_in_forward", "`chances` is 0", "above 0", """
        chances = torch.eye(5, 2)
        torch.xlogy(net(x).exp(), chances).sum().backward()  # @write
        """),
    "label_in_a_list": ("nan_in_forward", "was given is NaN", "Check the data", """
        labels = torch.tensor([1.0, float("nan")])  # @write
        (net(x) - labels).square().nanmean().backward()
        """),
    "sum_over_a_batch_in_half": ("nan_in_backward", "ends at 65,504", "float32", """
        shift = nn.Parameter(torch.zeros(2).half())
        hidden = torch.zeros(700, 2).half() + shift  # @write
        (hidden.float() * 100).sum().backward()
        """),
    "sum_over_passes_in_half": ("nan_in_backward", "sum that overflowed", "float32", """
        scale = nn.Parameter(torch.ones(1).half())
        for _ in range(4):
            (scale * 2e4).sum().backward()  # @write
        """),
    **{
        f"under_{name}": ("nan_in_backward", "is 0", "base above 0", f"""
        def length(row):
            return (row * 0).square().sum().sqrt()  # @write
        {call}
        """)
        for name, call in [
            ("func_grad", "torch.func.grad(length)(x)"),
            ("vmap_of_grad", "torch.vmap(torch.func.grad(length))(x)"),
        ]
    },
    "custom_backward": ("nan_in_backward", "was finite", "", """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                return values.clone()
            @staticmethod
            def backward(ctx, gradient):
                return gradient / 0
        Root.apply(net(x)).sum().backward()  # @write
        """),
}  # fmt: skip

HEALTHY = {
    "causal_mask": """
        mask = torch.full((5, 5), -torch.inf).triu(1)
        train(lambda step: ((net(x) @ y.T + mask).softmax(1) @ y).sum())
        """,
    "mask_by_a_logarithm": """
        allowed = torch.eye(5, 2) + torch.tensor([1.0, 0.0])
        train(lambda step: (net(x) + allowed.log()).softmax(1).square().sum())
        """,
    "labels_that_are_missing": """
        y[0] = torch.nan
        known = ~y.isnan()
        train(lambda step: F.mse_loss(net(x)[known], y[known]))
        """,
    "metric_that_is_nan": """
        def loss_at(step):
            print(net(x)[:0].mean().item())
            return net(x).square().mean()
        train(loss_at)
        """,
    "mask_made_in_place": """
        def loss_at(step):
            scores = net(x) @ y.T
            scores.masked_fill_(torch.ones(5, 5).triu(1) > 0, -torch.inf)
            scores /= 2
            return (scores.softmax(1) @ y).sum()
        train(loss_at)
        """,
    "overflows_in_a_checkpoint": """
        from torch.utils.checkpoint import checkpoint
        def root(out):
            return (out.half().square() + 1e-3).sqrt().float().mean()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        train(lambda step: checkpoint(root, net(x), use_reentrant=False), 10, scaler)
        assert scaler.get_scale() < 2.0**20
        """,
    "overflows_for_a_temperature_in_a_checkpoint": """
        from torch.utils.checkpoint import checkpoint
        heat = torch.tensor(0.05, requires_grad=True)
        opt.add_param_group({"params": [heat], "lr": 0})
        def cooled(out):
            return (out.half().abs() / heat).float().mean() / 100
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        train(lambda step: checkpoint(cooled, net(x), use_reentrant=False), 10, scaler)
        assert scaler.get_scale() < 2.0**18
        """,
    "best_of_a_masked_row": """
        def loss_at(step):
            best = net(x).masked_fill(torch.arange(5)[:, None] == 4, -torch.inf).amax(1)
            return best[:4].sum()
        train(loss_at)
        """,
    "masked_result_with_a_given_gradient": """
        best = net(x).masked_fill(torch.arange(5)[:, None] == 4, -torch.inf).amax(1)
        best.backward(torch.tensor([1.0, 1, 1, 1, 0]))
        """,
    "gradients_of_each_sample": """
        def loss_of(row, spread):
            return ((row + torch.tensor([0, 0, -torch.inf])) / spread).softmax(0)[0]
        torch.vmap(torch.func.grad(loss_of))(x, torch.ones(5))
        torch.func.jacrev(torch.sin)(x)
        """,
    "root_after_relu": "train(lambda step: net(x).relu().sqrt().sum())",
    "a_loss_that_only_its_scale_overflows": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126)
        train(lambda step: F.mse_loss(net(x), y) + 100, 10, scaler)
        """,
    "overflows_that_a_scaler_expects": """
        def loss_at(step):
            with torch.autocast("cpu", torch.float16):
                return F.mse_loss(net(x).tanh().float(), y)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        train(loss_at, 10, scaler)
        assert scaler.get_scale() < 2.0**22
        """,
}


def program(expect, body):
    return programs.parse(f"# expect: {expect}\n{MODEL}{textwrap.dedent(body)}")


@pytest.mark.parametrize("name", SPOILED)
def test_the_line_the_input_and_the_remedy_are_named(name):
    cause, fact, remedy, body = SPOILED[name]
    finding = programs.check(program("nan", body), "--nan")
    report = gradwatch.last().to_dict()
    validate(report)
    assert (finding["cause"], report["status"], len(report["findings"])) == (cause, "nan", 1)
    assert fact in " ".join(finding["explanation"])
    assert remedy in finding["fixes"][0]["title"]


def test_complex_data_is_said_to_have_brought_its_nan():
    body = """
        spectrum = torch.from_numpy(np.full((5, 2), np.nan, np.complex64))
        (net(x) * spectrum).abs().sum().backward()  # @write
        """
    assert "was given NaN" in programs.check(program("nan", body), "--nan")["headline"]


@pytest.mark.parametrize("name", ["missing_value", "overflow_that_is_not_skipped"])
def test_a_line_that_was_given_them_is_not_said_to_have_made_them(name):
    finding = programs.check(program("nan", SPOILED[name][-1]), "--nan", plain_too=False)
    assert "was given" in finding["headline"]
    assert "[1] Received values that are not finite" in str(gradwatch.last())


def test_remedies_are_said_to_fail_only_where_a_gradient_is_spoiled():
    spoiled, finite = (
        programs.check(program("nan", SPOILED[name][-1]), "--nan", plain_too=False)
        for name in ("mean_of_nothing", "labels_all_ignored")
    )
    assert (bool(spoiled["warnings"]), finite["warnings"]) == (True, [])


def test_an_exponent_is_not_blamed_for_the_base_that_was_overwritten():
    body = "(net(x) * 1).pow_(torch.tensor(-0.5)).sum().backward()  # @write"
    finding = programs.check(program("nan", body), "--nan")
    assert "is negative" not in " ".join(finding["explanation"])


def test_every_spoiled_weight_is_listed_when_the_values_come_in_at_several_nodes():
    body = """
        attention, hidden = nn.MultiheadAttention(2, 1), net(x)
        padding = torch.ones(5, dtype=torch.bool)
        attention(hidden, hidden, hidden, key_padding_mask=padding)[0].sum().backward()  # @write
        """
    finding = programs.check(program("nan", body), "--nan", plain_too=False)
    gradients = programs.gradients(programs.run(program("nan", body), watched=False)).values()
    assert len(finding["leaves"]) == sum(bool(one.isnan().any()) for one in gradients) > 1


@pytest.mark.parametrize(
    ("name", "entrance"),
    [("mask_by_a_product", "AddBackward0"), ("factor_from_a_gradient", "MulBackward0")],
)
def test_a_call_outside_the_graph_has_its_own_box_that_points_where_its_values_enter(
    name, entrance
):
    finding = programs.check(program("nan", SPOILED[name][-1]), "--nan")
    drawing = finding["drawing"]
    assert drawing["writer"]["title"] == finding["writes"][0]["label"]
    assert "write" not in [marked["role"] for marked in drawing["nodes"]]
    (arrow,) = drawing["arrows"]
    assert gradwatch.last().to_dict()["nodes"][arrow["end"]]["name"] == entrance


@pytest.mark.parametrize(
    "name", ["direction_of_an_attack", "factor_from_a_gradient", "step_of_a_plain_tensor"]
)
def test_a_call_that_works_on_a_gradient_is_no_part_of_the_forward_pass(name):
    finding = programs.check(program("nan", SPOILED[name][-1]), "--nan", plain_too=False)
    assert "from a gradient after backward" in finding["headline"]
    assert "in the forward pass" not in str(gradwatch.last())


def test_two_places_are_numbered_from_one_and_keep_their_colours():
    programs.check(program("nan", SPOILED["root_of_zero"][-1]), "--nan", plain_too=False)
    report = gradwatch.last()
    places = report.findings[0].places
    assert [(place.number, place.role) for place in places] == [(1, "write"), (2, "backward")]
    assert re.findall(r"^ *\[(\d)\] ", str(report), re.MULTILINE) == ["1", "2"]
    badges = re.findall(r'bgcolor="(#\w+)" width.*?<b>(\d)</b>', report.to_graphviz().source)
    assert (RED, "1") in badges
    assert set(badges) <= {(RED, "1"), (PURPLE, "2")}


@pytest.mark.parametrize("name", HEALTHY)
def test_values_that_reach_no_gradient_are_no_alarm(name):
    outcome = programs.run_unchanged(program("clean", HEALTHY[name]), "--nan")
    assert (outcome.error, outcome.findings) == (None, [])
    assert outcome.reports[0]["headline"].startswith("No problems")


@pytest.mark.parametrize(
    ("name", "told"), [("root_of_zero", "The values of"), ("arc_at_the_edge", "The gradient of")]
)
def test_without_the_option_it_is_suggested(name, told):
    (report,) = programs.run(program("clean", SPOILED[name][-1])).reports
    assert (report["status"], report["findings"]) == ("clean", [])
    assert told in report["headline"]
    assert "`net.weight`" in report["headline"]
    assert "`--nan`" in report["headline"]
    assert report["caution"]


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_the_node_is_the_one_that_anomaly_mode_names(tmp_path):
    source = "import torch\nx = torch.zeros(2, requires_grad=True)\n(x.sqrt() * 0).sum().backward()"
    alarms = []
    report = watch_source(tmp_path, source, nan=True, on_alarm=alarms.append)
    assert [one.status for one in (*alarms, report)] == ["nan", "nan"]
    name = report.findings[0].node.name
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=name):
        exec(source, {})


@pytest.mark.parametrize(
    "source",
    [
        "net.bias.register_hook(lambda grad: grad / grad.norm()); (net(x) * 0).sum().backward()",
        "(net.bias + 1).backward(torch.full((2,), torch.nan))",
    ],
)
def test_a_nan_that_no_node_makes_is_found_at_its_leaf(source):
    outcome = programs.run(programs.parse(f"{MODEL}{source}\n"), "--nan")
    assert outcome.namespace["net"].bias.grad.isnan().all()
    (finding,) = outcome.findings
    assert "arrived at" in finding["headline"] and "`net.bias`" in finding["headline"]


TOWERS = """\
left, right = (nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(2))
a, b, labels = torch.randn(16, 6), torch.randn(16, 6), torch.arange(16)
opt = torch.optim.SGD([*left.parameters(), *right.parameters()], 1e-3)
scaler, half = torch.amp.GradScaler("cpu", 2.0**24), torch.autocast("cpu", torch.float16)

def contrast(u, v, mask=0):
    scores = 14 * F.normalize(u) @ F.normalize(v).T + mask
    return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

def cached(go_on):
    ends = {{one: one.detach().float().requires_grad_() for one in (u, v)}}
    scaler.scale(contrast(*ends.values())).backward()
    for one, end in ends.items():
        go_on(one, end.grad)

for _ in range(20):
    opt.zero_grad()
    with half:
        u, v = left(a), right(b)
{}
    scaler.step(opt)
    scaler.update()
"""
OVERFLOWING_TOWERS = {
    "cached_gradients": "cached(torch.Tensor.backward)",
    "cached_in_a_surrogate": "cached(lambda one, grad: (one * grad).sum().backward())",
    **{
        name: f"scaler.scale({loss}).backward()"
        for name, loss in {
            "roots_after_relu": "contrast(u.relu().sqrt(), v.relu().sqrt())",
            "overflow_below_a_root": "(u.relu() * 300).sqrt().float().mean()",
            "another_branch": "(h := u.relu()).float().sqrt().mean() + (h * 50).float().mean()",
            "distances": "(u[:, None] - u).square().sum(2).relu().sqrt().float().mean()",
            "spread_of_padding": "(u * (labels > 0)[:, None] / 20).std(1).float().mean()",
            "mask_by_a_logarithm": "contrast(u, v, torch.ones(16, 16).tril().half().log()).float()",
        }.items()
    },
}  # fmt: skip


@pytest.mark.parametrize("name", OVERFLOWING_TOWERS)
def test_an_overflow_that_a_smaller_scale_cures_is_no_alarm(name):
    source = TOWERS.format(" " * 8 + OVERFLOWING_TOWERS[name])
    outcome = programs.run_unchanged(programs.parse(source), "--nan")
    assert 2.0**4 < outcome.namespace["scaler"].get_scale() < 2.0**24
    assert (outcome.error, outcome.findings) == (None, [])


SCALED_LOOP = """
    def fit(loss_at, steps, scale=2.0**16):
        global scaler
        scaler = torch.amp.GradScaler("cpu", scale)
        train(loss_at, steps, scaler)
        opt.zero_grad()
        return scaler.get_scale() / scale
    """


@pytest.mark.parametrize(
    "loss",
    [
        "(net(x) - 100).sqrt().sum()",
        "(net(x) * 0).sqrt().sum()",
        "(net(x) - 100 * (step > 15)).add(50).sqrt().sum()",
    ],
)
def test_without_the_option_a_scaler_that_goes_on_skipping_is_told(loss):
    source = f"{SCALED_LOOP}fallen = fit(lambda step: {loss}, 45)"
    outcome = programs.run_unchanged(program("clean", source))
    assert outcome.namespace["fallen"] <= 2.0**-10
    (report,) = outcome.reports
    assert report["caution"] and "`--nan`" in report["headline"]
    assert "halved its scale to almost 0" in report["headline"]


def test_a_pass_that_no_scaler_has_a_part_in_is_not_excused_by_one():
    source = """
        torch.amp.GradScaler("cpu").scale(net(x).sum()).backward()
        gain = torch.ones(3, dtype=torch.float16, requires_grad=True)
        ((gain * 300).float() * 300).sum().backward()
        """
    (finding,) = programs.run(program("nan", source), "--nan").findings
    assert "`gain`" in finding["headline"]


def test_without_the_option_a_loss_that_is_nan_under_a_scaler_is_told():
    source = """
        scaler = torch.amp.GradScaler("cpu")
        loss = (net(x) - 100).sqrt().sum()
        scaler.scale(loss / 4).backward()
        scaler.step(opt)
        scaler.update()
        """
    (report,) = programs.run(program("clean", source)).reports
    assert report["caution"] and "`loss`" in report["headline"] and "`--nan`" in report["headline"]


@pytest.mark.parametrize(
    "lines",
    [
        "fallen = fit(lambda step: net(x).half().float().mean(), 30, 2.0**34)",
        "fallen = fit(lambda step: net(x).half().float().sum() * 100, 3)",
        "fallen = fit(lambda step: net(x).half().float().mean() * (1 + 99 * (step == 29)), 30)",
        """class Descent:
        param_groups, zero_grad = opt.param_groups, opt.zero_grad
        def step(self):
            for weight in net.parameters(): weight.data -= 0.01 * weight.grad
    opt = Descent()
    fallen = fit(lambda step: net(x).half().float().mean(), 30, 2.0**22)""",
    ],
    ids=["at_first", "throughout_a_short_run", "at_the_end", "with_an_optimizer_by_hand"],
)
def test_without_the_option_some_overflows_are_not_told(lines):
    outcome = programs.run(program("clean", SCALED_LOOP + lines))
    assert outcome.namespace["fallen"] < 1
    assert outcome.reports[0]["headline"].startswith("No problems")


def test_an_overflow_that_a_scaler_left_is_not_blamed_on_a_later_pass():
    source = f"""{MODEL}
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
train(lambda step: net(x).sum() * 100, 1, scaler)
net(x.requires_grad_()).sum().backward()
"""
    outcome = programs.run(programs.parse(source), "--nan")
    assert outcome.namespace["net"].bias.grad.isinf().all()
    assert outcome.alarms == []
