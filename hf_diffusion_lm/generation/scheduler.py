"""`DiscreteDiffusionScheduler`: the forward noise and the reverse step, with the interface of diffusers' schedulers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .. import serialization
from ..devices import get_float64_device, to_cpu, use_cpu_default_device
from ..diffusion.categorical import blockwise_argmax
from ..diffusion.configuration import MAX_STEPS, PROCESS_FIELDS, ProcessConfig
from ..diffusion.process import split_into_chunks
from ..diffusion.rng import GeneratorLike, create_rng
from ..validation import validate_ids, validate_integer, validate_options, validate_shape
from .filters import LogitsFilter
from .sampler_context import Constraint
from .samplers import Sampler, build_sampler
from .sequences import MAX_LEVEL_TABLE_ENTRIES
from .state import GenerationState, compute_level_table
from .step import DenoisingStep

Prediction = Callable[[Tensor], Iterable[Tensor]]
"""Lazy logits, as from `model.predict`: maps a mask of positions to their logits, in row-major chunks."""


@dataclass
class DiscreteDiffusionSchedulerOutput:
    """The result of `DiscreteDiffusionScheduler.step`. Like diffusers' outputs, it can be indexed by name or position.

    Attributes:
        prev_sample (`Tensor` of shape `[batch_size, length]`): The tokens z_s.
        prev_timestep (`Tensor` of shape `[batch_size]`): The time s that each sequence reached.
    """

    prev_sample: Tensor
    prev_timestep: Tensor
    _predict_clean_tokens: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def pred_original_sample(self) -> Tensor:
        """The most probable clean token at each position that is still noisy, and `prev_sample` elsewhere.

        It reads far more logits than the step does, so it is computed from `model_output` on first access.
        """
        return self._predict_clean_tokens().to(self.prev_sample.device)

    def __getitem__(self, key: int | str) -> Tensor:
        return getattr(self, key if isinstance(key, str) else ("prev_sample", "pred_original_sample")[key])


@dataclass(frozen=True)
class _FixedDenoiser:
    """A `Denoiser` for logits that the caller computed or requested before the step."""

    model_output: Tensor | Prediction

    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        if not len(rows):
            return
        if isinstance(logits := self.model_output, Tensor):
            for chunk in split_into_chunks(len(rows), logits.shape[-1], logits.device):
                yield logits[rows[chunk].to(logits.device), columns[chunk].to(logits.device)]
        else:
            positions = torch.zeros(sample.shape, dtype=torch.bool, device=rows.device)
            positions[rows, columns] = True
            yield from logits(positions)


class DiscreteDiffusionScheduler:
    """Adds noise to tokens and takes reverse steps, for a sampling loop that the caller writes.

    Args:
        process_config (`ProcessConfig`, *optional*): The process, for example a model's config.
        sampler (`str` or `Sampler`, defaults to "ancestral"): The rule of each step.
        logits_filter (`LogitsFilter`, *optional*): Temperature and top-k, top-p and min-p filtering.
        constraint (`Constraint`, *optional*): Forbids tokens, before `logits_filter`.
        **process_fields: Fields of `ProcessConfig`, which override those of `process_config`.
    """

    def __init__(
        self,
        process_config: ProcessConfig | None = None,
        *,
        sampler: str | Sampler = "ancestral",
        logits_filter: LogitsFilter | None = None,
        constraint: Constraint | None = None,
        **process_fields: Any,
    ) -> None:
        validate_options("scheduler", process_fields, PROCESS_FIELDS)
        if process_config is None:
            process_config = ProcessConfig(**process_fields)
        elif process_fields:
            process_config = ProcessConfig(**process_config.get_process_fields() | process_fields)
        self.process_config = process_config
        self.sampler = build_sampler(sampler)
        self.sampler.validate_process(process_config.get_process())
        self.logits_filter = logits_filter or LogitsFilter()
        self.constraint = constraint
        self.num_inference_steps: int | None = None
        self.timesteps = torch.empty(0)

    @property
    def config(self) -> SimpleNamespace:
        """The fields of the process."""
        return SimpleNamespace(**self.process_config.get_process_fields())

    @classmethod
    def from_config(cls, config: object, **overrides: Any) -> Self:
        """Build a scheduler from a model's or a scheduler's config, or from a dict of either."""
        values = config if isinstance(config, Mapping) else vars(config)
        return cls(**{name: values[name] for name in PROCESS_FIELDS if name in values} | overrides)

    @classmethod
    def from_model(cls, model: PreTrainedModel, **overrides: Any) -> Self:
        """Build a scheduler that shares the process of `model`."""
        return cls(model.config, **overrides)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> Self:
        """Load the process of a saved scheduler or model. `options` are Hub options and constructor arguments."""
        hub_options = {name: options.pop(name) for name in serialization.HUB_OPTIONS if name in options}
        return cls.from_config(serialization.load_process_fields(name_or_path, **hub_options), **options)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Save the process to `save_directory`. The sampler, filter and constraint are not saved."""
        serialization.save_process_config(self.process_config, save_directory)

    @use_cpu_default_device()
    def set_timesteps(self, num_inference_steps: int | Sequence[int], device: torch.device | str | None = None) -> None:
        """Set `timesteps` to 1, (n - 1) / n, ..., 1 / n. The last step reaches time 0.

        Args:
            num_inference_steps (`int` or `Sequence[int]`): n. With one for each sequence, start from time 1 and follow
                each step's `prev_timestep`, or pass `step_index`.
            device (`torch.device`, *optional*): The device of `timesteps`.
        """
        counts = list(num_inference_steps) if isinstance(num_inference_steps, Sequence) else [num_inference_steps]
        for count in set(counts):
            validate_integer("num_inference_steps", count, maximum=MAX_STEPS)
            self.process_config.get_process().validate_num_steps(count)
        max_count = max(counts)
        counts = counts if min(counts) < max_count else [max_count]
        entry_count = max_count * len(counts)
        validate_integer("num_inference_steps times the batch size", entry_count, maximum=MAX_LEVEL_TABLE_ENTRIES)
        self.num_inference_steps = max_count
        self._num_steps = torch.tensor(counts)
        self._noise_levels = compute_level_table(self.process_config, self._num_steps, max_count + 1)
        self.timesteps = (torch.arange(max_count, 0, -1, dtype=torch.float64) / max_count).float().to(device)

    def sample_prior(
        self, batch_size: int, length: int, generator: GeneratorLike = None, device: torch.device | str = "cpu"
    ) -> Tensor:
        """Return pure noise z_1, with shape `[batch_size, length]`."""
        zeros = torch.zeros(batch_size, length, dtype=torch.long, device=device)
        return self.fill_with_prior(zeros, zeros == 0, generator)

    @use_cpu_default_device()
    def fill_with_prior(self, sample: Tensor, editable_mask: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Return `sample` `[batch_size, length]` with pure noise at the positions `editable_mask`."""
        ids, editable_mask = self._prepare_sample(sample, editable_mask)
        uniforms = create_rng(generator, len(ids), ids.device).sample_per_token(editable_mask, 1)[..., 0]
        prior_ids = self.process_config.get_process(ids.device).sample_prior(uniforms)
        return torch.where(editable_mask, prior_ids, ids).to(sample.device)

    @use_cpu_default_device()
    def add_noise(
        self,
        original_samples: Tensor,
        timesteps: Tensor | float,
        generator: GeneratorLike = None,
        editable_mask: Tensor | None = None,
    ) -> Tensor:
        """Sample z_t from q(z_t | x).

        Args:
            original_samples (`Tensor` of shape `[batch_size, length]`): The clean tokens x.
            timesteps (`Tensor` or `float`): One time, one per sequence, or one per token.
            generator (`GeneratorLike`, *optional*): One generator, or one per sequence.
            editable_mask (`Tensor` of shape `[batch_size, length]`, *optional*): The positions to noise. Default: all.

        Returns:
            `Tensor` of shape `[batch_size, length]`: The noisy tokens.
        """
        ids, mask = self._prepare_sample(original_samples, editable_mask)
        levels = self.process_config.compute_noise_levels(timesteps, ids).to(ids.device).expand_as(ids)
        uniforms = create_rng(generator, len(ids), ids.device).sample_per_token(mask, 2)
        noisy_ids = self.process_config.get_process(ids.device).sample_forward(ids[mask], levels[mask], uniforms[mask])
        return ids.masked_scatter(mask, noisy_ids).to(original_samples.device)

    @torch.no_grad()
    @use_cpu_default_device()
    def step(
        self,
        model_output: Tensor | ModelOutput | Prediction,
        timestep: Tensor | float | None = None,
        sample: Tensor | None = None,
        generator: GeneratorLike = None,
        editable_mask: Tensor | None = None,
        skip_empty: bool = False,
        *,
        step_index: Tensor | int | None = None,
        return_dict: bool = True,
    ) -> DiscreteDiffusionSchedulerOutput | tuple[Tensor, Tensor]:
        """Sample z_s given z_t.

        Args:
            model_output: Logits `[batch_size, length, vocab_size]`, the model's output, or `model.predict(...)`.
            timestep (`Tensor` or `float`, *optional*): One of `timesteps`, or one per sequence. A sequence at time 0 is
                left unchanged.
            sample (`Tensor` of shape `[batch_size, length]`): The noisy tokens z_t.
            generator (`GeneratorLike`, *optional*): One generator, or one per sequence.
            editable_mask (`Tensor` of shape `[batch_size, length]`, *optional*): The positions that may change.
            skip_empty (`bool`): Whether each sequence continues to the end of its next step that changes a token. This
                is exact for a model without time conditioning.
            step_index (`Tensor` or `int`, *optional*): In place of `timestep`: its index, counted from 0 at time 1.
            return_dict (`bool`): `False` returns the tuple `(prev_sample, pred_original_sample)`.

        Returns:
            `DiscreteDiffusionSchedulerOutput` or `tuple`: The tokens z_s and the prediction of the clean tokens.
        """
        if sample is None:
            raise ValueError("step needs sample, the noisy tokens.")
        ids, editable_mask = self._prepare_sample(to_cpu(sample), editable_mask)
        model_output = getattr(model_output, "logits", model_output)
        expected_shape = (*ids.shape, self.process_config.vocab_size)
        if isinstance(model_output, Tensor) and model_output.shape != expected_shape:
            raise ValueError(f"model_output has shape {list(model_output.shape)}, expected {list(expected_shape)}.")
        remaining_steps = self._get_remaining_steps(timestep, step_index, len(ids))
        device = get_float64_device(sample.device)
        rng = create_rng(generator, len(ids))
        rng.counter += 1
        state = GenerationState(
            sample=sample.to(device, torch.long),
            editable_mask=editable_mask,
            noisy_mask=self.process_config.get_process().get_noisy_mask(ids),
            block_index=torch.zeros_like(remaining_steps),
            num_steps=self._num_steps.expand(len(ids)),
            remaining_steps=remaining_steps,
            noise_levels=self._noise_levels,
            rng_keys=rng.keys,
            rng_counter=torch.full_like(remaining_steps, rng.counter),
            invalid_mask=torch.zeros(len(ids), dtype=torch.bool, device=device),
        )
        denoising_step = DenoisingStep(
            process=self.process_config.get_process(device),
            sampler=self.sampler,
            denoiser=_FixedDenoiser(model_output),
            logits_filter=self.logits_filter,
            constraint=self.constraint,
            denoiser_logits=self.process_config.logits_kind == "denoiser",
            skip_empty=skip_empty,
        )
        next_state = denoising_step(state)
        next_state.validate()
        output = DiscreteDiffusionSchedulerOutput(
            prev_sample=next_state.sample.to(sample.device),
            prev_timestep=next_state.timesteps.to(device),
            _predict_clean_tokens=partial(_predict_clean_tokens, denoising_step, state, next_state),
        )
        return output if return_dict else (output.prev_sample, output.pred_original_sample)

    def _get_remaining_steps(
        self, timestep: Tensor | float | None, step_index: Tensor | int | None, batch_size: int
    ) -> Tensor:
        if self.num_inference_steps is None:
            raise ValueError("Call set_timesteps before step.")
        if (timestep is None) == (step_index is None):
            raise ValueError("Pass exactly one of timestep and step_index.")
        values = torch.as_tensor(to_cpu(timestep if step_index is None else step_index), dtype=torch.float64).flatten()
        if {len(values), len(self._num_steps)} <= {1, batch_size}:
            if step_index is None:
                remaining_steps = (values * self._num_steps).round()
                is_valid = ((values - remaining_steps / self._num_steps).abs() < 1e-6) & (values <= 1)
            else:
                remaining_steps = (self._num_steps - values).clamp(min=0)
                is_valid = (values == values.round()) & (values < self.num_inference_steps)
            if (is_valid & (values >= 0)).all():
                return remaining_steps.long().expand(batch_size).contiguous()
        if step_index is None:
            raise ValueError(f"timestep must be one of scheduler.timesteps, or one per sequence, got {timestep}.")
        raise ValueError(
            f"step_index must be an integer from 0 to {self.num_inference_steps - 1}, or one per sequence, "
            f"got {step_index}."
        )

    def _prepare_sample(self, sample: Tensor, editable_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if sample.ndim != 2:
            raise ValueError(f"Token ids must have shape [batch, length], got {list(sample.shape)}.")
        validate_ids("The sample", sample, self.process_config.vocab_size)
        validate_shape("editable_mask", editable_mask, sample)
        ids = sample.to(get_float64_device(sample.device), torch.long)
        if editable_mask is None:
            return ids, torch.ones_like(ids, dtype=torch.bool)
        return ids, editable_mask.to(ids.device) != 0


@torch.no_grad()
@use_cpu_default_device()
def _predict_clean_tokens(step: DenoisingStep, state: GenerationState, next_state: GenerationState) -> Tensor:
    """Return the next state's tokens, with the mode of p(x | z_t) wherever they are still noisy."""
    context, _ = step.build_context(state)
    clean_ids = next_state.sample.clone()
    for rows, columns, logits in context.read(next_state.get_pending_mask(revises=False)):
        index = context.to_device(rows, columns)
        if not context.denoiser_logits:
            (level,) = context.to_device(context.level[to_cpu(rows)])
            logits = context.process.convert_logits(logits, context.sample[index], level, to_denoiser=True)
        clean_ids[index] = blockwise_argmax(logits)
    return clean_ids
