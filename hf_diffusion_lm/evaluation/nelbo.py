"""`evaluate_nelbo`: an upper bound on the negative log-likelihood, its three terms and its Monte Carlo error."""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import distributed
from ..devices import use_cpu_default_device
from ..diffusion.configuration import MAX_STEPS
from ..diffusion.rng import PerSequenceRNG
from ..losses.corruption import corrupt
from ..losses.objectives import compute_prior_loss
from ..models.configuration import DiffusionLMConfig
from ..models.eval_mode import eval_mode
from ..models.modeling import DiffusionLM
from ..validation import MAX_BATCH_SIZE, validate_integer
from .batching import collate_windows, iter_window_groups
from .causal import compute_causal_losses, shift_row
from .results import Bound, compute_stderr
from .sequences import CollateFn, PromptInputs, SequenceInputs, TokenizedSequences, Window, read_sequences
from .stratification import MAX_REPLICATES, MAX_SEED, Draws, StratificationPlan

MAX_NUM_SAMPLES = 2**24
NUM_CURVE_BINS = 20
_BATCHES_PER_GROUP = 8


class SequenceScore(TypedDict):
    """The result for one sequence, as passed to `on_scores`."""

    index: int
    nats: float
    stderr: float
    num_tokens: int
    num_unknown_tokens: int


ScoreCallback = Callable[[list[SequenceScore]], object]


@use_cpu_default_device()
def evaluate_nelbo(
    model: PreTrainedModel,
    sequences: SequenceInputs,
    num_samples: int = 8,
    num_timesteps: float | None = None,
    batch_size: int = 16,
    seed: int = 0,
    *,
    prompts: PromptInputs | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    shared_noise: bool = False,
    collate_fn: CollateFn | None = None,
    progress: bool = False,
    across_ranks: bool = False,
    on_scores: ScoreCallback | None = None,
) -> Bound:
    """Estimate the negative evidence lower bound, `NELBO(x) >= -log p(x)`.

    The noise depends only on `seed` and on the indices of the sequence and the sample, not on `batch_size`.

    Args:
        model (`DiffusionLM` or `PreTrainedModel`): The model to evaluate. A stock causal language model gets its exact
            negative log-likelihood, with a standard error of 0.
        sequences: Texts; records with `text` and optionally `prompt` and `label`; chats; lists of token ids; or
            mappings with `input_ids` and optionally `labels`, `attention_mask` and `class_labels`.
        num_samples (`int`, *optional*, defaults to 8): The number of noised copies of each sequence.
        num_timesteps (`int` or `float`, *optional*): The number of steps T for each block, or `math.inf` for
            continuous time. Defaults to `config.num_train_timesteps`.
        batch_size (`int`, *optional*, defaults to 16): The number of noised copies in a forward pass.
        seed (`int`, *optional*, defaults to 0): The seed of the noise.
        prompts (*optional*): One text for all sequences, or a text, chat or list of token ids for each. Prompts are
            neither noised nor scored.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        shared_noise (`bool`, *optional*, defaults to `False`): Give sequences of equal length equal noise. This lowers
            `difference_stderr`, for ranking candidates, and raises the `stderr` of the total.
        collate_fn (`Callable`, *optional*): A data collator that converts items of `sequences` to model inputs.
        progress (`bool`, *optional*, defaults to `False`): Whether to show a progress bar.
        across_ranks (`bool`, *optional*, defaults to `False`): Shard the work over the process group. Every rank must
            make the same call, and gets the whole result.
        on_scores (`Callable`, *optional*): Called with a list of `SequenceScore` as sequences finish.

    Returns:
        `Bound`: The estimate in nats per token and per sequence, with standard errors.
    """
    validate_integer("num_samples", num_samples, maximum=MAX_NUM_SAMPLES)
    validate_integer("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
    validate_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    if num_timesteps not in (None, math.inf):
        validate_integer("num_timesteps", num_timesteps, maximum=MAX_STEPS)
    data = read_sequences(model, sequences, tokenizer, prompts, collate_fn=collate_fn)
    if not isinstance(model.config, DiffusionLMConfig):
        if num_timesteps is not None:
            raise ValueError(f"num_timesteps={num_timesteps} does not apply to a causal language model.")
        return _evaluate_causal_model(model, data, batch_size, progress, across_ranks, on_scores)

    num_timesteps = model.config.num_train_timesteps if num_timesteps is None else num_timesteps
    step_count = None if num_timesteps in (None, math.inf) else int(num_timesteps)
    plan = StratificationPlan(num_samples, min(num_samples, MAX_REPLICATES), seed)
    estimator = _NelboEstimator(model, len(data.token_counts), plan, step_count, shared_noise)
    shard_index, shard_count = distributed.get_shard_info(across_ranks)
    progress_bar = tqdm(total=len(data.windows) * num_samples, desc="Evaluating", disable=not progress, leave=False)
    with eval_mode(model), progress_bar:
        for group in iter_window_groups(data.windows, _BATCHES_PER_GROUP * batch_size * shard_count):
            draw_count = len(group) * num_samples
            for round_start in range(0, draw_count, shard_count * batch_size):
                start = round_start + shard_index * batch_size
                draws = range(start, min(start + batch_size, draw_count))
                if draws:
                    estimator.update([group[draw // num_samples] for draw in draws], torch.tensor(draws) % num_samples)
                else:
                    estimator.run_discarded_batch(group[-1])
                progress_bar.update(min(shard_count * batch_size, draw_count - round_start))
            indices = sorted({window.sequence_index for window in group})
            if across_ranks:
                estimator.per_replicate[indices] = distributed.all_reduce_sum(estimator.per_replicate[indices])
            if on_scores is not None:
                on_scores(_build_sequence_scores(data, indices, estimator.per_replicate))
    empty_indices = [index for index, count in enumerate(data.token_counts) if not count]
    if on_scores is not None and empty_indices:
        on_scores(_build_sequence_scores(data, empty_indices, estimator.per_replicate))
    if across_ranks:
        distributed.all_reduce_sum(estimator.terms)
        distributed.all_reduce_sum(estimator.curve)
    return _build_bound(data, estimator.per_replicate, estimator.terms, estimator.curve, step_count)


class _NelboEstimator:
    """Accumulates the losses of noised copies."""

    def __init__(
        self,
        model: DiffusionLM,
        sequence_count: int,
        plan: StratificationPlan,
        num_timesteps: int | None,
        shared_noise: bool,
    ) -> None:
        self.model = model
        self.plan = plan
        self.num_timesteps = num_timesteps
        self.shared_noise = shared_noise
        inner_times = torch.arange(1, NUM_CURVE_BINS, dtype=torch.float64) / NUM_CURVE_BINS
        self.bin_edges = model.config.apply_schedule(inner_times)
        self.per_replicate = torch.zeros(sequence_count, plan.replicate_count, dtype=torch.float64)
        # Reconstruction, diffusion and prior. Like `curve`, they are summed over replicates.
        self.terms = torch.zeros(3, dtype=torch.float64)
        self.curve = torch.zeros(NUM_CURVE_BINS, dtype=torch.float64)

    def update(self, windows: Sequence[Window], sample_indices: Tensor) -> None:
        """Add the loss of sample `sample_indices[i]` of `windows[i]`."""
        sequence_indices = torch.tensor([window.sequence_index for window in windows])
        window_indices = torch.tensor([window.window_index for window in windows])
        noise_indices = torch.zeros_like(sequence_indices) if self.shared_noise else sequence_indices
        draws = self.plan.get_draws(noise_indices, window_indices, sample_indices)
        terms, noise_levels = self._compute_block_terms(windows, draws)

        terms = terms / draws.replicate_sizes[:, None, None]
        self.per_replicate.index_put_((sequence_indices, draws.replicates), terms.sum((1, 2)), accumulate=True)
        self.terms += terms.sum((0, 1))
        bins = torch.searchsorted(self.bin_edges, noise_levels.flatten())
        self.curve.index_add_(0, bins, terms[..., :2].sum(2).flatten())

    def run_discarded_batch(self, window: Window) -> None:
        """Run the network and ignore the result. Under FSDP a forward pass is a collective that all ranks must join."""
        index = torch.zeros(1, dtype=torch.long)
        self._compute_block_terms([window], self.plan.get_draws(index, index, index))

    def _compute_block_terms(self, windows: Sequence[Window], draws: Draws) -> tuple[Tensor, Tensor]:
        """Return the three terms `(batch_size, num_blocks, 3)` and the noise levels `(batch_size, num_blocks)`."""
        batch = collate_windows(self.model, windows)
        noised_batch = corrupt(
            self.model.config,
            *batch,
            rng=PerSequenceRNG(draws.keys.to(batch.clean_ids.device)),
            strata=draws.strata,
            num_timesteps=self.num_timesteps,
            fold_strata=True,
        )
        losses = self.model.compute_block_losses(noised_batch).cpu()
        prior = compute_prior_loss(self.model.config, noised_batch).cpu()
        reconstruction = torch.zeros_like(losses)
        diffusion = losses
        if noised_batch.next_noise_levels is not None:
            is_last_step = noised_batch.next_noise_levels.cpu() == 0
            reconstruction = losses.where(is_last_step, 0)
            diffusion = losses.where(~is_last_step, 0)
        return torch.stack([reconstruction, diffusion, prior], 2), noised_batch.noise_levels.cpu()


def _evaluate_causal_model(
    model: PreTrainedModel,
    data: TokenizedSequences,
    batch_size: int,
    progress: bool,
    across_ranks: bool,
    on_scores: ScoreCallback | None,
) -> Bound:
    shard_index, shard_count = distributed.get_shard_info(across_ranks)
    windows = data.windows[shard_index::shard_count]
    rows = [shift_row(model, data.tokenizer, window.row) for window in windows]
    sequence_indices = torch.tensor([window.sequence_index for window in windows], dtype=torch.long)
    per_sequence = torch.zeros(len(data.token_counts), dtype=torch.float64)
    per_sequence.index_add_(0, sequence_indices, compute_causal_losses(model, rows, batch_size, progress))
    if across_ranks:
        distributed.all_reduce_sum(per_sequence)
    # The likelihood is exact: two equal replicates give standard errors of 0.
    per_replicate = per_sequence[:, None].repeat(1, 2)
    if on_scores is not None:
        on_scores(_build_sequence_scores(data, list(range(len(per_sequence))), per_replicate))
    terms = torch.tensor([per_replicate.sum(), 0, 0], dtype=torch.float64)
    return _build_bound(data, per_replicate, terms, torch.full((NUM_CURVE_BINS,), math.nan), None)


def _build_sequence_scores(data: TokenizedSequences, indices: list[int], per_replicate: Tensor) -> list[SequenceScore]:
    estimates = per_replicate[indices]
    return [
        SequenceScore(
            index=index,
            nats=nats,
            stderr=stderr,
            num_tokens=data.token_counts[index],
            num_unknown_tokens=data.unknown_token_counts[index],
        )
        for index, nats, stderr in zip(
            indices, estimates.mean(1).tolist(), compute_stderr(estimates).tolist(), strict=True
        )
    ]


def _build_bound(
    data: TokenizedSequences, per_replicate: Tensor, terms: Tensor, curve: Tensor, num_timesteps: int | None
) -> Bound:
    normalizer = per_replicate.shape[1] * sum(data.token_counts)
    reconstruction, diffusion, prior = (terms / normalizer).tolist()
    return Bound(
        **vars(data.build_score(per_replicate.mean(1))),
        reconstruction=reconstruction,
        diffusion=diffusion,
        prior=prior,
        num_timesteps=num_timesteps,
        per_replicate=per_replicate,
        curve=curve * NUM_CURVE_BINS / normalizer,
    )
