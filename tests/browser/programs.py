"""The cells that the browser tests, the screenshots and the benchmark run."""

import re
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"
LOAD = "%load_ext gradwatch"
FOUNDING = [
    "zeros_convolved_then_filled",
    "meta_step_then_old_loss",
    "discriminator_steps_before_generator",
    "physics_loss_after_step",
    "stacked_codes_keep_their_graph",
]


def case_cells(name, options=""):
    """A sample program as watched cells, without the marks that give its answer away."""
    text = (CASES / f"{name}.py").read_text(encoding="utf-8")
    text = re.sub(r'\A""".*?"""\n', "", text, flags=re.DOTALL)
    text = re.sub(r"^# (expect|node):.*\n| +# @.*", "", text, flags=re.MULTILINE)
    magic = f"%%gradwatch {options}".strip()
    return [f"{magic}\n{cell.strip()}" for cell in text.split("# %%\n")]


def marked_code(name, mark):
    """The line of a sample program that is marked `@saved`, `@write` or `@backward`."""
    lines = (CASES / f"{name}.py").read_text(encoding="utf-8").splitlines()
    (line,) = [line for line in lines if re.search(f"#.*@{mark}", line)]
    return line.partition("  #")[0].strip()


def line_number(cell, code):
    return [line.strip() for line in cell.split("\n")].index(code) + 1


TINY = """\
%%gradwatch --values
import torch
x = torch.tensor([0.0, 1.0], requires_grad=True)
doubled = x * 2
doubled += 1
y = doubled.exp()
y += 10
y.sum().backward()"""

NOT_FINITE = """\
%%gradwatch --nan
import torch
x = torch.zeros(2, requires_grad=True)
root = x.sqrt()
(root * 0).sum().backward()
"""

CROWDED_WRITES = """\
%%gradwatch
import torch
x = torch.zeros(2, requires_grad=True)
total = x * 1
for _ in range(90):
    total += 1
total.sum().backward()
"""

SHARED_HELPER = """\
%%gradwatch
import torch
def shift(values):
    values += 1
def prepare(values):
    shift(values)
shift(torch.zeros(2))
y = torch.zeros(2, requires_grad=True).exp()
prepare(y)
y.sum().backward()
"""

TWO_WRITES = """\
%%gradwatch --values
import torch
x = torch.zeros(2, requires_grad=True)
y = x.exp()
y += 1
y *= 10
y.sum().backward()
"""

MINIBATCHES = """\
%%gradwatch
import torch
net, X = torch.nn.Linear(4, 1), torch.randn(60, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.01)
for i in range(6):
    loss = net(X[6 * i : 6 * i + 6]).square().mean()
    loss.backward()
    opt.step()
net.load_state_dict(net.state_dict())
"""

TWO_BUGS = """\
%%gradwatch
import torch
x = torch.ones(3, requires_grad=True)
first = x.exp()
second = x.sigmoid()
first += 1
second *= 2
(first + second).sum().backward()"""

RETAINED_GRAPH = """\
%%gradwatch
import torch
y = torch.ones(3, requires_grad=True).exp()
y.sum().backward(retain_graph=True)
y += 1"""

MARKUP = r"""<img src=x onerror="window.injected=1"></script> &amp; 模型 \N"""
AWKWARD_TEXT = f"""\
%%gradwatch
import torch
from torch import nn
layers = nn.ModuleDict({{'<b>"层"</b>': nn.Sequential(nn.Linear(2, 2), nn.Sigmoid())}})
信号 = layers['<b>"层"</b>'](torch.ones(2))
信号 += len("🙂")  # {MARKUP}
信号.sum().backward()"""

DEEP_MODEL = """\
%%gradwatch
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.in_place = in_place

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        if self.in_place:
            hidden *= 0.5
        return x + self.down(hidden)

tower = nn.Sequential(*[Block(in_place=depth == 25) for depth in range(40)])
tower(torch.randn(2, 8)).sum().backward()"""

LONG_LOOP = """\
%%gradwatch
import torch
from torch import nn

cell = nn.RNNCell(8, 16)
inputs = torch.randn(1000, 4, 8)
hidden = torch.zeros(4, 16)
for t in range(1000):
    hidden = cell(inputs[t], hidden)
    if t == 500:
        hidden *= 0.5
hidden.sum().backward()"""

TWO_LAYERS_AT_FAULT = """\
%%gradwatch
import torch
from torch import nn
decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 24)
decoder.layers[20].dropout.inplace = True
target, memory = torch.randn(2, 1, 4), torch.randn(2, 1, 4)
loss = decoder(target, memory).sum()
with torch.no_grad():
    decoder.layers[3].linear2.weight.mul_(0.9)
loss.backward()"""

LATE_WRITE = """\
%%gradwatch
import torch
w = torch.ones(2, requires_grad=True)
y = w * 2
y.tanh().sum().backward(retain_graph=True)
for _ in range(12):
    y += 1
loss = y.sin().sum()
y *= 3
loss.backward()"""

SHAPE_ERROR = """\
%%gradwatch
import torch
torch.ones(2, requires_grad=True).exp() + torch.ones(3)"""

# With `touch`, the same text has another outcome.
QUIZ = """\
%%gradwatch --quiz --values
x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
h = x + 1
loss = (h * h).sum()
touch(h)
loss.backward()
print(x.grad)"""
TOUCH = "import torch\ndef touch(tensor):\n    {}".format

SAMPLES = {
    "nan_from_a_gradient": [
        "%%gradwatch --nan\n"
        "import torch\n"
        "net, x = torch.nn.Linear(4, 1), torch.randn(3, 4, requires_grad=True)\n"
        "(net(x) * 0).sum().backward()\n"
        "net(x.detach() + x.grad / x.grad.norm()).sum().backward()"
    ],
    "not_finite": [NOT_FINITE],
    "tiny": [TINY],
    "retained_graph": [RETAINED_GRAPH],
    "crowded_writes": [CROWDED_WRITES],
    "shared_helper": [SHARED_HELPER],
    "two_writes": [TWO_WRITES],
    "minibatches": [MINIBATCHES],
    "two_bugs": [TWO_BUGS],
    "awkward_text": [AWKWARD_TEXT],
    "deep_model": [DEEP_MODEL],
    "long_loop": [LONG_LOOP],
    "two_layers_at_fault": [TWO_LAYERS_AT_FAULT],
    "late_write": [LATE_WRITE],
    "shape_error": [SHAPE_ERROR],
    "quiz_fine": [TOUCH("tensor.detach().numpy().copy()[0, 1] = 0"), QUIZ],
    "quiz_silent": [TOUCH("tensor.detach().numpy()[0, 1] = 0"), QUIZ],
    "quiz_error": [TOUCH("tensor.detach()[0, 1] = 0"), QUIZ],
}

RESNET = """\
import torch
from transformers import ResNetConfig, ResNetForImageClassification

model = ResNetForImageClassification(ResNetConfig())

def rescale(module, inputs, features):
    features *= 0.9

model.resnet.encoder.stages[2].layers[3].layer[1].register_forward_hook(rescale);"""

GPT2 = """\
import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config())
tokens = torch.randint(50257, (1, 32))"""

GPT2_STEP = """\
%%gradwatch
loss = model(tokens, labels=tokens).loss
with torch.no_grad():
    model.transformer.h[6].mlp.c_fc.weight.mul_(0.99)
loss.backward()"""

ENCODER = """\
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
encoder = nn.TransformerEncoder(layer, 48)
encoder.layers[30].dropout.inplace = True"""

DECODER = """\
import torch
from torch import nn

decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 4, 64, batch_first=True), 160)
decoder.layers[100].dropout.inplace = True
words = torch.randn(2, 16, 32)"""

# Each is a cell that builds a model with a planted bug, and a watched cell that meets it.
LARGE_MODELS = {
    "ResNet-50": [RESNET, "%%gradwatch\nmodel(torch.randn(2, 3, 64, 64)).logits.sum().backward()"],
    "GPT-2 small": [GPT2, GPT2_STEP],
    "48-layer encoder": [ENCODER, "%%gradwatch\nencoder(torch.randn(2, 16, 64)).sum().backward()"],
    "160-layer decoder": [DECODER, "%%gradwatch\ndecoder(words, words).sum().backward()"],
    "RNN, 1,000 steps": ["import torch", LONG_LOOP],
}
