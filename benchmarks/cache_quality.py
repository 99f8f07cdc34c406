"""Measure how much the approximate KV caches change a trained model's output.

Prompts come from the last twentieth of a text file. Each policy continues them with the same seed, and is compared with
the uncached output: the share of equal tokens and of equal sequences, and the model's own NELBO of the continuation.

    python benchmarks/cache_quality.py runs/first my.txt
"""

import argparse
import math
from pathlib import Path

import torch
from tables import print_table

import hf_diffusion_lm as hd

PROMPT_LENGTH = 64
NEW_TOKEN_COUNT = 64
SAMPLERS = {
    "ancestral": {"sampler": "ancestral", "num_inference_steps": 64},
    "greedy confidence": {"sampler": "confidence", "temperature": 0, "num_inference_steps": 32},
}


@torch.no_grad()
def compute_bits_per_token(model, sequences):
    """Return each continuation's NELBO given its prompt. The noise is the same in every call."""
    labels = sequences.masked_fill(torch.arange(sequences.shape[1]) < PROMPT_LENGTH, -100)
    generator = torch.Generator().manual_seed(0)
    log_probs = model.compute_log_probs(sequences, labels=labels, num_samples=8, generator=generator)
    return -log_probs / NEW_TOKEN_COUNT / math.log(2)


def iter_rows(model, prompts, block_length):
    for name, sampler_options in SAMPLERS.items():
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "block_length": block_length, "eos_token_id": [], "seed": 0}
        expected = model.generate(prompts, **options, **sampler_options)
        expected_bits = compute_bits_per_token(model, expected)
        for policy in ("prefix", "dual"):
            actual = model.generate(prompts, cache_policy=policy, **options, **sampler_options)
            is_equal = (actual == expected)[:, PROMPT_LENGTH:]
            differences = compute_bits_per_token(model, actual) - expected_bits
            yield (
                name,
                policy,
                f"{is_equal.float().mean():.0%}",
                f"{is_equal.all(1).float().mean():.0%}",
                f"{expected_bits.mean():.3f}",
                f"{differences.mean():+.3f} ± {differences.std() / math.sqrt(len(differences)):.3f}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A full-attention model with a context of at least 128 tokens.")
    parser.add_argument("text_file", type=Path, help="The source of the prompts.")
    parser.add_argument("--prompts", type=int, default=64, help="The number of prompts. Default: 64.")
    parser.add_argument("--block_length", type=int, default=16, help="The tokens between refreshes. Default: 16.")
    args = parser.parse_args()
    model = hd.DiffusionLM.from_pretrained(args.model)
    text = args.text_file.read_text()
    token_ids = torch.tensor(model.tokenizer.encode(text[-len(text) // 20 :], add_special_tokens=False))
    windows = token_ids.unfold(0, PROMPT_LENGTH, PROMPT_LENGTH)
    prompts = windows[torch.linspace(0, len(windows) - 1, args.prompts).long()]
    column_names = ["Sampler", "cache_policy", "Equal tokens", "Equal sequences", "Uncached bits a token"]
    print_table([*column_names, "Change ± standard error"], iter_rows(model, prompts, args.block_length))


if __name__ == "__main__":
    main()
