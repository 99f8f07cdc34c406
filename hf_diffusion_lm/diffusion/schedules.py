"""Noise schedules: increasing maps from time `t` to the noise level `m = 1 - alpha_t`, from exactly 0 to exactly 1."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Schedule = Callable[[Tensor], Tensor]


def linear(t: Tensor) -> Tensor:
    """`alpha = 1 - t`."""
    return t


def cosine(t: Tensor) -> Tensor:
    """`alpha = cos(pi t / 2)`, in a form that keeps its precision near `t = 0`."""
    return torch.where(t < 1, 2 * torch.sin(math.pi / 4 * t) ** 2, 1.0)


def polynomial(t: Tensor, power: float) -> Tensor:
    """`alpha = 1 - t^power` (Shi et al., MD4)."""
    return t**power


def tabulated(t: Tensor, levels: Sequence[float]) -> Tensor:
    """Linear interpolation of `levels`, which are given at evenly spaced times."""
    table = torch.as_tensor(levels, dtype=t.dtype, device=t.device)
    position = t * (len(table) - 1)
    left_index = position.long().clamp(0, len(table) - 2)
    return torch.lerp(table[left_index], table[left_index + 1], position - left_index)


def with_exact_endpoints(t: Tensor, schedule: Schedule) -> Tensor:
    """Evaluate a custom `schedule`, without its rounding error at `t = 0` and `t = 1`."""
    return torch.where((t > 0) & (t < 1), schedule(t).clamp(0, 1), t)


def validate_schedule(name: str, schedule: Schedule) -> None:
    """Raise a `ValueError` unless `schedule` increases from 0 to 1."""
    levels = schedule(torch.linspace(0, 1, 65, dtype=torch.float64, device="cpu"))
    first_level = float(levels[0])
    last_level = float(levels[-1])
    if not (abs(first_level) < 1e-6 and abs(last_level - 1) < 1e-6 and (levels.diff() > 0).all()):
        raise ValueError(
            f"The noise schedule {name!r} must return the noise level 1 - alpha_t, which increases strictly from 0 at "
            f"t=0 to 1 at t=1. It returns {first_level:.6g} at t=0 and {last_level:.6g} at t=1."
        )
