"""Reward functions with TRL's signature, and group-relative advantages."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

RewardFunction = Callable[..., Sequence[float | None]]

_STD_EPSILON = 1e-4


class RewardError(ValueError):
    """A reward function raised an exception or returned invalid values."""


def get_reward_name(function: RewardFunction) -> str:
    """Return the name of a function, a `functools.partial` or a callable object."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def call_reward_function(function: RewardFunction, arguments: Mapping[str, object], expected_count: int) -> list[float]:
    """Call `function` with the `arguments` that it accepts, and return its validated rewards, with NaN for `None`."""
    name = get_reward_name(function)
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {key: value for key, value in arguments.items() if key in parameters}
    try:
        result = function(**arguments)
    except Exception as error:
        raise RewardError(f"The reward function {name} raised {type(error).__name__}: {error}") from error
    try:
        rewards = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise RewardError(f"The reward function {name} must return a list of numbers, got {result!r:.80}.") from None
    if len(rewards) != expected_count:
        raise RewardError(
            f"The reward function {name} returned {len(rewards)} rewards for {expected_count} completions."
        )
    for index, reward in enumerate(rewards):
        if reward is not None and not math.isfinite(reward):
            raise RewardError(
                f"The reward function {name} returned the non-finite value {reward} for completion {index}. "
                "Return None where a reward does not apply."
            )
    return [math.nan if reward is None else reward for reward in rewards]


def compute_advantages(rewards: Tensor, num_generations: int, scale_rewards: str) -> Tensor:
    """Return `(reward - group mean) / (std + 1e-4)` for consecutive groups of `num_generations` rewards.

    A NaN reward, to which no function applied, has advantage 0 and is left out of the statistics.
    """
    groups = rewards.double().view(-1, num_generations)
    advantages = groups - groups.nanmean(1, keepdim=True)
    if scale_rewards != "none":
        samples = groups if scale_rewards == "group" else groups.view(1, -1)
        squared_errors = (samples - samples.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        std = (squared_errors / ((~samples.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)).sqrt()
        advantages = advantages / (std + _STD_EPSILON)
    # Rounding in the mean must not give equal rewards a nonzero advantage.
    is_constant = groups.nan_to_num(-math.inf).amax(1) <= groups.nan_to_num(math.inf).amin(1)
    return torch.where(is_constant[:, None], 0, advantages.nan_to_num(0)).flatten()
