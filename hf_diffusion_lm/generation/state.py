"""`GenerationState`: everything that changes from one denoising step to the next."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..devices import to_device
from ..diffusion.configuration import ProcessConfig


@dataclass(frozen=True)
class GenerationState:
    """The state of a batch of sequences. Every counter is per sequence, so no sequence depends on another.

    The state covers a window of `width` columns: the whole sequence for a full-attention model, and the current block
    for a model with a `block_size`. `sample` and `invalid_mask` are on the model's device. The other tensors are on
    the CPU, which can then select positions without a synchronization, except inside a static-shape step.

    Attributes:
        sample (`Tensor` of shape `[batch_size, width]`): The noisy tokens z_t.
        editable_mask (`Tensor` of shape `[batch_size, width]`): The positions that are being generated.
        noisy_mask (`Tensor` of shape `[batch_size, width]`): The positions that may still hold noise.
        block_index (`Tensor` of shape `[batch_size]`): The current block, counted from 0.
        num_steps (`Tensor` of shape `[batch_size]`): The number of steps in the current block.
        remaining_steps (`Tensor` of shape `[batch_size]`): The steps left in it. At 0 a sequence no longer changes.
        noise_levels (`Tensor` of shape `[1 or batch_size, n]`): The noise level for each value of `remaining_steps`.
        rng_keys (`Tensor` of shape `[batch_size]`): The key of each sequence's random stream.
        rng_counter (`Tensor` of shape `[batch_size]`): The position in that stream.
        invalid_mask (`Tensor` of shape `[batch_size]`): Whether a position had no finite logit at some step.
    """

    sample: Tensor
    editable_mask: Tensor
    noisy_mask: Tensor
    block_index: Tensor
    num_steps: Tensor
    remaining_steps: Tensor
    noise_levels: Tensor
    rng_keys: Tensor
    rng_counter: Tensor
    invalid_mask: Tensor

    @property
    def timesteps(self) -> Tensor:
        """The time `[batch_size]` within the current block, from 1 (pure noise) to 0 (clean)."""
        return self.remaining_steps.double() / self.num_steps

    def get_noise_level(self, remaining_steps: Tensor) -> Tensor:
        """Return the noise level `[batch_size]` at which `remaining_steps` `[batch_size]` steps are left."""
        return self.noise_levels.gather(1, remaining_steps.view(len(self.noise_levels), -1)).flatten()

    def get_remaining_steps(self, noise_level: Tensor) -> Tensor:
        """Return the fewest remaining steps `[batch_size]` whose level is at least `noise_level` `[batch_size]`."""
        noise_level = to_device(noise_level, self.noise_levels.device)
        return torch.searchsorted(self.noise_levels, noise_level.view(len(self.noise_levels), -1)).flatten()

    def get_pending_mask(self, revises: bool) -> Tensor:
        """Return the positions `[batch_size, width]` that a sampler with this `revises` flag may still change."""
        pending_mask = self.editable_mask & (self.remaining_steps > 0)[:, None]
        return pending_mask if revises else pending_mask & self.noisy_mask

    def to(self, device: torch.device) -> Self:
        """Return the state with every tensor on `device`."""
        return replace(self, **{name: to_device(tensor, device) for name, tensor in vars(self).items()})

    def validate(self) -> None:
        """Raise a `ValueError` if an earlier step could not sample a token. This synchronizes."""
        if self.invalid_mask.any():
            raise ValueError("No token can be sampled: the logits are not finite, or every token is suppressed.")


def compute_level_table(config: ProcessConfig, num_steps: Tensor, width: int) -> Tensor:
    """Return the noise levels `[len(num_steps), width]` at the times 0, 1 / n, 2 / n, ..., padded with time 1."""
    return config.apply_schedule((torch.arange(width, dtype=torch.float64) / num_steps[:, None]).clamp(max=1))
