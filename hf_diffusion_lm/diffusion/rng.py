"""A counter-based random number generator with an independent stream for each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import distributed
from ..devices import CPU, to_device

# SplitMix64's constants, as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def _logical_right_shift(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)  # torch's shift is arithmetic


def splitmix64(key: Tensor, counter: Tensor | int) -> Tensor:
    """Return output number `counter` of SplitMix64 (Steele et al., 2014) seeded with `key`. The two broadcast."""
    if isinstance(counter, Tensor):
        bits = key + (counter + 1) * _INCREMENT
    else:
        bits = key + (((counter + 1) * _INCREMENT + 2**63) % 2**64 - 2**63)  # wraps as int64 does
    bits = (bits ^ _logical_right_shift(bits, 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ _logical_right_shift(bits, 27)) * _SECOND_MULTIPLIER
    return bits ^ _logical_right_shift(bits, 31)


def bits_to_uniform(bits: Tensor) -> Tensor:
    """Convert random int64 values to float64 values in the open interval (0, 1)."""
    return (_logical_right_shift(bits, 12).double() + 0.5) * 2.0**-52


def sample_uniforms(keys: Tensor, counters: Tensor | int, active_mask: Tensor, count: int) -> Tensor:
    """Sample `count` uniform numbers for each token.

    A number depends only on the sequence's key and counter and on the token's index among the active positions, so
    padding, batch size and device do not change it.

    Args:
        keys (`Tensor` of shape `[batch_size]`): The key of each sequence.
        counters (`Tensor` of shape `[batch_size]`, or `int`): Which draw of each sequence this is.
        active_mask (`Tensor` of shape `[batch_size, length]`): The positions whose numbers are independent.
        count (`int`): The number of values for each position.

    Returns:
        `Tensor` of shape `[batch_size, length, count]`: float64 values in (0, 1), on the device of `active_mask`.
    """
    draw_keys = to_device(splitmix64(keys, counters), active_mask.device)
    offsets = active_mask.cumsum(1)[..., None] * count + torch.arange(count, device=active_mask.device)
    return bits_to_uniform(splitmix64(draw_keys[:, None, None], offsets))


class PerSequenceRNG:
    """One stream of uniform numbers for each sequence of a batch. Each call advances `counter`.

    Args:
        keys (`Tensor` of shape `[batch_size]`): The int64 key of each stream.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self.counter = 0

    def _next_keys(self) -> Tensor:
        self.counter += 1
        return splitmix64(self.keys, self.counter)

    def split(self, count: int) -> "PerSequenceRNG":
        """Return a generator with `count` new streams for each sequence, in sequence order."""
        indices = torch.arange(count, device=self.keys.device)
        return PerSequenceRNG(splitmix64(self._next_keys()[:, None], indices).flatten())

    def sample_per_sequence(self) -> Tensor:
        """Return one uniform number for each sequence, with shape `[batch_size]`."""
        return bits_to_uniform(self._next_keys())

    def sample_per_token(self, active_mask: Tensor, count: int) -> Tensor:
        """Return uniform numbers with shape `[batch_size, length, count]`; see `sample_uniforms`."""
        self.counter += 1
        return sample_uniforms(self.keys, self.counter, active_mask, count)


GeneratorLike = torch.Generator | Sequence[torch.Generator] | PerSequenceRNG | None


def _sample_keys(generator: torch.Generator | None, count: int) -> Tensor:
    return torch.randint(2**63 - 1, (count,), generator=generator, device=generator.device if generator else CPU)


def create_rng(generator: GeneratorLike, batch_size: int, device: torch.device = CPU) -> PerSequenceRNG:
    """Create one stream for each sequence.

    Args:
        generator (`GeneratorLike`): One generator, one per sequence, or `None` for torch's global generator. A
            `PerSequenceRNG` is returned itself.
        batch_size (`int`): The number of sequences.
        device (`torch.device`): The device of the keys.

    Returns:
        `PerSequenceRNG`: The streams.
    """
    if isinstance(generator, PerSequenceRNG):
        generator.keys = generator.keys.to(device)
        return generator
    if generator is None:
        # All ranks share the global seed, and would otherwise sample the same noise.
        keys = splitmix64(_sample_keys(None, batch_size), distributed.get_rank())
    elif isinstance(generator, torch.Generator):
        keys = _sample_keys(generator, batch_size)
    elif len(generator) == batch_size:
        keys = torch.cat([_sample_keys(sequence_generator, 1) for sequence_generator in generator])
    else:
        raise ValueError(
            f"generator lists {len(generator)} generators for {batch_size} sequences: pass one, or one per sequence."
        )
    return PerSequenceRNG(keys.to(device))
