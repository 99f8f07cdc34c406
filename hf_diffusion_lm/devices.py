"""Transfers between the CPU and an accelerator.

Masks, noise levels and random numbers are computed on the CPU, so that position selection knows every shape without a
synchronization. Only the network's inputs are copied to the accelerator.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

CPU = torch.device("cpu")

T = TypeVar("T")


@contextmanager
def use_cpu_default_device() -> Iterator[None]:
    """Set the default device to CPU, so that masks and index tensors are not allocated on the accelerator."""
    with nullcontext() if torch.get_default_device() == CPU else CPU:
        yield


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device`. A copy from the CPU is asynchronous, where a plain `to` would synchronize."""
    if values.device == device:
        return values
    if not values.is_cpu or device.type in ("cpu", "mps") or torch.compiler.is_compiling():
        return values.to(device)
    if device.type == "cuda":
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)


def to_cpu(values: T) -> T:
    """Copy a tensor to the CPU, which synchronizes with its device. Any other value is returned unchanged."""
    return cast(T, values.cpu()) if isinstance(values, Tensor) else values


def get_float64_device(device: torch.device) -> torch.device:
    """Return the device for float64 arithmetic on tensors from `device`. MPS has no float64."""
    return CPU if device.type == "mps" else device


def to_float64(values: Tensor) -> Tensor:
    """Convert `values` to float64, on a device that supports it."""
    return values.to(get_float64_device(values.device)).double()


def to_at_least_float32(values: Tensor) -> Tensor:
    """Upcast half-precision `values` to float32, and leave float32 and float64 unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
