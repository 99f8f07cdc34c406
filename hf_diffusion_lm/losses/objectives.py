"""Training objectives: per-token losses on a chunk of logits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..devices import get_float64_device, to_device, to_float64
from ..diffusion.process import Process
from ..registry import Registry
from .corruption import CorruptionConfig, NoisedBatch


@dataclass
class LossTargets:
    """What a `DiffusionLoss` knows about `n` positions. Every tensor has shape `[n]`.

    Args:
        process (`Process`): The noising process, on the device of the tensors.
        clean_ids (`Tensor`): The clean tokens `x`.
        noisy_ids (`Tensor`): The noisy tokens `z_t`.
        noise_levels (`Tensor`): `1 - alpha_t`.
        next_noise_levels (`Tensor`, *optional*): The level one reverse step later. `None` in continuous time.
        weights (`Tensor`): The importance weight of each position: `NoisedBatch.nelbo_weights` for a loss that is a
            bound, and otherwise `NoisedBatch.uniform_weights`.
        uniform_weights (`Tensor`): The importance weight in an average over uniformly distributed times.
    """

    process: Process
    clean_ids: Tensor
    noisy_ids: Tensor
    noise_levels: Tensor
    next_noise_levels: Tensor | None
    weights: Tensor
    uniform_weights: Tensor

    def __getitem__(self, index: slice) -> "LossTargets":
        tensors = {name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


class DiffusionLoss(ABC):
    """A loss for each noisy position. Register a subclass with `register_loss` to train with it.

    Set `is_bound = True` if the loss is a term of a variational bound. It then gets the NELBO's importance weights and
    prior term. Otherwise, the noise schedule sets the distribution of noise levels.

    Args:
        config (`DiffusionLMConfig`): The model's config. `config.extension_options` holds custom options.
    """

    is_bound: ClassVar[bool] = False

    def __init__(self, config: CorruptionConfig) -> None:
        self.config = config

    def extend_targets(self, targets: LossTargets, batch: NoisedBatch, indices: Tensor) -> LossTargets:
        """Add what depends on whole sequences. It is called once for each batch, and by default adds nothing.

        Args:
            targets (`LossTargets`): The targets of all `n` positions.
            batch (`NoisedBatch`): The batch that they come from.
            indices (`Tensor` of shape `[n, 2]`): Their sequence indices and positions in it.

        Returns:
            `LossTargets`: `targets`, or a dataclass derived from it whose further tensors have `n` rows.
        """
        return targets

    @abstractmethod
    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        """Compute the weighted loss of a chunk of positions.

        Args:
            logits (`Tensor` of shape `[n, vocab_size]`): Posterior logits in at least float32, with the excluded
                tokens at `-inf`. The methods of `Process` overwrite them.
            targets (`LossTargets`): The tokens, noise levels and weights of the same positions.

        Returns:
            `Tensor` of shape `[n]`: The loss in nats, multiplied by `targets.weights`.
        """


class NelboLoss(DiffusionLoss):
    """The negative evidence lower bound: each step's KL divergence, or its continuous-time limit."""

    is_bound = True

    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        process = targets.process
        tokens = (targets.clean_ids, targets.noisy_ids)
        if targets.next_noise_levels is None:
            losses = process.compute_rate_loss(logits, *tokens, targets.noise_levels)
        else:
            losses = process.compute_step_loss(logits, *tokens, targets.next_noise_levels, targets.noise_levels)
        return targets.weights * losses


class CrossEntropyLoss(DiffusionLoss):
    """`-log p(x | z_t)`, averaged over uniformly distributed times. It trains faster than the NELBO."""

    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        losses = targets.process.compute_cross_entropy(
            logits, targets.clean_ids, targets.noisy_ids, targets.noise_levels
        )
        return targets.uniform_weights * losses


class HybridLoss(NelboLoss):
    """D3PM's objective: the NELBO plus `config.auxiliary_loss_weight` times the cross-entropy."""

    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        if not self.config.auxiliary_loss_weight:
            return super().__call__(logits, targets)
        cross_entropy = CrossEntropyLoss(self.config)(logits.clone(), targets)
        return self.config.auxiliary_loss_weight * cross_entropy + super().__call__(logits, targets)


class ScoreEntropyLoss(NelboLoss):
    """SEDD's denoising score entropy (Lou et al., 2024): `sum_y R(y -> z) (s_y - r_y log s_y + r_y log r_y - r_y)`.

    Under absorbing noise the scores are unnormalized, as in SEDD: `s_y = (alpha_t / (1 - alpha_t)) exp(logits_y) / K`
    for `K` predictable tokens. With `Z = sum_y exp(logits_y) / K`, the sum is the NELBO's integrand plus
    `(Z - 1 - log Z) / (1 - alpha_t)`. Under other noise the scores are the ratios of the predicted marginal, which is
    what the samplers assume, and the sum equals the NELBO's integrand.
    """

    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        if targets.next_noise_levels is not None:
            raise ValueError("training_loss='score_entropy' is defined in continuous time: unset num_train_timesteps.")
        process = targets.process
        if not process.is_absorbing:
            return super().__call__(logits, targets)
        predictable_count = process.vocab_size - len(process.excluded_token_ids)
        mass = to_float64(logits.clone().logsumexp(-1)).exp() / predictable_count
        normalization_loss = (mass - 1 - mass.log()) / targets.noise_levels
        return targets.weights * normalization_loss + super().__call__(logits, targets)


LOSSES: Registry[type[DiffusionLoss]] = Registry(
    "loss", {"nelbo": HybridLoss, "cross_entropy": CrossEntropyLoss, "score_entropy": ScoreEntropyLoss}
)


def register_loss(name: str, loss_class: type[DiffusionLoss] | None = None) -> Any:
    """Register a training objective, for `DiffusionLMConfig(training_loss=name)`. Evaluation always uses the NELBO.

    Args:
        name (`str`): The name that configs store.
        loss_class (`type[DiffusionLoss]`, *optional*): The loss. Omit it to use this function as a decorator.

    Returns:
        `loss_class`, or a decorator if it was omitted.
    """
    if loss_class is None:
        return partial(register_loss, name)
    if not (isinstance(loss_class, type) and issubclass(loss_class, DiffusionLoss)):
        raise ValueError(f"The loss {name!r} must be a subclass of DiffusionLoss, got {loss_class!r}.")
    return LOSSES.register(name, loss_class)


def get_output_mask(config: CorruptionConfig, batch: NoisedBatch) -> Tensor:
    """Return the positions whose loss depends on the logits, with shape `[batch_size, length]`."""
    output_mask = batch.loss_mask & config.get_process(batch.noisy_ids.device).get_noisy_mask(batch.noisy_ids)
    if config.record_padding_token_id is None:
        return output_mask
    return output_mask & (batch.clean_ids != config.record_padding_token_id)


def gather_targets(
    config: CorruptionConfig, batch: NoisedBatch, indices: Tensor, loss_fn: DiffusionLoss, device: torch.device
) -> LossTargets:
    """Gather the targets at `indices`, which are `[n, 2]` pairs of sequence and position, for logits on `device`."""
    weights = batch.nelbo_weights if loss_fn.is_bound else batch.uniform_weights
    if weights is None:
        raise ValueError(
            "This NoisedBatch was sampled in training mode, for a loss that is not a bound. "
            "Call model.corrupt in evaluation mode, or pass it the loss as loss_fn."
        )
    rows, columns = indices.unbind(1)
    is_continuous = batch.next_noise_levels is None
    next_levels = batch.noise_levels if batch.next_noise_levels is None else batch.next_noise_levels
    # Stacking makes two copies to the device in place of six.
    ids = torch.stack([batch.clean_ids, batch.noisy_ids])[:, rows, columns]
    values = torch.stack([batch.noise_levels, next_levels, weights, batch.uniform_weights])
    values = values[:, rows, columns // batch.block_length]
    clean_ids, noisy_ids = to_device(ids, get_float64_device(device))
    levels, next_levels, weights, uniform_weights = to_device(values, get_float64_device(device))
    process = config.get_process(device)
    targets = LossTargets(
        process, clean_ids, noisy_ids, levels, None if is_continuous else next_levels, weights, uniform_weights
    )
    return loss_fn.extend_targets(targets, batch, indices)


def compute_token_losses(loss_fn: DiffusionLoss, logits: Tensor, targets: LossTargets) -> Tensor:
    """Apply `loss_fn` to `logits` of shape `[n, vocab_size]` whose excluded tokens are at `-inf`. Returns `[n]`."""
    if loss_fn.config.logits_kind == "denoiser":
        logits = targets.process.convert_logits(logits, targets.noisy_ids, targets.noise_levels, to_denoiser=False)
    return loss_fn(logits, targets)


def compute_prior_loss(config: CorruptionConfig, batch: NoisedBatch) -> Tensor:
    """Return the NELBO's terms that need no model, with shape `[batch_size, num_blocks]`.

    They are `KL(q(z_1 | x), prior)` and, for a model with length buckets, `-log p(width)`.
    """
    prior_loss = config.get_process(batch.clean_ids.device).prior_loss
    losses = torch.where(batch.loss_mask, prior_loss[batch.clean_ids], 0).unflatten(1, (-1, batch.block_length)).sum(2)
    buckets = config.get_length_buckets()
    if buckets is not None:
        losses[:, 0] += buckets.compute_width_loss(batch.loss_mask, batch.attention_mask).to(losses)
    return losses
