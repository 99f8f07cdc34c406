"""Continuation scoring for every process, by stratified sampling of noise levels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...diffusion.rng import PerSequenceRNG
from ...losses.corruption import NoisedBatch, corrupt
from ...losses.objectives import (
    LossTargets,
    NelboLoss,
    compute_prior_loss,
    compute_token_losses,
    gather_targets,
    get_output_mask,
)
from ...models.modeling import DiffusionLM
from ..results import compute_stderr
from ..stratification import MAX_REPLICATES, Draws, StratificationPlan
from .inputs import Candidate, Query
from .runner import QueryRunner

# Few, large replicates stratify better, and many give a better estimate of the variance.
_SAMPLES_PER_REPLICATE = 16


def score_sampled_candidates(runner: QueryRunner, candidates: Sequence[Candidate], num_samples: int) -> Tensor:
    """Return the estimate of each candidate's NELBO in nats and its variance, of shape `(num_candidates, 2)`."""
    model = runner.model
    replicate_count = min(max(num_samples // _SAMPLES_PER_REPLICATE, 2), MAX_REPLICATES)
    sample_indices = torch.arange(num_samples)
    zeros = torch.zeros_like(sample_indices)
    queries: list[Query] = []
    targets = []
    row_samples = []
    sample_losses = torch.zeros(len(candidates), num_samples, dtype=torch.float64)
    for index, candidate in enumerate(candidates):
        draws = StratificationPlan(num_samples, replicate_count, candidate.noise_key).get_draws(
            zeros, zeros, sample_indices
        )
        batch = _corrupt_candidate(model, candidate, draws)
        output_mask = get_output_mask(model.config, batch)
        positions = output_mask.nonzero()
        queries += _build_queries(candidate, model.config.block_size, batch, output_mask)
        targets.append(gather_targets(model.config, batch, positions, NelboLoss(model.config), model.device))
        row_samples.append(index * num_samples + positions[:, 0].cpu())
        sample_losses[index] = compute_prior_loss(model.config, batch).sum(1).cpu()

    all_targets = _concatenate_targets(targets)
    loss_fn = NelboLoss(model.config)
    all_row_samples = torch.cat(row_samples)
    for logits, rows in runner.iter_logits(queries):
        losses = compute_token_losses(loss_fn, logits, all_targets[rows])  # type: ignore[index]
        sample_losses.view(-1).index_add_(0, all_row_samples[rows], losses.cpu())
    estimates = torch.zeros(len(candidates), replicate_count, dtype=torch.float64)
    estimates.index_add_(1, draws.replicates, sample_losses / draws.replicate_sizes)
    return torch.stack([estimates.mean(1), compute_stderr(estimates).square()], 1)


def _corrupt_candidate(model: DiffusionLM, candidate: Candidate, draws: Draws) -> NoisedBatch:
    """Noise the tokens after the shared context, once for each draw."""
    context_length = len(candidate.get_context(model.config.block_size))
    device = model.config.get_noise_device(model.device)
    clean_ids = torch.tensor(candidate.token_ids, device=device)
    loss_mask = torch.zeros_like(clean_ids, dtype=torch.bool)
    loss_mask[candidate.span.start : candidate.span.stop] = True
    return corrupt(
        model.config,
        clean_ids[context_length:].repeat(len(draws.keys), 1),
        loss_mask[context_length:].repeat(len(draws.keys), 1),
        None,
        None,
        rng=PerSequenceRNG(draws.keys.to(device)),
        strata=draws.strata,
        num_timesteps=model.config.num_train_timesteps,
        fold_strata=True,
    )


def _build_queries(
    candidate: Candidate, block_size: int | None, batch: NoisedBatch, output_mask: Tensor
) -> list[Query]:
    """Return queries whose columns, in order, are those of `output_mask.nonzero()`."""
    blocks = list(candidate.iter_blocks(block_size))
    queries = []
    samples = zip(batch.noisy_ids.tolist(), output_mask.tolist(), batch.noise_levels.tolist(), strict=True)
    for noisy_ids, is_output, noise_levels in samples:
        for block, noise_level in zip(blocks, noise_levels, strict=False):
            start = len(block.history)
            columns = tuple(column for column in block.span if is_output[start + column])
            if columns:
                tokens = tuple(noisy_ids[start : start + len(block.tokens)])
                queries.append(Query(block.context, block.history, tokens, columns, block.span, noise_level))
    return queries


def _concatenate_targets(parts: Sequence[LossTargets]) -> LossTargets:
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    return replace(parts[0], **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})  # type: ignore[arg-type]
