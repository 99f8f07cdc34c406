"""Corruption: one noised copy of each sequence, with the importance weights that make its loss unbiased.

No estimator has a lower limit on time, so each estimates a true bound, and each has finite variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..diffusion.interpolating import InterpolatingProcess
from ..diffusion.process import Process
from ..diffusion.rng import PerSequenceRNG
from ..padding import RightPadding
from .length_buckets import LengthBuckets

_BLOCK_STRIDE = 3**0.5 - 1  # its multiples modulo 1 are a low-discrepancy sequence
# Sampling starts from pure noise and ends on nearly clean text, so no time is left untrained.
_DENSITY_OUTSIDE_RANGE = 0.3


class CorruptionConfig(Protocol):
    """The part of `DiffusionLMConfig` that this package reads."""

    block_size: int | None
    time_conditioning: bool | None
    num_classes: int | None
    logits_kind: str
    noise_schedule: str
    auxiliary_loss_weight: float
    record_padding_token_id: int | None

    def get_process(self, device: torch.device | str = ...) -> Process: ...

    def get_length_buckets(self) -> LengthBuckets | None: ...

    def apply_schedule(self, timesteps: Tensor) -> Tensor: ...


@dataclass
class NoisedBatch:
    """One noised copy of a batch. Each block has its own noise level; a model without blocks has one block.

    The tensors are on the CPU, except under matrix noise. For a block model, they are right-padded to whole blocks.

    Args:
        clean_ids (`Tensor` of shape `[batch_size, length]`): The clean tokens `x`.
        noisy_ids (`Tensor` of shape `[batch_size, length]`): The noisy tokens `z_t`.
        attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): `False` at padding.
        loss_mask (`Tensor` of shape `[batch_size, length]`): The tokens that were subject to noise and are scored.
            The others are conditioning tokens or padding.
        class_labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.
        noise_levels (`Tensor` of shape `[batch_size, num_blocks]`): `1 - alpha_t`.
        next_noise_levels (`Tensor` of shape `[batch_size, num_blocks]`, *optional*): The level one reverse step
            later. `None` in continuous time.
        nelbo_weights (`Tensor` of shape `[batch_size, num_blocks]`, *optional*): The importance weight of each block's
            NELBO term. `None` if the levels were sampled for a loss that is not a bound.
        uniform_weights (`Tensor` of shape `[batch_size, num_blocks]`): The importance weight of each block in an
            average over uniformly distributed times.
        num_labels (`int`): The number of labels, including any that training left clean as conditioning tokens.
    """

    clean_ids: Tensor
    noisy_ids: Tensor
    attention_mask: Tensor | None
    loss_mask: Tensor
    class_labels: Tensor | None
    noise_levels: Tensor
    next_noise_levels: Tensor | None
    nelbo_weights: Tensor | None
    uniform_weights: Tensor
    num_labels: int

    def select(self, sequence_indices: Tensor) -> "NoisedBatch":
        """Return the batch of the sequences at `sequence_indices`. `num_labels` remains that of the whole batch."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        selected: dict[str, Any] = {name: value[sequence_indices.to(value.device)] for name, value in tensors.items()}
        return replace(self, **selected)

    @property
    def block_length(self) -> int:
        """The number of positions in each block."""
        return self.clean_ids.shape[1] // self.noise_levels.shape[1]

    @property
    def token_noise_levels(self) -> Tensor:
        """The levels that the network reads, `[batch_size, 1 or length]`. Conditioning tokens have level 0."""
        if self.noise_levels.shape[1] == 1 and self.loss_mask.all():
            return self.noise_levels
        return self.noise_levels.repeat_interleave(self.block_length, 1) * self.loss_mask


class _BlockNoise(NamedTuple):
    """The noise of `n` blocks: `noisy_ids` has shape `[n, block_length]`, and the rest `[n]`."""

    noisy_ids: Tensor
    levels: Tensor
    next_levels: Tensor | None
    nelbo_weights: Tensor
    uniform_weights: Tensor


def corrupt(
    config: CorruptionConfig,
    clean_ids: Tensor,
    loss_mask: Tensor,
    attention_mask: Tensor | None,
    class_labels: Tensor | None,
    *,
    rng: PerSequenceRNG,
    strata: Tensor,
    num_timesteps: int | None,
    conditioning_probability: float | None = None,
    label_dropout: float | None = None,
    fold_strata: bool = False,
    follow_schedule: bool = False,
    noise_range: Sequence[float] | None = None,
) -> NoisedBatch:
    """Sample a noise level for each block, and noise the tokens in `loss_mask`.

    Args:
        config (`DiffusionLMConfig`): Defines the process and the block size.
        clean_ids (`Tensor` of shape `[batch_size, length]`): The clean tokens.
        loss_mask (`Tensor` of shape `[batch_size, length]`): The tokens to noise and score.
        attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding.
        class_labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.
        rng (`PerSequenceRNG`): The source of the noise.
        strata (`Tensor` of shape `[batch_size]`): Uniform numbers that determine the noise levels. Callers stratify
            them, which lowers the variance.
        num_timesteps (`int`, *optional*): The number of steps `T`, or `None` for continuous time.
        conditioning_probability (`float`, *optional*): The probability that part of a block is left clean and unscored.
        label_dropout (`float`, *optional*): The probability that a sequence's class is replaced by "no class".
        fold_strata (`bool`): Apply the tent transform `1 - abs(2u - 1)` to the strata. It makes the integrand periodic,
            which lowers the variance of randomly shifted strata.
        follow_schedule (`bool`): In continuous time, let the schedule set the distribution of noise levels. The NELBO
            does not depend on the schedule, and by default the levels are those that estimate it best.
        noise_range (`Sequence[float]`, *optional*): In continuous time, favor the times in this range. The batch then
            has no `nelbo_weights`.

    Returns:
        `NoisedBatch`: The noised batch.
    """
    process = config.get_process(clean_ids.device)
    process.validate_num_steps(num_timesteps)
    if num_timesteps is None and config.logits_kind == "denoiser" and not process.is_absorbing:
        raise ValueError("logits_kind='denoiser' has no finite bound in continuous time: pass a number of timesteps.")

    strata = strata.to(clean_ids.device)
    num_blocks = 1
    block_rng = rng
    if config.block_size is not None:
        # No scored token attends to a later block, so the blocks after the last scored one become padding.
        attention_mask = ~get_later_blocks_mask(loss_mask, attention_mask, config.block_size)
        padding = RightPadding(attention_mask, clean_ids, config.block_size)
        clean_ids = padding.apply(clean_ids)
        loss_mask = padding.apply(loss_mask)
        attention_mask = padding.padding_mask
        num_blocks = padding.length // config.block_size
        block_rng = rng.split(num_blocks)
        offsets = torch.arange(num_blocks, dtype=torch.float64, device=strata.device) * _BLOCK_STRIDE
        strata = ((strata[:, None] + offsets) % 1).flatten()
    if fold_strata:
        strata = (1 - (2 * strata - 1).abs()).clamp(1e-15, 1 - 1e-15)

    block_ids = clean_ids.reshape(len(strata), -1)
    block_mask = loss_mask.reshape(len(strata), -1)
    if conditioning_probability is not None:
        block_mask = block_mask & ~sample_conditioning_mask(block_mask, conditioning_probability, block_rng)
    if label_dropout is not None and class_labels is not None:
        is_dropped = rng.sample_per_sequence().to(class_labels.device) < label_dropout
        class_labels = class_labels.masked_fill(is_dropped, config.num_classes or 0)

    noise_range = noise_range if num_timesteps is None else None
    if noise_range is not None:
        strata = concentrate_strata(strata, *noise_range)
    follow_schedule = follow_schedule and num_timesteps is None and config.noise_schedule != "linear"
    if num_timesteps is not None:
        noise = _corrupt_by_step(config, process, block_ids, block_mask, strata, block_rng, num_timesteps)
    elif isinstance(process, InterpolatingProcess):
        quantiles = config.apply_schedule(strata).clamp(max=1 - 1e-15) if follow_schedule else strata
        noise = corrupt_by_mask_count(process, block_ids, block_mask, quantiles, block_rng)
        if process.is_absorbing and not config.time_conditioning:
            # The network cannot read the level, so the weight's expectation over levels has the same mean loss.
            token_count = block_mask.sum(1).double()
            noise = noise._replace(uniform_weights=token_count / (token_count + 1))
    else:
        noise = _corrupt_by_level(config, process, block_ids, block_mask, strata, block_rng, follow_schedule)

    return NoisedBatch(
        clean_ids=clean_ids,
        noisy_ids=noise.noisy_ids.reshape(clean_ids.shape),
        attention_mask=attention_mask,
        loss_mask=block_mask.reshape(clean_ids.shape),
        class_labels=class_labels,
        noise_levels=noise.levels.reshape(-1, num_blocks),
        next_noise_levels=None if noise.next_levels is None else noise.next_levels.reshape(-1, num_blocks),
        nelbo_weights=None if follow_schedule or noise_range else noise.nelbo_weights.reshape(-1, num_blocks),
        uniform_weights=noise.uniform_weights.reshape(-1, num_blocks),
        num_labels=int(loss_mask.sum()),
    )


def validate_noise_range(noise_range: Sequence[float]) -> None:
    """Raise a `ValueError` unless `noise_range` is two increasing times."""
    is_pair = isinstance(noise_range, Sequence) and len(noise_range) == 2
    if not (is_pair and all(isinstance(time, int | float) for time in noise_range)) or not (
        0 <= noise_range[0] < noise_range[1] <= 1
    ):
        raise ValueError(f"training_noise_range must be two increasing numbers from 0 to 1, got {noise_range!r:.80}.")


def concentrate_strata(strata: Tensor, start: float, end: float) -> Tensor:
    """Map uniform numbers through the inverse CDF of a density that is higher on `[start, end]` than elsewhere."""
    mass_below = _DENSITY_OUTSIDE_RANGE * start
    mass = strata * (end - start + _DENSITY_OUTSIDE_RANGE * (1 - end + start))
    mass_inside = (mass - mass_below).clamp(0, end - start)
    return (mass_inside + (mass - mass_inside) / _DENSITY_OUTSIDE_RANGE).clamp(max=1 - 1e-15)


def get_later_blocks_mask(mask: Tensor, attention_mask: Tensor | None, block_size: int) -> Tensor:
    """Return `True` at padding, and in the blocks after the last one that has a `True` in `mask`."""
    is_token = torch.ones_like(mask) if attention_mask is None else attention_mask.to(mask.device) != 0
    block_indices = (is_token.cumsum(1) - 1) // block_size
    return ~is_token | (block_indices > (block_indices * mask).amax(1, keepdim=True))


def corrupt_by_mask_count(
    process: Process, clean_ids: Tensor, loss_mask: Tensor, strata: Tensor, rng: PerSequenceRNG
) -> _BlockNoise:
    """Sample the number `k` of resampled tokens uniformly, and then the noise level `m` from `Beta(k, L - k + 1)`.

    That level is the k-th smallest of the block's `L` uniform numbers. The pair has density `Binomial(k; L, m) k / m`,
    so its importance weight cancels the `1 / m` in a resampled token's loss. `k = 0` has no loss under absorbing noise.
    Otherwise it is one more stratum, with `m` from `Beta(1, L + 1)`.
    """
    uniforms = rng.sample_per_token(loss_mask, 2)
    extra_uniform = rng.sample_per_sequence()
    min_count = int(process.is_absorbing)
    num_strata = loss_mask.sum(1) + 1 - min_count
    count = (strata * num_strata).long() + min_count
    # Unscored positions sort last. A block with no scored position gets level 0.5, which keeps its loss finite.
    thresholds = torch.where(loss_mask, uniforms[..., 0], 0.5 + 0.5 * loss_mask.any(1, keepdim=True))
    levels = thresholds.sort(1).values.gather(1, (count - 1).clamp(min=0)[:, None])[:, 0]
    levels = torch.where(count > 0, levels, torch.minimum(levels, extra_uniform))
    is_resampled = loss_mask & (thresholds <= levels[:, None]) & (count > 0)[:, None]
    noisy_ids = torch.where(is_resampled, process.sample_prior(uniforms[..., 1]), clean_ids)
    weights = torch.where(count > 0, num_strata * levels / count.clamp(min=1), 1.0)
    return _BlockNoise(noisy_ids, levels, None, weights, weights)


def _corrupt_by_level(
    config: CorruptionConfig,
    process: Process,
    clean_ids: Tensor,
    loss_mask: Tensor,
    strata: Tensor,
    rng: PerSequenceRNG,
    follow_schedule: bool,
) -> _BlockNoise:
    """Sample levels geometrically between the chain's time scales. `t = u^2` oversamples the rare, costly jumps."""
    quantiles = config.apply_schedule(strata**2) if follow_schedule else strata**2
    log_range = math.log1p(process.stiffness)
    levels = torch.expm1(log_range * quantiles) / process.stiffness
    uniform_weights = 2 * strata
    nelbo_weights = uniform_weights * log_range * (levels + 1 / process.stiffness)
    noisy_ids = _sample_noisy_ids(process, clean_ids, loss_mask, levels, rng)
    return _BlockNoise(noisy_ids, levels, None, nelbo_weights, uniform_weights)


def _corrupt_by_step(
    config: CorruptionConfig,
    process: Process,
    clean_ids: Tensor,
    loss_mask: Tensor,
    strata: Tensor,
    rng: PerSequenceRNG,
    num_timesteps: int,
) -> _BlockNoise:
    """Sample step `ceil(T u^2)`, which oversamples the small times where a rare jump has a large loss."""
    step = (num_timesteps * strata**2).ceil().clamp(1, num_timesteps)
    time = step / num_timesteps
    next_time = (step - 1) / num_timesteps
    levels = config.apply_schedule(time)
    weights = 1 / (time.sqrt() - next_time.sqrt())
    noisy_ids = _sample_noisy_ids(process, clean_ids, loss_mask, levels, rng)
    return _BlockNoise(noisy_ids, levels, config.apply_schedule(next_time), weights, weights / num_timesteps)


def _sample_noisy_ids(
    process: Process, clean_ids: Tensor, loss_mask: Tensor, levels: Tensor, rng: PerSequenceRNG
) -> Tensor:
    uniforms = rng.sample_per_token(loss_mask, 2)[loss_mask]
    token_levels = levels[:, None].expand_as(clean_ids)[loss_mask]
    return clean_ids.masked_scatter(loss_mask, process.sample_forward(clean_ids[loss_mask], token_levels, uniforms))


def sample_conditioning_mask(loss_mask: Tensor, probability: float, rng: PerSequenceRNG) -> Tensor:
    """Select tokens to leave clean, so that a time-conditioned model learns to trust tokens at `t = 0`.

    A sequence is selected with `probability`. Its conditioning tokens are then a prefix (50%), all but one span (30%)
    or scattered tokens (20%), as in continuation and infilling.
    """
    is_selected = rng.sample_per_sequence()[:, None] < probability
    pattern = rng.sample_per_sequence()[:, None]
    first_cut = rng.sample_per_sequence()[:, None]
    second_cut = rng.sample_per_sequence()[:, None]
    relative_positions = (loss_mask.cumsum(1) - 0.5) / loss_mask.sum(1, keepdim=True).clamp(min=1)
    prefix_mask = relative_positions < first_cut
    before_span = relative_positions < torch.minimum(first_cut, second_cut)
    after_span = relative_positions > torch.maximum(first_cut, second_cut)
    scattered_mask = rng.sample_per_token(loss_mask, 1)[..., 0] < first_cut
    infilling_mask = torch.where(pattern < 0.8, before_span | after_span, scattered_mask)
    return is_selected & torch.where(pattern < 0.5, prefix_mask, infilling_mask)
