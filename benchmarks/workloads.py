"""Training loops as people write them. Each function builds a model and returns one step."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

Step = Callable[[], None]


@dataclass(frozen=True)
class Workload:
    description: str
    build: Callable[[], Step]
    steps: int
    """The length of one timed block."""


def trainer(
    model: nn.Module,
    loss: Callable[[], Tensor],
    kind: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = torch.optim.Adam,
) -> Step:
    optimizer = kind(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


class ArrayDataset:
    """Random batches from NumPy arrays, as a replay buffer gives them."""

    def __init__(self, shape: tuple[int, ...], size: int, batch: int) -> None:
        self.random, self.batch = np.random.default_rng(0), batch
        self.inputs = self.random.standard_normal((size, *shape), dtype=np.float32)
        self.labels = self.random.integers(10, size=size)
        self.device = torch.get_default_device()

    def loss_of(self, model: nn.Module) -> Tensor:
        rows = self.random.integers(len(self.labels), size=self.batch)
        inputs, labels = torch.from_numpy(self.inputs[rows]), torch.from_numpy(self.labels[rows])
        return F.cross_entropy(model(inputs.to(self.device)), labels.to(self.device))


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def mlp(kind: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = torch.optim.Adam) -> Step:
    model, inputs, labels = classifier(), torch.randn(32, 64), torch.randint(10, (32,))
    return trainer(model, lambda: F.cross_entropy(model(inputs), labels), kind)


def numpy_mlp() -> Step:
    model = classifier()
    return trainer(model, partial(ArrayDataset((64,), size=5000, batch=32).loss_of, model))


def clipped() -> Step:
    model, inputs, labels = classifier(), torch.randn(32, 64), torch.randint(10, (32,))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)

    def step() -> None:
        model.zero_grad()
        scores = model(inputs)
        F.cross_entropy(scores, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        scores.argmax(1).eq(labels).float().mean().item()

    return step


def leftover() -> Step:
    model, labels = classifier(), torch.randint(10, (32,))
    inputs, held_out = torch.randn(2, 32, 64)
    train = trainer(model, lambda: F.cross_entropy(model(inputs), labels))

    def step() -> None:
        metric = F.cross_entropy(model(held_out), labels)
        train()
        metric.item()

    return step


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int) -> None:
        self.images = torch.randint(256, (size, 8, 8), dtype=torch.uint8, device="cpu")
        self.labels = torch.randint(10, (size,), device="cpu")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index].float().div(255)
        image = image.flip(-1) if torch.rand(1) < 0.5 else image
        return image.sub_(0.5).div_(0.3).flatten(), self.labels[index]


def loader() -> Step:
    model, device = classifier(), torch.get_default_device()
    batches = chain.from_iterable(repeat(DataLoader(Augmented(3200), 32, shuffle=True)))

    def loss() -> Tensor:
        images, labels = next(batches)
        return F.cross_entropy(model(images.to(device)), labels.to(device))

    return trainer(model, loss)


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 1e-4})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["mean"] = torch.zeros_like(weight)
                weight.mul_(1 - group["lr"] * 0.01)
                weight.sub_(state["mean"].lerp(weight.grad, 0.1).sign_(), alpha=group["lr"])
                state["mean"].lerp_(weight.grad, 0.01)


def lbfgs() -> Step:
    model, inputs, labels = classifier(), torch.randn(32, 64), torch.randint(10, (32,))
    # With no tolerance it never stops early, so that every turn has the same work.
    optimizer = torch.optim.LBFGS(
        model.parameters(), 1e-3, 10, history_size=10, tolerance_grad=0, tolerance_change=0
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


def dqn() -> Step:
    policy = classifier()
    target, states = deepcopy(policy), torch.randn(1000, 64)
    actions, rewards = torch.randint(10, (1000, 1)), torch.randn(1000)

    def loss() -> Tensor:
        with torch.no_grad():
            policy(states[:1]).argmax().item()
            for slow, fast in zip(target.parameters(), policy.parameters(), strict=True):
                slow.data.copy_(0.005 * fast.data + 0.995 * slow.data)
            rows = torch.randint(999, (32,), device=states.device)
            wanted = rewards[rows] + 0.99 * target(states[rows + 1]).max(1).values
        return F.smooth_l1_loss(policy(states[rows]).gather(1, actions[rows])[:, 0], wanted)

    return trainer(policy, loss)


def gan() -> Step:
    generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
    critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2, inplace=True), nn.Linear(128, 1))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-4)
    real, yes, no = torch.rand(64, 64), torch.ones(64, 1), torch.zeros(64, 1)
    criterion = nn.BCEWithLogitsLoss()

    def step() -> None:
        fake = generator(torch.randn(64, 16, device=real.device))
        critic_optimizer.zero_grad()
        critic_loss = criterion(critic(real), yes) + criterion(critic(fake.detach()), no)
        critic_loss.backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        criterion(critic(fake), yes).backward()
        generator_optimizer.step()

    return step


class Unrolled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(32, 64)

    def forward(self, sequence: Tensor) -> Tensor:
        length, batch, _ = sequence.shape
        hidden, states = sequence.new_zeros(batch, 64), sequence.new_empty(length, batch, 64)
        for position in range(length):
            hidden = self.cell(sequence[position], hidden)
            states[position] = hidden
        return states


def rnn() -> Step:
    model, sequence, targets = Unrolled(), torch.randn(100, 16, 32), torch.randn(100, 16, 64)
    return trainer(model, lambda: F.mse_loss(model(sequence), targets))


class Encoder(nn.Module):
    def __init__(self, width: int, checkpointing: bool) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointing else layer(x)
        return x


def encoder(width: int, length: int, checkpointing: bool = False) -> Step:
    model, (inputs, targets) = Encoder(width, checkpointing), torch.randn(2, 8, length, width)
    return trainer(model, lambda: F.mse_loss(model(inputs), targets))


def numpy_conv() -> Step:
    model = nn.Sequential()
    for channels in [3] + [32] * 7:
        model.extend([nn.Conv2d(channels, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)])
    return trainer(model, partial(ArrayDataset((3, 32, 32), size=256, batch=16).loss_of, model))


def llama(checkpointing: bool = False) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128}
    config = LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4, use_cache=False)
    model, tokens = LlamaForCausalLM(config).train(), torch.randint(512, (2, 32))
    if checkpointing:
        model.activation_checkpointing_enable()
    return trainer(model, lambda: model(tokens, labels=tokens).loss)


def in_bfloat16(loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return torch.autocast(torch.get_default_device().type, torch.bfloat16)(loss)


def gpt2() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
    tokens = torch.randint(50_000, (16, 1024))
    return trainer(model, in_bfloat16(lambda: model(tokens, labels=tokens).loss))


def resnet() -> Step:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()
    images, labels = torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
    return trainer(model, in_bfloat16(lambda: model(images, labels=labels).loss))


class Dynamics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, time: Tensor, state: Tensor) -> Tensor:
        return self.field(state)


def ode() -> Step:
    from torchdiffeq import odeint

    model, times = Dynamics(), torch.linspace(0, 2, 10)
    start, path = torch.randn(20, 2), torch.randn(10, 20, 2)
    step = trainer(model, lambda: F.l1_loss(odeint(model, start, times), path))
    weights = {name: value.clone() for name, value in model.state_dict().items()}

    def same_solve() -> None:
        # The solver adapts to the weights, so trained ones would make later turns longer.
        model.load_state_dict(weights)
        step()

    return same_solve


WORKLOADS = {
    "mlp": Workload("3 layers of width 64, batch 32", mlp, 300),
    "numpy_mlp": Workload("The same, on batches from NumPy", numpy_mlp, 300),
    "loader": Workload("The same, from a `DataLoader` that augments each sample", loader, 100),
    "own_optimizer": Workload(
        "The same, with an `Optimizer` subclass", partial(mlp, SignMomentum), 300
    ),
    "clipped": Workload("The same, with AdamW, clipping, a schedule and an accuracy", clipped, 200),
    "leftover": Workload("The same, with a metric whose graph outlives each step", leftover, 200),
    "lbfgs": Workload("The same, with L-BFGS and its closure", lbfgs, 20),
    "dqn": Workload("Q-learning with a slowly updated target network", dqn, 200),
    "gan": Workload("Two networks and two optimizers", gan, 120),
    "rnn": Workload("A GRU cell whose 100 states are written to slices", rnn, 5),
    "checkpointed": Workload(
        "4 checkpointed encoder layers of width 128", partial(encoder, 128, 64, True), 3
    ),
    "numpy_conv": Workload("8 conv-BatchNorm-ReLU blocks, fed from NumPy", numpy_conv, 4),
    "transformer": Workload("4 encoder layers of width 256", partial(encoder, 256, 128), 2),
    "llama": Workload("A Llama from `transformers`, 4 layers of width 64", llama, 12),
    "llama_checkpointed": Workload("The same, with checkpointing", partial(llama, True), 8),
    "ode": Workload("A neural ODE, solved by `torchdiffeq`", ode, 5),
}
FULL_SIZE = {
    "gpt2": Workload("GPT-2 small in bfloat16, 16 texts of 1,024 tokens", gpt2, 10),
    "resnet": Workload("ResNet-50 in bfloat16, 128 images of 224 pixels", resnet, 10),
}
"""Too slow for a CPU, so they run only when they are named."""
