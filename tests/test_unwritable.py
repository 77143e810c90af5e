"""Writes that PyTorch refuses for the kind of tensor: inference, expanded, or also read."""

import textwrap

import pytest

import gradwatch
import programs
from gradwatch.diagnose.quiz import make_quiz
from gradwatch.format.files import validate
from trainings import apply

HEAD = "net, x = nn.Linear(3, 3), torch.arange(12.0).view(4, 3)\n"

# Each has its cause, the program, and what holds after its edit. With None there is only advice.
REFUSED = {
    "state_reset_in_validation": ("inference_tensor_written", """
        class Meter:
            def reset(self):
                self.total = torch.zeros(())  # @write
            def add(self, loss):
                self.total += loss.detach()
        meter = Meter()
        with torch.inference_mode():  # @saved
            meter.reset()
        meter.add(x.sum())
        """, "meter.total == 66"),
    "statistics_made_in_validation": ("inference_tensor_written", """
        class Scaled(nn.Module):
            peak = None
            def forward(self, values):
                if self.peak is None:
                    self.peak = values.amax(0)  # @write
                self.peak[0] = 1
                return values
        scaled = Scaled()
        @torch.inference_mode()
        def validate():
            scaled(x)
        validate()
        scaled(x)
        """, "scaled.peak.tolist() == [1, 10, 11]"),
    "token_for_each_sample": ("expanded_tensor_written", """
        def tokens(count):
            return net.bias.clone().expand(count, -1)  # @saved
        hidden = tokens(4)
        hidden += x  # @write
        hidden.sum().backward()
        """, "net.bias.grad.tolist() == [4] * 3 and torch.equal(hidden, net.bias + x)"),
    "column_of_an_expansion": ("expanded_tensor_written", """
        grid = torch.zeros(3).expand_as(x)  # @saved
        grid[:, 1] = x[:, 1]  # @write
        """, "torch.equal(grid, x * torch.tensor([0, 1, 0]))"),
    "weight_that_was_expanded": ("expanded_tensor_written", """
        table = nn.Parameter(torch.ones(3).expand(4, 3))  # @saved
        opt = torch.optim.SGD([table], 1.0)
        (table * x).sum().backward()
        opt.step()  # @write
        """, "torch.equal(table, 1 - x)"),
    "buffer_that_is_loaded": ("expanded_tensor_written", """
        net.register_buffer("places", torch.arange(3).expand(2, 3))  # @saved
        net.places.copy_(x[:2])  # @write
        """, "torch.equal(net.places, x[:2].long())"),
    "base_was_written_through_it": ("expanded_tensor_written", """
        row = torch.zeros(3)
        rows = row.expand(4, 3)  # @saved
        rows[0, 0] = 1
        rows += x  # @write
        """, None),
    "sum_meant_for_the_base": ("expanded_tensor_written", """
        total = torch.zeros(3)
        total.expand_as(x).add_(x)  # @write
        """, None),
    "sum_meant_for_the_base_by_a_name": ("expanded_tensor_written", """
        def count(total):
            spread = total.expand_as(x)  # @saved
            spread += x  # @write
            return total
        count(torch.zeros(3))
        """, None),
    "mask_for_each_sample": ("expanded_tensor_written", """
        def scores(mask):
            mask = mask.expand_as(x)  # @saved
            mask.mul_(x > 5)  # @write
            return x * mask
        result = scores(torch.ones(3))
        """, "torch.equal(result, x * (x > 5))"),
    "grid": ("expanded_tensor_written", """
        rows, columns = torch.meshgrid(x[:, 0], x[0], indexing="ij")  # @saved
        rows += x  # @write
        """, None),
    "gradient_of_a_sum": ("expanded_tensor_written", """
        class Halve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                return values.clone()
            @staticmethod
            def backward(ctx, gradient):
                return gradient.mul_(x)  # @write
        Halve.apply(net(x)).sum().backward()
        """, None),
    "queue_that_shifts": ("overlapping_write", """
        class Queue:
            def push(self, row):
                self.rows[1:] = self.rows[:-1]  # @write
                self.rows[0] = row
        queue = Queue()
        queue.rows = x.clone()
        queue.push(x[3])
        """, "torch.equal(queue.rows, x.roll(1, 0))"),
    "mask_that_narrows_itself": ("overlapping_write", """
        alive = x[:, 0] > 0
        alive[alive] = x[alive, 1] < 10  # @write
        """, "alive.tolist() == [False, True, True, False]"),
    "differences": ("overlapping_write", """
        x[1:] -= x[:-1]  # @write
        """, "(x[1:] == 3).all()"),
    "shift_by_a_method": ("overlapping_write", """
        x[:-1].copy_(x[1:])  # @write
        """, "x[:, 0].tolist() == [3, 6, 9, 9]"),
    "shift_into_out": ("overlapping_write", """
        torch.add(x[:-1], 1, out=x[1:])  # @write
        """, "x[:, 0].tolist() == [0, 1, 4, 7]"),
}  # fmt: skip


def program(name):
    return programs.parse(f"# expect: related\n{HEAD}{textwrap.dedent(REFUSED[name][1])}")


@pytest.mark.parametrize("name", REFUSED)
def test_the_lines_are_named_and_the_edit_gives_what_was_meant(name):
    cause, _, afterwards = REFUSED[name]
    finding = programs.check(program(name))
    validate(gradwatch.last().to_dict())
    assert finding["cause"] == cause
    assert bool(finding["fixes"][0]["edits"]) == bool(afterwards)
    if afterwards:
        mended = programs.run(apply(program(name), programs.run(program(name))))
        assert (mended.error, mended.findings) == (None, [])
        assert eval(afterwards, mended.namespace)


def test_an_expansion_that_the_written_tensor_did_not_come_from_is_not_blamed():
    (finding,) = programs.run(f"""{HEAD}row = torch.zeros(3)
mask = row.expand(4, 3)
row.as_strided((4, 3), (0, 1)).add_(x)""").findings
    assert [place["role"] for place in finding["places"]] == ["write"]
    assert not finding["fixes"][0]["edits"]


def test_a_quiz_does_not_say_that_the_expansion_saved_the_tensor():
    (report,) = programs.run(program("column_of_an_expansion")).reports
    *_, expansion, write = make_quiz(report, [])["lines"]
    assert (expansion["guilty"], write["guilty"]) == (False, True)
    assert "has a part in this" in expansion["why"]
