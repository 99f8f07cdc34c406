"""The masks that estimate the NELBO of `L` tokens under an absorbing model without time conditioning.

Such a model's NELBO is a finite sum over the non-empty subsets `S` of masked positions:

    NELBO = sum_k W_k mean_{|S| = k} sum_{i in S} -log p(x_i | x with S masked)

`W_k` is `1 / k` in continuous time. The sum is enumerated if it has at most `num_samples` terms, and sampled otherwise.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...diffusion.configuration import ProcessConfig
from ...diffusion.rng import bits_to_uniform, splitmix64

# The fully masked input, and two sampled masks to estimate the variance.
MIN_NUM_SAMPLES = 3
_NEIGHBOR_DISTANCE = 2


@dataclass
class MaskDesign:
    """Masks and their weights.

    Args:
        masks (`torch.Tensor` of shape `(num_masks, L)`): `True` at masked positions. The first masks all of them.
        weights (`torch.Tensor` of shape `(num_masks,)`): The weight of each mask's summed cross-entropy.
        is_exact (`bool`): Whether all masks are enumerated. Otherwise those after the first are independent samples,
            in order of size.
    """

    masks: Tensor
    weights: Tensor
    is_exact: bool

    def estimate(self, losses: Tensor) -> tuple[float, float]:
        """Return an unbiased estimate of the NELBO and its variance, given the `(num_masks, L)` cross-entropies."""
        mask_losses = (losses * self.masks).sum(1)
        if self.is_exact:
            return float(self.weights @ mask_losses), 0.0

        # A control variate removes the variance from masking hard positions more often than easy ones. It is the fully
        # masked loss at a mask's positions, whose mean is known. Its coefficient comes from other masks of similar
        # size, so it is independent of the mask and adds no bias.
        masks = self.masks[1:].double()
        controls = masks @ losses[0]
        coefficients = _sum_neighbors(mask_losses[1:]) / _sum_neighbors(controls).clamp(min=1e-12)
        corrections = coefficients.clamp(max=1) * (controls - masks.sum(1) * losses[0].mean())
        terms = self.weights[1:] * (mask_losses[1:] - corrections)
        # With one sample per stratum, successive differences estimate the variance. They slightly overestimate it.
        variance = terms.diff().square().mean() * len(terms) / 2
        return float(self.weights[0] * mask_losses[0] + terms.sum()), float(variance)


def _sum_neighbors(values: Tensor) -> Tensor:
    """Sum the entries within `_NEIGHBOR_DISTANCE` of each entry, excluding that entry."""
    padded = F.pad(values, (_NEIGHBOR_DISTANCE, _NEIGHBOR_DISTANCE))
    return padded.unfold(0, 2 * _NEIGHBOR_DISTANCE + 1, 1).sum(1) - values


def build_mask_design(config: ProcessConfig, length: int, num_samples: int, key: int) -> MaskDesign:
    """Choose at most `num_samples` masks over `length` positions. Equal arguments give equal masks.

    Args:
        config (`ProcessConfig`): Provides the number of timesteps and the noise schedule.
        length (`int`): The number of scored tokens, `L`.
        num_samples (`int`): The maximum number of masks.
        key (`int`): The RNG key.

    Returns:
        `MaskDesign`: All `2 ** L - 1` masks if they fit in `num_samples`, and otherwise a stratified sample.
    """
    size_weights = _compute_size_weights(config, length)
    if 2**length - 1 <= num_samples:
        masks = (torch.arange(2**length - 1, 0, -1)[:, None] >> torch.arange(length)) % 2 == 1
        size_indices = masks.sum(1) - 1
        return MaskDesign(masks, (size_weights / size_indices.bincount())[size_indices], is_exact=True)

    # A trained model's loss rises steeply with the number of masks, so each sample gets its own stratum of sizes.
    sample_count = num_samples - 1
    sample_indices = torch.arange(sample_count)
    sample_keys = splitmix64(torch.tensor(key), sample_indices)
    quantiles = (sample_indices + bits_to_uniform(splitmix64(sample_keys, -2))) / sample_count
    size_indices = (quantiles * (length - 1)).long().clamp(max=length - 2)
    ranks = splitmix64(sample_keys[:, None], torch.arange(length)).argsort(1).argsort(1)
    return MaskDesign(
        masks=torch.cat([torch.ones(1, length, dtype=torch.bool), ranks <= size_indices[:, None]]),
        weights=torch.cat([size_weights[-1:], size_weights[size_indices] * (length - 1) / sample_count]),
        is_exact=False,
    )


def _compute_size_weights(config: ProcessConfig, length: int) -> Tensor:
    """Return `W_k` for `k = 1..L`. With T steps it is `sum_t (1 - m_(t-1) / m_t) Binomial(k; L, m_t)`."""
    sizes = torch.arange(1, length + 1, dtype=torch.float64)
    step_count = config.num_train_timesteps
    if step_count is None:
        return 1 / sizes
    levels = config.apply_schedule(torch.arange(step_count + 1, dtype=torch.float64) / step_count)
    unmasking_probs = 1 - levels[:-1] / levels[1:].clamp(min=1e-300)
    mask_counts = torch.distributions.Binomial(length, levels[1:])
    return torch.stack([unmasking_probs @ mask_counts.log_prob(size).exp() for size in sizes])
