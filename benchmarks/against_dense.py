"""Sampling and training against dense.py, separating the gains of the algorithm, the kernel and the precision."""

import copy

import torch
from dense import Dense
from matmul_profile import measure_peak_matmul_rate, profile_workload, use_default_matmul_kernel
from plots import save_bar_chart
from tables import print_table
from timing import (
    get_peak_resident_megabytes,
    get_resident_megabytes,
    measure_interleaved,
    measure_seconds,
    measure_tensor_megabytes,
    run_in_subprocess,
)
from workloads import CASES, build_model, build_sampling_workload, build_training_workload

from hf_diffusion_lm.models.kernels import has_fast_bf16

HAS_BF16 = has_fast_bf16(torch.device("cpu"))
COLUMN_NAMES = [
    *("Case", "Task", "dense.py", "Same kernel", "By default", "bf16"),
    *("Process memory", "Tensor memory", "Of peak GFLOP/s", "Profile, %"),
]


def measure_training_memory(model_factory, case):
    """Return the growth of the resident peak over two steps, and the peak tensor memory of one step, in MB."""
    model = model_factory(case.shape)
    workload = build_training_workload(model, case.shape, case.training_batch_size)
    initial_megabytes = get_resident_megabytes()
    workload()
    workload()
    model.zero_grad()
    return get_peak_resident_megabytes() - initial_megabytes, measure_tensor_megabytes(workload)


def list_variants(workload, bf16_workload):
    """Return the workloads of the columns "Same kernel", "By default" and, if the processor supports it, "bf16"."""
    variants = [use_default_matmul_kernel()(workload), workload]
    return [*variants, bf16_workload] if HAS_BF16 else variants


def format_cells(dense_seconds, variant_seconds, memory_cells, profile, peak_rate):
    flops, time_percentages = profile
    speedups = [f"{dense_seconds / seconds:.1f}" for seconds in variant_seconds]
    if not HAS_BF16:
        speedups.append("")
    utilization = f"{flops / variant_seconds[1] / peak_rate:.0%} of {peak_rate / 1e9:.0f}"
    return f"{dense_seconds:.2f} s", *speedups, *memory_cells, utilization, time_percentages


def compare_sampling(case, num_steps, peak_rate):
    model = build_model(case.shape)
    dense_workload, workload, bf16_workload = (
        build_sampling_workload(variant, case.sampling_batch_size, num_steps)
        for variant in (Dense(case.shape), model, copy.deepcopy(model).bfloat16())
    )
    profile = profile_workload(workload)  # This is also the warm-up.
    variants = list_variants(workload, bf16_workload)
    # dense.py is too slow to repeat, so our variants run once before it and once after it.
    seconds_before = measure_interleaved(variants)
    dense_seconds = measure_seconds(dense_workload)
    seconds_after = measure_interleaved(variants)
    variant_seconds = [(before + after) / 2 for before, after in zip(seconds_before, seconds_after, strict=True)]
    return format_cells(dense_seconds, variant_seconds, ["", ""], profile, peak_rate)


def compare_training(case, num_rounds, peak_rate):
    model = build_model(case.shape)
    dense_workload = build_training_workload(Dense(case.shape), case.shape, case.training_batch_size)
    workload = build_training_workload(model, case.shape, case.training_batch_size)
    bf16_workload = build_training_workload(model, case.shape, case.training_batch_size, bf16=True)
    profile = profile_workload(workload)  # This is also the warm-up.
    dense_workload()
    workloads = [dense_workload, *list_variants(workload, bf16_workload)]
    dense_seconds, *variant_seconds = measure_interleaved(workloads, num_rounds)
    dense_memory = run_in_subprocess(measure_training_memory, Dense, case)
    memory = run_in_subprocess(measure_training_memory, build_model, case)
    memory_cells = [
        f"1/{dense_megabytes / megabytes:.1f} ({megabytes:,.0f} MB)"
        for dense_megabytes, megabytes in zip(dense_memory, memory, strict=True)
    ]
    return format_cells(dense_seconds, variant_seconds, memory_cells, profile, peak_rate)


def iter_rows(quick):
    peak_rate = measure_peak_matmul_rate()
    for name in ["mini"] if quick else CASES:
        num_rounds = 3 if name == "paper" else 5
        for case in CASES[name]:
            label = f"{name}, {case.shape.process}"
            yield label, "sample", *compare_sampling(case, 8 if quick else case.num_steps, peak_rate)
            yield label, "loss and gradient", *compare_training(case, 1 if quick else num_rounds, peak_rate)


def run_benchmark(args):
    table = print_table(COLUMN_NAMES, iter_rows(args.quick))
    return table + save_bar_chart(
        table,
        args.docs_directory,
        name="speed",
        title="Speedup over dense.py",
        num_label_columns=2,
        value_columns=slice(3, 6),
    )
