"""Block diffusion against transformers' cached GPT-2 and dense.py: 768 x 12, blocks of 16, and 4 tokens per step."""

from dataclasses import replace
from functools import partial

import torch
from dense import Dense, Shape
from matmul_profile import profile_workload, use_default_matmul_kernel
from tables import print_table
from timing import measure_interleaved, measure_seconds
from transformers import GPT2Config, GPT2LMHeadModel
from workloads import build_model, build_sampling_workload

from hf_diffusion_lm.models.kernels import has_fast_bf16

SHAPE = Shape("absorbing", 768, 12, 12, 50_258, 1024)
TOKENS_PER_STEP = 4
NUM_TIMED_DENSE_STEPS = 8
COLUMN_NAMES = [
    *("Batch x tokens", "GPT-2, tokens/s", "Ours, tokens/s"),
    *("Speedup, same kernel", "Speedup, by default", "Profile, %"),
]


def build_block_workload(model, batch_size, length):
    return build_sampling_workload(model, batch_size, length // TOKENS_PER_STEP, max_new_tokens=length)


def compare_with_gpt2(model, gpt2, batch_size, length, num_rounds=1):
    input_ids = torch.ones(batch_size, 1, dtype=torch.long)
    generate_with_gpt2 = partial(gpt2.generate, input_ids, do_sample=True, top_k=0, pad_token_id=0, eos_token_id=None)
    generate_with_gpt2(max_new_tokens=2)
    time_percentages = ""
    if model.dtype == torch.float32:  # Emulated bf16 makes so many small calls that its profile exhausts the memory.
        _, time_percentages = profile_workload(build_block_workload(model, batch_size, 32))
    workload = build_block_workload(model, batch_size, length)
    gpt2_seconds, same_kernel_seconds, seconds = measure_interleaved(
        [partial(generate_with_gpt2, max_new_tokens=length), use_default_matmul_kernel()(workload), workload],
        num_rounds,
    )
    return (
        f"{batch_size} x {length}, {str(model.dtype).removeprefix('torch.')}",
        f"{batch_size * length / gpt2_seconds:.0f}",
        f"{batch_size * length / seconds:.0f}",
        f"{gpt2_seconds / same_kernel_seconds:.1f}",
        f"{gpt2_seconds / seconds:.1f}",
        time_percentages,
    )


def iter_rows(model, quick):
    gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=SHAPE.vocab)).eval()
    if quick:
        yield compare_with_gpt2(model, gpt2, 1, 32)
        return
    yield compare_with_gpt2(model, gpt2, 1, 128, num_rounds=3)
    yield compare_with_gpt2(model, gpt2, 8, 64)
    bf16_length = 128 if has_fast_bf16(model.device) else 16
    for batch_size in (1, 8):
        yield compare_with_gpt2(model.bfloat16(), gpt2.bfloat16(), batch_size, bf16_length)


def estimate_dense_seconds(length):
    """Extrapolate from a few steps. dense.py skips the forward pass after a step that unmasks no token."""
    workload = build_sampling_workload(Dense(replace(SHAPE, length=length)), 1, NUM_TIMED_DENSE_STEPS)
    num_steps = length // TOKENS_PER_STEP
    num_forward_passes = num_steps * (1 - (1 - 1 / num_steps) ** length)
    return measure_seconds(workload) / NUM_TIMED_DENSE_STEPS * num_forward_passes


def run_benchmark(args):
    model = build_model(SHAPE, block_size=16)
    length = 64 if args.quick else 512
    dense_seconds = estimate_dense_seconds(length)
    seconds = measure_seconds(build_block_workload(model, 1, length))
    long_seconds = measure_seconds(build_block_workload(model, 1, 4 * length))
    return print_table(COLUMN_NAMES, iter_rows(model, args.quick)) + (
        f"\nAt {length} tokens it is {dense_seconds / seconds:.0f} times as fast as dense.py in as many steps. "
        f"Four times the length takes {long_seconds / seconds:.1f} times as long.\n"
    )
