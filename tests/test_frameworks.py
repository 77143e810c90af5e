"""Training through Lightning and the Hugging Face Trainer, healthy and with a planted bug."""

import tempfile
from functools import partial

import pytest
import torch

import gradwatch
from processes import gloo_on_loopback, run_python

pytest.importorskip("lightning")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

import lightning_job  # noqa: E402


def gan(bug):
    return lightning_job.train(lightning_job.Gan, bug)


class TemperedTrainer(transformers.Trainer):
    bug = None

    def compute_loss(self, model, inputs, **_):
        chances = model(inputs["input_ids"]).logits.softmax(-1)
        if self.bug == "error":
            chances += 1e-3
        if self.bug == "silent":
            chances.data.clamp_(min=0.05)
        return -chances.gather(-1, inputs["labels"][..., None]).log().mean()


def lora(bug, reentrant=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=30, num_hidden_layers=2, use_cache=False, **sizes)
    adapters = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(30, (12, 5))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            activation_checkpointing=True,
            activation_checkpointing_kwargs={"use_reentrant": reentrant},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = TemperedTrainer(model, arguments, train_dataset=texts)
        trainer.bug = bug
        trainer.train()
    return [weight.tolist() for weight in model.parameters() if weight.requires_grad]


def told(report):
    return [(one.kind, one.writes[0].site.code.strip()) for one in report.alarms]


@pytest.mark.parametrize("train", [gan, lora, partial(lora, reentrant=True)])
def test_healthy_training_is_clean_and_unchanged(train):
    with gradwatch.watch() as watcher:
        weights = train(None)
    report = watcher.report
    assert (report.status, list(report.findings)) == ("clean", [])
    assert report.to_dict()["backwards"]
    assert weights == train(None)


@pytest.mark.parametrize(
    ("train", "line"), [(gan, "critic_optimizer.step()"), (lora, "chances += 1e-3")]
)
def test_an_error_is_traced_to_the_users_line(train, line):
    with pytest.raises(RuntimeError, match="inplace operation"), gradwatch.watch() as watcher:
        train("error")
    assert told(watcher.report) == [("error", line)]
    assert watcher.report.findings[0].fixes


@pytest.mark.parametrize(
    ("train", "line"), [(gan, "fake.data.mul_(0.5)"), (lora, "chances.data.clamp_(min=0.05)")]
)
def test_a_silent_bug_is_found_and_left_as_it_is(train, line):
    with gradwatch.watch() as watcher:
        weights = train("silent")
    assert told(watcher.report) == [("silent", line)]
    assert weights == train("silent")


def test_the_rank_that_lightning_starts_is_followed(tmp_path):
    """One job fits twice: healthy, and then with a bug that only the second rank has."""
    command = ["-m", "gradwatch", "--fail-on-silent", "--save=run.json", lightning_job.__file__]
    result = run_python(*command, "none", "silent", cwd=tmp_path, **gloo_on_loopback())
    assert result.returncode == 3, result.stderr
    assert result.stderr.count("│ scores.data.mul_(0.5)") == 1
    report = gradwatch.load(tmp_path / "run.json")
    assert told(report) == [("silent", "scores.data.mul_(0.5)")]
    assert (report.alarms[0].count, list(report.notices)) == (3, ["Found in rank 1."])
