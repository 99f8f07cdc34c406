"""Measurement of time and memory."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from pathlib import Path

import psutil
import torch
from torch.profiler import profile


def measure_seconds(function, num_repeats=1):
    """Return the median duration of `function()`, including the CUDA work that it queues."""
    durations = []
    for _ in range(num_repeats):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_interleaved(functions, num_rounds=1):
    """Return each function's median duration. The calls alternate, so that changes in machine load affect all."""
    rounds = [[measure_seconds(function) for function in functions] for _ in range(num_rounds)]
    return [statistics.median(durations) for durations in zip(*rounds, strict=True)]


def measure_time_ratio(numerator, denominator, num_rounds=1):
    """Return the duration of `numerator()` divided by that of `denominator()`."""
    numerator_seconds, denominator_seconds = measure_interleaved([numerator, denominator], num_rounds)
    return numerator_seconds / denominator_seconds


def get_resident_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def get_peak_resident_megabytes():
    if sys.platform == "linux":  # On Linux, ru_maxrss inherits the parent process's peak.
        status_lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in status_lines if line.startswith("VmHWM")) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_tensor_megabytes(function):
    """Return the peak memory of the tensors of `function()`, excluding freed memory that the C allocator retains."""
    with profile(profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 2**20


def map_in_subprocesses(function, argument_tuples, num_workers=1):
    """Return `function(*arguments)` for each tuple, with a new process for each call."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_diffusion_lm"])
    with ProcessPoolExecutor(num_workers, context, max_tasks_per_child=1) as executor:
        futures = [executor.submit(function, *arguments) for arguments in argument_tuples]
        return [future.result() for future in futures]


def run_in_subprocess(function, *arguments):
    return map_in_subprocesses(function, [arguments])[0]
