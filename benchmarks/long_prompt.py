"""Time the approximate KV caches on a long prompt, against the uncached path and optionally another checkout.

The model is a Llama backbone of 512 x 8 with 16,000 tokens and random weights. It continues a 512-token prompt by 128
tokens, in blocks of 32 and 64 steps of greedy confidence sampling.

    python benchmarks/long_prompt.py [--baseline ../baseline]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from tables import print_table
from timing import measure_interleaved

ROOT = Path(__file__).resolve().parents[1]
VOCAB_SIZE = 16_000
PROMPT_LENGTH = 512
OPTIONS = {"sampler": "confidence", "temperature": 0, "block_length": 32, "eos_token_id": []}


def measure_policies(checkout, policies, num_rounds):
    """Return the median seconds of each of `policies`, with the library imported from `checkout`."""
    sys.path.insert(0, str(checkout))
    import hf_diffusion_lm as hd

    if not Path(hd.__file__).is_relative_to(checkout):
        raise ImportError(f"Expected hf_diffusion_lm from {checkout}, got {hd.__file__}.")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=8,
        max_position_embeddings=1024,
    )
    model = hd.DiffusionLM.from_backbone(transformers.LlamaForCausalLM(config), mask_token_id=VOCAB_SIZE - 1)
    prompt = torch.randint(3, VOCAB_SIZE - 1, (1, PROMPT_LENGTH))
    workloads = []
    for policy in policies:
        generate = partial(model.generate, prompt, **OPTIONS, **({} if policy is None else {"cache_policy": policy}))
        generate(max_new_tokens=32, num_inference_steps=2)  # warm-up
        workloads.append(partial(generate, max_new_tokens=128, num_inference_steps=64))
    return measure_interleaved(workloads, num_rounds)


def measure_in_subprocess(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_policies, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="The root directory of another commit's checkout.")
    parser.add_argument("--rounds", type=int, default=1, help="The number of timed calls of each case. Default: 1.")
    args = parser.parse_args()
    policies = [None, "prefix", "dual"]
    durations = measure_policies(ROOT, policies, args.rounds)
    references = {"Speedup over uncached": durations[0]}
    if args.baseline is not None:
        (baseline_seconds,) = measure_in_subprocess(args.baseline.resolve(), [None], args.rounds)
        references[f"Speedup over the baseline's {baseline_seconds:.1f} s"] = baseline_seconds
    rows = [
        (str(policy), f"{seconds:.2f}", *(f"{reference / seconds:.1f}x" for reference in references.values()))
        for policy, seconds in zip(policies, durations, strict=True)
    ]
    print_table(["cache_policy", "Seconds", *references], rows)


if __name__ == "__main__":
    main()
