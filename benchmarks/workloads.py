"""Model shapes and timed workloads that the benchmarks share. Weights are random.

against_release.py imports this module with earlier releases too, so it uses only their public API.
"""

import tempfile
from functools import partial
from typing import NamedTuple

import torch
from dense import Dense, Shape

import hf_diffusion_lm as hd


class Case(NamedTuple):
    shape: Shape
    sampling_batch_size: int
    num_steps: int
    training_batch_size: int


CASES = {
    "mini": [
        Case(Shape("absorbing", 256, 4, 4, 50_258, 128), 4, 64, 16),
        Case(Shape("uniform", 256, 4, 4, 30_522, 128), 4, 64, 16),
    ],
    "paper": [
        Case(Shape("absorbing", 768, 12, 12, 50_258, 256), 1, 32, 4),
        Case(Shape("uniform", 768, 12, 12, 30_522, 128), 2, 32, 8),
    ],
    "characters": [Case(Shape("absorbing", 128, 4, 2, 66, 128), 16, 1000, 32)],
}


def build_model(shape, **config_fields):
    """Build a `DiffusionLM` of this shape that, like dense.py, trains without conditioning tokens."""
    config = hd.DiffusionLMConfig(
        process=shape.process,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        vocab_size=shape.vocab,
        max_position_embeddings=shape.length,
        given_probability=0,
        **config_fields,
    )
    return hd.DiffusionLM(config)


def build_character_model(size, num_characters, length):
    """Build a preset model with a tokenizer of `num_characters` characters."""
    first_code_point = 0x4E00  # The start of a long run of printable characters.
    alphabet = "".join(map(chr, range(first_code_point, first_code_point + num_characters)))
    tokenizer = hd.train_tokenizer("char", [alphabet])
    config = hd.DiffusionLMConfig.from_size(
        size, vocab_size=len(tokenizer), mask_token_id=tokenizer.mask_token_id, max_position_embeddings=length
    )
    model = hd.DiffusionLM(config)
    model.tokenizer = tokenizer
    return model


def build_sampling_workload(model, batch_size, num_steps, **options):
    if isinstance(model, Dense):
        return partial(model.sample, batch_size, num_steps)
    return partial(model.generate, num_return_sequences=batch_size, num_inference_steps=num_steps, **options)


@torch.no_grad()
def sample_with_scheduler(model, batch_size, num_steps, use_predict):
    """Run a user's sampling loop, on lazy logits from `model.predict` or on dense logits."""
    scheduler = hd.DiscreteDiffusionScheduler.from_model(model)
    scheduler.set_timesteps(num_steps)
    sample = scheduler.sample_prior(batch_size, model.config.max_position_embeddings)
    for timestep in scheduler.timesteps:
        logits = model.predict(sample, timestep) if use_predict else model(sample, timesteps=timestep).logits
        sample = scheduler.step(logits, timestep, sample).prev_sample


def build_training_workload(model, shape, batch_size, bf16=False):
    """Return a function that computes the loss and its gradient on one random batch."""
    device = next(model.parameters()).device
    input_ids = torch.randint(shape.vocab - 1, (batch_size, shape.length))

    def compute_gradient():
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, bf16):
            if isinstance(model, Dense):
                loss = model.loss(input_ids.to(device, non_blocking=True))
            else:  # The batch stays on the CPU, as in DiffusionTrainer.
                loss = model(input_ids, labels=input_ids).loss
        loss.backward()

    return compute_gradient


def run_trainer(model, input_ids, callbacks=None, **training_options):
    """Train on the rows of `input_ids` with `DiffusionTrainer`, without checkpoints, logs or samples."""
    with tempfile.TemporaryDirectory() as output_directory:
        args = hd.DiffusionTrainingArguments(
            output_directory,
            save_strategy="no",
            logging_strategy="no",
            sample_steps=0,
            disable_tqdm=True,
            **training_options,
        )
        dataset = [{"input_ids": sequence} for sequence in input_ids]
        hd.DiffusionTrainer(model, args, train_dataset=dataset, callbacks=callbacks).train()
