"""Stratified sampling of noise levels, in independent replicates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..diffusion.rng import bits_to_uniform, splitmix64

MAX_REPLICATES = 16
MAX_SEED = 2**63 - 1
# Multiples of these irrational numbers, modulo 1, are low-discrepancy sequences.
_SEQUENCE_STRIDE = (math.sqrt(5) - 1) / 2
_WINDOW_STRIDE = math.sqrt(2) - 1


class Draws(NamedTuple):
    """For each noised copy: its RNG key, its stratified uniform number, its replicate and that replicate's size."""

    keys: Tensor
    strata: Tensor
    replicates: Tensor
    replicate_sizes: Tensor


class StratificationPlan:
    """Divides samples among replicates.

    Each replicate is a complete estimate that is stratified within itself, so only the spread between replicates gives
    an unbiased estimate of the variance.

    Args:
        num_samples (`int`): The number of noised copies of each window.
        replicate_count (`int`): The number of independent replicates, at most `num_samples`.
        seed (`int`): The seed of the keys and of each replicate's random shift.
    """

    def __init__(self, num_samples: int, replicate_count: int, seed: int) -> None:
        self.replicate_count = replicate_count
        replicates = torch.arange(replicate_count)
        self._sizes = (num_samples - 1 - replicates) // replicate_count + 1
        self._root_key = splitmix64(torch.tensor(seed), 0)
        self._shifts = bits_to_uniform(splitmix64(splitmix64(self._root_key, -2), replicates))

    def get_draws(self, sequence_indices: Tensor, window_indices: Tensor, sample_indices: Tensor) -> Draws:
        """Return the draws for three index tensors of equal shape. They depend on nothing else but the seed."""
        replicates = sample_indices % self.replicate_count
        sizes = self._sizes[replicates]
        offsets = self._shifts[replicates] + _SEQUENCE_STRIDE * sequence_indices.double()
        offsets = (offsets + _WINDOW_STRIDE * window_indices.double()) % 1
        strata = (offsets + (sample_indices // self.replicate_count).double() / sizes) % 1
        keys = splitmix64(splitmix64(splitmix64(self._root_key, sequence_indices), window_indices), sample_indices)
        return Draws(keys, strata, replicates, sizes)
