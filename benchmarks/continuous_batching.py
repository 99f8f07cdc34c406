"""Time `generate_batch` against static batches, on 64 prompts with long-tailed output lengths.

The model has blocks of 16 and random weights, and takes 4 steps a block. Output lengths are log-normal. A static batch
is 8 consecutive prompts in one `generate` call. There are two ways to end a sequence:

- By `max_new_tokens`. `generate` takes one value, so every sequence of a static batch runs to the longest.
- By EOS, which `allowed_tokens` forces. `generate` then already drops finished sequences from its forward passes.

    python benchmarks/continuous_batching.py [--eos] [--size mini] [--baseline ../baseline]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from tables import print_table
from timing import measure_interleaved
from torch.nn.utils.rnn import pad_sequence

ROOT = Path(__file__).resolve().parents[1]
VOCAB_SIZE = 8000
EOS_ID = 1
PROMPT_COUNT = 64
BATCH_SIZE = 8
BLOCK_SIZE = 16
MAX_NEW_TOKENS = 512


def get_length_options(lengths, ends_by_eos):
    if ends_by_eos:
        return {"max_new_tokens": MAX_NEW_TOKENS, "allowed_tokens": [{length - 1: [EOS_ID]} for length in lengths]}
    return {"max_new_tokens": lengths}


def generate_static_batches(model, prompts, lengths, ends_by_eos):
    for start in range(0, len(prompts), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        input_ids = pad_sequence(prompts[batch], batch_first=True, padding_value=0, padding_side="left")
        options = get_length_options(lengths[batch] if ends_by_eos else max(lengths[batch]), ends_by_eos)
        model.generate(input_ids, seed=0, **options)


def generate_continuously(model, prompts, lengths, ends_by_eos):
    model.generate_batch(prompts, max_batch_size=BATCH_SIZE, seed=0, **get_length_options(lengths, ends_by_eos))


def measure_methods(checkout, methods, size, ends_by_eos, num_rounds):
    """Return each method's forward passes and median seconds, with the library imported from `checkout`."""
    sys.path.insert(0, str(checkout))
    import hf_diffusion_lm as hd

    if not Path(hd.__file__).is_relative_to(checkout):
        raise ImportError(f"Expected hf_diffusion_lm from {checkout}, got {hd.__file__}.")
    torch.manual_seed(0)
    prompts = [torch.randint(2, VOCAB_SIZE - 1, (length,)) for length in torch.randint(4, 17, (PROMPT_COUNT,)).tolist()]
    lengths = (32 * torch.randn(PROMPT_COUNT).exp()).long().clamp(1, MAX_NEW_TOKENS)
    print(f"Output lengths: median {lengths.median()}, mean {lengths.float().mean():.0f}, maximum {lengths.max()}.")
    config = hd.DiffusionLMConfig.from_size(
        size, vocab_size=VOCAB_SIZE, block_size=BLOCK_SIZE, num_train_timesteps=4, pad_token_id=0, eos_token_id=EOS_ID
    )
    model = hd.DiffusionLM(config).eval()
    model.lm_head.bias.data[EOS_ID] = -100  # so that EOS appears only where it is forced
    generate_static_batches(model, prompts[:2], [16, 16], ends_by_eos)  # warm-up

    pass_counts = dict.fromkeys(methods, 0)

    def run_method(method):
        def count_pass(*_):
            pass_counts[method] += 1

        with model.trunk.register_forward_hook(count_pass):
            method(model, prompts, lengths.tolist(), ends_by_eos)

    durations = measure_interleaved([partial(run_method, method) for method in methods], num_rounds)
    return [(pass_counts[method] // num_rounds, seconds) for method, seconds in zip(methods, durations, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="mini", help="The model's size preset. Default: mini.")
    parser.add_argument("--eos", action="store_true", help="End sequences by EOS, not by max_new_tokens.")
    parser.add_argument("--baseline", type=Path, help="The root directory of another commit's checkout.")
    parser.add_argument("--rounds", type=int, default=1, help="The number of timed calls of each case. Default: 1.")
    args = parser.parse_args()
    names = ["Continuous batching", "Static batches"]
    results = measure_methods(ROOT, [generate_continuously, generate_static_batches], args.size, args.eos, args.rounds)
    if args.baseline is not None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            arguments = (args.baseline.resolve(), [generate_static_batches], args.size, args.eos, args.rounds)
            results += executor.submit(measure_methods, *arguments).result()
        names.append("Static batches in the baseline")
    rows = [
        (name, str(pass_count), f"{seconds:.2f}", f"{seconds / results[0][1]:.2f}x")
        for name, (pass_count, seconds) in zip(names, results, strict=True)
    ]
    print_table(["Method", "Forward passes", "Seconds", "Time relative to continuous"], rows)


if __name__ == "__main__":
    main()
