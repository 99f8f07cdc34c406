"""The parts of the NELBO that the papers' protocol omits: noise levels below 0.001, and a record's EOS padding."""

import argparse
import math

import torch

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.arguments import ReadingArguments
from hf_diffusion_lm.data.sources import FileSource
from hf_diffusion_lm.diffusion.rng import create_rng
from hf_diffusion_lm.evaluation.batching import collate_windows
from hf_diffusion_lm.evaluation.sequences import read_sequences
from hf_diffusion_lm.losses.corruption import corrupt
from hf_diffusion_lm.losses.objectives import NelboLoss, compute_token_losses, gather_targets, get_output_mask

NUM_BATCHES = 200
BATCH_SIZE = 128
MIN_NOISE_LEVEL = 1e-3
PART_NAMES = ("NELBO", f"Below noise level {MIN_NOISE_LEVEL}", "EOS padding")


@torch.no_grad()
def estimate_parts(model, data):
    """Estimate each of `PART_NAMES` from one random batch, in nats per token."""
    config = model.config
    windows = [data.windows[index] for index in torch.randint(len(data.windows), (BATCH_SIZE,))]
    # Squared strata sample small noise levels more often, and have the importance weight 2 u.
    uniforms = (torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE, dtype=torch.float64)) / BATCH_SIZE
    rng = create_rng(None, BATCH_SIZE, model.device)
    batch = corrupt(config, *collate_windows(model, windows), rng=rng, strata=uniforms**2, num_timesteps=None)
    output_mask = get_output_mask(config, batch)
    indices = output_mask.nonzero()
    logits = model(
        batch.noisy_ids,
        batch.attention_mask,
        class_labels=batch.class_labels,
        noise_levels=batch.token_noise_levels,
        logits_to_keep=indices,
    ).logits
    targets = gather_targets(config, batch, indices, NelboLoss(config), model.device)
    losses = compute_token_losses(NelboLoss(config), model.process.mask_excluded_logits_(logits), targets)
    losses = losses * 2 * uniforms[indices[:, 0]]

    is_below_minimum = targets.noise_levels < MIN_NOISE_LEVEL
    is_eos_padding = ((batch.clean_ids == config.eos_token_id).cumsum(1) > 1)[output_mask] & config.records
    sums = torch.stack([losses.sum(), losses[is_below_minimum].sum(), losses[is_eos_padding].sum()])
    return sums / BATCH_SIZE * len(data.windows) / sum(data.token_counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data_file")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = hd.DiffusionLM.from_pretrained(args.model)
    if model.config.block_size is not None:
        parser.error(f"model must have no block_size, got {model.config.block_size}.")
    data = read_sequences(model, FileSource(args.data_file, ReadingArguments()).iter_examples())
    estimates = torch.stack([estimate_parts(model, data) for _ in range(NUM_BATCHES)])
    for name, values in zip(PART_NAMES, estimates.T, strict=True):
        print(f"{name}: {values.mean():.5f} ± {values.std() / NUM_BATCHES**0.5:.5f} nats per token")
    nelbo, *omitted_parts = estimates.mean(0).tolist()
    print(f"Perplexity {math.exp(nelbo):.3f}, or {math.exp(nelbo - sum(omitted_parts)):.3f} without both parts")


if __name__ == "__main__":
    main()
