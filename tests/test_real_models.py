"""Correct training of real architectures gives no alarm and the same gradients."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.format.files import validate

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def language_loss(model, checkpointing):
    if checkpointing is not None:
        model.activation_checkpointing_enable({"use_reentrant": checkpointing})
    tokens = torch.randint(50, (2, 6))
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return model, lambda: model(tokens, attention_mask=mask, labels=tokens).loss


def gpt2(checkpointing):
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
    return language_loss(transformers.GPT2LMHeadModel(config), checkpointing)


def bert(checkpointing):
    config = transformers.BertConfig(**SIZES, intermediate_size=32)
    return language_loss(transformers.BertForMaskedLM(config), checkpointing)


def resnet(checkpointing):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2])
    model = transformers.ResNetForImageClassification(config)
    images = torch.randn(2, 3, 16, 16, requires_grad=True)

    def loss(images):
        return model(images, labels=torch.tensor([0, 1])).loss

    if checkpointing is None:
        return model, lambda: loss(images)
    return model, lambda: checkpoint(loss, images, use_reentrant=checkpointing)


def train(build, checkpointing, context):
    torch.manual_seed(0)
    model, loss = build(checkpointing)
    optimizer = torch.optim.AdamW(model.train().parameters())
    with context:
        for _ in range(2):
            optimizer.zero_grad()
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    return [parameter.grad.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize(
    "checkpointing", [None, False, True], ids=["plain", "checkpoint", "reentrant"]
)
@pytest.mark.parametrize("build", [gpt2, bert, resnet])
def test_correct_training(build, checkpointing):
    watcher = gradwatch.watch(break_on_write=True)
    assert train(build, checkpointing, watcher) == train(build, checkpointing, nullcontext())
    assert (watcher.report.status, watcher.report.findings) == ("clean", [])
    validate(watcher.report.to_dict())
