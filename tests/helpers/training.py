"""Small training runs, and ways to intervene in them."""

import os
import signal
from pathlib import Path

import torch
import transformers

import hf_diffusion_lm as hd
from helpers.factories import SMALL_MODEL_FLAGS
from hf_diffusion_lm.diffusion.rng import PerSequenceRNG

ROWS = [{"input_ids": [(start + offset) % 7 for offset in range(5 + start % 11)]} for start in range(40)]
QUIET_OPTIONS = {"disable_tqdm": True, "save_strategy": "no", "sample_steps": 0, "bf16": False, "use_cpu": True}
# One step of this optimizer subtracts the gradient from the weights.
GRADIENT_STEP_OPTIONS = {"optim": "sgd", "learning_rate": 1.0, "warmup_steps": 0, "max_grad_norm": 0, "max_steps": 1}
# A run that uses every source of randomness, and saves a checkpoint every 3 of its 24 steps.
RESUMABLE_COMMAND = (
    *("train", *SMALL_MODEL_FLAGS, "--train_file", "text.txt", "--process", "uniform", "--dropout", "0.1", "--use_cpu"),
    *("--max_seq_length", "32", "--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "2"),
    *("--max_steps", "24", "--save_steps", "3", "--disable_tqdm", "--sample_steps", "0"),
)


def build_trainer(model, rows=ROWS, callbacks=None, data_collator=None, tokenizer=None, **options):
    """Return a trainer for `rows` that evaluates on the first 8. `options` are training arguments."""
    defaults = QUIET_OPTIONS | {"output_dir": "run", "per_device_train_batch_size": 8}
    return hd.DiffusionTrainer(
        model,
        hd.DiffusionTrainingArguments(**defaults | options),
        data_collator,
        train_dataset=rows,
        eval_dataset=rows[:8],
        callbacks=callbacks,
        processing_class=tokenizer,
    )


def train_weights(model, **options):
    """Train `model`, and return its state dict."""
    build_trainer(model, **options).train()
    return model.state_dict()


def seed_noise_by_length(module, args, inputs):
    """A forward pre-hook that makes a sequence's training noise independent of its batch and its rank."""
    if "labels" not in inputs:
        return None
    lengths = inputs.get("attention_mask", torch.ones_like(inputs["labels"])).sum(1)
    return args, inputs | {"generator": PerSequenceRNG(lengths)}


def call_before_step(monkeypatch, step, action):
    """Make every trainer call `action(model)` when `step` steps are complete. `step=None` disables this."""

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == step:
            action(model)

    monkeypatch.setattr(transformers.DefaultFlowCallback, "on_step_begin", on_step_begin, raising=False)


def send_sigint(model=None):
    os.kill(os.getpid(), signal.SIGINT)


def read_weight_bytes(directory):
    return Path(directory, "model.safetensors").read_bytes()


def snapshot_directory(directory):
    """Return the contents and modification time of each file, except hidden ones."""
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}
