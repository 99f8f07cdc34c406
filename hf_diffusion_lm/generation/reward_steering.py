"""Reward steering by sequential Monte Carlo (Feynman-Kac steering; Singhal et al., 2025).

Each sequence is generated as `num_particles` particles. After a step, a particle's potential is the mean of
`exp(progress * reward / reward_temperature)` over some predictions of its clean text, where progress rises from 0 to 1.
Its weight is multiplied by the ratio of that potential to the previous one. The ratios telescope, so with many
particles the samples follow `p(x) exp(reward(x) / reward_temperature)`, however poor the predictions are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..diffusion.categorical import INVALID_TOKEN_ID, sample_categorical
from ..diffusion.rng import PerSequenceRNG, bits_to_uniform, splitmix64
from ..validation import MAX_BATCH_TOKENS, MAX_VOCAB_SIZE, validate_integer
from .arguments import GenerationArguments, PromptBatch, RewardFn
from .clean_prediction import IndependentPredictor, PredictingSampler
from .loop import GenerationLoop
from .outputs import GenerationStep
from .sequences import BlockWindow
from .state import GenerationState
from .step import DenoisingStep
from .widths import apply_sampled_widths_to_batch

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

DEFAULT_NUM_PARTICLES = 8
DEFAULT_NUM_REWARD_SAMPLES = 4
ABSENT_TOKEN_ID = MAX_VOCAB_SIZE
"""In the input of a request's `decode_fn`: a position that is not generated yet, or is past the sequence's end."""

# A group is resampled when its effective sample size falls below this fraction of its particles.
_RESAMPLING_THRESHOLD = 0.5
# The denoising steps use non-negative counters.
_PARTICLE_RNG_COUNTER = -11
_RESAMPLING_RNG_COUNTER = -12


def compute_rewards(reward_fn: RewardFn, texts: list[str]) -> list[float]:
    """Call `reward_fn`, and raise a `ValueError` unless it returns one finite number for each text."""
    result = reward_fn(list(texts))
    rewards = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(rewards, Sequence) or isinstance(rewards, str):
        raise ValueError(f"reward_fn must return a list of {len(texts)} numbers, got {rewards!r:.80}.")
    if len(rewards) != len(texts):
        raise ValueError(f"reward_fn returned {len(rewards)} rewards for {len(texts)} texts.")
    rewards = [reward.tolist() if hasattr(reward, "tolist") else reward for reward in rewards]
    for text, reward in zip(texts, rewards, strict=True):
        if not isinstance(reward, Real) or not math.isfinite(reward):
            raise ValueError(f"reward_fn must return finite numbers, got {reward!r:.80} for the text {text!r:.80}.")
    return list(map(float, rewards))


class _ParticleLoop(GenerationLoop):
    """A `GenerationLoop` with one slot for each particle, which reweights and resamples them at every check."""

    def __init__(
        self, model: "DiffusionLM", arguments: GenerationArguments, prompts: PromptBatch, num_particles: int
    ) -> None:
        sequence_count = len(prompts.inputs)
        self._group_keys = splitmix64(prompts.rng.keys, _PARTICLE_RNG_COUNTER)
        rng = PerSequenceRNG(splitmix64(self._group_keys[:, None], torch.arange(num_particles)).flatten())
        rng.counter = prompts.rng.counter
        particles = replace(prompts.select(torch.arange(sequence_count).repeat_interleave(num_particles)), rng=rng)
        particle_count = len(rng.keys)
        super().__init__(
            model, arguments, apply_sampled_widths_to_batch(model.config, arguments, particles), particle_count
        )
        self.num_particles = num_particles
        self.log_weights = torch.zeros(sequence_count, num_particles, dtype=torch.float64)
        self._log_potentials = torch.zeros(particle_count, dtype=torch.float64)
        self._rewards_by_text: dict[str, float] = {}
        self._is_final = torch.zeros(particle_count, dtype=torch.bool)

    def _build_step(self) -> DenoisingStep:
        step = super()._build_step()
        sampler = step.sampler
        if not isinstance(sampler, PredictingSampler):
            num_samples = self.arguments.generation_config.num_reward_samples or DEFAULT_NUM_REWARD_SAMPLES
            sampler = PredictingSampler(sampler, IndependentPredictor(num_samples))
        self._predicting_sampler = sampler
        return replace(step, sampler=sampler)

    def _check(self, state: GenerationState | None) -> tuple[GenerationState, Tensor, bool]:
        window = self.window
        is_first_check = state is None
        state, finished_indices, has_new_blocks = super()._check(state)
        self._is_final[finished_indices] = True
        if is_first_check:
            return state, finished_indices, has_new_blocks
        is_updated = self._predicting_sampler.has_prediction & self.window.is_active
        indices = is_updated.index_fill(0, finished_indices, True).nonzero()[:, 0]
        if len(indices):
            is_in_block = state.get_pending_mask(self.sampler.revises).any(1)
            is_in_block &= self.window.block_index == window.block_index
            completed_blocks = window.block_index + 1 - state.timesteps * is_in_block
            progress = (completed_blocks / self.buffer.block_counts).masked_fill(self._is_final, 1)
            self._reweight(indices, self._get_predicted_ids(window, is_in_block, indices), progress[indices])
            if (ancestors := self._sample_ancestors()) is not None:
                return self._copy_particles(state, *ancestors), finished_indices, True
        return state, finished_indices, has_new_blocks

    def _get_predicted_ids(self, window: BlockWindow, is_in_block: Tensor, indices: Tensor) -> Tensor:
        """Return the predicted sequences `[len(indices), length, num_samples]`, up to the end of `window`'s block."""
        buffer = self.buffer
        prediction = self._predicting_sampler.prediction.cpu()[indices]
        known_ids = buffer.input_ids[indices, :, None].expand(-1, -1, prediction.shape[2])
        predicted_ids = known_ids.scatter(1, window.positions[indices, :, None].expand_as(prediction), prediction)
        predicted_ids = predicted_ids.where(is_in_block[indices, None, None], known_ids)
        is_absent = (buffer.block_ids > window.block_index[:, None]) | ~buffer.inputs.attention_mask
        is_absent = is_absent[indices] | (self.stop_checker.get_dropped_mask(indices) & self._is_final[indices, None])
        tail_mask = buffer.tail_mask[indices, :, None]
        is_eos = torch.isin(predicted_ids, self.stop_checker.eos_token_ids) & tail_mask
        is_absent = is_absent[..., None] | ((is_eos.cumsum(1) > 0) & tail_mask) | (predicted_ids == INVALID_TOKEN_ID)
        return predicted_ids.masked_fill(is_absent, ABSENT_TOKEN_ID)

    def _decode_tokens(self, token_ids: list[int]) -> str:
        tokenizer = self.arguments.tokenizer or self.model.tokenizer
        assert tokenizer is not None
        token_ids = [token_id for token_id in token_ids if token_id < len(tokenizer)]
        return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _score_texts(self, texts: list[str]) -> Tensor:
        """Return the rewards. A text that repeats, or that the previous step had, is not scored again."""
        known_rewards = self._rewards_by_text
        new_texts = [text for text in dict.fromkeys(texts) if text not in known_rewards]
        if new_texts:
            assert self.arguments.reward_fn is not None
            known_rewards.update(zip(new_texts, compute_rewards(self.arguments.reward_fn, new_texts), strict=True))
        self._rewards_by_text = {text: known_rewards[text] for text in texts}
        return torch.tensor([known_rewards[text] for text in texts], dtype=torch.float64)

    def _reweight(self, indices: Tensor, predicted_ids: Tensor, progress: Tensor) -> None:
        texts = []
        for index, samples in zip(indices.tolist(), predicted_ids.transpose(1, 2).tolist(), strict=True):
            decode_fn = (self.prompts.decode_fns and self.prompts.decode_fns[index]) or self._decode_tokens
            texts_by_ids = {token_ids: decode_fn(list(token_ids)) for token_ids in dict.fromkeys(map(tuple, samples))}
            texts += [texts_by_ids[tuple(token_ids)] for token_ids in samples]
        rewards = self._score_texts(texts).view(len(indices), -1)
        # Early predictions are mostly noise, and at full strength would discard good particles.
        exponents = progress[:, None] * rewards / (self.arguments.generation_config.reward_temperature or 1.0)
        log_potentials = exponents.logsumexp(1) - math.log(rewards.shape[1])
        if not log_potentials.isfinite().all():
            raise ValueError("A reward divided by reward_temperature is not finite: rescale the rewards.")
        self.log_weights.view(-1)[indices] += log_potentials - self._log_potentials[indices]
        self._log_potentials[indices] = log_potentials

    def _sample_ancestors(self) -> tuple[Tensor, Tensor] | None:
        """Return each particle's ancestor under systematic resampling, and whether its group is resampled."""
        weights = self.log_weights.softmax(1)
        is_resampled = 1 / weights.square().sum(1) < _RESAMPLING_THRESHOLD * self.num_particles
        is_resampled &= self.get_running_mask()
        if not is_resampled.any():
            return None
        offsets = torch.arange(self.num_particles)
        points = (offsets + self._get_group_uniforms()[:, None]) / self.num_particles
        ancestors = torch.searchsorted(weights.cumsum(1), points).clamp(max=self.num_particles - 1)
        ancestors = ancestors.where(is_resampled[:, None], offsets) + self._get_first_particles()[:, None]
        self.log_weights[is_resampled] = 0
        self._group_keys = self._group_keys.where(~is_resampled, splitmix64(self._group_keys, _PARTICLE_RNG_COUNTER))
        return ancestors.flatten(), is_resampled.repeat_interleave(self.num_particles)

    def _copy_particles(self, state: GenerationState, ancestors: Tensor, is_resampled: Tensor) -> GenerationState:
        # A copy takes its ancestor's RNG counter, which its slot's key may have passed already.
        keys = self.buffer.rng.keys
        self.buffer.rng.keys = splitmix64(keys, _PARTICLE_RNG_COUNTER).where(is_resampled, keys)
        self._log_potentials = self._log_potentials[ancestors]
        self._is_final = self._is_final[ancestors]
        return self.reorder_sequences(state, ancestors)

    def _get_group_uniforms(self) -> Tensor:
        return bits_to_uniform(splitmix64(self._group_keys, _RESAMPLING_RNG_COUNTER))

    def _get_first_particles(self) -> Tensor:
        return torch.arange(len(self.log_weights)) * self.num_particles

    def get_running_mask(self) -> Tensor:
        """Return the groups that have an unfinished particle."""
        return ~self._is_final.view_as(self.log_weights).all(1)

    def select_particles(self) -> Tensor:
        """Return one particle of each group: sampled by weight once it is finished, and until then the heaviest."""
        sampled = sample_categorical(self.log_weights.softmax(1), self._get_group_uniforms())
        return self._get_first_particles() + torch.where(self.get_running_mask(), self.log_weights.argmax(1), sampled)


class RewardSteeringLoop:
    """Has the interface of `GenerationLoop`, and generates each sequence from a group of particles.

    Args:
        model (`DiffusionLM`): The model.
        arguments (`GenerationArguments`): The arguments that all sequences share, with a `reward_fn`.
        prompts (`PromptBatch`): The sequences. With length buckets, each particle samples its own width.
        num_slots (`int`, *optional*): The maximum number of particles in a step, which is raised to one whole group.
    """

    def __init__(
        self, model: "DiffusionLM", arguments: GenerationArguments, prompts: PromptBatch, num_slots: int | None
    ) -> None:
        if arguments.tokenizer is None and model.tokenizer is None:
            raise ValueError("reward_fn needs a tokenizer, and this model has none: pass tokenizer=.")
        self.model = model
        self.arguments = arguments
        self.prompts = prompts
        self.num_forward_passes = 0
        num_particles = arguments.generation_config.num_particles or DEFAULT_NUM_PARTICLES
        sequence_count, length = prompts.inputs.input_ids.shape
        group_count = sequence_count if num_slots is None else min(max(num_slots // num_particles, 1), sequence_count)
        token_count = group_count * num_particles * length
        validate_integer("num_particles times the tokens in a batch", token_count, 0, MAX_BATCH_TOKENS)
        self._loops = [
            (int(indices[0]), _ParticleLoop(model, arguments, prompts.select(indices), num_particles))
            for indices in torch.arange(sequence_count).split(group_count)
        ]

    def run(self, checks_every_step: bool = True) -> Iterator[Tensor]:
        """Generate all sequences, and after each step yield the indices of those that it finished."""
        while self._loops:
            self._first_index, self._loop = self._loops.pop(0)
            was_running = self._loop.get_running_mask()
            for _ in self._loop.run(checks_every_step=True):
                is_running = self._loop.get_running_mask()
                yield self._first_index + (was_running & ~is_running).nonzero()[:, 0]
                was_running = is_running
            self.num_forward_passes += self._loop.num_forward_passes

    def get_running_indices(self) -> Tensor:
        """Return the sequences that have started and not finished."""
        return self._first_index + self._loop.get_running_mask().nonzero()[:, 0]

    def get_sequences(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """See `GenerationLoop.get_sequences`. The positions beyond a particle's width are also dropped."""
        particles = self._loop.select_particles()[indices - self._first_index]
        input_ids, dropped_mask = self._loop.get_sequences(particles)
        is_cut = self.prompts.inputs.attention_mask[indices] & ~self._loop.prompts.inputs.attention_mask[particles]
        return input_ids, dropped_mask | is_cut

    def get_snapshot(self, indices: Tensor) -> GenerationStep:
        """Return the heaviest particle of each sequence. No token is final before its group is finished."""
        groups = indices - self._first_index
        snapshot = self._loop.get_snapshot(self._loop.select_particles()[groups])
        editable_mask = self.prompts.inputs.editable_mask[indices]
        unsettled_mask = editable_mask & self._loop.get_running_mask()[groups, None]
        return replace(snapshot, editable=editable_mask, unsettled=unsettled_mask, sequence_indices=indices)


def create_loop(
    model: "DiffusionLM", arguments: GenerationArguments, prompts: PromptBatch, num_slots: int | None = None
) -> GenerationLoop | RewardSteeringLoop:
    """Return the loop for a call. By default, all sequences run at once."""
    if arguments.reward_fn is not None:
        return RewardSteeringLoop(model, arguments, prompts, num_slots)
    return GenerationLoop(model, arguments, prompts, num_slots or len(prompts.inputs))
