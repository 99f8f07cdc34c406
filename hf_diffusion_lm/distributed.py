"""Collective operations on CPU values. In a single process, each function is the identity.

They use a gloo group of their own. accelerate's collectives run on the accelerator, so reading their results
synchronizes with it, and they share the training group's timeout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Ranks wait in these collectives while rank 0 tokenizes a corpus or writes a checkpoint. The long timeout does not
# delay the detection of a rank that has exited, because its connections close.
TIMEOUT = timedelta(days=7)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's global rank, or 0 outside a process group."""
    return dist.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 outside a process group."""
    return dist.get_world_size() if _is_initialized() else 1


def get_shard_info(across_ranks: bool) -> tuple[int, int]:
    """Return this process's shard index and the shard count; `(0, 1)` unless `across_ranks` is set."""
    return (get_rank(), get_world_size()) if across_ranks else (0, 1)


@cache
def _get_cpu_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a gloo group, whose collectives do not synchronize with a GPU stream. `world` is the cache key."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum the CPU tensor `values` over all ranks, in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(values, group=_get_cpu_group(dist.group.WORLD))
    return values


def all_gather_object(value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, group=_get_cpu_group(dist.group.WORLD))
    return values


def barrier() -> None:
    """Block until every rank has called this function."""
    all_gather_object(None)


def call_on_main_process(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank returns its result, or raises its `ValueError` or `OSError`."""
    barrier()  # creates the group, whose rendezvous has a short timeout
    outcome: T | Exception | None = None
    if get_rank() == 0:
        try:
            outcome = function()
        except (ValueError, OSError) as error:
            outcome = error
    outcome = all_gather_object(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return cast(T, outcome)


@contextmanager
def run_main_process_first(is_main_process: bool) -> Iterator[None]:
    """Run the body on the ranks where `is_main_process` is true, and then on the others."""
    barrier()  # creates the group, whose rendezvous has a short timeout
    if not is_main_process:
        barrier()
    try:
        yield
    finally:
        if is_main_process:
            barrier()
    barrier()
