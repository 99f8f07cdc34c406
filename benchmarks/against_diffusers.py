"""`generate` against diffusers' discrete schedulers on the same model, and the cost of classifier-free guidance."""

from functools import partial

import torch
from diffusers import BlockRefinementScheduler, DiscreteDDIMScheduler
from tables import print_table
from timing import measure_time_ratio

import hf_diffusion_lm as hd

VOCAB_SIZE = 50_000
BATCH_SIZE = 4
LENGTH = 128
NUM_STEPS = 16


@torch.no_grad()
def sample_by_block_refinement(model, temperature):
    mask_token_id = model.config.mask_token_id
    scheduler = BlockRefinementScheduler(block_length=LENGTH, threshold=1.0)
    scheduler.set_timesteps(NUM_STEPS)
    sample = torch.full((BATCH_SIZE, LENGTH), mask_token_id)
    for step_index in range(NUM_STEPS):
        logits = model(sample).logits
        output = scheduler.step(logits, step_index, sample, mask_token_id=mask_token_id, temperature=temperature)
        sample = output.prev_sample


@torch.no_grad()
def sample_by_discrete_ddim(model, temperature):
    scheduler = DiscreteDDIMScheduler()
    scheduler.set_timesteps(NUM_STEPS)
    sample = torch.randint(VOCAB_SIZE, (BATCH_SIZE, LENGTH))
    for step_index in range(NUM_STEPS):
        logits = model(sample, timesteps=1 - step_index / NUM_STEPS).logits
        sample = scheduler.step(logits, step_index, sample, temperature=temperature).prev_sample


def compare_process(process, sample_with_diffusers, sampler, num_rounds):
    config = hd.DiffusionLMConfig.from_size(
        "mini", vocab_size=VOCAB_SIZE, max_position_embeddings=LENGTH, process=process, num_classes=2
    )
    model = hd.DiffusionLM(config).eval()
    generate = partial(model.generate, num_return_sequences=BATCH_SIZE, num_inference_steps=NUM_STEPS, seed=0)
    pairs = [
        [
            partial(sample_with_diffusers, model, temperature),
            partial(generate, sampler=sampler, temperature=temperature),
        ]
        for temperature in (1.0, 0.0)
    ]
    pairs.append([partial(generate, class_labels=0, guidance_scale=scale) for scale in (2, 1)])
    generate()
    return process, *(f"{measure_time_ratio(*pair, num_rounds):.1f}" for pair in pairs)


def iter_rows(quick):
    yield compare_process("absorbing", sample_by_block_refinement, "confidence", 1 if quick else 3)
    if not quick:
        yield compare_process("uniform", sample_by_discrete_ddim, None, 3)


def run_benchmark(args):
    column_names = ["Noise", "Speedup over diffusers", "At temperature 0", "Guided time / unguided time"]
    return print_table(column_names, iter_rows(args.quick))
