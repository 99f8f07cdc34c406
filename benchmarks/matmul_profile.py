"""Separates the speedup of the algorithm from that of the CPU matmul kernel."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from math import prod
from unittest import mock

import torch
from timing import measure_seconds
from torch.profiler import profile

from hf_diffusion_lm.models import matmul

# Operator name -> the index of the left factor among its inputs.
MATMUL_OPERATORS = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1, "mkldnn::_linear_pointwise": 0}


@contextmanager
def use_default_matmul_kernel():
    """Disable the library's selection of oneDNN, so that it uses the same kernel as the baselines."""
    with mock.patch.object(matmul, "get_amd_vector_bits", lambda: 0):
        yield


def measure_peak_matmul_rate():
    """Return the best float32 FLOP/s over several calls of each kernel."""
    inputs = torch.randn(2048, 768)
    weight = torch.randn(3072, 768)
    functions = [partial(linear, inputs, weight) for linear in (torch.nn.functional.linear, matmul.linear)]
    return 2 * inputs.numel() * len(weight) / min(measure_seconds(function) for function in functions * 10)


def profile_workload(workload):
    """Return the FLOPs of `workload`'s linear layers, and its time in percent as "matmul / attention / other"."""
    with profile(record_shapes=True) as profiler:
        workload()
    flops = 0
    times = Counter(matmul=0, attention=0, other=0)
    for event in profiler.events():
        category = "attention" if "attention" in event.name else "other"
        if event.name in MATMUL_OPERATORS:
            category = "matmul"
            left_shape, right_shape = event.input_shapes[MATMUL_OPERATORS[event.name] :][:2]
            flops += 2 * prod(left_shape) * prod(right_shape) // left_shape[-1]
        times[category] += event.self_cpu_time_total
    return flops, " / ".join(f"{100 * time / times.total():.0f}" for time in times.values())
