"""Estimators of a sequence's log-probability, each as one `NoisedBatch` of several copies of the batch.

The log-probability is minus the sum of the copies' losses. Every model that scores the same `NoisedBatch` sees the same
noise, so most of the Monte Carlo error cancels in a difference between two models.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..diffusion.rng import PerSequenceRNG
from ..losses.corruption import NoisedBatch, corrupt
from ..losses.objectives import NelboLoss, compute_prior_loss
from ..models.modeling import DiffusionLM

Batch = Mapping[str, Tensor]


@dataclass
class LogProbEstimator:
    """The noise of one estimate. It is not a tensor, so DDP leaves it on the CPU.

    Args:
        noised_batch (`NoisedBatch`): `num_copies` copies of the batch, one after another, with their weights.
        num_copies (`int`): The number of copies.
        token_counts (`Tensor` of shape `[batch_size]`): The number of scored tokens in each sequence.
        offsets (`Tensor` of shape `[batch_size]`): Removes all but one of the copies' prior terms.
    """

    noised_batch: NoisedBatch
    num_copies: int
    token_counts: Tensor
    offsets: Tensor

    def compute_log_probs(self, model: nn.Module, loss_fn: NelboLoss) -> Tensor:
        """Return the differentiable estimate for each sequence, in nats, from one call of `model`."""
        losses = model(noised_batch=self.noised_batch, loss_fn=loss_fn, reduction="none").loss
        return self.offsets.to(losses) - losses.view(self.num_copies, -1).sum(0)


def _corrupt(model: DiffusionLM, batch: Batch, rng: PerSequenceRNG) -> NoisedBatch:
    attention_mask = batch.get("attention_mask")
    model.validate_inputs(batch["input_ids"], attention_mask, batch.get("class_labels"))
    clean_ids, loss_mask = model.get_loss_targets(batch["input_ids"], attention_mask, batch["labels"])
    rng.keys = rng.keys.to(clean_ids.device)
    return corrupt(
        model.config,
        clean_ids,
        loss_mask,
        attention_mask,
        batch.get("class_labels"),
        rng=rng,
        strata=rng.sample_per_sequence(),
        num_timesteps=model.config.num_train_timesteps,
    )


def stack_copies(model: DiffusionLM, layout: NoisedBatch, copies: Sequence[NoisedBatch]) -> LogProbEstimator:
    """Build the estimator that sums the losses of `copies`, which are noised versions of the sequences in `layout`."""
    names = [name for name, value in vars(layout).items() if isinstance(value, Tensor)]
    tensors = {name: torch.cat([getattr(copy, name) for copy in copies]) for name in names}
    noised_batch = replace(layout, **tensors)  # type: ignore[arg-type]
    prior_losses = compute_prior_loss(model.config, noised_batch).sum(1).view(len(copies), -1).sum(0)
    offsets = prior_losses - compute_prior_loss(model.config, layout).sum(1)
    return LogProbEstimator(noised_batch, len(copies), layout.loss_mask.sum(1), offsets)


def build_elbo_estimator(model: DiffusionLM, batch: Batch, rng: PerSequenceRNG, num_samples: int) -> LogProbEstimator:
    """Build an unbiased estimator of the ELBO from `num_samples` pairs of noised copies.

    Under absorbing noise in continuous time, a pair's masks are complementary, so each token is scored exactly once.
    Otherwise the two copies are independent.
    """
    layout = _corrupt(model, batch, rng)
    if model.process.is_absorbing and model.config.num_train_timesteps is None:
        block_rng = rng.split(layout.noise_levels.shape[1])
        copies = [copy for _ in range(num_samples) for copy in _sample_complementary_pair(model, layout, block_rng)]
    else:
        copies = [layout, *(_corrupt(model, batch, rng) for _ in range(2 * num_samples - 1))]
    copies = [replace(copy, nelbo_weights=copy.nelbo_weights / len(copies)) for copy in copies]  # type: ignore[operator, arg-type]
    return stack_copies(model, layout, copies)


def _sample_complementary_pair(model: DiffusionLM, layout: NoisedBatch, rng: PerSequenceRNG) -> list[NoisedBatch]:
    """Mask `k ~ U{0, ..., L}` of each block's `L` tokens in one copy, and the other `L - k` in a second.

    A copy with `j` masks weights its summed cross-entropy by `(L + 1) / j`. Its noise level is `Beta(j, L - j + 1)`:
    the k-th smallest of the block's uniform numbers for the first copy, and one minus the next for the second.
    """
    loss_mask = layout.loss_mask.reshape(-1, layout.block_length)
    token_counts = loss_mask.sum(1, keepdim=True)
    mask_counts = (rng.sample_per_sequence()[:, None] * (token_counts + 1)).long()
    uniforms = rng.sample_per_token(loss_mask, 1)[..., 0].masked_fill(~loss_mask, 1)
    is_in_first = uniforms.argsort(1).argsort(1) < mask_counts
    first_mask = loss_mask & is_in_first
    second_mask = loss_mask & ~is_in_first
    copies = []
    for mask, values in ((first_mask, uniforms), (second_mask, 1 - uniforms)):
        counts = mask.sum(1)
        levels = (values * mask).amax(1).where(counts > 0, 0.5)
        # `NelboLoss` divides the cross-entropy by the noise level.
        weights = levels * (token_counts[:, 0] + 1) / counts.clamp(min=1)
        copy = replace(
            layout,
            noisy_ids=layout.clean_ids.masked_fill(mask.view_as(layout.clean_ids), model.config.mask_token_id),
            noise_levels=levels.view_as(layout.noise_levels),
            nelbo_weights=weights.view_as(layout.noise_levels),
        )
        copies.append(copy)
    return copies


def build_left_to_right_estimator(model: DiffusionLM, batch: Batch, rng: PerSequenceRNG) -> LogProbEstimator:
    """Build the exact log-likelihood of unmasking left to right, from one copy for each token of a block.

    Mask tokens in `input_ids` stand for positions that the rollout never reached, after its EOS token.
    """
    layout = _corrupt(model, batch, rng)
    loss_mask = layout.loss_mask.reshape(-1, layout.block_length)
    ranks = (loss_mask.cumsum(1) - 1).view_as(layout.loss_mask)
    ones = torch.ones_like(layout.noise_levels)
    copies = [
        replace(
            layout,
            noisy_ids=layout.clean_ids.masked_fill(layout.loss_mask & (ranks >= rank), model.config.mask_token_id),
            loss_mask=layout.loss_mask & (ranks == rank),
            noise_levels=ones,
            nelbo_weights=ones,
        )
        for rank in range(max(int(loss_mask.sum(1).max()), 1))
    ]
    return stack_copies(model, layout, copies)
