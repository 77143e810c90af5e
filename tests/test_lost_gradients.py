"""Cuts of every kind are named by their line, and the cuts of healthy programs are not."""

import re
import textwrap

import pytest
import torch

import gradwatch
import programs
from gradwatch.format.files import validate
from gradwatch.render.text import to_text

MODEL = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.trunk(x))

net, x, y = Net(), torch.randn(5, 3), torch.randn(5, 2)
opt = torch.optim.SGD(net.parameters(), 0.1)

def train(loss_at, steps=3):
    for step in range(steps):
        opt.zero_grad()
        loss = loss_at(step)
        loss.backward()
        opt.step()
"""
TRUNK = {"net.trunk.0.weight", "net.trunk.0.bias"}
HEAD = {"net.head.weight", "net.head.bias"}


def program(expect, body):
    return programs.parse(f"# expect: {expect}\n{MODEL}{textwrap.dedent(body)}")


def diagnosed(expect, body):
    """The finding, the names of the weights that it lists, and its report."""
    finding = programs.check(program(expect, body))
    report = gradwatch.last().to_dict()
    validate(report)
    assert "None" not in re.sub("`None`|NoneType|grad = None", "", to_text(report))
    weights = {report["nodes"][leaf].get("label") for leaf in finding.get("leaves", ())}
    return finding, weights, report


# Each has its cause, the weights behind it, whether there is an edit, and the program.
ERRORS = {
    "detach": ("cut_by_detach", TRUNK | HEAD, True, """
        def predict(x):
            return net(x).detach()  # @write
        train(lambda step: F.mse_loss(predict(x) * 2, y))
        """),
    "data": ("cut_by_detach", TRUNK | HEAD, True, """
        out = net(x)
        shown = out.detach().max()
        values = out.data  # @write
        (values - y).square().mean().backward()  # @backward
        """),
    "detach_in_place": ("cut_by_detach", TRUNK | HEAD, False, """
        out = net(x)
        out.detach_()  # @write
        out.sum().backward()
        """),
    "written_into_a_buffer": ("cut_by_detach", TRUNK | HEAD, True, """
        rows = torch.zeros(5, 2)
        rows[:] = net(x).detach()  # @write
        rows.sum().backward()
        """),
    "item": ("cut_by_number", TRUNK | HEAD, False, """
        def row_loss(row):
            return net(row).square().sum().item()  # @write
        def total(step):
            print(net(x).mean().item() * 0)
            running = 0
            for row in x:
                running += row_loss(row)
            return torch.tensor(running / len(x))
        train(total)
        """),
    "float_in_a_list": ("cut_by_number", TRUNK | HEAD, False, """
        parts = []
        for row in x:
            parts.append(float(net(row).sum()))  # @write
        torch.Tensor(parts).mean().backward()
        """),
    "numpy": ("cut_by_numpy", TRUNK | HEAD, False, """
        def smooth(values):
            array = values.detach().cpu().numpy()  # @write
            return torch.from_numpy(np.sort(array, axis=0))
        train(lambda step: F.l1_loss(smooth(net(x)), y))
        """),
    "function_given_a_list": ("cut_by_function", TRUNK | HEAD, False, """
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, factors):
                return factors[0] * factors[1]
        train(lambda step: Product.apply([net(x), y]).sum())  # @write
        """),
    "function_under_no_grad": ("cut_by_no_grad", TRUNK | HEAD, False, """
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                return 2 * values
        out = net(x)
        with torch.no_grad():
            print(end="")
            out = Double.apply(out)  # @write
        out.sum().backward()
        """),
    "detach_before_a_zero_slope": ("cut_by_detach", TRUNK | HEAD, False, """
        out = net(x).detach()  # @write
        F.mse_loss(out.round(), y).backward()
        """),
    "detach_that_hides_a_zero_slope": ("cut_by_detach", TRUNK | HEAD, False, """
        out = net(x).round().detach()  # @write
        F.mse_loss(out, y).backward()
        """),
    "max_indices": ("cut_by_choice", TRUNK | HEAD, False, """
        _, chosen = net(x).max(1)  # @write
        F.mse_loss(chosen.float(), y[:, 0]).backward()
        """),
    "threshold": ("cut_by_choice", TRUNK | HEAD, False, """
        def dice(scores):
            mask = (scores.sigmoid() > 0.5).float()  # @write
            return 1 - (mask * y).sum() / mask.sum()
        train(lambda step: dice(net(x)))
        """),
    "new_tensor": ("cut_by_new_tensor", TRUNK | HEAD, True, """
        first, second = net(x).sum(), net(x).mean()
        torch.tensor([first, second]).sum().backward()  # @write
        """),
    "variable": ("cut_by_new_tensor", TRUNK | HEAD, True, """
        from torch.autograd import Variable as Wrapped
        out = Wrapped(net(x) * 2)  # @write
        out.square().mean().backward()
        """),
    "weights_of_a_frozen_layer": ("cut_by_weight", TRUNK, False, """
        net.head.requires_grad_(False)
        net.head.weight.data = net.trunk(x)[:2]  # @write
        net.head(torch.ones(4)).sum().backward()
        """),
    "input_behind_a_parameter": ("cut_by_weight", {"x"}, False, """
        raised = nn.Parameter(x.requires_grad_().exp())  # @write
        torch.autograd.grad(raised.square().sum(), x)
        """),
    "no_grad": ("cut_by_no_grad", TRUNK | HEAD, True, """
        with torch.no_grad():
            out = net(x)  # @write
        F.mse_loss(out, y).backward()
        """),
    "decorator": ("cut_by_no_grad", TRUNK | HEAD, False, """
        @torch.no_grad()
        def evaluate(step):
            out = net(x)  # @write
            return F.mse_loss(out, y)
        train(evaluate)
        """),
    "switch_left_off": ("cut_by_no_grad", TRUNK | HEAD, False, """
        class Trainer:
            def validate(self):
                torch.set_grad_enabled(False)  # @write
                with torch.no_grad():
                    return net(x).sum().item()
            def loss_at(self, step):
                if step == 1:
                    self.validate()
                return F.mse_loss(net(x), y)
        with torch.enable_grad():
            train(Trainer().loss_at)
        """),
    "switch_within_a_block": ("cut_by_no_grad", TRUNK | HEAD, False, """
        with torch.set_grad_enabled(True):
            torch.autograd.set_grad_enabled(mode=False)  # @write
            net(x).sum().backward()
        """),
    "switch_undone": ("cut_by_no_grad", TRUNK | HEAD, False, """
        torch.set_grad_enabled(False)
        torch.set_grad_enabled(True)
        torch.no_grad()(net.head)(net.trunk(x)).sum().backward()  # @write
        """),
    "switch_undone_afterwards": ("cut_by_no_grad", TRUNK | HEAD, False, """
        torch.set_grad_enabled(False)  # @write
        out = net(x)
        torch.set_grad_enabled(True)
        F.mse_loss(out, y).backward()
        """),
    "switch_of_another_thread": ("cut_by_no_grad", TRUNK | HEAD, False, """
        import threading
        thread = threading.Thread(target=lambda: torch.set_grad_enabled(False))
        thread.start(), thread.join()
        torch.no_grad()(net.head)(net.trunk(x)).sum().backward()  # @write
        """),
    "sample": ("cut_by_sampling", TRUNK | HEAD, True, """
        action = torch.distributions.Normal(net(x), 1.0).sample()  # @write
        action.square().mean().backward()
        """),
    "second_derivative": ("gradient_without_graph", TRUNK | HEAD | {"x"}, True, """
        x.requires_grad_()
        (slope,) = torch.autograd.grad(net(x).tanh().sum(), x)  # @write
        slope.square().sum().backward()
        """),
    "penalty_on_dot_grad": ("gradient_without_graph", set(), False, """
        net(x.requires_grad_()).sum().backward()
        slope = x.grad  # @write
        (slope.norm(dim=1) - 1).square().mean().backward()
        """),
    "residual_that_is_no_step": ("cut_by_no_grad", {"x"}, False, """
        net(x.requires_grad_()).sum().backward()
        residual = x.grad
        with torch.no_grad():
            residual = residual - x  # @write
        residual.square().sum().backward()
        """),
    "second_name_of_a_weight": ("cut_by_no_grad", {"net.head.bias"}, True, """
        train(lambda step: net(x).sum(), 1)
        scale = net.head.bias
        with torch.no_grad():
            scale = scale * 2  # @write
        scale.sum().backward()
        """),
    "detached_for_a_deep_copy": ("cut_by_detach", TRUNK | HEAD, False, """
        import copy
        out = copy.deepcopy(net(x).detach())  # @write
        out.sum().backward()
        """),
    "prediction_and_target": ("cut_by_detach", TRUNK | HEAD, False, """
        teacher = Net()
        with torch.no_grad():
            goal = teacher(x)
        guess = net(x).detach()  # @write
        (goal - guess).square().mean().backward()
        """),
    "frozen_judge": ("cut_by_detach", TRUNK | HEAD, True, """
        judge = nn.Linear(2, 1).requires_grad_(False)
        judge(net(x).detach()).mean().backward()  # @write
        """),
    "all_frozen": ("weights_frozen", TRUNK, False, """
        net.requires_grad_(False)
        train(lambda step: F.mse_loss(net(x), y))
        """),
    "judge_left_frozen": ("weights_frozen", {"judge.weight", "judge.bias"}, False, """
        judge = nn.Linear(2, 1)
        for _ in range(2):
            judge(net(x).detach()).sum().backward()
            judge.requires_grad_(False)
            judge(net(x)).sum().backward()
        """),
    "forces_in_validation": ("cut_by_no_grad", {"x"}, False, """
        with torch.no_grad():
            torch.autograd.grad(net(x.requires_grad_()).sum(), x)  # @write
        """),
    "constant": ("no_graph", set(), False, """
        print(net(x).sum().item() * 0)
        loss = torch.tensor(0.0)  # @write
        loss.backward()
        """),
    "input_behind_a_cut": ("cut_by_detach", {"x"}, True, """
        x.requires_grad_()
        hidden = net.trunk(x).detach()  # @write
        torch.autograd.grad(net.head(hidden).sum(), x)  # @backward
        """),
    "input_sliced_afterwards": ("input_not_used", {"time"}, False, """
        out = net(x.requires_grad_())
        time = x[:, 0]  # @write
        torch.autograd.grad(out.sum(), time)
        """),
    "input_marked_afterwards": ("input_not_used", {"x"}, False, """
        out = net(x)
        x.requires_grad_()  # @write
        torch.autograd.grad(out.sum(), x)
        """),
    "unused_weight": ("input_not_used", {"net.head.weight"}, False, """
        torch.autograd.grad(net.trunk(x).sum(), list(net.parameters()))
        """),
    "inference": ("inference_tensor", set(), True, """
        @torch.inference_mode()
        def embed(x):
            return x.cos()  # @write
        net(embed(x)).sum().backward()
        """),
}  # fmt: skip

UNREACHED = {
    "critic_that_only_weighs_the_policy": ("cut_by_detach", TRUNK | HEAD, False, """
        policy = nn.Linear(3, 2)
        opt = torch.optim.SGD([*net.parameters(), *policy.parameters()], 0.1)
        def loss_at(step):
            advantage = net(x).sum(1, keepdim=True).detach()  # @write
            return -(policy(x).log_softmax(1) * advantage).mean()
        train(loss_at)
        """),
    "length_of_a_unit_vector": ("cut_by_detach", TRUNK | HEAD, True, """
        heading = nn.Linear(3, 2)
        opt = torch.optim.SGD([*net.parameters(), *heading.parameters()], 0.1)
        def loss_at(step):
            speed = net(x).detach()  # @write
            return F.mse_loss(F.normalize(heading(x)) * speed, x[:, :2])
        train(loss_at)
        """),
    "rounded_prediction": ("zero_slope", TRUNK | HEAD, False, """
        def predict():
            return net(x).sigmoid().round()  # @write
        train(lambda step: F.mse_loss(predict(), y), steps=12)
        """),
    "drawn_code": ("zero_slope", TRUNK, False, """
        def draw(mean):
            return torch.normal(mean, 0.1)  # @write
        train(lambda step: F.mse_loss(net.head(draw(net.trunk(x))), y))
        """),
    "binary_weight": ("zero_slope", {"net.head.weight"}, False, """
        opt = torch.optim.AdamW(net.parameters())
        def head(hidden):
            return F.linear(hidden, net.head.weight.sign(), net.head.bias)  # @write
        train(lambda step: head(net.trunk(x)).sum())
        """),
    "floor_division": ("zero_slope", TRUNK | HEAD, False, """
        train(lambda step: net(x).div(0.1, rounding_mode="floor").sum())  # @write
        """),
    "detach": ("cut_by_detach", TRUNK, True, """
        def features():
            return net.trunk(x).detach()  # @write
        train(lambda step: F.mse_loss(net.head(features()), y))
        """),
    "computed_once": ("cut_by_detach", TRUNK, False, """
        features = net.trunk(x).detach()  # @write
        train(lambda step: F.mse_loss(net.head(features), y))
        """),
    "loss_made_a_leaf": ("cut_by_detach", TRUNK | HEAD, False, """
        def loss_at(step):
            loss = F.mse_loss(net(x).detach(), y)  # @write
            loss.requires_grad = True
            return loss
        train(loss_at)
        """),
    "variable": ("cut_by_detach", TRUNK, False, """
        def loss_at(step):
            hidden = torch.autograd.Variable(net.trunk(x).data, requires_grad=True)  # @write
            return net.head(hidden).sum()
        train(loss_at)
        """),
    "item_rewrapped": ("cut_by_number", TRUNK | HEAD, True, """
        def loss_at(step):
            value = F.mse_loss(net(x), y).item()  # @write
            return torch.tensor(value, requires_grad=True)
        train(loss_at)
        """),
    "temperature": ("cut_by_number", {"net.heat"}, True, """
        net.heat = nn.Parameter(torch.tensor(2.0))
        opt.add_param_group({"params": [net.heat]})
        def loss_at(step):
            heat = net.heat.exp().item()  # @write
            return F.mse_loss(net(x) / heat, y)
        train(loss_at)
        """),
    "numpy": ("cut_by_numpy", TRUNK, False, """
        class Whiten:
            def __call__(self, hidden):
                self.array = hidden.detach().numpy()  # @write
                return self.back()
            def back(self):
                return torch.as_tensor(self.array - self.array.mean(0))
        train(lambda step: net.head(Whiten()(net.trunk(x))).sum())
        """),
    "router": ("cut_by_choice", {"net.gate.weight"}, False, """
        net.gate = nn.Linear(3, 2, bias=False)
        opt = torch.optim.Adam(net.parameters())
        def loss_at(step):
            expert = net.gate(x).argmax(1, keepdim=True)  # @write
            return net(x).gather(1, expert).sum()
        train(loss_at)
        """),
    "new_tensor": ("cut_by_new_tensor", TRUNK, True, """
        def loss_at(step):
            hidden = torch.tensor(net.trunk(x), requires_grad=True)  # @write
            return net.head(hidden).sum()
        train(loss_at)
        """),
    "no_grad": ("cut_by_no_grad", TRUNK, True, """
        def loss_at(step):
            with torch.no_grad():
                hidden = net.trunk(x)  # @write
            return net.head(hidden).sum()
        train(loss_at)
        """),
    "checkpoint": ("cut_by_checkpoint", TRUNK, True, """
        from torch.utils.checkpoint import checkpoint
        def encode(x):
            return net.trunk(x)
        def loss_at(step):
            hidden = checkpoint(encode, x, use_reentrant=True)  # @write
            return net.head(hidden).sum()
        train(loss_at)
        """),
    "closure": ("cut_by_detach", TRUNK, True, """
        opt = torch.optim.LBFGS(net.parameters(), max_iter=2)
        def closure():
            opt.zero_grad()
            loss = F.mse_loss(net.head(net.trunk(x).detach()), y)  # @write
            loss.backward()
            return loss
        opt.step(closure)
        """),
    "generator_after_five_critic_steps": ("cut_by_detach", TRUNK | HEAD, True, """
        judge = nn.Linear(2, 1)
        judge_opt = torch.optim.SGD(judge.parameters(), 0.1)
        def generator_loss(step):
            return -judge(net(x).detach()).mean()  # @write
        for turn in range(2):
            for _ in range(5):
                judge_opt.zero_grad()
                judge(net(x).detach()).mean().backward()
                judge_opt.step()
            train(generator_loss, 1)
        """),
    "unfrozen_later": ("cut_by_no_grad", TRUNK, True, """
        net.trunk.requires_grad_(False)
        def loss_at(step):
            if step == 12:
                net.trunk.requires_grad_(True)
            with torch.no_grad():
                hidden = net.trunk(x)  # @write
            return net.head(hidden).sum()
        train(loss_at, 15)
        """),
    "hypernetwork": ("cut_by_weight", TRUNK, False, """
        def loss_at(step):
            net.head.bias.data = net.trunk(x).mean(0)[:2]  # @write
            return net.head(torch.ones(4)).sum()
        train(loss_at)
        """),
    "number_as_a_keyword": ("cut_by_number", {"net.top"}, False, """
        net.top = nn.Parameter(torch.tensor(0.2))
        opt.add_param_group({"params": [net.top]})
        def loss_at(step):
            top = net.top.item()  # @write
            return net(x).clamp(max=top).sum()
        train(loss_at)
        """),
    "loss_in_a_variable": ("cut_by_new_tensor", TRUNK | HEAD, True, """
        def loss_at(step):
            loss = F.mse_loss(net(x), y)
            loss = torch.autograd.Variable(loss, requires_grad=True)  # @write
            return loss
        train(loss_at)
        """),
    "variable_whose_gradient_may_be_wanted": ("cut_by_new_tensor", TRUNK, False, """
        def loss_at(step):
            hidden = torch.autograd.Variable(net.trunk(x), requires_grad=True)  # @write
            return net.head(hidden).sum()
        train(loss_at)
        """),
    "numbers_told_to_require_grad": ("cut_by_new_tensor", TRUNK | HEAD, False, """
        def loss_at(step):
            parts = torch.FloatTensor([net(row).sum() for row in x])  # @write
            return parts.requires_grad_().square().mean()
        train(loss_at)
        """),
    "loss_from_numpy": ("cut_by_numpy", TRUNK | HEAD, False, """
        def loss_at(step):
            array = net(x).detach().numpy()  # @write
            return torch.from_numpy(np.array(array.std())).requires_grad_()
        train(loss_at)
        """),
    "prediction_from_numpy": ("cut_by_numpy", TRUNK | HEAD, False, """
        def loss_at(step):
            array = net(x).detach().numpy()  # @write
            guess = torch.from_numpy(np.sort(array))
            guess.requires_grad = True
            return F.mse_loss(guess, y)
        train(loss_at)
        """),
    "weight_replaced_by_its_normal": ("cut_by_weight", {"net.head.weight"}, False, """
        net(x)
        def loss_at(step):
            net.head.weight = nn.Parameter(F.normalize(net.head.weight))  # @write
            return net(x).sum()
        train(loss_at)
        """),
    "loss_added_through_data": ("cut_by_detach", TRUNK, False, """
        def loss_at(step):
            loss = net.head(torch.ones(4)).sum()
            loss.data += net.trunk(x).square().mean()  # @write
            return loss
        train(loss_at)
        """),
    "branch_added_to_the_prediction_through_data": ("cut_by_detach", TRUNK, False, """
        def loss_at(step):
            out = net.head(torch.ones(5, 4))
            out.data += net.trunk(x)[:, :2]  # @write
            return F.mse_loss(out, y)
        train(loss_at)
        """),
    "view_of_a_weight": ("cut_by_detach", {"net.head.weight"}, True, """
        def loss_at(step):
            matrix = net.head.weight.t().detach()  # @write
            return (net.trunk(x) @ matrix).sum()
        with torch.no_grad():
            net.head.weight.mul_(2)
        train(loss_at)
        """),
    "codebook_with_no_loss": ("cut_by_detach", {"net.book"}, False, """
        net.book = nn.Parameter(torch.randn(6, 4))
        opt = torch.optim.Adam(net.parameters())
        def loss_at(step):
            z = net.trunk(x)
            code = net.book[torch.cdist(z, net.book).argmin(1)]
            passed = z + (code - z).detach()  # @write
            return F.mse_loss(net.head(passed), y) + F.mse_loss(z, code.detach())
        train(loss_at)
        """),
    "second_stage": ("cut_by_no_grad", TRUNK, True, """
        opt = torch.optim.SGD(net.head.parameters(), 0.1)
        def loss_at(step):
            with torch.no_grad():
                hidden = net.trunk(x)  # @write
            return net.head(hidden).sum()
        train(loss_at, 20)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        train(loss_at)
        """),
}  # fmt: skip

# Each puts values from the trunk into the head's weight or input, and adds nothing to a graph.
BYPASSES = {
    "net.head.weight = nn.Parameter(made)": "cut_by_weight",
    "net.head.weight = nn.Parameter(data=made.detach())": "cut_by_weight",
    "net.head.load_state_dict({'weight': made}, strict=False)": "cut_by_weight",
    "nn.utils.vector_to_parameters(made.flatten(), [net.head.weight])": "cut_by_weight",
    "net.head.weight.data.copy_(made)": "cut_by_weight",
    "net.head.weight.data[0] = made[0]": "cut_by_weight",
    "net.head.weight.data -= 0.1 * made": "cut_by_weight",
    "net.head.weight.data = net.head.weight * made": "cut_by_weight",
    "with torch.no_grad(): net.head.weight.copy_(made * 2)": "cut_by_weight",
    "given.data.mul_(made)": "cut_by_detach",
    "given.data = given.data * made": "cut_by_detach",
    "given = torch.zeros(2, 4); given.data[:1] = made[:1]": "cut_by_detach",
    "with torch.no_grad(): given += made": "cut_by_no_grad",
}
for line, cause in BYPASSES.items():
    UNREACHED[line] = (cause, TRUNK, False, f"""
        def loss_at(step):
            made, given = net.trunk(x)[:2], net.head.bias.outer(torch.ones(4))
            {line}  # @write
            return net.head(given).square().sum()
        train(loss_at)
        """)  # fmt: skip

HEALTHY = {
    "fraction": "train(lambda step: ((out := net(x)) - out.floor()).sum())",
    "division_that_does_not_round": "train(lambda step: net(x).div(2, rounding_mode=None).sum())",
    "rounded_at_first": "train(lambda step: (net(x) if step > 10 else net(x).round()).sum(), 12)",
    "layer_held_back_by_clearing": """
        for step in range(3):
            opt.zero_grad()
            net(x).sum().backward()
            net.head.zero_grad()
            opt.step()
        """,
    "first_gradient_thrown_away": """
        for step in range(3):
            net(x).sum().backward()
            opt.zero_grad(set_to_none=False)
            net(x + 1).sum().backward()
            opt.step()
        """,
    "critic_that_waits_for_its_turn": """
        trunk, critic = (torch.optim.SGD(part.parameters(), 0.1) for part in net.children())
        for step in range(3):
            trunk.zero_grad()
            net(x).sum().backward()
            trunk.step()
            critic.zero_grad()
            critic.step()
        """,
    "idle_step_before_training": """
        net(x).sum().backward()
        opt.zero_grad()
        opt.step()
        train(lambda step: net(x).sum())
        """,
    "weights_set_from_the_data": """
        with torch.no_grad():
            net.head.bias.copy_(-net(x).mean(0))
        net.head.weight.data.div_(net.trunk(x).std())
        net.codes = nn.Parameter(net.trunk(x))
        opt.add_param_group({"params": [net.codes]})
        train(lambda step: net.head(net.trunk(x) + net.codes).sum())
        """,
    "head_initialised_by_layers_that_then_rest": """
        net.head.weight = nn.Parameter(net.trunk(x)[:2])
        with torch.no_grad():
            net.head.bias.copy_(net.trunk(x)[0, :2])
        train(lambda step: net.head(torch.ones(4)).sum(), 12)
        """,
    "copy_of_an_unused_layer": """
        own = nn.Linear(4, 2)
        own.load_state_dict(net.head.state_dict())
        own.bias = nn.Parameter(net.head.bias)
        def loss_at(step):
            own.weight.data = 0.9 * own.weight.data + 0.1 * net.head.weight.data
            return own(net.trunk(x)).sum()
        train(loss_at)
        """,
    "averaged_teacher_uses_a_layer_that_the_student_does_not": """
        teacher = Net().requires_grad_(False)
        def loss_at(step):
            for slow, fast in zip(teacher.parameters(), net.parameters()):
                with torch.no_grad():
                    slow.copy_(slow * 0.9 + 0.1 * fast)
                slow.data.copy_(slow.lerp(fast, 0.1) / 1.0)
            return (net.trunk(x)[:, :2] * teacher(x)).sum()
        train(loss_at)
        """,
    "state_in_a_variable": """
        cell, state = nn.GRUCell(3, 4), [torch.zeros(5, 4)]
        opt = torch.optim.Adam(cell.parameters())
        def loss_at(step):
            state[0] = cell(torch.autograd.Variable(x), torch.autograd.Variable(state[0]))
            assert isinstance(state[0], torch.autograd.Variable)
            return state[0].sum()
        train(loss_at, 5)
        """,
    "straight_through_by_data": """
        def loss_at(step):
            hidden = net.trunk(x) * 1
            hidden.data = hidden.sign()
            return net.head(hidden).sum()
        train(loss_at)
        """,
    "frozen_trunk": """
        net.trunk.requires_grad_(False)
        train(lambda step: net.head(net.trunk(x).detach()).sum())
        """,
    "probe_with_its_own_optimizer": """
        opt = torch.optim.Adam(net.head.parameters())
        train(lambda step: net.head(net.trunk(x).detach()).sum())
        """,
    "gan": """
        judge = nn.Linear(2, 1)
        judge_opt = torch.optim.SGD(judge.parameters(), 0.1)
        def generator_loss(step):
            fake = net(x)
            judge_opt.zero_grad()
            (judge(fake.detach()).mean() - judge(y).mean()).backward()
            judge_opt.step()
            return -judge(fake).mean()
        train(generator_loss)
        """,
    "gan_with_one_optimizer": """
        judge = nn.Linear(2, 1)
        opt = torch.optim.Adam([*net.parameters(), *judge.parameters()])
        train(lambda step: judge(net(x) if step == 12 else net(x).detach()).mean(), 14)
        """,
    "target_network_in_the_optimizer": """
        import copy
        target = copy.deepcopy(net)
        opt = torch.optim.Adam([*net.parameters(), *target.parameters()])
        train(lambda step: F.mse_loss(net(x), y + target(x).max(1, keepdim=True)[0].detach()))
        """,
    "moving_average_in_the_optimizer": """
        teacher = Net()
        opt = torch.optim.Adam([*net.parameters(), *teacher.parameters()])
        def loss_at(step):
            for slow, fast in zip(teacher.parameters(), net.parameters()):
                slow.data.lerp_(fast.data, 0.1)
            with torch.no_grad():
                goal = teacher(x)
            return F.mse_loss(net(x), goal)
        train(loss_at)
        """,
    "head_that_is_only_logged": """
        history = []
        def measure(hidden):
            scores = net.head(hidden)
            return scores.mean().item(), (scores.argmax(1) == 0).float().mean()
        def forward():
            hidden = net.trunk(x)
            mean, accuracy = measure(hidden)
            history.append({"mean": mean, "accuracy": accuracy.item()})
            return hidden, mean
        def loss_at(step):
            hidden, mean = forward()
            goal = torch.from_numpy(np.ones((5, 4), "f"))
            return F.mse_loss(hidden * 0.5, goal) * torch.tensor(2.0)
        train(loss_at)
        """,
    "target_network_that_has_fallen_behind": """
        target = Net()
        opt = torch.optim.Adam([*net.parameters(), *target.parameters()])
        def loss_at(step):
            with torch.no_grad():
                goal = y[:, 0] + 0.9 * target(x).max(1)[0]
            return (net(x)[:, 0] - goal).square().mean()
        train(loss_at)
        """,
    "teacher_in_the_optimizer": """
        teacher = nn.Linear(3, 2)
        opt = torch.optim.Adam([*net.parameters(), *teacher.parameters()])
        train(lambda step: F.kl_div(net(x).log_softmax(1), teacher(x).detach().softmax(1)))
        """,
    **{
        f"teacher_and_{name}_by_hand": f"""
        teacher = nn.Linear(3, 2)
        opt = torch.optim.Adam([*net.parameters(), *teacher.parameters()])
        def loss_at(step):
            with torch.no_grad():
                goal = teacher(x)
            logs = net(x).log_softmax(1)
            return -({score}).mean()
        train(loss_at)
        """
        for name, score in [
            ("soft_labels", "(goal.softmax(1) * logs).sum(1)"),
            ("gathered_labels", "logs.gather(1, goal.argmax(1, keepdim=True))"),
            ("indexed_labels", "logs[torch.arange(5), goal.argmax(1)]"),
            ("a_cosine", "(F.normalize(net(x)) * F.normalize(goal)).sum(1)"),
        ]
    },
    "codebook_that_is_replaced_by_its_average": """
        net.book = nn.Parameter(torch.randn(6, 4))
        opt = torch.optim.Adam(net.parameters())
        def loss_at(step):
            z = net.trunk(x)
            code = net.book[torch.cdist(z, net.book).argmin(1)]
            net.book = nn.Parameter(net.book.detach().lerp(z.detach().mean(0), 0.1))
            return F.mse_loss(net.head(z + (code - z).detach()), y)
        train(loss_at)
        """,
    "views_that_are_written": """
        table = nn.Embedding(4, 3, padding_idx=0)
        def loss_at(step):
            out = net(table(torch.arange(4)))
            column = out[:, 0]
            out *= 2
            print(column.detach().shape)
            return column.sum()
        train(loss_at)
        """,
    "unused_head": "train(lambda step: net.trunk(x).sum())",
    "head_used_in_validation_only": """
        def loss_at(step):
            with torch.no_grad():
                print(net(x).argmax(1).tolist())
            return net.trunk(x).sum()
        train(loss_at)
        """,
    "truncated_bptt": """
        cell, state = nn.GRUCell(3, 4), [torch.zeros(5, 4)]
        opt = torch.optim.Adam(cell.parameters())
        def loss_at(step):
            state[0] = cell(x, cell(x, state[0].detach()))
            return state[0].sum()
        train(loss_at, 5)
        """,
    "straight_through": """
        def loss_at(step):
            hidden = net.trunk(x)
            return net.head(hidden + ((hidden > 0).float() - hidden).detach()).sum()
        train(loss_at)
        """,
    "accumulation": """
        for turn in range(12):
            hidden = net.trunk(x)
            net.head(hidden if turn % 4 == 3 else hidden.detach()).sum().backward()
            if turn % 4 == 3:
                opt.step()
                opt.zero_grad()
        """,
    "backward_in_two_halves": """
        for _ in range(3):
            opt.zero_grad()
            hidden = net.trunk(x)
            cut = hidden.detach().requires_grad_()
            net.head(cut).sum().backward()
            hidden.backward(cut.grad)
            opt.step()
        """,
    "scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for _ in range(8):
            opt.zero_grad()
            loss = net(x).square().sum()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            print(loss.item())
        """,
    "checkpoint_with_an_input_that_requires_grad": """
        from torch.utils.checkpoint import checkpoint
        train(lambda step: checkpoint(net.head, net.trunk(x), use_reentrant=True).sum())
        """,
}


def assert_told(expect, cause, weights, has_edit, body):
    finding, listed, report = diagnosed(expect, body)
    assert (finding["cause"], listed) == (cause, weights)
    assert report["headline"] == finding["headline"]
    assert report["status"] == ("clean" if expect == "unreached" else "related")
    edits = [fix["edits"] for fix in finding["fixes"] if fix["edits"]]
    assert finding["fixes"]
    assert bool(edits) == has_edit
    for one in edits:
        mended = programs.run(programs.edited(program(expect, body), one, report))
        assert (mended.error, mended.alarms) == (None, [])
        is_trained = weights >= TRUNK
        assert not is_trained or programs.gradients(mended)["net.trunk.0.weight"].any()
    return finding, report


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_names_its_cut(name):
    assert_told("related", *ERRORS[name])


@pytest.mark.parametrize("name", UNREACHED)
def test_weights_behind_a_cut_get_a_note(name):
    finding, report = assert_told("unreached", *UNREACHED[name])
    roles = {one["node"]: one["role"] for one in finding["drawing"]["nodes"]}
    assert roles.pop(finding["writes"][0]["node"]) == "write"
    assert set(roles) == set(finding["leaves"])
    assert len(report["findings"]) == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_a_cut_that_is_meant_is_quiet(name):
    outcome = programs.run_unchanged(program("clean", HEALTHY[name]))
    assert (outcome.error, outcome.findings) == (None, [])
    assert outcome.reports[0]["headline"].startswith("No problems")


# Each has whether there is an edit, and the body of a loop.
@pytest.mark.parametrize("added_at", [0, 30])
def test_weights_that_join_the_optimizer_later_get_a_note(added_at):
    source = f"""
        opt = torch.optim.SGD(net.head.parameters(), 0.1)
        def loss_at(step):
            if step == {added_at}:
                opt.add_param_group({{"params": net.trunk.parameters()}})
            return net.head(net.trunk(x).detach()).sum()
        train(loss_at, 40)
    """
    (finding,) = programs.run(program("clean", source)).findings
    assert finding["cause"] == "cut_by_detach"
    assert all(name in finding["headline"] for name in TRUNK)


def test_a_library_that_has_gradients_off_is_not_said_to_be_in_a_block():
    source = "out = torch.no_grad()(net)(x)\nout.sum().backward()"
    (finding,) = programs.run(program("related", source)).alarms
    assert "run the model again" in finding["fixes"][0]["effect"]


def test_weights_that_have_learned_get_no_note_when_others_join():
    source = """
        opt = torch.optim.SGD(net.trunk.parameters(), 0.1)
        train(lambda step: net.trunk(x).sum(), 10)
        opt.add_param_group({"params": net.head.parameters()})
        train(lambda step: net.head(net.trunk(x).detach()).sum(), 10)
    """
    assert programs.run(program("clean", source)).findings == []


CLEARED = {
    "by_the_optimizer": (True, "net(x).sum().backward()\nopt.zero_grad()  # @write\nopt.step()"),
    "by_the_model": (True, "net(x).sum().backward()\nnet.zero_grad()  # @write\nopt.step()"),
    "to_zeros": (True, "net(x).sum().backward()\nopt.zero_grad(False)  # @write\nopt.step()"),
    "step_first": (False, "opt.zero_grad()  # @write\nopt.step()\nnet(x).sum().backward()"),
    "by_hand": (False, """
        net(x).sum().backward()
        for weight in net.parameters():
            weight.grad = None  # @write
        opt.step()
        """),
    "after_two_losses": (False, """
        net(x).sum().backward()
        net(x + 1).sum().backward()
        opt.zero_grad()  # @write
        opt.step()
        """),
    "after_many_batches": (False, """
        for batch in range(12):
            net(x).sum().backward()
        opt.zero_grad()  # @write
        opt.step()
        """),
}  # fmt: skip


@pytest.mark.parametrize("name", CLEARED)
def test_gradients_that_are_cleared_before_the_step_get_a_note(name):
    has_edit, turn = CLEARED[name]
    body = "for step in range(3):\n" + textwrap.indent(textwrap.dedent(turn), "    ")
    _, report = assert_told("unreached", "gradient_cleared", TRUNK | HEAD, has_edit, body)
    assert len(report["findings"]) == 1


BY_HAND = """
    # expect: related
    x, y = torch.randn(6, 3), torch.randn(6)
    w, b = torch.ones(3, requires_grad=True), torch.ones((), requires_grad=True)
    def stepped(weight):
        with torch.no_grad():
            return weight - 0.1 * weight.grad
    for _ in range(4):
        (x @ w + b - y).square().mean().backward()
        {}
    """
STEPS = {
    "with torch.no_grad(): w = w - 0.1 * w.grad; b = b - 0.1 * b.grad": True,
    "w = w.data - 0.1 * w.grad.data; b = -0.1 * b.grad + b.detach()": True,
    "w = stepped(w); b = stepped(b)": True,
    "w, b = stepped(w), stepped(b)": False,
    "w = stepped(w); b = stepped(b)\n        w = w.clamp(-9, 9)": False,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_by_hand_is_mended_to_what_sgd_does(step):
    broken = programs.parse(BY_HAND.format(step))
    finding = programs.check(broken)
    assert finding["cause"] == "weight_replaced"
    edits = finding["fixes"][0]["edits"]
    assert bool(edits) == STEPS[step]
    if edits:
        got = programs.run(programs.edited(broken, edits, gradwatch.last().to_dict())).namespace
        sgd = "opt = torch.optim.SGD([w, b], 0.1); opt.step(); opt.zero_grad()"
        right = programs.run(BY_HAND.format(sgd), watched=False).namespace
        torch.testing.assert_close((got["w"], got["b"]), (right["w"], right["b"]))


def test_a_clamp_that_replaces_an_optimizers_weight_is_put_in_place():
    source = """
        # expect: related
        w = torch.ones(3, requires_grad=True)
        opt = torch.optim.SGD([w], 0.1)
        for _ in range(4):
            opt.zero_grad()
            (w * torch.arange(3)).square().sum().backward()
            opt.step()
            with torch.no_grad():
                {}  # @write
        """
    broken = programs.parse(source.format("w = w.clamp(0.3, 0.9)"))
    edits = programs.check(broken)["fixes"][0]["edits"]
    got = programs.run(programs.edited(broken, edits, gradwatch.last().to_dict()))
    right = programs.run(source.format("w.clamp_(0.3, 0.9)"), watched=False)
    assert programs.fingerprint(got) == programs.fingerprint(right)


RENEWED_IN_A_METHOD = """
    # expect: related
    class Model:
        def __init__(self):
            self.w = torch.ones(3, requires_grad=True)
        def constrain(self):
            with torch.no_grad():
                {}  # @write
    model = Model()
    opt = torch.optim.SGD([model.w], 0.1)
    for step in range(4):
        if step >= {}:
            model.constrain()
        opt.zero_grad()
        (model.w[:2] * torch.arange(2)).square().sum().backward()
        opt.step()
    w = model.w
    """


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("new", ["self.w / self.w.norm()", "torch.cat([self.w[1:], self.w[:1]])"])
def test_so_is_a_renewal_in_a_method(new, start):
    broken = programs.parse(RENEWED_IN_A_METHOD.format(f"self.w = {new}", start))
    edits = programs.check(broken)["fixes"][0]["edits"]
    got = programs.run(programs.edited(broken, edits, gradwatch.last().to_dict()))
    right = programs.run(RENEWED_IN_A_METHOD.format(f"self.w[:] = {new}", start))
    torch.testing.assert_close(got.namespace["w"], right.namespace["w"])


@pytest.mark.parametrize(
    "new",
    [
        "torch.cat([self.w, torch.ones(1)])",
        "self.w[:2].clone()",
        "(self.w * 2)[:2]",
        "self.w.double()",
    ],
)
def test_a_weight_that_a_method_gives_another_form_gets_a_new_optimizer(new):
    broken = programs.parse(RENEWED_IN_A_METHOD.format(f"self.w = {new}", 1))
    (fix,) = programs.check(broken)["fixes"]
    assert "new optimizer" in fix["title"] and not fix["edits"]


def test_a_tensor_that_a_weight_is_appended_to_is_not_taken_for_that_weight():
    source = RENEWED_IN_A_METHOD.format("self.bank = torch.cat([self.bank, self.w])", 0)
    source = source.replace("model = Model()", "model = Model(); model.bank = torch.ones(2)")
    finding = programs.check(programs.parse(source.replace("model.w[:2]", "model.bank[:2]")))
    assert finding["cause"] == "cut_by_no_grad"


def test_a_replaced_weight_is_named_though_other_weights_learn():
    source = RENEWED_IN_A_METHOD.format("self.w = self.w / self.w.norm()", 0)
    source = source.replace("[model.w]", "[model.w, gain := torch.ones(2, requires_grad=True)]")
    outcome = programs.run(source.replace("torch.arange(2)", "gain"))
    (finding,) = outcome.reports[0]["findings"]
    assert (finding["kind"], finding["cause"]) == ("unreached", "weight_replaced")
    assert "`copy_`" in finding["fixes"][0]["title"]


LATE = {
    "new_line": ("cut_by_choice", TRUNK | HEAD, """
        def loss_at(step):
            out = net(x)
            if step == 50:
                out = out.argmax(1).float()  # @write
            return out.square().mean()
        """),
    "number": ("cut_by_number", TRUNK | HEAD, """
        def loss_at(step):
            loss = net(x).square().mean()
            return loss if step < 50 else torch.tensor(loss.item() / 2)  # @write
        """),
    "no_grad": ("cut_by_no_grad", set(), """
        def loss_at(step):
            with torch.set_grad_enabled(step < 50):
                loss = F.mse_loss(net(x), y)  # @write
            return loss
        """),
    "switch": ("cut_by_no_grad", set(), """
        def loss_at(step):
            torch.set_grad_enabled(step < 50)  # @write
            loss = F.mse_loss(net(x), y)
            torch.set_grad_enabled(True)
            return loss
        """),
}  # fmt: skip


@pytest.mark.parametrize("name", LATE)
def test_an_error_late_in_a_run_is_explained(name):
    cause, weights, body = LATE[name]
    late = program("related", body + "train(loss_at, 51)")
    finding = programs.check(late, plain_too=False)
    nodes = gradwatch.last().to_dict()["nodes"]
    listed = {nodes[leaf]["label"] for leaf in finding.get("leaves", ())}
    assert (finding["cause"], listed) == (cause, weights)


def test_an_error_that_was_not_followed_says_so():
    body = """
        def loss_at(step):
            out = net(x)
            plain = out.detach()
            return ((plain if step == 9 else out) - y).square().mean()  # @write
        train(loss_at, 10)
        """
    finding = programs.check(program("related", body))
    assert finding["cause"] == "no_graph"
    assert "watch the failing step alone" in finding["explanation"][-1]


def test_a_steady_loop_is_not_followed():
    body = """
        from gradwatch.record.cuts import following
        states = []
        def loss_at(step):
            out = net(x)
            states.append((following.is_on, out.argmax(1).tolist(), out.detach()))
            return out.square().mean()
        train(loss_at, 8)
        """
    states = programs.run(program("clean", body)).namespace["states"]
    assert [state[0] for state in states] == [True] * 2 + [False] * 6


def test_a_steady_loop_makes_no_call_for_cuts_or_nans_but_at_its_cuts():
    body = """
        import sys
        called = []
        def count(frame, event, _):
            path = frame.f_code.co_filename.replace("\\\\", "/")
            if event == "call" and ("record/cuts" in path or "record/nans" in path):
                called.append(frame.f_code.co_name)
        def loss_at(step):
            sys.setprofile(count if step == 5 else None)
            with torch.no_grad():
                goal = net(x * 2)
            return F.mse_loss(net(x + 1), goal + net(x).detach())
        train(loss_at, 7)
        """
    assert programs.run(program("clean", body)).namespace["called"] == [
        "begin_at_new_cut",
        "is_settled",
    ]


def test_the_note_is_no_alarm_and_gives_way_to_a_crash():
    body = UNREACHED["detach"][-1]
    programs.run(program("unreached", body))
    report = gradwatch.last()
    report.assert_clean()
    assert (report.alarms, [one.kind for one in report.findings]) == ([], ["unreached"])
    programs.run(program("unreached", body + "1 / 0"))
    assert gradwatch.last().status == "incomplete"
    assert "ZeroDivisionError" in gradwatch.last().headline


@pytest.mark.parametrize(
    ("write", "option", "status"),
    [
        ("out.add_(1)", "--keep-going", "error"),
        ("out.data.add_(1)", "--keep-going", "silent"),
        ("out.data.add_(1)", "", "silent"),
        ("out.add_(1)", "--break", "stopped"),
    ],
)
def test_the_note_never_hides_an_alarm(write, option, status):
    body = f"""
        def loss_at(step):
            out = net.head(net.trunk(x).detach()).exp()
            if step == 2:
                {write}
            return out.sum()
        train(loss_at)
        """
    (report,) = programs.run(program("clean", body), option).reports
    assert report["status"] == status
    assert [finding["kind"] == "unreached" for finding in report["findings"]] == [False, True]
    assert report["headline"] == report["findings"][0]["headline"]


def test_the_picture_of_a_cut_counts_all_passes_and_does_not_deny_saves():
    (report,) = programs.run(programs.case("features_detached_to_quiet_the_error")).reports
    assert [backward["count"] for backward in report["backwards"]] == [3]
    (square,) = [node for node in report["nodes"] if node["name"] == "PowBackward0"]
    assert square["saves_unseen"]


def test_a_grad_that_a_cut_left_as_none_is_explained_and_mended():
    body = """
        def normalised(image):
            return (image.detach() - 0.5) * 2  # @write
        x.requires_grad_()
        net(normalised(x)).sum().backward()  # @backward
        attack = x.grad.sign()
        """
    finding, weights, report = diagnosed("related", body)
    assert (finding["cause"], weights) == ("cut_by_detach", {"x"})
    assert finding["headline"].startswith("`x.grad` is `None`, because `image.detach()`")
    mended = programs.edited(program("related", body), finding["fixes"][0]["edits"], report)
    assert programs.run(mended).namespace["attack"].abs().min() == 1


@pytest.mark.parametrize(("stepping", "has_edit"), [("opt", True), ("critic_opt", False)])
def test_a_cut_stays_if_the_missing_grad_is_for_another_optimizer(stepping, has_edit):
    body = f"""
        critic = nn.Linear(2, 1)
        critic_opt = torch.optim.SGD(critic.parameters(), 0.1)
        critic(net(x).detach()).sum().backward()  # @write
        print(net.head.weight.grad.norm())
        {stepping}.step()
        """
    finding, _, _ = diagnosed("related", body)
    assert bool(finding["fixes"][0]["edits"]) == has_edit


@pytest.mark.parametrize("loss", ["(w * w.detach()).sum()", "(net(x).detach() * net(x)).sum()"])
def test_no_cut_is_blamed_for_a_grad_that_was_cleared_or_never_due(loss):
    body = f"w = torch.ones(3, requires_grad=True)\n{loss}.backward()\nw.grad = None\nw.grad.sum()"
    outcome = programs.run(program("clean", body))
    assert (outcome.findings, outcome.reports[-1]["status"]) == ([], "incomplete")


def test_scores_that_are_stored_as_integers_need_another_dtype():
    body = """
        scores = torch.full(y.shape, 0)
        scores[:] = net(x)  # @write
        F.mse_loss(scores.float(), y).backward()
        """
    finding, weights, _ = diagnosed("related", body)
    assert (finding["cause"], weights) == ("cut_by_choice", TRUNK | HEAD)
    assert "floating-point dtype" in finding["fixes"][0]["title"]


def test_a_choice_inside_a_library_is_named_as_such():
    pytest.importorskip("torchmetrics")
    finding, weights, _ = diagnosed(
        "related",
        """
        from torchmetrics.functional.classification import binary_f1_score
        loss = 1 - binary_f1_score(net(x).sigmoid(), (y > 0).long())  # @write
        loss.backward()
        """,
    )
    assert weights == TRUNK | HEAD
    assert finding["explanation"][0].startswith("`gt` inside `binary_f1_score(")
    assert not any("then go through" in line for line in finding["explanation"])


@pytest.mark.parametrize("change", ["net = copy.deepcopy(net)", "net = Net()"])
def test_an_optimizer_that_kept_the_weights_of_an_earlier_model(change):
    body = f"import copy\n{change}\ntrain(lambda step: F.mse_loss(net(x), y))"
    finding, named, _ = diagnosed("unreached", body)
    assert (finding["cause"], named) == ("other_weights_stepped", TRUNK | HEAD)
    assert finding["writes"][0]["site"]["code"].strip() == "opt.step()"


@pytest.mark.parametrize(
    ("owned", "update"),
    [
        ("*net.trunk.parameters(), *nn.Linear(4, 2).parameters()", "pass"),
        ("*net.parameters(), *Net().parameters()", "pass"),
        ("*Net().parameters()", "for p in net.parameters(): p.data -= 0.1 * p.grad"),
    ],
)
def test_unused_weights_in_an_optimizer_are_no_sign_of_an_earlier_model(owned, update):
    body = f"""
        opt = torch.optim.SGD([{owned}], 0.1)
        for _ in range(3):
            F.mse_loss(net(x), y).backward()
            opt.step()
            {update}
        """
    assert programs.run(program("clean", body)).findings == []


def test_gradients_left_off_name_the_trained_weights_and_not_a_teachers():
    body = """
        teacher = Net()
        with torch.no_grad():
            labels = teacher(x).argmax(1)
            loss = F.cross_entropy(net(x), labels)
        loss.backward()
        """
    assert diagnosed("related", body)[1] == TRUNK | HEAD


def test_cleared_gradients_are_told_of_a_graph_that_is_kept_too():
    body = """
        F.mse_loss(net(x), y).backward(retain_graph=True)
        opt.zero_grad()
        opt.step()
        """
    assert [one["cause"] for one in programs.run(program("unreached", body)).alarms] == [
        "gradient_cleared"
    ]


def test_a_note_on_weights_that_never_moved_outlasts_a_later_step():
    used, held = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    with gradwatch.watch() as first:
        used(torch.ones(3)).backward()
        torch.optim.SGD(held.parameters()).step()
    with gradwatch.watch():
        torch.optim.SGD(used.parameters()).step()
    assert [one["cause"] for one in first.report.to_dict()["findings"]] == ["other_weights_stepped"]
